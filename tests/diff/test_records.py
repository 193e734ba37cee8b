"""`tokloom diff` reports what was done to the data and the settings, and nothing else."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.diff.support import counts, diff, expected, printed, reported, result, rows
from tests.report.conftest import HOSTILE, sentence
from tests.runs import SMOLLM2, write_jsonl, write_photo
from tokloom.cli.main import main
from tokloom.inspection.diff import changes
from tokloom.inspection.diff.matching import UNMATCHED, Records, match

# What may happen between two untouched records. A removal beside an insertion would be an edit.
STRETCHES = st.one_of(
    st.just([]),
    st.lists(st.sampled_from(["insert", "edit"]), min_size=1, max_size=3),
    st.lists(st.sampled_from(["remove", "edit"]), min_size=1, max_size=3),
    st.lists(st.sampled_from(["rewrite", "edit", "photo"]), min_size=1, max_size=3),
)
SETTINGS = {
    "text_max_len": 9,
    "image_max_len": 16,
    "seed": 7,
    "batch_size": 3,
    "sample.val_share": 0.5,
    "tokenise.prefix": "Query: ",
    "pack.max_len": 36,
    "pack.append_eos": False,
    "encode.lazy": True,
}
PHOTOS = 5

pytestmark = pytest.mark.usefixtures("no_report")


def edited(stretches):
    """The captions before and after. Each is so long in its file that a shard holds only a few."""

    def caption(number):
        text = f"{number} {number} {number} {number} {sentence(number, number % 9)}"
        return {"id": number, "image": f"{number % PHOTOS}.png", "text": text, "filler": str(number) * 50_000}

    before, after, numbers = [], [], iter(range(100, 999))
    for stretch in stretches:
        for action in (*stretch, "keep"):
            row = caption(next(numbers))
            changed = {
                "edit": {"text": row["text"] + " and more"},
                "rewrite": {"text": f"Other words, {next(numbers)}"},
                "photo": {"image": f"{(row['id'] + 1) % PHOTOS}.png"},
            }
            before += [row] if action != "insert" else []
            after += [row | changed.get(action, {})] if action != "remove" else []
    # Without the last row, a change may also be at the file's end.
    return (before[:-1], after[:-1]) if len(stretches) % 2 else (before, after)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(STRETCHES, min_size=8, max_size=20), st.sets(st.sampled_from(sorted(SETTINGS)), max_size=3))
@pytest.mark.slow
def test_random_insertions_removals_edits_and_settings_are_reported_exactly(tmp_path, stretches, keys):
    for number in range(PHOTOS):
        write_photo(tmp_path / f"data/{number}.png", number, (56 + 28 * number, 56))
    before, after = edited(stretches)
    base = {"sample_size": "all", "save_tensors": False, "image_max_len": 64, "sample__val_share": 0.2}
    a = result(tmp_path, "a", before, preset="captions", **base)
    given_now = base | {key.replace(".", "__"): SETTINGS[key] for key in keys}
    b = result(tmp_path, "b", after, preset="captions", **given_now)
    found = diff(a, b)
    assert reported(a, b, found) == expected(a, b)
    assert {key: sides["b"] for key, sides in found["settings"].items()} == {
        key: SETTINGS[key] for key in keys
    }


@given(st.lists(st.integers(1, 4), max_size=12), st.data())
def test_among_copies_one_insertion_or_edit_is_one_change(contents, data):
    def records(values):
        count = len(values)
        return Records(np.ones(count, np.uint64), np.arange(count), np.uint64(values), np.zeros((count, 0)))

    at = data.draw(st.integers(0, len(contents)))
    inserted = [*contents[:at], 9, *contents[at:]]
    assert [inserted[partner] for partner in match(records(contents), records(inserted))] == contents
    partners = match(records(inserted), records([*contents[:at], 8, *contents[at:]]))
    assert UNMATCHED not in partners and partners[at] == at


def test_three_rows_at_the_top_are_three_additions_and_equal_shards_are_not_read(tmp_path):
    long = [row | {"filler": str(row["id"]) * 30_000} for row in rows(123)]
    a, b = result(tmp_path, "a", long[3:]), result(tmp_path, "b", long)
    shards = len(list(b.glob("tokenise/*.ids.npy")))
    assert shards > 6
    for folder in (a, b):
        for name in ("sample/records/*.arrow", "tokenise/*.npy"):
            for path in folder.glob(name):
                if int(path.name[:5]) > 2:
                    path.unlink()
    found = diff(a, b)
    assert counts(found) == (3, 0, 0, 0) and found["unchanged"] == 120
    assert [record["b"]["origin"]["line"] for record in found["records"]["added"]] == [1, 2, 3]
    assert counts(diff(b, a)) == (0, 3, 0, 0) and counts(diff(a, a)) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"sample_size": 25}, {"sample_size": 25, "seed": 1}),
        ({"sample_size": 20}, {"sample_size": 40}),
        ({"filter__min_chars": 35}, {"filter__max_chars": 45}),
        ({}, {"sample__val_share": 0.3, "sample__test_share": 0.2}),
        ({}, {"tokenise__tokenizer": SMOLLM2}),
    ],
)
def test_neighbours_that_a_setting_swaps_are_no_edits(tmp_path, monkeypatch, old, new):
    monkeypatch.setattr(changes, "TASK_RECORDS", 7)
    a, b = result(tmp_path, "a", rows(60), **old), result(tmp_path, "b", rows(60), **new)
    assert reported(a, b, found := diff(a, b)) == expected(a, b) and any(counts(found))


def test_a_renamed_or_shuffled_file_and_a_rewritten_one_keep_their_records(tmp_path):
    original = rows(30)
    a = result(tmp_path, "a", original, sample__val_share=0)
    first_edited = [original[0] | {"text": "Something else."}, *original[1:]]
    for name, records, file, wanted in [
        ("shuffled", original[::-1], "rows.jsonl", (0, 0, 0, 0)),
        ("renamed", first_edited, "other.jsonl", (0, 0, 1, 0)),
        (
            "upper",
            [row | {"text": row["text"].upper()} for row in rows(33)[-3:] + original],
            "rows.jsonl",
            (3, 0, 30, 0),
        ),
    ]:
        b = result(tmp_path, name, records, file, sample__val_share=0)
        assert counts(found := diff(a, b)) == wanted and reported(a, b, found) == expected(a, b)
    b = result(tmp_path, "fields", [original[0] | {"id": -1}, *original[1:]], sample__val_share=0)
    (record,) = diff(a, b)["records"]["changed"]
    assert record["excerpts"] == {"fields": ['{"id":0}', '{"id":-1}']}


def test_a_loss_mask_a_truncation_and_a_dropped_record_are_shown(tmp_path):
    def chat(number):
        turns = zip(
            ("user", "assistant") * 2, ("Hi", "Hello", "Count", sentence(number, 40 * number)), strict=True
        )
        return {"id": number, "messages": [{"role": role, "content": text} for role, text in turns]}

    def made(name, **keys):
        return result(tmp_path, name, list(map(chat, range(3))), preset="chat", model=SMOLLM2, **keys)

    a = made("a")
    found = diff(a, made("b", tokenise__train_on="last"))
    assert {name: count for name, count in found["differs"].items() if count} == {"labels": 3}
    old, new = found["records"]["changed"][0]["excerpts"]["labels"]
    assert "⟦Hello<|im_end|>⟧" in old and "Hello" in new and "⟦Hello" not in new

    found = diff(a, made("b", pack__max_len=110, pack__overflow="drop"))
    assert counts(found) == (0, 1, 0, 0)
    assert found["records"]["removed"][0]["dropped"].startswith("longer than pack.max_len")
    assert "dropped from A: longer than" in printed(tmp_path / "b", a)
    b = made("b", text_max_len=64)
    assert reported(a, b, diff(a, b)) == expected(a, b)
    assert ", 0 cut off" in printed(a, b)


def test_one_side_of_a_pair_is_found(tmp_path):
    pairs = [{"id": n, "prompt": f"Question {n}?", "chosen": "Yes.", "rejected": "No."} for n in range(4)]
    options = {"preset": "chat", "model": SMOLLM2, "objective": "preference"}
    a = result(tmp_path, "a", pairs, **options)
    b = result(tmp_path, "b", [*pairs[:3], pairs[3] | {"rejected": "Never."}], **options)
    (record,) = diff(a, b)["records"]["changed"]
    assert record["differs"] == ["text", "ids", "labels"]
    assert [text.rpartition("↵")[2] for text in record["excerpts"]["text"]] == ["No.", "Never."]


@pytest.mark.parametrize("form", ["bin", "parquet"])
def test_the_outputs_of_tokloom_tokenise_are_compared_by_their_ids(tmp_path, form):
    original = rows(40)
    later = [*rows(43)[40:], *original[:20], original[20] | {"text": "Reworded."}, *original[21:-1]]
    for name, records in (("b", later), ("a", original)):
        flags = f"--output-format {form} --val-share 0.3 --num-workers 1".split()
        main(
            [
                "tokenise",
                str(write_jsonl(tmp_path / "data/rows.jsonl", records)),
                str(tmp_path / name),
                *flags,
            ]
        )
    found = diff(tmp_path / "a", tmp_path / "b")
    assert counts(found)[:3] == (3, 1, 1) and found["records"]["changed"][0]["text"].startswith("Reworded.")
    staged = result(tmp_path, "staged", original, sample__val_share=0.3)
    assert (
        counts(diff(tmp_path / "a", staged)) == counts(diff(tmp_path / "a", tmp_path / "a")) == (0, 0, 0, 0)
    )


def test_workers_find_the_same(tmp_path, monkeypatch):
    a, b = result(tmp_path, "a", rows(30)), result(tmp_path, "b", rows(33)[2:], text_max_len=8)
    alone = diff(a, b)
    monkeypatch.setattr(changes, "TOKEN_BYTES", 2**30)
    assert diff(a, b) == alone


def test_users_text_stays_text_in_the_terminal_and_in_markdown(tmp_path):
    texts = [HOSTILE[:100], "`` a | b \\| @team [x](y) `", " **bold** ", "\x1b[2J\u202e"]
    a = result(tmp_path, "a", rows(2), "<b>|.jsonl")
    b = result(tmp_path, "b", rows(2) + [{"text": text} for text in texts], "<b>|.jsonl", tokenise__prefix="")
    assert not {"\x1b", "\u202e"} & set(printed(a, b, "--limit", 9) + printed(a, b, "--json"))
    assert "[red]x" in printed(a, b)
    tokens = MarkdownIt("commonmark").enable("table").parse(printed(a, b, "--md", "--limit", 9))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    code = [child.content for child in inline if child.type == "code_inline"]
    assert {*texts[1:3], "<b>|.jsonl:3"} <= set(code)
    assert "4 added, 0 removed" in "".join(child.content for child in inline)


def test_a_copied_result_has_the_settings_of_its_manifests(tmp_path, capsys):
    a, b = result(tmp_path, "a", rows(9)), result(tmp_path, "b", rows(9), text_max_len=5)
    (a / "config.json").unlink()
    assert diff(a, b)["settings"] == {"text_max_len": {"a": None, "b": 5}}
    assert "only some settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sides", "words"),
    [
        (["a"], "give two result folders"),
        (["a", "HEAD"], "HEAD: no such folder; to name a Git revision"),
        (["a", "data"], "data: not a result"),
        (["a", "a/pack"], "only a part of a result"),
        (["a", "a", "--limit", "some"], "--limit"),
    ],
)
def test_a_wrong_side_is_named(tmp_path, monkeypatch, capsys, sides, words):
    result(tmp_path, "a", rows(3))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        printed(*sides)
    assert words in capsys.readouterr().err
