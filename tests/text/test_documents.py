import json
import random
from functools import cache

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.runs import GPT2, SMOLLM2, SMOLVLM, build, cli, read_jsonl, write_jsonl
from tokloom import UserError, load
from tokloom.core.settings import TokeniseSettings
from tokloom.store.arrays import Ragged
from tokloom.tokenizer import engines
from tokloom.tokenizer.engines import tokenise_texts
from tokloom.tokenizer.resolve import resolve

BERT, XLMR, T5 = "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base", "google-t5/t5-small"
official = cache(AutoTokenizer.from_pretrained)


def ours(name, texts, max_len=None):
    result = tokenise_texts(resolve(TokeniseSettings(tokenizer=name)), texts, max_len)
    return [result.ids.entry(at).tolist() for at in range(len(texts))], result


def random_unicode(count):
    rng = random.Random(0)
    blocks = [(32, 127)] * 3 + [
        (0, 33),
        (128, 0x800),
        (0x800, 0xD800),
        (0xE000, 0x20000),
        (0x20000, 0x110000),
    ]
    return [
        "".join(chr(rng.randrange(*rng.choice(blocks))) for _ in range(rng.randrange(80)))
        for _ in range(count)
    ]


@pytest.mark.parametrize("name", [GPT2, "gpt_neox", "qwen2_5_vl", SMOLLM2, BERT, XLMR])
@pytest.mark.slow
def test_ids_equal_the_official_tokenizers_in_many_scripts(request, either, name):
    name = name if "/" in name else str(request.getfixturevalue("data") / "tokenizers" / name)
    texts = [row["text"] for row in read_jsonl(either.path("corpus.jsonl", "text/c4_demo.jsonl"))]
    texts += [
        line for file in sorted(either.folder.glob("text/tatoeba/*")) for line in file.read_text().split("\n")
    ]
    texts += random_unicode(1000)
    ids, result = ours(name, texts)
    assert ids == official(name)(texts).input_ids
    refused = any(note.endswith("using the reference") for note in result.notes)
    assert refused == (name in (BERT, XLMR)), "the fast path serves the others"


@pytest.mark.parametrize("name", [SMOLVLM, BERT, T5])
def test_truncation_keeps_the_start_and_the_tokenizers_own_frame(name):
    texts = ["", "short", "one two three four five six seven eight nine ten " * 3]
    reference = AutoTokenizer.from_pretrained(name, truncation_side="right")
    ids, result = ours(name, texts, 8)
    assert ids == reference(texts, max_length=8, truncation=True).input_ids
    assert result.cut.tolist() == [0, 0, len(reference(texts[2]).input_ids) - 8]


@pytest.mark.parametrize("name", [GPT2, SMOLVLM, BERT, XLMR])
def test_a_special_tokens_string_stays_text(name):
    reference = official(name)
    text = "a <|endoftext|> b <|im_end|> <image> c </s> <s> d [SEP] <mask>"
    (ids,), _ = ours(name, [text])
    body = ids[1:-1] if name in (BERT, XLMR) else ids
    assert not set(body) & set(reference.all_special_ids)
    assert reference.decode(body).replace(" ", "").lower() == text.replace(" ", "").lower()


@pytest.mark.slow
def test_a_megabyte_of_spaces_is_tokenised(qwen_files):
    name, text = str(qwen_files), "a" + " " * 2**20 + "b"
    assert ours(name, [text])[0] == [official(name)(text).input_ids]


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("always", "disagreed"),
        ("on the data", "the reference redoes all the work"),
        ("raises", "failed on some text"),
    ],
)
def test_the_reference_redoes_what_a_faulty_fast_path_did(tmp_path, monkeypatch, caplog, fault, logged):
    real = engines._fastokens

    def faulty(*arguments):
        def run(texts):
            ids, met = real(*arguments)(texts), any("zebra" in text for text in texts)
            if met and fault == "raises":
                raise ValueError("out of stack")
            return Ragged(ids.values + np.uint32(met or fault == "always"), ids.offsets)

        return run

    monkeypatch.setattr(engines, "_fastokens", faulty)
    monkeypatch.setattr(engines, "_fast", cache(engines._fast.__wrapped__))
    texts = [f"zebra number {number}" for number in range(20)]
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": text} for text in texts])
    build(tmp_path / "out", "corpus", data=tmp_path / "data")
    assert [example.text_ids.tolist() for example in load(tmp_path / "out")] == official(GPT2)(
        texts
    ).input_ids
    assert logged in caplog.text


def test_a_changed_local_tokenizer_is_not_served_from_the_cache(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    for added in ([], ["tokloom"]):
        tokenizer.add_tokens(added)
        tokenizer.save_pretrained(tmp_path)
        assert ours(str(tmp_path), ["tokloom"])[0] == [tokenizer("tokloom").input_ids]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tokenizer": "models/none"}, "there is no folder models/none"),
        ({"tokenizer": "tiktoken:gtp2"}, "did you mean gpt2"),
        ({"tokenizer": "os:getcwd"}, "tokenise.trust_remote_code"),
        ({"tokenizer": GPT2, "eos_token": "<eos>"}, "tokenise.eos_token: <eos> is not in the vocabulary"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused(keys, words):
    with pytest.raises(UserError, match=words):
        resolve(TokeniseSettings(**keys))


OWN_CODE = """
from pathlib import Path
from transformers import PreTrainedTokenizer

Path("ran").touch()

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(number): number for number in range(128)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, number): return chr(number)
"""


@pytest.mark.slow
def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/letters.py").write_text(OWN_CODE)
    config = {
        "tokenizer_class": "Letters",
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
        "eos_token": "~",
    }
    (tmp_path / "own/tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "in.txt").write_text("abc")
    words = "tokenise", "in.txt", "out", "--tokenizer", "own", "--output-format", "bin"
    options = {"cwd": tmp_path, "env": {"HF_MODULES_CACHE": str(tmp_path / "modules")}}
    assert "--trust-remote-code" in cli(*words, status=2, **options).stderr
    assert not (tmp_path / "ran").exists()
    cli(*words, "--trust-remote-code", **options)
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == list(b"abc~")


def test_the_users_function_is_a_tokenizer_and_an_edit_to_it_is_seen(tmp_path):
    (tmp_path / "in.txt").write_text("abc")
    for shift in (0, 100):
        (tmp_path / "mine.py").write_text(
            f"def encode(text):\n    return [byte + {shift} for byte in text.encode()]\n"
        )
        flags = (
            "--tokenizer",
            "mine:encode",
            "--trust-remote-code",
            "--eos-token",
            0,
            "--output-format",
            "bin",
        )
        cli("tokenise", "in.txt", "out", *flags, cwd=tmp_path)
        assert np.fromfile(tmp_path / "out/train.bin", np.uint32).tolist() == [
            97 + shift,
            98 + shift,
            99 + shift,
            0,
        ]


@pytest.mark.parametrize(
    ("name", "token"), [(GPT2, "Ġthe"), (SMOLLM2, "<|im_end|>"), (BERT, "##ing"), (T5, "▁the")]
)
def test_a_named_eos_has_the_official_id(name, token):
    tokenizer = resolve(TokeniseSettings(tokenizer=name, eos_token=token)).tokenizer
    assert tokenizer.eos_id == official(name).convert_tokens_to_ids(token)


def test_the_fast_engine_is_loaded_once_there_is_enough_text(monkeypatch):
    monkeypatch.setattr(engines, "FEW_CHARACTERS", 25)
    monkeypatch.setattr(engines, "_characters_seen", 0)
    monkeypatch.setattr(engines, "_fast", cache(engines._fast.__wrapped__))
    for is_loaded in (False, False, True):
        assert ours(GPT2, ["Hello world"])[0] == [[15496, 995]]
        assert engines._fast.cache_info().currsize == is_loaded
