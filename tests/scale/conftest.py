import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.runs import build, cli, tree, write_jsonl, write_photo
from tests.scale.support import Job, documents


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """One token for each byte: it loads in no time, and these tests start many processes."""
    folder = tmp_path_factory.mktemp("tokenizer")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(["<eos>"])
    made.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def captions(tmp_path_factory, tokenizer):
    """`tokloom run` on 200 captioned photos, and the bytes that one undisturbed process gives."""
    folder = tmp_path_factory.mktemp("captions")
    photos = [write_photo(folder / f"data/{at}.jpg", at) for at in range(200)]
    write_jsonl(folder / "data/captions.jsonl", [{"image": one.name, "caption": one.stem} for one in photos])
    keys = {"data": folder / "data", "sample_size": "all", "tokenise__tokenizer": tokenizer}
    keys["save_tensors"] = False
    build(folder / "out", **keys)
    return Job.run(keys)._replace(expected=tree(folder / "out"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, tokenizer):
    """`tokloom tokenise` on 30 files, each a shard, and the bytes that one undisturbed process gives."""
    folder = tmp_path_factory.mktemp("corpus")
    for at in range(30):
        write_jsonl(folder / f"data/{at:02d}.jsonl", documents(at, 20))
    options = ["--tokenizer", tokenizer, "--output-format", "bin"]
    words = ["tokenise", folder / "data", "out", *options, "--checkpoint-interval", 1]
    cli(*words, "--num-workers", 1, cwd=folder)
    return Job([*words, "--num-workers", 2], {"data": folder / "data"}, tree(folder / "out"))


@pytest.fixture(params=["captions", "corpus"])
def job(request):
    return request.getfixturevalue(request.param)
