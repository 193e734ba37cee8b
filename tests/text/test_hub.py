"""The model hub's answers, from a server on loopback: only "no such file" means that a file is absent."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tiktoken
from tiktoken_ext import openai_public
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tokloom
from tests.runs import cli, write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tokloom.tokenizer.engines import AWKWARD


class Hub(ThreadingHTTPServer):
    """Serves one model under every name. `failing` maps a file's name to the status that it gets instead."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.failing = {}, {}
        self.commit, self.earlier = "a" * 40, {}  # the newest, and the files of the others by commit
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf/hub"),
            "TOKLOOM_CACHE": str(folder / "cache"),
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        commit = next((commit for commit in self.server.earlier if commit in self.path), self.server.commit)
        content = (
            self.server.earlier.get(commit, self.server.files).get(name) if "/resolve/" in self.path else None
        )
        status = self.server.failing.get(name, 404 if content is None else 200)
        body = content if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status in (200, 404):
            self.send_header("X-Repo-Commit", commit)
            self.send_header(
                *(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound"))
            )
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def template(name):
    return f"{name}:{{% for m in messages %}}{{{{ m.content }}}}{{{{ eos_token }}}}{{% endfor %}}"


@pytest.fixture
def chat(hub, tmp_path):
    """Runs a conversation through the hub's model, whose tokenizer_config.json has a template."""
    save_byte_tokenizer(tmp_path / "model")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    config = json.loads(hub.files["tokenizer_config.json"]) | {"chat_template": template("wrong")}
    hub.files["tokenizer_config.json"] = json.dumps(config).encode()
    write_jsonl(tmp_path / "data/chat.jsonl", [{"prompt": "Q", "answer": "A"}])

    def run(status=0, **env):
        words = "--preset", "chat", "--data", "data", "--out", "out", "-Stokenise.tokenizer=some/model"
        return cli("run", *words, cwd=tmp_path, env=hub.env | env, status=status).stderr

    return run


@pytest.mark.parametrize("file", ["chat_template.json", "chat_template.jinja"])
def test_a_hub_error_is_refused_and_leaves_no_wrong_template_behind(hub, chat, tmp_path, file):
    text = json.dumps({"chat_template": template("right")}) if file.endswith("json") else template("right")
    hub.files[file], hub.failing[file] = text.encode(), 403
    assert file in chat(status=2)
    hub.failing.clear()
    chat()
    assert tokloom.load(tmp_path / "out")[0].input_ids.tolist() == [*b"right:Q", 256, *b"A", 256]


@pytest.mark.slow
def test_offline_a_template_that_was_never_asked_for_is_not_taken_for_absent(hub, chat, tmp_path):
    hub.files["chat_template.json"] = json.dumps({"chat_template": template("right")}).encode()
    chat(TOKLOOM_CACHE=str(tmp_path / "one"))
    chat(TOKLOOM_CACHE=str(tmp_path / "two"), HF_HUB_OFFLINE="1")
    next(tmp_path.glob("hf/hub/*/snapshots/*/chat_template.json")).unlink()
    write_jsonl(tmp_path / "texts.jsonl", [{"text": "Documents need no template."}])
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    cli("tokenise", "texts.jsonl", "tokens", "--tokenizer", "some/model", cwd=tmp_path, env=offline)
    assert "chat_template.json" in chat(status=2, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_one_result_comes_from_one_commit(hub, tmp_path, qwen_files):
    def publish(commit, word, side):
        hub.earlier[hub.commit], hub.commit = hub.files, commit * 40
        hub.files = {path.name: path.read_bytes() for path in qwen_files.iterdir() if path.is_file()}
        images = json.loads(hub.files["preprocessor_config.json"]) | {
            "min_pixels": 784,
            "max_pixels": side**2,
        }
        images.pop("size", None)
        hub.files["preprocessor_config.json"] = json.dumps(images).encode()
        text = json.loads(hub.files["chat_template.json"])["chat_template"]
        hub.files["chat_template.json"] = json.dumps({"chat_template": word + text}).encode()

    def made(row, model="some/model"):
        write_jsonl(tmp_path / "data/chat.jsonl", [{"prompt": "Q", "answer": "A", **row}])
        cli("run", "--model", model, "--data", "data/chat.jsonl", "--out", "out", cwd=tmp_path, env=hub.env)
        examples = tokloom.load(tmp_path / "out", data=tmp_path / "data")
        return examples.decode(examples[0].input_ids[:1]), [len(one.array()) for one in examples[0].images]

    write_photo(tmp_path / "data/a.png", 0, (224, 224))
    publish("b", "old", 56)
    assert made({}) == ("old", [])
    publish("c", "new", 112)
    assert made({"image": "a.png"}) == ("old", [16])
    assert made({"image": "a.png"}, f"some/model@{hub.commit}") == ("new", [64])


TEXTS = [
    *AWKWARD,
    "I'M SURE it'S 1234567 or 3.14159;\n\n\nfoo(bar).\n  (baz)/\n/x  \n  ",
    "camelCaseWords HTTPServer's\r\n\tdon'T 2024-01-02\n \n",
]


@pytest.mark.parametrize("encoding", ["cl100k_base", "o200k_base", "o200k_harmony"])
@pytest.mark.slow
def test_an_encoding_splits_text_by_tiktokens_own_pattern(hub, tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    pattern = getattr(openai_public, encoding)()["pat_str"]
    # Merges that run across any boundary, so that a wrong split shows in the ids.
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    short = [text[at : at + 2] for text in TEXTS for at in range(len(text))]
    made.train_from_iterator(short, trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in made.get_vocab().items()}
    reference = tiktoken.Encoding(encoding, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    wanted = [reference.encode_ordinary(text) for text in TEXTS]

    split = pre_tokenizers.Split(Regex(pattern.replace("{1,3}+", "{1,3}")), "isolated")
    made.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    made.add_special_tokens(["<|endoftext|>"])
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    hub.files = {
        "tokenizer.json": made.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }
    write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    flags = "--tokenizer", f"tiktoken:{encoding}", "--output-format", "bin", "--no-append-eos"
    cli("tokenise", "texts.jsonl", "out", *flags, cwd=tmp_path, env=hub.env)
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == [id for ids in wanted for id in ids]
    assert AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")(TEXTS).input_ids == wanted
    said = cli("verify", "out", "--against-source", cwd=tmp_path, env=hub.env).stdout
    assert f"{len(TEXTS)} texts equal" in said
