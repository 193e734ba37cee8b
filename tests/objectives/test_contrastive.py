"""Anchors, positives and negatives: their ids and pixels, and batches without false negatives."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokloom
from tests import tiny_models
from tests.objectives.support import made, triplets
from tests.runs import build, read_jsonl, write_jsonl, write_photo
from tests.sources.saving import parquet, picture, save
from tests.training.test_models import JINA_ROW, jina_forward
from tokloom import UserError
from tokloom.cli.main import main
from tokloom.dataset.sampler import distinct_steps
from tokloom.store.arrays import Ragged, offsets_of

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def jina(qwen_files, tmp_path_factory):
    """Jina v4's config.json is Qwen2.5-VL's, under an architecture of its own and without a model_type."""
    folder = tiny_models.qwen2_5_vl(tmp_path_factory.mktemp("jina"), qwen_files)
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps({**config, "architectures": ["JinaEmbeddingsV4Model"]}))
    return folder


def texts_of(examples):
    return [{role: examples.decode(one.input_ids) for role, one in own.sequences.items()} for own in examples]


def test_the_usual_layouts_give_each_role_its_text(tmp_path):
    rows = [
        {"anchor": "a", "positive": "b"},
        {"query": "c", "pos": ["d", "e"], "neg": ["f", "g"]},
        {"query": "h", "positive": "i", "negative_1": "j", "negative_2": "k"},
        {
            "query": "l",
            "positive_passages": [{"docid": 1, "text": "m"}],
            "negative_passages": [{"text": "n"}],
        },
        {"question": "o", "answer": "p"},
    ]
    roles = ("anchor", "positive", "negative_1", "negative_2")
    expected = [dict(zip(roles, own, strict=False)) for own in ("ab", "cdfg", "cefg", "hijk", "lmn", "op")]
    assert texts_of(made(tmp_path, "contrastive", rows)) == expected


def test_named_fields_and_prefixes_give_the_tokenizers_own_ids(tmp_path):
    from transformers import AutoTokenizer

    name, fields = "google-bert/bert-base-uncased", {"anchor": "q", "positive": "d", "negative": ["x", "y"]}
    keys = {"tokenise__prefix": "query: ", "tokenise__passage_prefix": "passage: ", "text_max_len": 8}
    rows = [{"q": "snow", "d": "it is white", "x": "it is pink, or so I am told", "y": "no"}]
    source = {"path": "rows.jsonl", "fields": fields}
    made(tmp_path, "contrastive", rows, source=source, tokenise__tokenizer=name, **keys)
    (batch,), words = tokloom.loader(tmp_path / "out"), AutoTokenizer.from_pretrained(name)
    texts = ["query: snow", *(f"passage: {rows[0][key]}" for key in "dxy")]
    for own, text in zip(batch.values(), texts, strict=True):
        wanted = words(
            [text], truncation=True, max_length=8, return_token_type_ids=False, return_tensors="pt"
        )
        assert own.keys() == wanted.keys() and all(torch.equal(own[key], wanted[key]) for key in own)


def test_a_positive_among_the_negatives_is_rejected(tmp_path):
    rows = [*triplets(1), {"query": "a", "positive": "b", "negative": "b"}]
    rows.append({"query": "a", "positive": "b c d e", "negative": "b c d f"})
    assert len(made(tmp_path, "contrastive", rows, text_max_len=3, sample__max_rejected=1)) == 1
    assert read_jsonl(tmp_path / "out/sample/rejected.jsonl")[0]["reason"].startswith("equal sides")
    assert read_jsonl(tmp_path / "out/pack/dropped.jsonl")[0]["reason"].startswith(
        "equal sides after truncation"
    )


def test_pairs_with_a_label_are_not_all_taken_as_positives(tmp_path):
    rows = [{"anchor": "a", "positive": "b", "label": label} for label in (1, 0)]
    with pytest.raises(UserError, match="label seems to say which texts are positives"):
        made(tmp_path, "contrastive", rows)


@pytest.mark.slow
def test_jina_gets_its_prefixes_and_its_own_form_of_images(tmp_path, qwen_files, jina, qwen):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoTokenizer

    rows = [{"query": f"query {at}", "positive": f"{at}.png", "negative": "a text"} for at in range(2)]
    photos = [Image.open(write_photo(tmp_path / f"data/{at}.png", at, (60 + 60 * at, 90))) for at in range(2)]
    made(tmp_path, "contrastive", rows, model=jina)
    (batch,) = tokloom.loader(tmp_path / "out", shuffle=False)
    words = AutoTokenizer.from_pretrained(qwen_files)
    pixels = AutoImageProcessor.from_pretrained(qwen_files, backend="pil")(photos, return_tensors="pt")
    counts = pixels["image_grid_thw"].prod(1).tolist()
    texts = {"anchor": ["Query: query 0", "Query: query 1"], "negative_1": ["Passage: a text"] * 2}
    texts["positive"] = [JINA_ROW.format("<|image_pad|>" * (count // 4)) for count in counts]
    patches = torch.nn.utils.rnn.pad_sequence(pixels["pixel_values"].split(counts), batch_first=True)
    for role, own in texts.items():
        wanted = dict(words(own, padding=True, return_tensors="pt"))
        wanted |= {**pixels, "pixel_values": patches} if role == "positive" else {}
        assert batch[role].keys() == wanted.keys()
        assert all(torch.equal(batch[role][name], wanted[name]) for name in wanted)
    assert jina_forward(qwen, **batch["positive"]).isfinite().all()


@pytest.mark.slow
def test_a_contrastive_step_runs_on_qwen_with_text_anchors_and_image_positives(tmp_path, either, qwen_files):
    from transformers import AutoModel

    folder = tiny_models.qwen2_5_vl(tmp_path / "qwen", qwen_files)
    keys = {"model": folder, "objective": "contrastive", "image_max_len": 64}
    file = either.path("captions.jsonl", "flickr8k/captions.txt")
    build(tmp_path / "out", data=file.parent, source=file.name, **keys)
    model, batch = (
        AutoModel.from_pretrained(folder),
        next(iter(tokloom.loader(tmp_path / "out", batch_size=4))),
    )
    assert "pixel_values" in batch["positive"] and "pixel_values" not in batch["anchor"]

    def embedded(inputs):
        states = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    optimiser, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(3):
        scores = embedded(batch["anchor"]) @ embedded(batch["positive"]).T
        losses.append(torch.nn.functional.cross_entropy(scores * 10, torch.arange(4)))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] and model.visual.patch_embed.proj.weight.grad.any()


def test_a_dual_encoder_gets_ids_for_one_tower_and_pixels_for_the_other(tmp_path):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoTokenizer

    folder = tiny_models.clip(tmp_path / "clip")
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    made(tmp_path, "contrastive", [{"images": ["0.png"], "caption": "noise"}], model=folder)
    (batch,) = tokloom.loader(tmp_path / "out")
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    wanted = processor(Image.open(tmp_path / "data/0.png"), return_tensors="pt")
    assert list(batch["anchor"]) == ["input_ids", "attention_mask"] and list(batch["positive"]) == [
        "pixel_values"
    ]
    assert torch.equal(batch["positive"]["pixel_values"], wanted["pixel_values"])


def test_images_inside_a_table_can_play_any_role(tmp_path):
    png, jpeg = ({"bytes": picture(form), "path": None} for form in ("PNG", "JPEG"))
    save(tmp_path / "data", {"d.parquet": parquet([{"anchor": png, "positive": "red", "negative": jpeg}])})
    build(tmp_path / "out", data=tmp_path / "data", objective="contrastive")
    (example,) = tokloom.load(tmp_path / "out")
    files = [[image.source_bytes() for image in one.images] for one in example.sequences.values()]
    assert files == [[png["bytes"]], [], [jpeg["bytes"]]]


def test_no_batch_holds_a_photo_twice_and_every_caption_comes_once(tmp_path, either):
    keys = {"data": either.path(".", "coco"), "source": either.value("captions.jsonl", "auto")}
    build(tmp_path / "out", objective="contrastive", sample_size=120, image_max_len=16, **keys)
    loader, seen = tokloom.loader(tmp_path / "out", None, batch_size=16), []
    examples = tokloom.load(tmp_path / "out")
    assert len({example.sequences["positive"].images[0].hash for example in examples}) < len(examples)
    for step in loader.batch_sampler:
        photos = [loader.dataset[at].sequences["positive"].images[0].hash for at in step]
        assert len(set(photos)) == len(photos)
        seen += step
    assert sorted(seen) == list(range(len(examples)))


@given(
    st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=4), min_size=1, max_size=60), st.integers(1, 8)
)
def test_steps_hold_every_record_once_and_no_false_negative(records, size):
    described = np.array([(1, key % 2, key) for keys in records for key in keys])
    steps = distinct_steps(
        Ragged(described, offsets_of(list(map(len, records)))).entry, np.arange(len(records)), size
    )
    assert sorted(record for step in steps for record in step) == list(range(len(records)))
    for step in steps:
        assert 0 < len(step) <= size and len({tuple(key % 2 for key in records[at]) for at in step}) == 1
        assert not any(
            set(records[at][:2]) & set(records[other]) for at in step for other in step if other != at
        )


def test_records_that_never_clash_fill_their_steps():
    described = np.array([(1, 0, key) for key in range(200)])
    steps = distinct_steps(Ragged(described, np.arange(0, 201, 2)).entry, np.arange(100), 8)
    assert list(map(len, steps)) == [8] * 12 + [4]


def test_ranks_share_no_positive_and_a_state_resumes_at_the_next_step(tmp_path):
    rows = [{"query": f"query {at}", "positive": f"passage {at % 7}", "id": at} for at in range(30)]
    made(tmp_path, "contrastive", rows, source={"path": "rows.jsonl", "keep": ["id"]})

    def loader(rank=0, **options):
        return tokloom.loader(tmp_path / "out", **{"batch_size": 2, "rank": rank, "world_size": 2, **options})

    def ids(batches):
        return [[] if batch.is_filler else batch.fields["id"] for batch in batches]

    steps = [first + second for first, second in zip(ids(loader(0)), ids(loader(1)), strict=True)]
    assert sorted(at for step in steps for at in step) == list(range(30))
    assert all(len({at % 7 for at in step}) == len(step) for step in steps)
    whole, stopped, resumed = loader(), loader(), loader()
    epochs = ids(whole) + ids(whole)
    before = ids(batch for _, batch in zip(range(3), stopped, strict=False))
    resumed.load_state_dict(stopped.state_dict())
    assert before + ids(resumed) + ids(resumed) == epochs
    assert {len(step) for step in ids(loader(drop_last=True))} == {2}
    with pytest.raises(UserError, match="another step_rows"):
        loader(batch_size=3).load_state_dict(stopped.state_dict())


def listed(examples):
    return [[examples.decode(one.input_ids) for one in example.sequences.values()] for example in examples]


def asked(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": asked("q"),
            "positive_messages": [asked("a"), asked("b")],
            "negative_messages": [asked("n")],
        },
        {"query": "q", "response": ["a", "b"], "rejected_response": ["n"]},
        {"query": "q", "passages": ["a", "n", "b"], "labels": [1, 0, True]},
        {"query": "q", "passages": [{"text": text, "label": text != "n"} for text in "anb"]},
        {"query": "q", "passages": {"passage_text": ["a", "n", "b"], "is_selected": [1, 0, 1]}},
    ],
)
def test_each_layout_gives_an_example_for_each_positive(tmp_path, row):
    examples = made(tmp_path, "auto", [row], export__formats=["parquet"])
    assert listed(examples) == [["q", "a", "n"], ["q", "b", "n"]]
    assert [list(row.values()) for row in examples.to_datasets()] == listed(examples)
    exported = pq.read_table(tmp_path / "out/export/parquet/train-00000.parquet")["positive_input_ids"]
    assert list(map(examples.decode, exported.to_pylist())) == ["a", "b"]
    main(["verify", str(tmp_path / "out"), "--against-source"])


@pytest.mark.parametrize(
    "row",
    [
        {"sentence1": "q", "sentence2": "a", "score": 0.02},
        {"query": "q", "passages": ["a", "b"], "scores": [0.9, 0.1]},
        {"query": "q", "passages": [{"text": "a", "relevance": 3}, {"text": "b", "relevance": 0}]},
    ],
)
def test_a_score_beside_positives_stops(tmp_path, row):
    with pytest.raises(UserError, match="seems to say which texts are positives"):
        made(tmp_path, "contrastive", [row])


def test_a_condition_on_the_label_settles_it(tmp_path):
    rows = [{"query": "q", "passage": text, "label": label} for text, label in (("a", 1), ("n", 0))]
    assert listed(made(tmp_path, "contrastive", rows, filter__where=["label == 1"])) == [["q", "a"]]


def test_beir_is_joined_and_split_by_its_qrels(tmp_path):
    write_jsonl(tmp_path / "data/queries.jsonl", [{"_id": key, "text": f"query {key}"} for key in (1, 2, 3)])
    corpus = [
        {"_id": "a", "title": "Bees", "text": "dance"},
        {"_id": "b", "text": "B"},
        {"_id": "c", "text": "C"},
    ]
    write_jsonl(tmp_path / "data/corpus.jsonl", corpus)
    (tmp_path / "data/qrels").mkdir()
    (tmp_path / "data/qrels/train.tsv").write_bytes(
        b"\xef\xbb\xbfquery-id\tcorpus-id\tscore\r\n1\ta\t2\r\n2\tb\t1\r\n1\tb\t0\r\n"
    )
    (tmp_path / "data/qrels/test.tsv").write_text("3\tc\t1")

    def read():
        build(tmp_path / "out", "chat", data=tmp_path / "data", objective="auto")
        return [listed(tokloom.load(tmp_path / "out", split)) for split in ("train", "test")]

    assert read() == [[["query 1", "Bees dance", "B"], ["query 2", "B"]], [["query 3", "C"]]]
    write_jsonl(tmp_path / "data/corpus.jsonl", [*corpus[:2], {"_id": "c", "text": "changed"}])
    assert read()[1] == [["query 3", "changed"]]


def test_every_row_of_to_datasets_has_as_many_negatives_and_keeps_to_text_max_len(tmp_path):
    rows = [{"query": f"q{at}", "pos": f"p{at} a b c", "neg": ["n", "m"][:at]} for at in range(3)]
    made_rows = made(tmp_path, "contrastive", rows, text_max_len=3).to_datasets()
    assert [list(row.values()) for row in made_rows] == [
        ["q0", "p0 a", "p1 a", "p1 a"],
        ["q1", "p1 a", "n", "n"],
        ["q2", "p2 a", "n", "m"],
    ]


def test_a_loader_without_in_batch_negatives_says_so_at_once(tmp_path, caplog):
    made(tmp_path, "contrastive", [{"query": f"q{at}", "positive": "same"} for at in range(4)])
    with pytest.raises(UserError, match="no two examples can share one"):
        tokloom.loader(tmp_path / "out", batch_size=4)
    made(tmp_path, "contrastive", [{"query": f"q{at}", "positive": f"p{at}"} for at in range(4)])
    with pytest.raises(UserError, match="batch_size is 1"):
        tokloom.loader(tmp_path / "out", batch_size=1)
    made(tmp_path, "contrastive", triplets(4))
    tokloom.loader(tmp_path / "out", batch_size=1)
    assert "only each example's own negatives" in caplog.text


def test_a_row_of_many_positives_and_negatives_stores_each_once(tmp_path):
    row = {"query": "q", "pos": [f"p{at}" for at in range(2500)], "neg": [f"n{at}" for at in range(2500)]}
    examples = made(tmp_path, "contrastive", [row])
    assert len(examples) == 2500 and examples.stores.size < 5_000_000
    assert [examples.decode(one.input_ids) for one in examples[-1].sequences.values()] == [
        "q",
        "p2499",
        *row["neg"],
    ]
