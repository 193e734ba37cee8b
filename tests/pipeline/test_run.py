import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

import tokloom
from tests.runs import SMOLVLM, build, cli, command, read_jsonl, tree, write_jsonl, write_photo

TOP = {"config.json", "text_input_ids.npy", "img_tokens.npy", "manifest.json"}


@pytest.mark.parametrize("where", ["demo", "flickr8k"])
def test_the_dense_arrays_are_the_official_ids_and_patches_row_by_row(tmp_path, request, demo, where):
    if where == "demo":
        data, images, source = demo, demo, "captions.jsonl"
    else:
        data = request.getfixturevalue("data") / "flickr8k"
        images, source = data / "Images", "train.jsonl"
    build(tmp_path / "out", data=data, source=source, tokenise__prefix="Query: ")
    listed = read_jsonl(data / source)
    rows = [listed[example.origin.line - 1] for example in tokloom.load(tmp_path / "out")]
    arrays = {path.stem: np.load(path) for path in tmp_path.glob("out/export/tensors/*.npy")}
    assert (arrays["text_input_ids"].shape, arrays["img_tokens"].shape) == ((50, 128), (50, 256, 1176))

    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM, truncation_side="right", padding_side="right")
    text = tokenizer(
        ["Query: " + row["text"] for row in rows], max_length=128, truncation=True, padding="max_length"
    )
    assert arrays["text_input_ids"].tolist() == text.input_ids
    assert arrays["text_attention_mask"].tolist() == text.attention_mask
    processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 196 * 256})
    for at, row in enumerate(rows):
        wanted = processor(Image.open(images / row["image"]), return_tensors="np")
        length = arrays["img_lengths"][at]
        assert np.array_equal(arrays["img_tokens"][at, :length], wanted.pixel_values)
        assert not arrays["img_tokens"][at, length:].any()
        assert arrays["img_grids"][at].tolist() == wanted.image_grid_thw[0].tolist()

    manifest = json.loads((tmp_path / "out/export/tensors/manifest.json").read_text())
    assert manifest["files"]["img_tokens.npy"]["shape"] == [50, 256, 1176]
    assert manifest["meta"]["vocabulary"]["size"] == len(tokenizer) + 3
    assert (
        manifest["meta"]["first_records"][0]["tokens"]
        == tokenizer.tokenize("Query: " + rows[0]["text"])[:128]
    )


def test_flags_beat_the_config_file_and_the_written_config_repeats_the_run(tmp_path):
    (tmp_path / "mine.yaml").write_text("sample_size: 9\nseed: 3\ntext_max_len: 99\n")
    flags = "--sample-size", 4, "--text-max-length", 16, "--image-max-length", 64, "--batch-size", 3
    said = cli("run", "--config", "mine.yaml", *flags, "-S", "pack.strategy=pad", cwd=tmp_path).stdout
    (first,) = tmp_path.glob("intermediate/tokens_????????-??????")
    assert {path.name for path in first.iterdir()} >= TOP
    assert np.load(first / "text_input_ids.npy").shape == (4, 16)
    assert np.load(first / "img_tokens.npy").shape == (4, 64, 1176)
    assert json.loads((first / "config.json").read_text())["seed"] == 3
    assert "66 of 70 records not sampled (sample_size: 4)" in "\n".join(said.splitlines()[-4:])
    cli("run", "--config", first / "config.json", "--out", "again", cwd=tmp_path)
    assert tree(tmp_path / "again") == tree(first)


def test_runs_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    from tokloom.pipeline.all_stages import new_folder

    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: new_folder(), range(8)))) == 8


def test_without_tensors_and_without_a_folder_it_only_prints(tmp_path):
    said = cli("run", "--no-save-tensors", "--sample-size", 3, cwd=tmp_path).stdout
    assert "kept 3 of 70" in said
    assert not list(tmp_path.iterdir())


def test_shapes_lengths_and_the_frozen_check_are_printed_whether_or_not_tensors_are_saved(tmp_path):
    flags = "run", "--sample-size", 10, "--text-max-length", 64
    printed, saved = (
        cli(*flags, *more, cwd=tmp_path).stdout for more in (["--no-save-tensors"], ["--out", "out"])
    )
    block = printed[printed.index("export:") : printed.index("not saved")]
    assert block in saved
    text, image = (
        np.load(tmp_path / "out/text_attention_mask.npy").sum(1),
        np.load(tmp_path / "out/img_lengths.npy"),
    )
    lengths = f"text {text[:5].tolist()}, image {image[:5].tolist()}"
    assert all(words in block for words in ("(10, 64)", "(10, 256, 1176)", lengths, "encoders are frozen"))


def test_text_and_patches_import_neither_torch_nor_transformers(tmp_path):
    script = (
        "import sys; from tokloom.cli.main import main; main(['run', '--out', 'out']); print(*sys.modules)"
    )
    modules = command(sys.executable, "-c", script, cwd=tmp_path).stdout.splitlines()[-1].split()
    assert "tokloom.pipeline.encode" in modules
    assert not {"torch", "transformers", "numba", "pandas"} & set(modules)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    write_photo(folder / "data/a.png", 0)
    write_jsonl(folder / "data/captions.jsonl", [{"image": "a.png", "text": "noise"}])
    (folder / "data/empty.jsonl").touch()
    cli("run", "--data", "data", "--source", "captions.jsonl", "--out", "out", cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("source=caption.jsonl", "caption.jsonl"),
        ("source=empty.jsonl", "empty.jsonl"),
        ("data=nowhere", "data: nowhere"),
        ("tokenise.tokenizer=models/nothing", "tokenise.tokenizer"),
        ("text_max_len=-1", "text_max_len"),
        ("txt_max_len=1", "did you mean text_max_len?"),
        ("export.max_dense_gb=1e-4", "save_tensors: false"),
    ],
)
def test_a_mistake_ends_in_one_message_and_leaves_the_earlier_result(earlier, change, words):
    before = tree(earlier / "out")
    settings = "--preset", "captions", "-S", "data=data", "-S", "source=captions.jsonl", "-S", change
    (message,) = cli("run", *settings, "--out", "out", cwd=earlier, status=2).stderr.splitlines()
    assert words in message
    assert tree(earlier / "out") == before


def test_a_users_own_files_in_the_folder_are_never_replaced(tmp_path, demo):
    (tmp_path / "out/export").mkdir(parents=True)
    (tmp_path / "out/export/mine.txt").write_text("mine")
    with pytest.raises(tokloom.UserError, match="tokloom did not write this"):
        build(tmp_path / "out", data=demo, source="captions.jsonl")
    assert (tmp_path / "out/export/mine.txt").read_text() == "mine"


def test_check_shows_the_format_the_problems_and_the_length_that_keeps_99_percent(tmp_path):
    texts = ["word" + " word" * length for length in range(200)]
    texts[0] = "\x1b[31m red"
    path = write_jsonl(tmp_path / "set/notes.jsonl", [{"Content": text} for text in texts])
    path.write_text(path.read_text() + "{broken\n")
    said = cli("check", path, cwd=tmp_path).stdout
    lengths = sorted(map(len, AutoTokenizer.from_pretrained(SMOLVLM)(texts).input_ids))
    for words in (
        "jsonl",
        "Content",
        "201 records, of which 1 bad",
        "notes.jsonl:201",
        f"text_max_len: {lengths[197]} ",
    ):
        assert words in said
    assert "\x1b" not in said
    assert [path.name for path in tmp_path.iterdir()] == ["set"]
