"""Exports, `check`, `show`, `verify` and the report under each objective, and the advice that leads to it."""

import json
import re
import shutil

import datasets
import pytest
import torch

import tokloom
from tests.curation.support import Curated
from tests.objectives.support import ASK, PINK, WHITE, labelled, made, pairs, prompts, triplets
from tests.pipeline.test_advice import RUN, tokloom_  # noqa: F401
from tests.report.test_metrics import assert_counted
from tests.runs import write_jsonl, write_photo
from tests.training.support import chat, pictured

TABLES = {"export__formats": ["parquet", "arrow"]}
RECORDS = {
    "pair": ("preference", [*pairs(7), {"chosen": "A b c.", "rejected": "A b."}]),
    "labelled": ("preference", labelled(5)),
    "prompt": ("prompt", prompts(5)),
    "contrastive": ("contrastive", [*triplets(4), {"query": "a", "positive": "0.png"}]),
}


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.slow
def test_each_objective_is_exported_shown_verified_and_reported(tmp_path, tokloom_, kind):  # noqa: F811
    objective, records = RECORDS[kind]
    write_photo(tmp_path / "data/0.png", 0)
    examples = made(tmp_path, objective, records, encode__encoder="patches", encode__model=None, **TABLES)
    assert_counted(tmp_path / "out")
    for form in ("parquet", "arrow"):
        lines = datasets.load_dataset(f"out/export/{form}")["train"]
        for example, line in zip(examples, lines, strict=True):
            ids = {
                name.removesuffix("_input_ids"): own
                for name, own in line.items()
                if "input_ids" in name and own
            }
            assert ids == {role: one.input_ids.tolist() for role, one in example.sequences.items()}
            assert line["index"] == example.origin.index and line.get("label") == example.fields.get("label")
        assert any("images" in name for name in lines.column_names) == (kind == "contrastive")

    status, said = tokloom_("verify", "out", "--against-source")
    assert status == 0 and f"{len(records)} texts equal" in said
    roles = examples[0].sequences
    shown = json.loads(tokloom_("show", "out", "--example", 0, "--json")[1])["sequences"]
    assert {role: own["labels"] for role, own in shown.items()} == {
        role: roles[role].labels.tolist() for role in roles
    }
    *_, (role, last) = roles.items()
    end = sum(len(one.input_ids) for one in roles.values()) - 1
    traced = json.loads(tokloom_("show", "out", "--example", 0, "--token", end, "--json")[1])
    assert (traced["role"], traced["id"]) == (role, last.input_ids[-1])
    assert f"example 0, {role}" in tokloom_("show", "out", "--row", len(roles) - 1)[1]
    assert f"objective: {objective}" in tokloom_("show", "out")[1]
    assert f"objective: {objective}" in (tmp_path / "out/report.html").read_text()
    status, said = tokloom_("check", "data/rows.jsonl", "-S", f"objective={objective}")
    assert status == 0 and f"rows.jsonl:1: {kind}" in said and ("user" if kind == "prompt" else role) in said


def test_verify_sees_that_the_rejected_side_changed(tmp_path, tokloom_):  # noqa: F811
    made(tmp_path, "preference", pairs(2))
    write_jsonl(tmp_path / "data/rows.jsonl", [row | {"rejected": "Other"} for row in pairs(2)])
    status, said = tokloom_("verify", "out", "--against-source")
    assert status == 1 and "rows.jsonl:1: changed since it was sampled" in said


def test_the_report_sets_the_answers_side_by_side_and_counts_the_longer(tmp_path):
    records = [
        {"prompt": "Snow?", "chosen": "a " * length + "b", "rejected": "c c c"} for length in (0, 2, 4, 6)
    ]
    made(tmp_path, "preference", records)
    figures = json.loads((tmp_path / "out/metrics.json").read_text())["preference"]
    assert figures == {"pairs": 4, "chosen_longer": 2, "rejected_longer": 1}
    page = (tmp_path / "out/report.html").read_text()
    assert "chosen is the longer in 50% and rejected in 25%" in page
    first = page.split("<article")[1]
    prompt, sides = (re.sub("<[^>]*>", "", part) for part in first.split('<div class="sides">'))
    assert (
        "Snow?" in prompt
        and "Snow?" not in sides
        and re.search(r"chosen.*b&lt;\|im_end.*rejected.*c c c", sides, re.S)
    )


@pytest.mark.parametrize(
    ("row", "objective"),
    [
        (pairs(1)[0], "preference"),
        ({"question": "Snow?", "good": "White.", "bad": "Pink."}, "preference"),
        ({"prompt": "Snow?", "completion": "Pink.", "thumbs_up": False}, "preference"),
        (labelled(2)[1], "preference"),
        ({"prompt": "What is snow?", "ground_truth": "white"}, "prompt"),
        ({"prompt": [ASK], "reward_model": {"style": "rule"}}, "prompt"),
        ({"messages": [ASK]}, "prompt"),
        (triplets(1)[0], "contrastive"),
        ({"anchor": "a b", "positive": "c d"}, "contrastive"),
        ({"query": "a b", "pos": ["c d"], "neg": ["e f"]}, "contrastive"),
    ],
)
def test_the_next_token_objective_refuses_and_names_the_one_that_works(tmp_path, tokloom_, row, objective):  # noqa: F811
    write_jsonl(tmp_path / "data/d.jsonl", [row])
    assert f"set `objective: {objective}`" in tokloom_("check", "data", "--preset", "chat")[1]
    status, said = tokloom_(*RUN)
    advice = said.partition(f"set `objective: {objective}`")[2].partition("\n")[0]
    assert status == 2 and not (tmp_path / "out/pack").exists()
    names = {"good": "chosen", "bad": "rejected", "thumbs_up": "label"}
    changes = [f"-Ssource.fields.{names[column]}={column}" for column in row if column in names]
    assert all(names[column] in advice for column in row if column in names)
    assert tokloom_(*RUN, "-S", f"objective={objective}", *changes)[0] == 0
    assert len(tokloom.load("out")) == 1


@pytest.mark.parametrize(
    ("objective", "key"), [("preference", "chosen"), ("prompt", "prompt"), ("contrastive", "anchor")]
)
def test_an_objective_refuses_other_data_and_names_its_fields(tmp_path, tokloom_, objective, key):  # noqa: F811
    write_jsonl(tmp_path / "data/d.jsonl", [{"text": "A story."}])
    status, said = tokloom_(*RUN, "-S", f"objective={objective}")
    assert status == 2 and f"the row has text; set source.fields.{key}" in said


@pytest.mark.usefixtures("no_report")
def test_an_export_without_images_has_no_column_for_them(tmp_path):
    made(
        tmp_path, "next_token", [chat(f"{at}?", "Yes.") for at in range(20)], sample__val_share=0.3, **TABLES
    )
    for form in ("parquet", "arrow"):
        splits = datasets.load_dataset(str(tmp_path / "out/export" / form))
        assert list(splits) == ["train", "validation"] and "images" not in splits["train"].column_names


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_an_export_with_images_trains_without_the_result_or_the_data(tmp_path, qwen_files, qwen, form):
    keys = {"model": qwen_files, "pack__max_len": 128, "encode__lazy": True}
    made(tmp_path, "next_token", pictured(6), export__formats=[form], **keys)
    wanted = [
        qwen(**batch).loss.item() for batch in tokloom.loader(tmp_path / "out", batch_size=1, shuffle=False)
    ]
    shutil.move(tmp_path / "out/export" / form, tmp_path / "alone")
    shutil.rmtree(tmp_path / "out")
    shutil.rmtree(tmp_path / "data")
    got = []
    for line in datasets.load_dataset(str(tmp_path / "alone"))["train"].with_format("torch"):
        inputs = {name: line[name][None] for name in ("input_ids", "labels")}
        inputs["position_ids"] = line["position_ids"].expand(4, 1, -1)
        if line["pixel_values"] is not None:
            inputs |= {name: line[name] for name in ("pixel_values", "image_grid_thw", "mm_token_type_ids")}
            inputs["position_ids"] = line["mrope_position_ids"]
        with torch.no_grad():
            got.append(qwen(**inputs, use_cache=False).loss.item())
    assert len(got) < 6 and got == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("objective", "row"),
    [
        ("preference", {"chosen": [ASK, WHITE], "rejected": [ASK, PINK]}),
        ("prompt", {"prompt": [ASK]}),
        ("contrastive", {"query": "Snow?", "positive": "White.", "negatives": [{"text": "Pink."}]}),
    ],
)
def test_a_file_that_is_one_indented_record_reads_as_that_record(tmp_path, objective, row):
    wanted = Curated(tmp_path, [row], objective=objective).texts
    (tmp_path / "data/one.json").write_text(json.dumps(row, indent=2))
    assert Curated(tmp_path, source="one.json", objective=objective).texts == wanted
