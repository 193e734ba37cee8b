"""No text, prompt, beginning, positive, photo or group is both trained on and held out."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import tokloom
from tests.runs import read_jsonl, write_jsonl, write_photo
from tests.safety.support import call, job, put, run, stored_texts, tokenise
from tests.sources.saving import tar
from tests.training.support import chat

pytestmark = pytest.mark.usefixtures("no_report")

SHARES = "sample.val_share=0.2", "sample.test_share=0.1"
ROWS = Path("data/rows.jsonl")
SYSTEM = "You are a careful assistant, and you always answer briefly."


def family(layout, number, rng):
    """Records that belong together in one of the ways that the layout has, and with no others."""
    asked, size = f"What is special about the number {number}?", rng.randint(1, 4)
    own = [f"Thought {at} on {number}" for at in range(size)]
    way = rng.choice(["text", "photo", "group", "beginning"])
    if way == "photo":
        # One photo under several names.
        names = [write_photo(Path(f"data/{number}_{at}.png"), number, (8, 8)).name for at in range(size)]
        asks, extras = [f"<image>{text}?" for text in own], [{"image": name} for name in names]
    elif way == "group":
        asks, extras = [f"{text}?" for text in own], [{"author": f"a{number}"}] * size
    else:
        asks, extras = [asked] * size, [{}] * size
    turns = [text for thought in own for text in (thought, "And then?")]
    hello = ["Hi", "Hello!"] * rng.randint(0, 1)
    for at, (ask, answer, extra) in enumerate(zip(asks, own, extras, strict=True)):
        before = [*hello, ask, *turns[: 2 * at * (way == "beginning")]]
        talk = chat(*before)["messages"]
        if layout == "documents":
            row = {"text": ask.removeprefix("<image>")}
        elif layout == "conversations":
            row = chat(*before, answer, system=SYSTEM)
        elif layout == "pairs":
            row = {"prompt": talk, "chosen": answer, "rejected": "No idea."}
        elif layout == "labelled":
            row = {"prompt": talk, "completion": answer, "label": at % 2 == 0}
        elif layout == "prompts":
            row = {"prompt": talk}
        else:
            anchor, positive = (asked, answer) if way == "beginning" else (answer, ask)
            row = {"query": anchor, "positive": extra.get("image", positive), "negative": "Unrelated words"}
            extra = {} if way == "photo" else extra
        yield row | {"author": None} | extra


def splits_of(tokenizer, rows, objective):
    write_jsonl(ROWS, rows)
    keys = "source=rows.jsonl", "source.fields.group=author", "image_max_len=4", f"objective={objective}"
    job(None, f"tokenise.tokenizer={tokenizer}", *keys, *SHARES)
    splits = [example.split for example in tokloom.load("out", "all")]
    assert len(splits) == len(rows)
    return splits


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("layout", "objective"),
    [
        ("documents", "next_token"),
        ("conversations", "next_token"),
        ("pairs", "preference"),
        ("labelled", "preference"),
        ("prompts", "prompt"),
        ("triplets", "contrastive"),
    ],
)
def test_no_group_is_in_two_splits_and_new_records_move_none_into_train(
    byte_tokenizer, layout, objective, seed
):
    rng = random.Random(seed)
    records = [(number, row) for number in range(120) for row in family(layout, number, rng)]
    rng.shuffle(records)
    families, rows = zip(*records, strict=True)
    results = [splits_of(byte_tokenizer, rows[:count], objective) for count in (len(rows) // 2, len(rows))]
    for splits in results:
        found = defaultdict(set)
        for number, split in zip(families, splits, strict=False):
            found[number].add(split)
        assert [number for number in found if len(found[number]) > 1] == []
        assert 0.08 < splits.count("val") / len(splits) < 0.4 and "test" in splits
    assert all(before == "train" or after != "train" for before, after in zip(*results, strict=False))


def test_a_group_that_is_too_large_for_its_share_stays_in_train(llama):
    rows = [chat("Write a poem about looms.", f"Poem {at}") for at in range(50)]
    write_jsonl(ROWS, rows + [chat(f"Question {at}?", "Yes.") for at in range(50)])
    for seed in range(8):
        job(llama, "sample.val_share=0.4", f"sample.split_seed={seed}")
        assert min(example.origin.line for example in tokloom.load("out", "val")) > 50


def test_splits_depend_on_the_split_seed_alone(llama):
    write_jsonl(ROWS, [{"text": f"Text {at}"} for at in range(200)])

    def val(*changes):
        job(llama, "sample.val_share=0.2", *changes)
        return set(stored_texts("val"))

    usual = val()
    assert val("seed=7") == usual > val("seed=8", "sample_size=100")
    assert (other := val("sample.split_seed=7")) != usual
    tokenise(llama, "data", "tokens", "--val-share", 0.2, "--seed", 7)
    assert set(stored_texts("val", "tokens")) == other


def leaking(copies):
    write_jsonl(Path("data/train.jsonl"), [{"text": f"Text {at}"} for at in range(40)])
    write_jsonl(Path("data/test.jsonl"), [{"text": f"Text {at}"} for at in (*range(copies), 99)])


def test_training_records_that_repeat_held_out_ones_are_left_out_and_listed(llama):
    leaking(4)
    assert "test.jsonl (test)" in job(llama).stdout
    assert "test.jsonl (test)" in tokenise(llama, "data", "tokens").stderr
    for out, listing in (("out", "out/sample"), ("tokens", "tokens")):
        assert stored_texts("train", out) == [f"Text {at}" for at in range(4, 40)]
        assert len(tokloom.load(out)) == 36 and len(stored_texts("test", out)) == 5
        listed = read_jsonl(Path(listing, "duplicates.jsonl"))
        assert [(row["file"], row["line"], row["repeats"]["file"]) for row in listed] == [
            ("train.jsonl", line, "test.jsonl") for line in range(1, 5)
        ]


def test_more_than_a_tenth_of_train_stops_and_both_ways_on_work(llama):
    leaking(5)
    assert "sample.allow_leaks" in job(llama, status=2).stderr
    assert "--allow-leaks" in tokenise(llama, "data", "tokens", status=2).stderr
    for change, flags, count in (
        ("sample.allow_leaks=true", ["--allow-leaks"], 40),
        ("sample.max_leaked=1", ["--max-leaked", 1], 35),
    ):
        job(llama, change)
        tokenise(llama, "data", "tokens", *flags)
        assert len(tokloom.load("out")) == len(tokloom.load("tokens")) == count


def test_a_held_out_prompt_or_photo_leaves_train_whatever_the_answer(byte_tokenizer):
    for name in ("a", "copy"):
        write_photo(Path(f"data/{name}.png"), 0, (8, 8))
    rows = [chat(f"Question {at}?", "Yes.") for at in range(30)] + [chat("<image>What?", "A.", image="a.png")]
    held = [chat("Question 3?", "No."), chat("<image>Who?", "B.", image="copy.png")]
    write_jsonl(Path("data/train.jsonl"), rows)
    write_jsonl(Path("data/val.jsonl"), held)
    job(None, f"tokenise.tokenizer={byte_tokenizer}")
    assert [row["line"] for row in read_jsonl(Path("out/sample/duplicates.jsonl"))] == [4, 31]
    assert (len(tokloom.load("out")), len(tokloom.load("out", "val"))) == (29, 2)


@pytest.mark.parametrize("source", [".", "*.jsonl", "auto"])
def test_a_benchmark_is_never_a_source(byte_tokenizer, source):
    write_jsonl(Path("data/web.jsonl"), [{"text": "A loom weaves."}])
    write_jsonl(Path("data/bench.jsonl"), [{"text": "Who invented the flying shuttle?"}, {"text": "Kay"}])
    Path("data/link.jsonl").symlink_to("bench.jsonl")
    changes = "filter.decontaminate=[bench.jsonl]", "sample.val_share=0"
    run(byte_tokenizer, f"source='{source}'", *changes)
    assert stored_texts() == ["A loom weaves."]
    assert "filter.decontaminate too" in run(byte_tokenizer, "source=bench.jsonl", *changes, status=2).stderr


@pytest.mark.parametrize("flags", [(), ("--no-checkpoint",)])
def test_tokenise_obeys_a_split_field_that_starts_late(llama, flags):
    for at in range(12):
        write_jsonl(Path(f"data/{at:02}.jsonl"), [{"text": f"Text {at}"}])
    write_jsonl(Path("data/12.jsonl"), [{"text": "Text 0", "split": "test"}, {"text": "Own", "split": "val"}])
    tokenise(llama, "data", "out", "--output-format", "bin", "--checkpoint-interval", 1, *flags)
    assert stored_texts("train") == [f"Text {at}" for at in range(1, 12)]
    assert (stored_texts("val"), stored_texts("test")) == (["Own"], ["Text 0"])
    tokenise(llama, "data", "out", "--ignore", "split")
    assert len(stored_texts("train")) == 14


@pytest.mark.parametrize("pictured", [False, True])
def test_a_folder_inside_a_tar_holds_its_members_out(byte_tokenizer, pictured):
    members = {}
    for at, folder in enumerate(["set/train", "set/test", "set/train", "set/val"]):
        members[f"{folder}/{at}.txt"] = f"Text {at}".encode()
        if pictured:
            members[f"{folder}/{at}.png"] = write_photo(Path("photo.png"), at).read_bytes()
    put("data/a.tar", tar(members))
    job(None, f"tokenise.tokenizer={byte_tokenizer}")
    tokenise(byte_tokenizer, "data", "tokens")
    for out in ("out", "tokens"):
        found = {example.origin.index: example.split for example in tokloom.load(out, "all")}
        assert found == dict(enumerate(["train", "test", "train", "val"]))


@pytest.mark.parametrize("held", [7, "7", 7.0, "7.0"])
def test_a_group_is_the_same_however_its_number_was_saved(llama, held):
    write_jsonl(Path("data/train.jsonl"), [{"text": f"Text {at}", "author": at} for at in range(20)])
    write_jsonl(Path("data/test.jsonl"), [{"text": "Other", "author": held}])
    job(llama, "source.fields.group=author")
    assert stored_texts("train") == [f"Text {at}" for at in range(20) if at != 7]


@pytest.mark.parametrize("withheld", ["", None])
def test_a_test_prompt_leaves_train_even_if_its_answer_is_withheld(llama, withheld):
    rows = [{"question": f"Is it {at}?", "answer": "Yes."} for at in range(40)]
    write_jsonl(Path("data/train.jsonl"), rows)
    write_jsonl(Path("data/test.jsonl"), [rows[3] | {"answer": withheld}])
    job(llama)
    assert [example.origin.index for example in tokloom.load("out")] == [at for at in range(40) if at != 3]


def test_vbpe_dataset_keeps_a_held_out_photo_out_of_its_training_file(byte_tokenizer):
    rows = [chat("<image>What?", f"Photo {at}.", image=f"{at}.png", split="train") for at in range(12)]
    for at, row in enumerate(rows):
        write_photo(Path("data", row["image"]), at, (8, 8))
    np.save("codebook.npy", np.zeros((2, 8, 8, 3), np.uint8))
    words = ["vbpe", "dataset", "--mode", "sft", "--json_path", ROWS, "--image_path", "data"]
    words += ["--model_path", byte_tokenizer, "--codebook", "codebook.npy", "--image_max_len", 4]
    words += ["--output_dir", "out", "--dataset_name", "set", "--num_workers", 1]
    write_jsonl(ROWS, [*rows, rows[0] | {"split": "test"}])
    call(*words)
    trained = [line["image"] for line in read_jsonl(Path("out/set_base.jsonl"))]
    assert trained == [row["image"] for row in rows[1:]]
    assert [line["image"] for line in read_jsonl(Path("out/set_test_base.jsonl"))] == ["0.png"]
    assert [line["line"] for line in read_jsonl(Path("out/set_duplicates.jsonl"))] == [1]
    write_jsonl(ROWS, [*rows, *(row | {"split": "test"} for row in rows[:2])])
    assert "sample.allow_leaks" in call(*words, status=2).stderr
