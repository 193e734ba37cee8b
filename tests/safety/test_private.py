"""Only what training needs is stored: no unused value, and nothing about the machine."""

import csv
import json
import random
import socket
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokloom
from tests.objectives.support import labelled, pairs, triplets
from tests.project.conftest import IDENTITY
from tests.runs import SMOLVLM, command, write_jsonl, write_photo
from tests.safety.support import byte_model, call, everything, job, run, tokenise
from tests.training.support import chat

WORD = "zqxjvkw"
LAYOUTS = {
    "documents": lambda count: [{"text": f"Text {at}"} for at in range(count)],
    "captions": lambda count: [{"image": "a.png", "caption": f"Photo {at}"} for at in range(count)],
    "alpaca": lambda count: [{"instruction": f"Say {at}.", "output": str(at)} for at in range(count)],
    "conversations": lambda count: [
        chat(f"<image>Is it {at}?", "Yes.", image="a.png") for at in range(count)
    ],
    "pairs": pairs,
    "labelled": labelled,
    "prompts": lambda count: [{"prompt": f"Say {at}."} for at in range(count)],
    "triplets": triplets,
}


def planted(layout, rng):
    """Rows with the word in unused and ignored columns and turn keys. One is a duplicate, and one is bad."""
    rows = LAYOUTS[layout](30)
    for row in rows:
        unused = {
            "api_key": f"sk-{WORD}{rng.random()}",
            "url": f"https://{WORD}.example",
            "meta": {"id": WORD},
        }
        row |= dict(rng.sample(sorted(unused.items()), rng.randint(1, 3)))
        row["notes"] = f"A private remark about {WORD}, in whole sentences."
        if layout in ("documents", "captions"):
            row["remark"] = row["notes"]
        for turn in row.get("messages", ()):
            turn |= {rng.choice(["trace_id", "notes"]): WORD}
    return [*rows, rows[0], {"api_key": WORD, "notes": WORD}]


def save(rows, suffix):
    write_photo(Path("data/a.png"), 0, (28, 28))
    names, path = list(dict.fromkeys(name for row in rows for name in row)), Path(f"data/rows.{suffix}")
    if suffix == "jsonl":
        write_jsonl(path, rows)
    elif suffix == "parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    else:
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, names)).writeheader()
            for row in rows:
                writer.writerow(
                    {key: one if type(one) is str else json.dumps(one) for key, one in row.items()}
                )
    return path.name


def holding(word, *folders):
    """The files with the word, as text or as the ids of the byte tokenizer."""
    forms = [word.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    files = {name: content for folder in folders for name, content in everything(folder).items()}
    assert len(files) > 5
    return [name for name, one in files.items() if type(one) is bytes and any(form in one for form in forms)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unused_or_ignored_value_is_in_no_file(byte_tokenizer, layout):
    rng = random.Random(layout)
    for suffix in ("jsonl", rng.choice(["parquet", "csv"])):
        source = save(planted(layout, rng), suffix)
        keys = [f"source={source}", "source.ignore=[notes]", "sample.dedup=true", "export.formats=[arrow]"]
        keys += ["objective=prompt"] * (layout == "prompts")
        done = job(None, f"tokenise.tokenizer={byte_tokenizer}", *keys)
        assert holding(WORD, "out", ".work") == [] and WORD not in done.stdout + done.stderr
        assert "api_key" in Path("out/metrics.json").read_text() and "out/report.html" in holding(
            "api_key", "out"
        )


def test_nor_in_being_vls_files_or_the_out_of_tokenise(byte_tokenizer):
    source = save(planted("conversations", random.Random(0)), "jsonl")
    keys = "image_max_len=4", "encode.codebook_size=4", "vbpe.num_merges=2", "sample.val_share=0"
    run(byte_tokenizer, f"source={source}", "source.ignore=[notes]", *keys, preset="vbpe")
    assert "out/export/being_vl/dataset_base.jsonl" in holding("Is it 7?", "out")
    source = save(planted("documents", random.Random(0)), "jsonl")
    tokenise(byte_tokenizer, f"data/{source}", "tokens", "--ignore", "notes")
    assert holding(WORD, "out", "tokens") == []


@pytest.mark.slow
def test_nor_in_a_projects_git_tree_which_also_names_no_folder_of_the_machine(tmp_path):
    source = save(planted("alpaca", random.Random(0)), "jsonl")
    byte_model("project/models/own")
    keys = "--model", "models/own", "--data", f"../data/{source}", "-Ssource.ignore=[notes]"
    env = IDENTITY | {"DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
    for words in (("tokloom", "init", *keys), ("dvc", "repro"), ("git", "add", "--all")):
        command(*words, cwd="project", env=env)
    tracked = {f"project/{name}" for name in command("git", "ls-files", cwd="project").stdout.splitlines()}
    assert "project/intermediate/metrics.json" in tracked.intersection(holding("api_key", "project"))
    assert holding(WORD, "project") == []
    assert [
        name for name in holding(str(tmp_path), "project") if name in tracked or "intermediate" in name
    ] == []


def test_no_output_names_the_machine_or_a_path_that_was_not_typed(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: WORD)
    write_photo(Path("data/a.png"), 0)
    write_jsonl(Path("data/chats.jsonl"), [*LAYOUTS["conversations"](30), chat("Q", "A", image="gone.png")])
    job(SMOLVLM, "image_max_len=64", "export.formats=[arrow]", data="data/chats.jsonl")
    write_jsonl(Path("texts/a.jsonl"), LAYOUTS["documents"](3))
    call("tokenise", "texts", "tokens", "--tokenizer", byte_model("own"))
    for private in (WORD, str(tmp_path), f"{Path.home()}/"):
        assert holding(private, "out", "tokens") == []


def test_an_ignored_key_inside_a_kept_column_is_not_kept(llama):
    rows = [chat("Q", "A", meta={"topic": "looms", "password": WORD})]
    write_jsonl(Path("data/rows.jsonl"), rows)
    job(llama, "source.keep=[meta]", "source.ignore=[meta.password]", "export.formats=[arrow]")
    assert tokloom.load("out")[0].fields == {"meta": {"topic": "looms"}} and holding(WORD, "out") == []
    assert "source.ignore too" in job(llama, "source.keep=[meta]", "source.ignore=[meta]", status=2).stderr
