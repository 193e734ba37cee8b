import base64
import csv
import io
import json
import re
import runpy
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import tokloom
from tests.objectives.support import labelled, pairs, prompts, triplets
from tests.report.conftest import HOSTILE, write_mixed, write_texts
from tests.runs import GPT2, ROOT, SMOLLM2, build, read_jsonl, tree, write_jsonl, write_photo
from tokloom.dataset.rows import Rows
from tokloom.project.templates import PLOTS


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    write_photo(root / "data" / "<i>&.png", 0)
    rows = [{"image": "<i>&.png", "text": HOSTILE}, {"image": "<script>.png", "text": "w" * 900}]
    write_jsonl(root / "data" / "<b>.jsonl", rows)
    options = {"tokenise": {"tokenizer": SMOLLM2, "prefix": "</style><hr>"}, "sample__max_rejected": 1}
    build(root / "out", data=root / "data", source="<b>.jsonl", **options)
    return root / "out"


def text_of(folder, element):
    """The words from an element's start to that of the next one with an id."""
    page = (folder / "report.html").read_text().partition(f'id="{element}">')[2]
    return " ".join(re.sub(r"<[^>]*>?", " ", re.split(r' id="', page)[0]).split())


def table(folder, name):
    rows = list(csv.DictReader((folder / "plots" / f"{name}.csv").read_text().splitlines()))
    return [(float(row[PLOTS[name]["x"]]), float(row[PLOTS[name]["y"]])) for row in rows]


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_a_browser_finds_no_error_no_request_and_users_text_as_text(browser, hostile, width, scheme):
    page, events = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(str(what)))
    page.on("request", lambda request: events.append(request.url))
    page.goto(url := (hostile / "report.html").as_uri())
    assert [event for event in events if not event.startswith("data:")] == [url]
    assert page.locator("script, hr, img:not([src^='data:'])").count() == 0
    assert HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e") in page.text_content(".tokens")
    assert page.text_content("h1") == "<b>.jsonl"
    assert "<script>.png" in page.text_content("#rejected")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
    red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 64) == (scheme == "dark")


JOBS = {
    "captions": ("captions", "captions.jsonl", {}),
    "corpus": ("corpus", "texts.jsonl", {}),
    "chat": ("chat", "chats.jsonl", {"text_max_len": 22}),
    "vbpe": ("vbpe", "chats.jsonl", {"image_max_len": 16, "encode__codebook_size": 4, "vbpe__num_merges": 6}),
    "pairs": ("chat", pairs(5), {"objective": "preference"}),
    "labelled": ("chat", labelled(4), {"objective": "preference"}),
    "prompt": ("chat", prompts(4), {"objective": "prompt"}),
    "contrastive": ("chat", triplets(4), {"objective": "contrastive"}),
}
# Each chart's axis titles, and whether all its text is inside its card.
CHARTS = """() => [...document.querySelectorAll(".chart")].filter(one => one.checkVisibility()).map(chart => {
    const card = chart.closest(".card").getBoundingClientRect();
    const boxes = [...chart.querySelectorAll("text")].map(text => text.getBoundingClientRect());
    return [
        [...chart.querySelectorAll(".axis-title")].map(title => title.textContent),
        boxes.every(box => box.left >= card.left && box.right <= card.right && box.bottom <= card.bottom),
    ];
})"""


@pytest.mark.parametrize("job", JOBS)
def test_each_preset_and_objective_has_a_page_that_fits_it(browser, tmp_path, job):
    (preset, source, keys), data = JOBS[job], write_mixed(tmp_path / "data")
    if not isinstance(source, str):
        source, keys = write_jsonl(data / "rows.jsonl", source).name, keys | {"model": SMOLLM2}
    build(tmp_path / "out", preset, data=data, source=source, save_tensors=False, **keys)
    for width in (1280, 390):
        page, errors = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("console", errors.append)
        page.goto((tmp_path / "out/report.html").as_uri())
        assert not errors and page.evaluate("document.documentElement.scrollWidth") == width
        charts = page.evaluate(CHARTS)
        assert charts and all(len(titles) == 2 and all(titles) and fits for titles, fits in charts)
        sections = page.evaluate("[...document.querySelectorAll('section')].map(section => section.id)")
        leading = ["lengths", "filters", "duplicates"] if job == "corpus" else ["examples", "lengths"]
        assert sections[: 2 + len(leading)] == ["attention", "records", *leading]
        assert page.locator("#by-pad").is_visible() == (job != "corpus")
        assert page.locator("#attention").bounding_box()["y"] < page.locator("#kept").bounding_box()["y"]
        assert ("truncated answer" in page.text_content("#attention")) == (job == "chat")
        page.close()


def test_the_figures_are_those_counted_from_the_files(mixed):
    examples, rows = tokloom.load(mixed, "all"), Rows(tokloom.load(mixed, "all"))
    rejected, dropped = read_jsonl(mixed / "sample/rejected.jsonl"), read_jsonl(mixed / "pack/dropped.jsonl")
    ids, cut = (
        np.concatenate([np.load(path) for path in mixed.glob(f"tokenise/*.{name}.npy")])
        for name in ("ids", "cut")
    )
    tokens = sum(len(example.input_ids) for example in examples)
    assert rejected and dropped and cut.any()
    assert text_of(mixed, "kept") == f"{len(examples) + len(dropped)} records kept of {23 + 12 + 4}"
    assert text_of(mixed, "text-tokens").startswith(f"{len(ids):,} ")
    assert text_of(mixed, "images").startswith("6 ")
    assert text_of(mixed, "row-tokens").startswith(f"{tokens:,} ")
    assert text_of(mixed, "rows").startswith(f"{len(rows)} ")
    assert text_of(mixed, "padding-share").startswith(f"{1 - tokens / 84 / len(rows):.1%} ")
    assert f"{cut.sum()} tokens from {np.count_nonzero(cut)} records" in text_of(mixed, "truncated")
    assert f"{len(dropped)} examples" in text_of(mixed, "overflow")
    assert f"{len(dropped)} longer than pack.max_len first: {dropped[0]['file']}:" in text_of(
        mixed, "dropped"
    )
    for source, read, duplicates in (
        ("captions.jsonl", 23, 1),
        ("texts.jsonl", 12, 0),
        ("chats.jsonl", 4, 0),
    ):
        splits = Counter(example.split for example in examples if example.origin.source == source)
        counts = {"read": read, "train": splits["train"], "val": splits["val"]}
        for fate, lines in (("dropped", dropped), ("rejected", rejected)):
            counts[fate] = sum(line["source"] == source for line in lines)
        said = [f"{count} {fate}" for fate, count in (counts | {"duplicates": duplicates}).items() if count]
        assert " ".join([source, *said]) in text_of(mixed, "records")
    figures = json.loads((mixed / "metrics.json").read_text())
    assert figures["text"] == {"tokens": len(ids), "truncated": np.count_nonzero(cut)}
    assert (figures["pack"]["rows"], figures["pack"]["dropped"]) == (len(rows), len(dropped))


def test_each_strategy_has_the_rows_and_padding_of_a_brute_force(mixed):
    examples = tokloom.load(mixed, "train")
    lengths, greedy = [len(example.input_ids) for example in examples], [[0, 0]]
    for length, example in zip(lengths, examples, strict=True):
        if greedy[-1][0] + length > 84 or greedy[-1][1] + len(example.images) > 2:
            greedy.append([0, 0])
        greedy[-1] = [greedy[-1][0] + length, greedy[-1][1] + len(example.images)]
    batches = [lengths[at : at + 2] for at in range(0, len(lengths), 2)]
    for strategy, rows, positions in [
        ("pad", len(lengths), sum(max(batch) * len(batch) for batch in batches)),
        ("fixed", len(lengths), 84 * len(lengths)),
        ("greedy", len(greedy), 84 * len(greedy)),
        ("best", len(Rows(examples)), 84 * len(Rows(examples))),
    ]:
        assert f"{1 - sum(lengths) / positions:.1%} padding {rows} rows" in text_of(mixed, f"by-{strategy}")

    pixels = np.array(Image.open(mixed / "plots/padding/fixed.png"))[46:]
    grey, blue, orange = (
        (pixels == colour).all(axis=2).sum() for colour in ((218, 221, 227), (52, 112, 214), (240, 160, 48))
    )
    pictured = sum(image.stop - image.start for example in examples[:16] for image in example.images)
    shares = np.array([orange, blue + orange]) / (grey + blue + orange)
    assert shares == pytest.approx(np.array([pictured, sum(lengths[:16])]) / (16 * 84), abs=0.005)


def test_the_plots_count_every_example_and_row(mixed, coded):
    dataset = tokloom.load(mixed, "all")
    dropped = [int(line["reason"].split()[-2]) for line in read_jsonl(mixed / "pack/dropped.jsonl")]
    lengths = [len(example.input_ids) for example in dataset] + dropped
    fills = [100 * len(row.input_ids) / 84 for row in Rows(dataset)]
    for name, values in (("lengths", lengths), ("fill", fills)):
        starts, counts = zip(*table(mixed, name), strict=True)
        assert list(counts) == np.histogram(values, [*starts, np.inf])[0].tolist()
        assert sum(counts) == len(values)
    merged = np.mean([image.stop - image.start - 2 for own in tokloom.load(coded) for image in own.images])
    assert (table(coded, "merges")[0], table(coded, "merges")[-1]) == ((0, 16), (6, merged))


def test_an_example_is_its_own_picture_beside_its_own_tokens(coded):
    for number, example in enumerate(tokloom.load(coded)):
        card = (
            (coded / "report.html").read_text().partition(f'id="example-{number}"')[2].split("</article")[0]
        )
        shown = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]*)', card)[1])))
        assert np.abs(np.array(shown, float) - example.images[0].picture()).mean() < 16
        assert re.search(r'<path d="M\d', card)
        supervised = "".join(re.findall(r'<span class="supervised"[^>]*>([^<]*)', card))
        assert (
            supervised
            == f" Noise. {number}&lt;end_of_utterance&gt; Quite sure. {number}&lt;end_of_utterance&gt;"
        )


def test_the_report_is_the_same_in_any_folder_and_names_none(tmp_path):
    trees = []
    for name, memory in (("one", 4), ("other", 3)):
        data = write_mixed(tmp_path / name / "data")
        options = {"tokenise__tokenizer": SMOLLM2, "runtime__max_memory_gb": memory, "save_tensors": False}
        build(tmp_path / name / "out", data=data, source="captions.jsonl", encode__lazy=True, **options)
        trees.append(
            {own: sha for own, sha in tree(data.with_name("out")).items() if own[:3] in ("rep", "plo")}
        )
    assert trees[0] == trees[1] and len(trees[0]) == 12
    page = (tmp_path / "one/out/report.html").read_text()
    assert tmp_path.name not in page and "data:image/jpeg" in page


def test_warnings_name_the_parameter(tmp_path, mixed, coded):
    assert 'id="warnings"' not in (coded / "report.html").read_text()
    assert "pack.max_len : raise it" in text_of(mixed, "warnings")

    write_jsonl(
        tmp_path / "data/texts.jsonl", [{"text": text} for text in ("snow", "☃ ☃ snow", "word " * 99)]
    )
    tokenizers = pytest.importorskip("tokenizers")
    tiny = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "snow": 1, "word": 2}, unk_token="?"))
    tiny.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=tiny, unk_token="?").save_pretrained(tmp_path / "tiny")
    options = {"tokenise__tokenizer": tmp_path / "tiny", "text_max_len": 9, "pack__append_eos": False}
    build(tmp_path / "out", data=tmp_path / "data", **options)
    said = text_of(tmp_path / "out", "warnings")
    assert "90 of 103 (87%) text tokens were cut off, in 1 record. text_max_len" in said
    assert "2 of 13 (15%) text tokens are the unknown token. tokenise.tokenizer" in said
    assert "1 of 3 (33%) examples have nothing supervised. pack.append_eos" in said
    assert sum((example.labels == -100).all() for example in tokloom.load(tmp_path / "out")) == 1
    assert tmp_path.name not in (tmp_path / "out/report.html").read_text()


def test_a_result_without_a_tokenizer_definition_has_a_page(tmp_path, monkeypatch, run_command):
    (tmp_path / "own_bytes.py").write_text("def encode(text):\n    return list(text.encode())\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_texts(tmp_path / "data/corpus.jsonl")
    options = {"data": tmp_path / "data", "export__formats": [], "pack__append_eos": False}
    options["tokenise"] = {"tokenizer": "own_bytes:encode", "trust_remote_code": True}
    build(tmp_path / "out", "corpus", **options)
    assert f"&lt;{ord('n')}&gt;" in (tmp_path / "out/report.html").read_text()
    assert "--trust-remote-code" in run_command("verify", tmp_path / "out", "--against-source", status=2)
    assert "40 texts equal" in run_command(
        "verify", tmp_path / "out", "--against-source", "--trust-remote-code"
    )


def test_features_have_a_note_in_place_of_a_picture(tmp_path, run_command):
    pytest.importorskip("torch")
    from tests import tiny_models

    encode = {"encoder": "features", "model": str(tiny_models.vit(tmp_path / "vit"))}
    options = {"encode": encode, "tokenise__tokenizer": SMOLLM2, "image_max_len": None, "sample_size": 3}
    build(tmp_path / "out", data=write_mixed(tmp_path / "data"), source="chats.jsonl", **options)
    page = (tmp_path / "out/report.html").read_text()
    assert "show no picture" in page and "<img" not in page and tmp_path.name not in page
    assert "no official pixels" in run_command("verify", tmp_path / "out", "--against-source")


def test_the_page_stays_small_and_says_what_the_mix_did(tmp_path, run_command):
    names = [write_texts(tmp_path / "data" / f"{n}.jsonl", 2).name for n in range(30)]
    names += [write_jsonl(tmp_path / "data/long.jsonl", [{"text": "many words " * 100_000}]).name]
    names += [write_texts(tmp_path / "data/many.jsonl", 12_000).name]
    options = {"tokenise__tokenizer": GPT2, "export__formats": [], "pack__mix": [0.01] * 30 + [0.6, 0.1]}
    build(out := tmp_path / "out", "corpus", data=tmp_path / "data", source=names, **options)
    assert (out / "report.html").stat().st_size < 500_000
    assert "12 other sources 23 read" in text_of(out, "records")
    assert "A seeded sample of 10,000" in text_of(out, "padding")
    pieces = np.load(out / "pack/00000.pieces.npy")
    uses = np.count_nonzero((pieces[:, 0] < 2) & (pieces[:, 1] == 0))
    assert re.search(rf"left out 0\.jsonl \S+% {uses // 2}\.?\d* {uses - 2} 0 ", text_of(out, "mix"))
    assert "whole" in run_command("verify", out)


def test_the_tour_prints_shapes_and_saves_pictures(tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("skimage")
    runpy.run_path(str(ROOT / "examples/tour.py"))["tour"](tmp_path)
    said = capsys.readouterr().out
    for shape in (
        "input_ids (8, 104)",
        "greedy (4, 100)",
        "best (3, 100)",
        "input_ids (8, 512)",
        "pixel_values",
    ):
        assert shape in said
    assert [Image.open(path).format for path in tmp_path.glob("*.png")] == ["PNG"] * 5
