"""Lengths, sizes, languages, conditions and benchmarks."""

import csv
import json
import random
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from tests.curation.support import Curated, prose
from tests.runs import GPT2, build, cli, write_jsonl, write_photo
from tests.training.support import chat
from tokloom import UserError
from tokloom.curation import minhash
from tokloom.curation.filters import languages
from tokloom.curation.filters.conditions import parse_condition

QUESTION = (
    "Natalia sold clips to 48 of her well-known friends in April, and then she didn't sell half as many."
)


def test_lengths_count_the_characters_of_every_message_and_a_filtered_record_is_not_bad(tmp_path):
    rows = ["éé", "ééé", "éééé", "ééééé", chat("a", "b"), chat("abc", "de")]
    done = Curated(tmp_path, rows, filter__min_chars=3, filter__max_chars=4, sample__max_rejected=0)
    assert done.lines == [2, 3, 5]
    assert done.reasons == {
        1: "min_chars: 2 characters",
        4: "max_chars: 5 characters",
        6: "max_chars: 6 characters",
    }
    assert done.meta["filtered"][0]["examples"][1] == {
        "origin": "rows.jsonl:6",
        "detail": "6 characters",
        "text": "abc\nde",
    }


@pytest.mark.parametrize("size", ["all", 2])
def test_any_image_of_a_record_can_filter_it_and_a_sample_is_still_full(tmp_path, size):
    for name, shape in {"good": (40, 20), "small": (30, 19), "tall": (20, 41)}.items():
        write_photo(tmp_path / f"data/{name}.png", 0, shape)
    names = [["good"], ["small"], ["good", "tall"], ["absent"], ["good", "good"], ["absent"]]
    rows = [chat("<image>" * len(own), "Yes.", images=[f"{one}.png" for one in own]) for own in names]
    rows[5]["score"] = 0
    keys = {"min_image_side": 20, "max_image_aspect": 2, "where": ["score != 0"]}
    done = Curated(tmp_path, rows, filter=keys, sample_size=size, sample__max_rejected=1)
    reasons = {2: "min_image_side: 30x19, small.png", 3: "max_image_aspect: 20x41, tall.png"}
    reasons[6] = "where score != 0: 0"  # and its image is never opened
    assert done.lines == [1, 5] and done.reasons.items() <= reasons.items()
    assert size != "all" or (done.reasons == reasons and done.counts["rejected"] == 1)


@pytest.mark.parametrize(
    "names", ["ara ar", "cmn zh", "deu de", "heb he", "hin hi", "jpn ja", "rus ru", "tha th"]
)
def test_languages_are_those_of_tatoebas_files(data, names):
    file, code = names.split()
    lines = (data / f"text/tatoeba/{file}.txt").read_text().splitlines()
    assert Counter(map(languages.language_of, lines))[code] >= 0.9 * len(lines)


def test_a_conversations_language_is_not_that_of_its_system_prompt(tmp_path):
    german = chat("Wie spät ist es jetzt in Berlin?", "Es ist kurz nach zwölf Uhr.")
    german["messages"].insert(0, {"role": "system", "content": "You are a helpful assistant. " * 9})
    done = Curated(
        tmp_path, ["The weather is lovely this morning.", german, "1 + 2"], filter__languages=["de"]
    )
    assert done.reasons == {1: "languages: en", 3: "languages: zxx"}


def test_a_new_threshold_computes_no_language_or_signature(tmp_path, monkeypatch):
    rows = [f"This is a sentence about {'very ' * at}little." for at in range(9)] + [
        "Das ist ein deutscher Satz."
    ]
    keys = {"sample__dedup": "near", "filter__languages": ["en"], "filter__min_chars": 1}
    assert 10 in Curated(tmp_path, rows, **keys).reasons
    monkeypatch.setattr(languages, "language_of", None)
    monkeypatch.setattr(minhash, "signatures_of", None)
    keys |= {"filter__languages": ["en", "de"], "filter__max_chars": 40, "filter__where": ["text != x"]}
    assert Curated(tmp_path, **keys).lines == [1, 2, 10]


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("score >= 0.3", [0.3, 1, "0.30", " 4e-1 ", True], [0.29, "", None, "n/a", [1], "nan"]),
        ("score<-1", [-2], [-1]),
        ("id == 9007199254740993", [2**53 + 1], [2**53]),
        ("license != nc", ["by", None, "NC"], ["nc", " nc"]),
        ("license = 'by nc'", ["by nc"], ["by"]),
        ('lang in [en, "a, b", 7]', ["en", "a, b", "7", 7.0], ["de", None]),
        ("lang not in [en]", ["de", None], ["en"]),
        ("safe == true", [True, "TRUE", 1], [False, "no", None]),
        ("note != null", ["x", 0], [None, ""]),
        ("tags contains nsfw", [["a", "nsfw"], "an nsfw page"], [["nsfw2"], None]),
        ("url not contains wiki", ["a.org", None], ["wikipedia.org"]),
        ("date >= 2024-01-31", ["2024-02-01T10:00"], ["2023-12-31"]),
        ("date <= 2024-01-31", ["2024-01-31 23:59"], ["2024-02-01", "", "unknown"]),
        ("date > '2024-01-31 10:00'", ["2024-01-31T10:01"], ["2024-01-31 09:00"]),
        ("word count > 2", [3], [2]),
    ],
)
def test_a_condition_reads_a_cell_as_what_it_is_compared_with(condition, passing, failing):
    assert all(map(parse_condition(condition).holds, passing)) and not any(
        map(parse_condition(condition).holds, failing)
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": ["__import__('os').system('x') == 0"]}, "cannot read"),
        ({"where": ["score > 1 and score < 3"]}, "an entry of its own"),
        ({"where": ["score in 3"]}, "COLUMN OPERATOR VALUE"),
        ({"where": ["score > other"]}, "has no order"),
        ({"where": ["name == a b"]}, "in quotes"),
        ({"where": ["scroe > 1"]}, "no record has the column scroe; did you mean score"),
        ({"where": ["price > 1"]}, "rows.jsonl:1: price is 0,5, which is no plain number"),
        ({"where": ["day < 2024-06-01"]}, "day is 01/02/2024, which is no ISO date"),
        (
            {"where": ["score > 9"]},
            r"no record is left; loosen it\s+1 by where score > 9, like rows.jsonl:1: 2",
        ),
        ({"languages": ["eng"]}, "did you mean en"),
        ({"languages": [False]}, "Norwegian"),
        ({"min_chars": 9, "max_chars": 8}, "above filter.max_chars"),
        ({"decontaminate": ["row.jsonl"]}, "filter.decontaminate: .*did you mean rows.jsonl"),
        ({"decontaminate": ["short.txt"]}, "no item of short.txt has 4 words"),
    ],
)
def test_a_mistake_is_named(tmp_path, keys, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/short.txt").write_text("Only three words")
    with pytest.raises(UserError, match=message):
        Curated(tmp_path, [{"text": "a", "score": 2, "price": "0,5", "day": "01/02/2024"}], filter=keys)


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with open(path, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text(
            json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_where_reads_any_column_of_any_format_and_that_column_is_used(tmp_path, suffix):
    rows = [{"text": f"text {at}", "score": at / 4, "meta": json.dumps({"ok": at != 3})} for at in range(5)]
    save(tmp_path / f"data/rows.{suffix}", rows)
    done = Curated(tmp_path, source=f"rows.{suffix}", filter__where=["score >= 0.5", "meta.ok == true"])
    assert done.texts == ["text 2", "text 4"] and "not used: score" not in done.summary


def test_each_caption_of_a_row_shares_its_columns_and_a_source_without_them_is_named(tmp_path, caplog):
    write_jsonl(tmp_path / "data/plain.jsonl", [{"text": "plain"}])
    rows = [{"text": ["a", "b"], "score": 0}, {"text": ["c", "d"], "score": 1}, {"text": "e"}]
    done = Curated(tmp_path, rows, source=["rows.jsonl", "plain.jsonl"], filter__where=["score > 0"])
    assert done.texts == ["c", "d", "plain"] and done.reasons[3] == "where score > 0: no value"
    assert "plain.jsonl has no column score" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_decontamination_ignores_case_and_punctuation_and_counts_for_each_benchmark(tmp_path, suffix, caplog):
    save(tmp_path / f"data/maths.{suffix}", [{"problem": text, "n": 1} for text in (QUESTION, "Too short?")])
    (tmp_path / "data/other.txt").write_text(f"{prose(1, 12)}\n")
    (tmp_path / "data/mmlu.csv").write_text("".join(f"{prose(at, 14)},one,two,B\n" for at in (2, 3, 4)))
    rows = [
        f"Homework. {QUESTION.upper()} Answer below.",
        re.sub(r"[^\w ]", "", QUESTION),
        re.sub(r"\W", " ... ", QUESTION),
        chat("Solve this.", f"{prose(1, 12)}! {QUESTION}"),
        {"text": QUESTION, "split": "test"},
        f"{prose(1, 11)} elsewhere",
        prose(2, 14),
    ]
    names = [f"maths.{suffix}", "other.txt", "mmlu.csv"]
    done = Curated(tmp_path, rows, filter__decontaminate=names)
    assert done.lines == [5, 6] and done.meta["contaminated"] == dict(zip(names, (4, 1, 1), strict=True))
    assert (
        done.reasons[1]
        == f"decontaminate {names[0]}: natalia sold clips to 48 of her well-known friends in april"
    )
    assert f"1 of 2 items in {names[0]} have fewer than 4 words" in caplog.text


def test_a_short_item_is_matched_as_a_whole(tmp_path):
    items = [{"question": "Who invented the flying shuttle?", "answer": "Kay"}]
    write_jsonl(tmp_path / "data/bench.jsonl", items)
    rows = ["Quiz: who invented the flying shuttle", "Who invented the flying machine?", "Kay"]
    assert Curated(tmp_path, rows, filter__decontaminate=["bench.jsonl"]).lines == [2, 3]


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize(
    "shape",
    [
        lambda question: {"question": f"{prose(0, 20)}.\n{question}", "answer": "the first of the two"},
        lambda question: {"instruction": prose(0, 20), "input": question, "output": "Paris"},
        lambda question: {"question": f"Question: {question} Let's think step by step.", "answer": "Paris"},
        lambda question: {"messages": chat(f"{question} {prose(0, 20)}", "Paris")["messages"]},
    ],
)
def test_what_many_items_share_is_no_evidence(tmp_path, shape, count):
    questions = [f"{prose(at, 6 + at % 2 * 20)}?" for at in range(1, 2 * count + 1)]
    write_jsonl(tmp_path / "data/bench.jsonl", [shape(question) for question in questions[:count]])
    rows = [
        *map(shape, questions),
        *(f"A page. {one.upper()} Its end." for one in questions[:count]),
        "Paris",
    ]
    done = Curated(tmp_path, rows, filter__decontaminate=["bench.jsonl"])
    assert done.lines == [*range(count + 1, 2 * count + 1), 3 * count + 1]
    assert [row["item"].partition(": ")[0] for row in done.filtered] == [
        f"bench.jsonl:{at + 1}" for at in range(count)
    ] * 2


def test_a_template_counts_only_with_all_that_fills_it(tmp_path):
    def question(a, b):
        return f"Given {a} {prose(0, 15)} and {b} {prose(1, 15)}?"

    write_jsonl(tmp_path / "data/bench.jsonl", [{"question": question(at, at + 1)} for at in range(20)])
    rows = [question(3, 4), question(3, 5), question(4, 4)]
    assert Curated(tmp_path, rows, filter__decontaminate=["bench.jsonl"]).lines == [2, 3]


def test_each_field_counts_by_itself_and_a_short_answer_or_choice_does_not(tmp_path):
    item = {
        "question": "What is left of 2024 by 7?",
        "solution": prose(0, 20),
        "subject": "high_school_world_history",
    }
    item |= {"choices": ["the United States of America"], "answer": "one is left over"}
    write_jsonl(tmp_path / "data/bench.jsonl", [item])
    rows = [
        "So: what is left of 2024 by 7",
        prose(0, 20),
        "In the United States of America, one is left over.",
    ]
    rows += ["high school world history", "What is left of 2024 by 70?"]
    assert Curated(tmp_path, rows, filter__decontaminate=["bench.jsonl"]).lines == [3, 4, 5]


@pytest.mark.parametrize(
    "letters", ["あいうえおかきくけこさしすせそ", "กขคงจฉชซญดตถทนบาเแ", "天地人山川日月水火木金土"]
)
def test_scripts_without_spaces_are_matched_by_characters(tmp_path, letters):
    long, short, other = ("".join(random.Random(count).choices(letters, k=count)) for count in (90, 14, 200))
    write_jsonl(tmp_path / "data/bench.jsonl", [{"q": f"{prose(0, 30)}. {long}"}, {"q": short}])
    rows = [other + long[20:70] + other, other + short + other, other + long[:14] + other + short[:8]]
    assert Curated(tmp_path, rows, filter__decontaminate=["bench.jsonl"]).lines == [3]


def test_repeated_lines_leave_the_documents(tmp_path):
    pages = [
        f"Home | News\n{prose(at, 9)}\n---\n{'Shared.' * (at < 2)}\n  We use cookies.\r\n" for at in range(3)
    ]
    rows = [*pages, *["A copy.\nOf this."] * 3, "We use cookies.", chat("Home | News", "Yes.")]
    done = Curated(tmp_path, rows, filter__repeated_lines=3)
    wanted = [f"{prose(at, 9)}\n---" + "\nShared." * (at < 2) for at in range(3)]
    assert done.texts[:6] == wanted + rows[3:6] and "Home | News" in done.texts[6]
    assert done.reasons == {7: "repeated_lines: no text is left"}


def test_no_overlap_is_left_in_train_when_groups_of_images_decide_the_split(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/bench.txt").write_text(QUESTION)
    for at in range(60):
        write_photo(tmp_path / f"data/{at}.png", at, (8, 8))
    rows = [chat("<image><image>", QUESTION, images=[f"{at}.png", f"{at + 30}.png"]) for at in range(30)]
    clean = [chat(f"Is it {at}?", "Yes.") for at in range(10)]
    done = Curated(tmp_path, rows + clean, filter__decontaminate=["bench.txt"], sample__val_share=0.5)
    overlapping = [split for line, split in done.splits.items() if line <= 30]
    assert set(overlapping) == {1} and done.meta["contaminated"]["bench.txt"] == 30 - len(overlapping)


def test_a_broken_line_of_a_benchmark_is_refused(tmp_path):
    write_jsonl(tmp_path / "data/bench.jsonl", [{"q": QUESTION}] * 3).open("a").write("{broken\n")
    with pytest.raises(UserError, match=r"bench\.jsonl:4: invalid JSON"):
        Curated(tmp_path, ["a"], filter__decontaminate=["bench.jsonl"])


ROWS = st.fixed_dictionaries(
    {
        "text": st.sampled_from([None, "", "a b", *(prose(at % 3, 40 + at) for at in range(9))]),
        "score": st.integers(0, 3),
        "split": st.sampled_from(["train", "train", "val", "test"]),
    },
    optional={"image": st.sampled_from(["0.png", "1.png", "small.png", "absent.png"])},
)


def test_a_duplicate_of_a_leak_names_the_held_out_record(tmp_path):
    shared, other = (write_photo(tmp_path / f"data/{seed}.png", seed).name for seed in range(2))
    captions = ("a b", shared, "train"), ("a b", shared, "train"), ("c", shared, "val"), ("d", other, "train")
    rows = [{"text": text, "image": image, "split": split} for text, image, split in captions]
    done = Curated(tmp_path, rows, sample={"dedup": True, "max_leaked": 1})
    assert (done.repeats, list(done.lines)) == ({1: 3, 2: 3}, [3, 4])


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(ROWS, max_size=25),
    least=st.sampled_from([None, 2, 200]),
    dedup=st.sampled_from([False, True, "near"]),
    size=st.sampled_from(["all", 1, 5]),
    share=st.sampled_from([0, 0.4]),
    copies=st.lists(st.integers(0, 2), min_size=4, max_size=4),
)
def test_every_record_has_exactly_one_fate(tmp_path, monkeypatch, rows, least, dedup, size, share, copies):
    """A map gives so many `copies` of a row, by its score."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def repeat(row, copies):\n    return [row] * copies[row.get('score', 1)]"
    )
    write_jsonl(tmp_path / "data/seen.jsonl", [{"text": prose(1, 41)}])
    copies[1] = 1
    source = {"path": "rows.jsonl", "map": f"own:repeat({copies=})"}
    for name, side in {"0": 16, "1": 17, "small": 4}.items():
        write_photo(tmp_path / f"data/{name}.png", side, (side, side))
    (tmp_path / "data/bench.txt").write_text(prose(0, 12))
    rows = [{"text": prose(9), "score": 1, "image": "0.png"}, *rows]
    filters = {
        "min_chars": least,
        "min_image_side": 8,
        "where": ["score > 0"],
        "decontaminate": ["bench.txt"],
        "exclude": ["seen.jsonl"],
    }
    sample = {"dedup": dedup, "val_share": share, "max_rejected": 1, "max_leaked": 1}
    try:
        done = Curated(
            tmp_path,
            rows,
            filter=filters,
            sample=sample,
            sample_size=size,
            source=source,
            tokenise__trust_remote_code=True,
        )
    except UserError as refusal:
        assert share and "no record is left in train" in str(refusal)
        reject()
    counts, listed = done.counts, [*done.records, *done.rejected, *done.filtered, *done.duplicates]
    fates = ("kept", "rejected", "filtered", "duplicates", "not_sampled")
    read = sum(max(copies[row.get("score", 1)], 1) for row in rows)
    assert read == counts["read"] == sum(counts[fate] for fate in fates)
    assert len({row["index"] for row in listed}) == len(listed) == read - counts["not_sampled"]
    assert size != "all" or set(done.repeats.values()) <= set(done.lines)
    assert counts["kept"] == size or not counts["not_sampled"]
    for record in done.records:
        row = rows[record["line"] - 1]
        assert row["text"] != prose(1, 41) or row.get("image")
        assert row["score"] and len(row["text"]) >= (least or 0) and row.get("image") != "small.png"
        assert record["split"] or not row["text"].startswith(prose(0, 12))


@pytest.mark.slow
def test_the_metrics_the_report_show_and_verify_know_of_the_filters(tmp_path):
    rows = [{"text": text} for text in ("<b>short</b>", prose(0), prose(0) + " more", prose(1))]
    write_jsonl(tmp_path / "data/corpus.jsonl", rows)
    keys = {"data": tmp_path / "data", "filter__min_chars": 20, "sample__dedup": "near"}
    out = tmp_path / "out"
    assert "1 of 4 records filtered" in build(out, "corpus", **keys)
    metrics = json.loads((out / "metrics.json").read_text())
    assert (metrics["records"]["filtered"], metrics["filtered"]) == (1, {"min_chars": 1})
    assert metrics["near_duplicates"] == metrics["records"]["duplicates"] == 1
    assert "&lt;b&gt;short&lt;/b&gt;" in (out / "report.html").read_text().partition('id="filtered"')[2]
    assert "filtered 1 by min_chars, like corpus.jsonl:1" in cli("show", out).stdout
    cli("verify", out, "--against-source")
    write_jsonl(tmp_path / "data/bench.jsonl", [{"question": f"<i>{prose(1, 20)}"}])
    build(
        out,
        "corpus",
        filter__decontaminate=["bench.jsonl"],
        source="corpus.jsonl",
        sample__val_share=0,
        **keys,
    )
    assert f"bench.jsonl:1: &lt;i&gt;{prose(1, 20)}" in (out / "report.html").read_text()


@pytest.mark.parametrize("size", [100, 10])
def test_check_previews_the_filters_on_its_sample(tmp_path, size):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "a" * (1 + at % 2 * at)} for at in range(40)])
    changes = ["-S", "filter.min_chars=2", "-S", f"tokenise.tokenizer={GPT2}", "--sample-size", size]
    said = cli("check", source, *changes, cwd=tmp_path).stdout
    wanted = r"in 40 records\n  min_chars would drop 20 \(50.0%\)\n    rows.jsonl:1 \(1 character\): a\n"
    assert re.search(
        wanted if size == 100 else r"in a sample of 10 records\n  min_chars would drop \d \(", said
    )
    assert list(tmp_path.iterdir()) == [source]
