import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from PIL import Image

from tests import tiny_models
from tests.vbpe import brute_force
from tokloom.cli.main import main

MARKERS = ["<|begin_of_text|>", "<|end_of_text|>", "<reserved08706>", "<eoss>", "<image>", "<racm3:break>"]
BOS, IMAGE_END, IMAGE_START, FIRST_CODE = 256, 259, 261, 262
GREYS = np.array([0, 100, 200], np.uint8)
SMALL = ("--image_max_len", 16, "--num_workers", 0)


def turns(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


RECORDS = [
    {"id": 0, "image": "00.png", "conversations": turns("<image>\nWhat? ", "Greys.", " And?", "Squares é")},
    {"id": 1, "conversations": turns("No image?", "None.")},
    {"id": 2, "image": "01.png", "conversations": turns("What?\n<image>", "More."), "extra": [1]},
    {"id": 3, "image": ["00.png", "01.png"], "conversations": turns("<image><image>Two?", "Two.")},
]


def vbpe(*words):
    main(["vbpe", *map(str, words)])


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        vbpe(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def greys_of(path):
    return np.asarray(Image.open(path))[::8, ::8]


def save_tokenizer(folder, markers=MARKERS):
    """One id for each byte, then Being-VL's special tokens."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: at for at, char in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": markers[0], "eos_token": markers[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


@pytest.fixture
def dataset(pictures):
    """The flags for RECORDS, with a codebook whose code is a square's grey over 100."""
    Path("model").mkdir()
    np.save("model/codebook.npy", np.broadcast_to(GREYS[:, None, None, None], (3, 8, 8, 3)))
    Path("records.json").write_text(json.dumps(RECORDS))
    paths = ("--json_path", "records.json", "--image-path", pictures, "--model_path", "model")
    return ("dataset", *paths, "--output_dir", "out", "--dataset_name", "set", *SMALL)


def test_images_writes_a_grid_for_each_file_and_the_codebook(pictures):
    shutil.copytree(pictures, "in/val")
    shutil.copy("in/val/00.png", "in/val/copy.png")
    Path("in/val/broken.png").write_bytes(b"no image")
    vbpe("images", "in", "out/codes.npy", "--codebook-size", 3, *SMALL)
    names = Path("out/codes_files.txt").read_text().splitlines()
    assert names == [*(f"val/{at:02d}.png" for at in range(40)), "val/copy.png"]
    greys = np.load("out/codes_codebook.npy")[:, 0, 0, 0]
    assert np.array_equal(greys[np.load("out/codes.npy")], [greys_of(f"in/{name}") for name in names])
    assert [line["file"] for line in lines("out/codes_rejected.jsonl")] == ["val/broken.png"]
    assert len(list(Path("out").iterdir())) == 4


@pytest.mark.parametrize("first", [0, 128256])
def test_train_writes_being_vl_list_from_codes_or_ids(first, capsys):
    grids = np.random.default_rng(0).integers(0, 4, (5, 6, 6))
    np.save("codes.npy", grids + first)
    ranges = ("--init_size", 4, "--vocab_pad", 128256, "--vocab-end", 136448)
    flags = ("--num_merges", 5, "--validate_data", "--save-intermediate")
    vbpe("train", "--data_path", "codes.npy", "--output_path", "m.pkl", *ranges, *flags)
    merges = brute_force.being_train(grids, 5, 4)
    assert pickle.loads(Path("m.pkl").read_bytes()) == list(zip(merges, range(4, 9), strict=True))
    assert f"values {first} to {first + 3}" in capsys.readouterr().out
    last = json.loads(Path("m_stats.json").read_text())["merges"][-1]
    left = sum(len(brute_force.being_encode(grid, merges, 4)) for grid in grids)
    assert (last["id"], last["tokens_left"]) == (136452, left)


@pytest.mark.parametrize(
    ("grids", "flags", "message"),
    [
        (np.zeros((4, 1024), int), (), "its shape is (4, 1024)"),
        (np.zeros((0, 2, 2), int), (), "its shape is (0, 2, 2)"),
        (np.zeros((2, 2, 2), np.float32), (), "grid 0: expected an integer dtype, not float32"),
        (np.array([[[0]], [[1]], [[8192]], [[-1]]]), (), "grid 2: code 8192"),
        (np.array([[[None]]]), (), "cannot be read as a .npy file"),
        (np.zeros((1, 2, 2), int), ("--method", "spatial"), "only merges of the being method"),
        (np.zeros((1, 2, 2), int), ("--vocab_pad", 10, "--vocab_end", 20), "use 8202 or more"),
    ],
)
def test_train_refuses_bad_input_and_writes_nothing(grids, flags, message, capsys):
    np.save("codes.npy", grids)
    assert message in refusal(capsys, "train", "--data_path", "codes.npy", "--output_path", "m.pkl", *flags)
    assert not Path("m.pkl").exists()


@pytest.mark.parametrize(
    ("mode", "markers"), [("pt", MARKERS), ("sft", MARKERS), ("sft", [*MARKERS, "</s>"])]
)
def test_dataset_writes_being_vl_layout(dataset, pictures, mode, markers, capsys):
    tokenizer = save_tokenizer(Path("model"), markers)
    first_code = 256 + len(markers)
    Path("m.pkl").write_bytes(pickle.dumps([((0, 1), 3), ((2, 3), 4)]))
    vbpe(*dataset, "--mode", mode, "--vbpe_path", "m.pkl", "--vocab_end", 1000, "-Ssource.keep=[id, extra]")
    rest = "<reserved08706> And? Squares é</s>" if mode == "sft" else ""
    texts = {0: f"<eoss>What? Greys.</s>{rest}", 2: "<eoss>What? More.</s>"}
    base, merged = [], []
    for at, text in texts.items():
        line = {**RECORDS[at], "token_0": [BOS, IMAGE_START], "token_1": tokenizer.encode(text).ids}
        codes = greys_of(pictures / RECORDS[at]["image"]).astype(int) // 100
        tokens = brute_force.being_encode(codes, [(0, 1), (2, 3)], 3)
        base.append({**line, "token_image": (codes.ravel() + first_code).tolist()})
        ids = [token + first_code if token < 3 else token - 3 + 1000 for token in tokens]
        merged.append({**line, "token_image_new": ids})
    assert (lines("out/set_base.jsonl"), lines("out/set_vbpe.jsonl")) == (base, merged)
    assert "2 written, 2 without exactly one image" in capsys.readouterr().out


def test_a_special_token_in_a_turn_stays_text(dataset):
    tokenizer = save_tokenizer(Path("model"))
    Path("records.json").write_text(json.dumps([{"image": "00.png", "conversations": turns("Q", "<eoss>")}]))
    vbpe(*dataset, "--mode", "pt")
    assert [path.name for path in Path("out").iterdir()] == ["set_base.jsonl"]
    ((end, *text),) = [line["token_1"] for line in lines("out/set_base.jsonl")]
    assert (end, tokenizer.decode(text)) == (IMAGE_END, "Q <eoss></s>")


def test_dataset_names_the_flag_that_is_wrong(dataset, capsys):
    save_tokenizer(Path("model"))
    assert f"use --vocab_pad: {FIRST_CODE}" in refusal(capsys, *dataset, "--mode", "pt", "--vocab_pad", BOS)
    Path("model/codebook.npy").unlink()
    assert "holds no Chameleon VQ-GAN" in refusal(capsys, *dataset, "--mode", "pt")
    assert not list(Path("out").iterdir())


def test_dataset_takes_the_vqgan_beside_the_tokenizer(dataset, pictures):
    import torch
    import transformers

    shutil.rmtree("model")
    save_tokenizer(tiny_models.chameleon(Path("model")))
    vbpe(*dataset, "--mode", "pt", "--image_max_len", 1024, "--batch_size", 1, "--torch_dtype", "float32")
    model = transformers.ChameleonForConditionalGeneration.from_pretrained("model")
    processor = transformers.ChameleonImageProcessorPil.from_pretrained("model")
    pixels = processor(Image.open(pictures / "00.png").convert("RGB"), return_tensors="pt").pixel_values
    with torch.no_grad():
        codes = model.model.vqmodel.encode(pixels).image_tokens
    assert lines("out/set_base.jsonl")[0]["token_image"] == (codes.flatten() + FIRST_CODE).tolist()
