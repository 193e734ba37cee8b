import shutil

import pytest

from tests.runs import GPT2, SMOLLM2, build, write_jsonl, write_photo
from tokloom.cli.main import main

HOSTILE = "<script>console.error('ran')</script><img src=x onerror=alert(1)> \x1b[2J\u202e [red]x[/red] שלום"
WORDS = ["a", "red", "fox", "jumps", "over", "the", "lazy", "dog"]


def sentence(number, words):
    return " ".join([f"n{number}", *(WORDS[(number + at) % 8] for at in range(words))])


def write_mixed(folder):
    """Captions with a missing image, a duplicate, long ones and a hostile one; documents; conversations."""
    for number in range(6):
        write_photo(folder / f"{number}.png", number, (60 + 30 * number, 90))
    captions = [{"image": f"{n % 6}.png", "text": sentence(n, 3 + 4 * n)} for n in range(20)]
    captions += [captions[0], {"image": "<b>gone.png", "text": "lost"}, {"image": "0.png", "text": HOSTILE}]
    write_jsonl(folder / "captions.jsonl", captions)
    write_jsonl(folder / "texts.jsonl", [{"text": sentence(n, 2 + 3 * n)} for n in range(12)])
    turns = [("human", "<image>\nWhat is it?"), ("gpt", "Noise."), ("human", "Sure?"), ("gpt", "Quite sure.")]
    chats = [
        {"image": f"{n}.png", "conversations": [{"from": who, "value": f"{text} {n}"} for who, text in turns]}
        for n in range(4)
    ]
    write_jsonl(folder / "chats.jsonl", chats)
    return folder


def write_texts(path, count=40):
    return write_jsonl(path, [{"text": sentence(n, 1 + 7 * n % 50)} for n in range(count)])


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def run_command(capsys):
    """Runs tokloom in this process, checks its exit status and returns all that it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        try:
            main(list(map(str, words)))
            code = 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, out + err
        return err if status else out

    return run


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Three sources, with every fate that a record can have but `not sampled`, and both tables."""
    root = tmp_path_factory.mktemp("mixed")
    build(
        root / "out",
        data=write_mixed(root / "data"),
        source=["captions.jsonl", "texts.jsonl", "chats.jsonl"],
        sample_size="all",
        text_max_len=64,
        image_max_len=64,
        sample={"dedup": True, "val_share": 0.2},
        tokenise__tokenizer=SMOLLM2,
        pack={"max_len": 84, "max_images": 2, "overflow": "drop"},
        export__formats=["parquet", "arrow"],
    )
    return root / "out"


@pytest.fixture(scope="session")
def streams(tmp_path_factory):
    """Documents, in each export of bare ids."""
    root = tmp_path_factory.mktemp("streams")
    keys = {"sample__val_share": 0.2, "export__formats": ["bin", "llmc", "megatron"]}
    build(root / "out", "corpus", data=write_texts(root / "data/texts.jsonl").parent, **keys)
    return root / "out"


@pytest.fixture(scope="session")
def coded(tmp_path_factory):
    root = tmp_path_factory.mktemp("coded")
    options = {"image_max_len": 16, "encode__codebook_size": 4, "vbpe__num_merges": 6, "sample__val_share": 0}
    build(root / "out", "vbpe", data=write_mixed(root / "data"), source="chats.jsonl", **options)
    return root / "out"


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """The OUT of `tokloom tokenise` in each format, beside its texts.jsonl."""
    root = tmp_path_factory.mktemp("corpora")
    texts = write_texts(root / "texts.jsonl")
    options = f"--tokenizer {GPT2} --val-share 0.2 --max-seq-length 16 --chunk-size 9 --num-workers 1".split()
    for form in ("arrow", "parquet", "bin", "llmc", "megatron"):
        main(["tokenise", str(texts), str(root / form), "--output-format", form, *options])
    return root
