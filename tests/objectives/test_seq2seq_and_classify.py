"""Both objectives against transformers' usual recipes, with the real flan-t5-small and BERT."""

import json
import math
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
import torch
import transformers as t

import tokloom
from tests.objectives.support import made, official, pairs
from tests.objectives.test_trainers import cooked, llamas, losses, settings  # noqa: F401
from tests.runs import SMOLLM2, write_jsonl
from tests.training.support import chat
from tokloom import UserError
from tokloom.cli.main import main

T5, BERT, MINILM = (
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
)
TEXTS = [f"The loom has {at} threads" + ", and more" * at for at in range(6)]
OTHERS = [f"{at} threads" + "!" * (5 - at) for at in range(6)]


def job(folder, model, rows, *keys):
    """With only the model and the data."""
    if rows:
        write_jsonl(folder / "data/rows.jsonl", rows)
    words = ["--model", str(model), "--data", str(folder / "data"), "--out", str(folder / "out")]
    main(["run", *words, "-Sruntime.workers=1", *(f"-S{key}" for key in keys)])
    main(["verify", str(folder / "out"), "--against-source"])
    return tokloom.load(folder / "out")


def only_batch(folder):
    (batch,) = tokloom.loader(folder / "out", batch_size=6, shuffle=False)
    return batch


def assert_same(batch, wanted):
    torch.testing.assert_close(dict(batch), dict(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("name", [T5, pytest.param("facebook/bart-large-cnn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("max_len", [None, 8])
def test_seq2seq_gives_the_batch_of_the_usual_recipe(tmp_path, name, max_len):
    rows = [{"document": text, "summary": other} for text, other in zip(TEXTS, OTHERS, strict=True)]
    examples = job(tmp_path, name, rows, f"text_max_len={max_len or 'null'}", 'tokenise.prefix="summarise: "')
    words = t.AutoTokenizer.from_pretrained(name)
    cut, collate = {"truncation": bool(max_len), "max_length": max_len}, t.DataCollatorForSeq2Seq(words)
    usual = [words("summarise: " + row["document"], text_target=row["summary"], **cut) for row in rows]
    assert_same(only_batch(tmp_path), collate(usual))
    assert_same(collate(list(examples.to_datasets())), collate(usual))
    assert (
        list(examples[0].sequences) == ["input", "target"]
        and examples[0].labels.tolist() == usual[0]["labels"]
    )


@pytest.mark.slow
def test_the_first_losses_are_those_of_the_usual_recipes(tmp_path, settings):  # noqa: F811
    rows = [{"instruction": text, "output": other} for text, other in zip(TEXTS, OTHERS, strict=True)]
    job(tmp_path, T5, rows)
    words, model = t.AutoTokenizer.from_pretrained(T5), t.AutoModelForSeq2SeqLM.from_pretrained(T5)
    usual = t.DataCollatorForSeq2Seq(words, model)(
        [words(a, text_target=b) for a, b in zip(TEXTS, OTHERS, strict=True)]
    )
    assert model(**only_batch(tmp_path)).loss.item() == model(**usual).loss.item()
    assert cooked("T5", tmp_path, model, settings=settings)["is_trained"]

    rows = [{"premise": TEXTS[at], "hypothesis": OTHERS[at], "label": "cab"[at % 3]} for at in range(6)]
    job(tmp_path, BERT, rows)
    words = t.AutoTokenizer.from_pretrained(BERT)
    model = t.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=3)
    usual = [words(row["premise"], row["hypothesis"]) | {"label": "abc".index(row["label"])} for row in rows]
    assert (
        model(**only_batch(tmp_path)).loss.item()
        == model(**t.DataCollatorWithPadding(words)(usual)).loss.item()
    )
    assert cooked("Classifiers", tmp_path, model, settings=settings)["is_trained"]


@pytest.mark.parametrize("name", [BERT, pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow)])
@pytest.mark.parametrize("columns", [["text"], ["sentence1", "sentence2"], ["prompt", "response"]])
def test_classify_gives_the_batch_of_the_usual_recipe(tmp_path, name, columns):
    texts = [[TEXTS[at], OTHERS[at]][: len(columns)] for at in range(6)]
    rows = [dict(zip(columns, own, strict=True)) | {"label": at % 2} for at, own in enumerate(texts)]
    examples = job(tmp_path, name, rows, "text_max_len=14", "export.formats=[parquet]")
    words = t.AutoTokenizer.from_pretrained(name)
    usual = [words(*own, truncation=True, max_length=14) | {"label": at % 2} for at, own in enumerate(texts)]
    collate = t.DataCollatorWithPadding(words)
    assert_same(only_batch(tmp_path), collate(usual))
    assert_same(collate(list(examples.to_datasets())), collate(usual))
    exported = pq.read_table(tmp_path / "out/export/parquet/train-00000.parquet").to_pylist()
    for key in usual[0].keys() - {"attention_mask"}:
        assert [line.get(f"text_{key}", line.get(key)) for line in exported] == [one[key] for one in usual]
    assert examples[-1].cut and list(examples[0].sequences) == ["text"]
    cut = examples.to_datasets(texts=True)
    assert [words(*list(row.values())[:-1])["input_ids"] for row in cut] == [
        one["input_ids"] for one in usual
    ]


@pytest.mark.parametrize(
    ("column", "labels", "classes", "ids"),
    [
        ("label", ["pos", "neg", "10 stars", "2 stars"], ["2 stars", "10 stars", "neg", "pos"], [3, 2, 1, 0]),
        ("label", [2, 0, "2"], ["0", "1", "2"], [2, 0, 2]),
        ("label", [True, False], ["false", "true"], [1, 0]),
        ("label", [1, -1], ["-1", "1"], [1, 0]),
        ("label", [1, "0.5"], [], [1.0, 0.5]),
        ("score", [1, 4], [], [1.0, 4.0]),
    ],
)
def test_classes_get_ids_that_no_order_or_sample_changes(tmp_path, column, labels, classes, ids):
    rows = [{"text": text, column: label} for text, label in zip(TEXTS, labels, strict=False)]
    examples = made(tmp_path, "classify", rows)
    assert (examples.classes, repr([one.fields["label"] for one in examples])) == (classes, repr(ids))
    assert only_batch(tmp_path)["labels"].dtype == (torch.int64 if classes else torch.float32)
    assert made(tmp_path, "classify", rows[::-1], sample_size=1).classes == classes
    main(["show", str(tmp_path / "out"), "--example", "0"])


def test_a_table_and_a_model_keep_their_own_order_of_classes(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["positive", "negative"])
    )
    datasets.Dataset.from_dict({"text": TEXTS[:2], "label": [1, 0]}, features).to_parquet(
        tmp_path / "data/a.parquet"
    )
    assert [one.fields["label"] for one in job(tmp_path, BERT, None)] == [1, 0]
    tuned = job(tmp_path, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", None)
    assert tuned.classes == ["negative", "positive"] and [one.fields["label"] for one in tuned] == [0, 1]
    assert json.loads(Path(tmp_path, "out/metrics.json").read_text())["classify"]["class negative"] == 1


def test_a_label_that_is_no_class_stops_and_the_advice_works(tmp_path):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, [0, 2, -1], strict=False)]
    with pytest.raises(UserError, match=r"rows.jsonl:3: the label -1 .*label >= 0"):
        made(tmp_path, "classify", rows)
    assert made(tmp_path, "classify", rows, filter__where=["label >= 0"]).classes == ["0", "1", "2"]
    with pytest.raises(UserError, match="several labels"):
        made(tmp_path, "classify", [{"text": "a", "label": [0, 1]}])


def test_a_text_has_one_split_whatever_its_label_or_target(tmp_path):
    for objective, column in (("classify", "label"), ("seq2seq", "target")):
        rows = [{"text": f"Text {at // 2}", column: f"answer {at % 2}"} for at in range(60)]
        splits = [
            one.split for one in made(tmp_path, objective, rows, sample__val_share=0.5, sample__dedup=True)
        ]
        assert splits[::2] == splits[1::2] and len(splits) == 60 and set(splits) == {"train", "val"}


def test_a_scored_conversation_is_rendered_whole_for_a_reward_model(tmp_path):
    words = t.AutoTokenizer.from_pretrained(SMOLLM2)
    words.save_pretrained(tmp_path / "model")
    t.LlamaConfig(architectures=["LlamaForSequenceClassification"], num_labels=1).save_pretrained(
        tmp_path / "model"
    )
    rows = [chat("Snow?", "White.", score=0.5), {"prompt": "Snow?", "response": "White.", "score": 1}]
    for example, score in zip(job(tmp_path, tmp_path / "model", rows), (0.5, 1), strict=True):
        assert example.input_ids.tolist() == official(words, rows[0]["messages"])
        assert example.fields == {"label": score}


def test_a_filler_teaches_nothing(tmp_path):
    for objective, row in (
        ("classify", {"text": "a", "label": 1}),
        ("seq2seq", {"input": "a", "target": "b"}),
    ):
        made(tmp_path, objective, [row])
        (batch,) = tokloom.loader(tmp_path / "out", rank=1, world_size=2)
        labels = batch["labels"].flatten()
        assert batch.is_filler and torch.nn.functional.cross_entropy(torch.ones(len(labels), 2), labels) == 0


@pytest.mark.slow
def test_trl_trains_a_reward_model_on_pairs(tmp_path, llamas, settings):  # noqa: F811
    examples = made(tmp_path, "preference", pairs(6))
    done = cooked(
        "Reward",
        tmp_path,
        t.AutoModelForSequenceClassification.from_pretrained(llamas[0], num_labels=1),
        settings=settings,
    )
    assert done["is_trained"] and len(losses(done["trainer"])) == 2
    assert [row["chosen_ids"] for row in done["trainer"].train_dataset] == [
        one.input_ids.tolist() for one in examples
    ]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["uneven negatives", "scored pairs"])
def test_sentence_transformers_trains(tmp_path, settings, layout):  # noqa: F811
    from sentence_transformers import SentenceTransformer

    rows = [{"query": TEXTS[at], "pos": [OTHERS[at]], "neg": ["no", "never"][: at % 3]} for at in range(6)]
    if layout == "scored pairs":
        rows = [{"sentence1": TEXTS[at], "sentence2": OTHERS[at], "score": at / 6} for at in range(6)]
    job(tmp_path, MINILM, rows)
    done = cooked("Sentence", tmp_path, SentenceTransformer(MINILM, device="cpu"), settings=settings)
    assert (
        done["is_trained"]
        and len(losses(done["trainer"])) == 2
        and all(map(math.isfinite, losses(done["trainer"])))
    )
