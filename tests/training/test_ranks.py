"""Two real processes see each row once an epoch, and a rank without a row does no harm."""

import json
import math
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tokloom
from tests.runs import ROOT, command
from tests.stored.make import save_byte_tokenizer
from tests.training.support import built, chat

TEXTS = [f"Text {at}" for at in range(13)]


@pytest.mark.slow
def test_the_ranks_together_see_each_row_once_with_and_without_accelerate(tmp_path):
    save_byte_tokenizer(tmp_path / "bytes")
    built(tmp_path, [{"text": f"_{text}"} for text in TEXTS], tokenise__tokenizer=tmp_path / "bytes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def rank(number):
        own = env | dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)) | {"LOCAL_WORLD_SIZE": "2"}
        done = command(sys.executable, "-m", "tests.training.ranks", tmp_path / "out", cwd=ROOT, env=own)
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert len(first) == 6
    for way in first:
        orders = []
        for own, other in zip(first[way], second[way], strict=True):
            assert len(own) == len(other), way
            orders.append([row for rows, _, _ in own + other for row in rows])
            assert sorted(orders[-1]) == sorted([*TEXTS, ""]), way  # the last is a filler
            assert all(math.isfinite(loss + gradient) for _, loss, gradient in own + other), way
        assert orders[0] != orders[1], way


@pytest.mark.parametrize("workers", [0, 1])
def test_a_filler_gives_a_finite_loss_and_no_gradient(tmp_path, qwen, qwen_keys, workers):
    built(tmp_path, [chat("Q", "A")], pack__max_len=64, **qwen_keys)
    (batch,) = tokloom.loader(tmp_path / "out", rank=1, world_size=2, num_workers=workers)
    assert batch.is_filler and not next(iter(tokloom.loader(tmp_path / "out"))).is_filler
    inputs = batch.to("cpu")
    embedded = qwen.get_input_embeddings()(inputs.pop("input_ids")).requires_grad_()
    for options in ({}, {"num_items_in_batch": 5}):
        loss = qwen(inputs_embeds=embedded, **inputs, **options).loss
        assert type(loss) is torch.Tensor and loss.item() == 0
        assert not torch.autograd.grad(loss, embedded)[0].any()
