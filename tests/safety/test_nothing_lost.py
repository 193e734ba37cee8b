"""Nothing is dropped or garbled unless the user asks for it, and the advice of each refusal works."""

import io
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import tokloom
from tests.runs import GPT2, read_jsonl, write_jsonl, write_photo
from tests.safety.support import call, job, put, stored_texts, tokenise
from tests.sources.messages import said
from tests.sources.saving import parquet
from tests.training.support import chat
from tokloom.core.errors import RecordError
from tokloom.files.images import check_image, open_image

pytestmark = pytest.mark.usefixtures("no_report")

CHATS = [chat(f"Question {at}?", f"Answer {at}.") for at in range(40)]
ROWS = Path("data/rows.jsonl")


def test_an_example_that_fits_no_row_stops_and_names_the_row_that_fits_all(llama):
    write_jsonl(ROWS, [*CHATS, chat("Q", "x" * 200)])
    refusal = job(llama, "pack.max_len=64", status=2).stderr
    assert "rows.jsonl:41" in refusal and "pack.overflow: drop" in refusal and not Path("out").exists()
    fitting = int(re.search(r"set pack.max_len: (\d+)", refusal)[1])
    job(llama, f"pack.max_len={fitting - 1}", status=2)
    job(llama, f"pack.max_len={fitting}")
    assert len(tokloom.load("out")) == 41
    job(llama, "pack.max_len=64", "pack.overflow=drop")
    assert len(tokloom.load("out")) == 40


@pytest.mark.parametrize(
    ("row", "is_offered"),
    [
        ({"prompt": "Q", "answer": "x" * 99}, True),
        ({"prompt": "x" * 99, "answer": "A"}, False),
        ({"prompt": "x" * 99}, False),
        ({"prompt": "x" * 99, "chosen": "A", "rejected": "B"}, False),
        ({"prompt": "Q", "chosen": "A" * 99, "rejected": "B"}, True),
    ],
)
def test_truncation_is_offered_only_where_it_leaves_something_to_learn(llama, row, is_offered):
    write_jsonl(ROWS, [row])
    assert ("set text_max_len: 64" in job(llama, "pack.max_len=64", status=2).stderr) == is_offered
    job(llama, "pack.max_len=64", "text_max_len=64", status=0 if is_offered else 2)


@pytest.mark.parametrize("names", ["ABCD", ["option_a", "option_b"], ["choice1", "choice2"]])
def test_a_questions_choices_are_needed_however_short(llama, names):
    write_jsonl(ROWS, [{"question": "Which is a fibre?", **dict.fromkeys(names, "Wool"), "answer": "A"}])
    assert f"{names[0]} is not used" in job(llama, status=2).stderr


@pytest.mark.parametrize("changes", [("pack.max_len=8", "pack.overflow=drop"), ("filter.min_chars=999",)])
def test_an_empty_result_stops(llama, changes):
    write_jsonl(ROWS, CHATS)
    assert re.search(r"no (example|record) is left", job(llama, *changes, status=2).stderr)


@pytest.mark.parametrize("key", ["mix", "repeat"])
def test_a_source_with_a_share_and_no_tokens_stops(llama, key):
    write_jsonl(Path("data/a.jsonl"), [{"text": "A long document."}])
    write_jsonl(Path("data/b.jsonl"), [{"text": "Tiny"}])
    changes = "source=[a.jsonl, b.jsonl]", "filter.min_chars=9"
    assert "b.jsonl has a share" in job(llama, *changes, f"pack.{key}=[1, 1]", status=2).stderr
    job(llama, *changes, f"pack.{key}=[1, 0]")


def test_a_wholly_empty_text_column_stops_and_names_the_one_with_prose(llama):
    write_jsonl(ROWS, [{"text": "", "prose": "The real words are here."}] * 2)
    assert "source.fields.text; the others are prose" in job(llama, status=2).stderr
    assert "--text-field; the others are prose" in tokenise(llama, "data", "tokens", status=2).stderr


def test_empty_rows_of_a_table_are_no_documents(llama):
    put("data/a.csv", b"id,text\n1,One\n,\n2,\n,\n3,Three\n")
    rows = [{"id": 1, "text": "One"}, {"id": None, "text": None}, {"id": 2, "text": None}]
    put("tables/a.parquet", parquet([*rows, {"id": 3, "text": "Three"}]))
    for data in ("data", "tables"):
        job(llama, data=data)
        assert stored_texts() == ["One", "Three"]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [said("narrator", "Once."), *CHATS[0]["messages"]]}, "narrator"),
        (chat([{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "A"), "audio"),
    ],
)
def test_one_sound_record_that_cannot_be_read_stops_whatever_max_rejected_is(llama, record, named):
    write_jsonl(ROWS, [*CHATS * 4, record])
    refusal = job(llama, "sample.max_rejected=1", status=2).stderr
    assert named in refusal and "rows.jsonl:161" in refusal and "sample.unsupported: drop" in refusal
    job(llama, "sample.unsupported=drop", "sample.max_rejected=0")
    assert [row["line"] for row in read_jsonl(Path("out/sample/rejected.jsonl"))] == [161]


def test_unused_prose_stops_supervised_data_and_is_listed_for_documents(llama):
    rows = [{"question": "What is 2 + 2?", "answer": "4", "working": "Add two and two together."}]
    write_jsonl(ROWS, rows)
    assert "working is not used" in job(llama, status=2).stderr
    for change in (
        "source.ignore=[working]",
        "source.keep=[working]",
        "source.fields.answer=[working, answer]",
    ):
        job(llama, change)
    assert stored_texts()[0].endswith("Add two and two together.\n4")
    write_jsonl(ROWS, [{"text": "A loom.", "working": "Add two and two together."}])
    assert "working is not used" in job(llama).stdout


@pytest.mark.parametrize("role", ["system", "tools", "reasoning", "split", "group", "image", "conversation"])
def test_a_name_in_fields_that_no_row_has_stops(llama, role):
    write_jsonl(ROWS, CHATS)
    assert "typo" in job(llama, f"source.fields.{role}=typo", status=2).stderr


def test_a_name_in_fields_that_only_a_late_row_has_is_used(llama):
    write_jsonl(ROWS, [*CHATS * 10, chat("Q", "A", rules="Be brief.")])
    job(llama, "source.fields.system=rules")
    assert stored_texts()[-1].startswith("System: Be brief.")


FILES = {
    "book/one.md": "# One",
    "book/two.rst": "Two\n===",
    "license.txt": "Anyone may.",
    "notes.txt": "Some notes.",
    "notes.md": "The same stem.",
    "2301.00001.txt": "A paper.",
    "2301.00002.txt": "Another paper.",
    "2302.00001.txt": "A later paper.",
    "zeal.md": "After those.",
    "src/half_test.go": "package half",
    "test/main.py": "print(1)",
}


@pytest.mark.parametrize("packed", [False, True])
def test_markup_code_and_licences_are_documents_and_the_rest_is_listed(llama, packed):
    contents = {name: text.encode() for name, text in FILES.items()} | {"blob.bin": bytes(range(9)) * 9}
    for name, content in contents.items():
        put(f"{'loose' if packed else 'data'}/{name}", content)
    if packed:
        with tarfile.open(put("data/texts.tar"), "w") as tar:
            for name in contents:
                tar.add(f"loose/{name}", name)
    assert "skipped 1 file" in job(llama).stdout
    assert sorted(stored_texts("train")) == sorted(FILES.values())
    assert "skipped 1 file" in tokenise(llama, "data", "tokens").stdout
    for listing in ("out/sample/skipped.jsonl", "tokens/skipped.jsonl"):
        (skipped,) = read_jsonl(Path(listing))
        assert skipped["file"].endswith("blob.bin") and skipped["reason"]


@pytest.mark.parametrize("early", [1, 70_000])
@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("a.csv", "id,text\n", "1,{}\n"), ("a.jsonl", "\n", '{{"text": "{}"}}\n'), ("a.txt", "\n", "{}\n")],
)
def test_text_that_is_not_utf_8_stops_at_its_line(llama, name, head, row, early):
    content = head + row.format("Plain words here") * early + row.format("Žluťoučký kůň")
    put(f"data/{name}", content.encode("cp1250"))
    refusal = tokenise(llama, "data", "out", status=2).stderr
    assert f"{name}:{early + 2}: not UTF-8" in refusal and "--encoding" in refusal
    tokenise(llama, "data", "out", "--encoding", "cp1250")
    assert "Žluťoučký kůň".encode() in bytes(tokloom.load("out")[-1].input_ids[:-1].tolist())


def jpeg(**options):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8))
    photo.save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}])
@pytest.mark.parametrize("damage", ["cut out", "zeros", "early end"])
def test_a_jpeg_that_is_damaged_before_its_end_marker_is_rejected(options, damage):
    whole = jpeg(**options)
    assert check_image(whole) == check_image(whole + b"trailing bytes") == (128, 128)
    for padding in (b"\1\2\3", bytes(12), bytes(5000)):
        assert check_image(whole[:-2] + padding + whole[-2:]) == (128, 128)
    start, stop = len(whole) // 3, len(whole) - 500
    middle = {"cut out": b"", "zeros": bytes(stop - start), "early end": b"\xff\xd9" + whole[start:stop]}
    with pytest.raises(RecordError, match=r"damaged|truncated"):
        check_image(whole[:start] + middle[damage] + whole[stop:])


@pytest.mark.parametrize(("ink", "ground"), [("white", 128), ("black", 255), ("red", 255)])
def test_a_logo_on_transparency_stays_visible(ink, ground):
    logo = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(logo).ellipse((8, 8, 24, 24), ink)
    logo.save(buffer := io.BytesIO(), "PNG")
    opened = open_image(buffer.getvalue())
    assert (
        opened.getpixel((0, 0)) == (ground,) * 3 and opened.getpixel((16, 16)) == logo.getpixel((16, 16))[:3]
    )


@pytest.mark.parametrize("form", ["bin", "llmc", "megatron"])
def test_bare_ids_refuse_a_loss_mask_and_pixels(llama, form):
    write_jsonl(ROWS, CHATS)
    export = f"export.formats=[{form}]"
    assert "tokenise.train_on: all" in job(llama, export, status=2).stderr
    job(llama, export, "tokenise.train_on=all")
    write_photo(Path("data/a.png"), 0)
    write_jsonl(ROWS, [{"image": "a.png", "caption": "Noise"}])
    assert "holds no pixels" in job(None, export, f"tokenise.tokenizer={GPT2}", status=2).stderr
    job(None, export, f"tokenise.tokenizer={GPT2}", "source.images=false")


@pytest.mark.parametrize(("form", "reader"), [("bin", "nanoGPT"), ("llmc", "llm.c")])
def test_a_bin_file_prints_its_type(llama, qwen_files, form, reader):
    write_jsonl(ROWS, [{"text": "A loom."}])
    for model, wanted in ((llama, "ids as uint16\n"), (qwen_files, f"stock {reader} reads only uint16")):
        assert wanted in job(model, f"export.formats=[{form}]").stdout
        assert wanted in call("tokenise", "data", "tokens", "--model", model, "--output-format", form).stdout
