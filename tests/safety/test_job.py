"""A model's name and some data are enough: the job and its limits follow from those two."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml

import tokloom
from tests import tiny_models
from tests.objectives.support import labelled, pairs, questions, triplets
from tests.runs import GPT2, write_jsonl, write_photo
from tests.safety.support import byte_model, call, job, stored_texts, tokenise
from tests.training.support import chat
from tokloom.tokenizer.profile import read_profile

pytestmark = pytest.mark.usefixtures("no_report")


def test_every_record_is_kept_whole(llama):
    answers = [f"Answer {at}." + " Yes." * 10 * at for at in range(60)]
    write_jsonl(Path("data/chats.jsonl"), [chat("Why?", answer) for answer in answers])
    done = job(llama)
    assert done.stdout.startswith("job: next_token on conversations") and not done.stderr
    assert "every record, not truncated" in done.stdout.splitlines()[0]
    assert stored_texts() == [f"User: Why?\nAssistant: {answer}" for answer in answers]
    assert tokloom.load("out").settings.max_len == 4096


@pytest.mark.parametrize(
    ("rows", "objective"),
    [
        (pairs(3), "preference"),
        (labelled(4), "preference"),
        (triplets(3), "contrastive"),
        ([{"prompt": f"Count to {at}."} for at in range(3)], "prompt"),
        ([chat(f"Count to {at}.") for at in range(3)], "prompt"),
        (questions(3), "next_token"),
        ([{"text": "A loom."}], "next_token"),
    ],
)
def test_the_layout_decides_the_objective_for_run_check_and_init(llama, rows, objective):
    write_jsonl(Path("data/rows.jsonl"), rows)
    assert job(llama).stdout.startswith(f"job: {objective} on")
    assert len(tokloom.load("out")) == len(rows)
    assert call("check", "data", "--model", llama).stdout.startswith(f"job: {objective} on")
    assert call("init", "project", "--model", llama, "--data", "data").stdout.startswith(f"job: {objective}")
    written = yaml.safe_load(Path("project/params.yaml").read_text())
    assert (written["objective"], written["sample_size"], written["text_max_len"]) == (objective, "all", None)
    assert written["data"] == "../data"


def test_files_for_two_objectives_are_refused(llama):
    write_jsonl(Path("data/a.jsonl"), pairs(2))
    write_jsonl(Path("data/b.jsonl"), triplets(2))
    assert (
        "a.jsonl is for preference and b.jsonl is for contrastive" in job(llama, "source=.", status=2).stderr
    )


def test_conversations_ask_for_a_model():
    write_jsonl(Path("data/chats.jsonl"), [chat("Q", "A")])
    assert "--model" in job(None, status=2).stderr
    assert "--model" in call("init", "project", "--data", "data", status=2).stderr
    assert "stops a run: conversations need a model" in call("check", "data").stdout
    assert not Path("out").exists() and not Path("project/params.yaml").exists()


def test_the_captions_preset_says_that_it_is_a_sample(llama):
    write_jsonl(Path("data/a.jsonl"), [{"text": f"{at} " * 100} for at in range(60)])
    said = job(llama, "--preset", "captions").stdout
    assert "only a sample" in said.splitlines()[0]
    assert np.load("out/text_input_ids.npy").shape == (50, 128)


def test_a_corpus_prints_only_what_it_made(llama):
    write_jsonl(Path("data/a.jsonl"), [{"text": "A loom."}])
    said = job(llama).stdout
    assert [word for word in ("encode", "vbpe", "export", "frozen", "text_input_ids") if word in said] == []
    said = job(llama, "text_max_len=8", "image_max_len=4").stdout
    assert "text_input_ids (1, 8)" in said and "not saved" in said


@pytest.mark.parametrize("preset", [(), ("--preset", "corpus")])
def test_no_row_is_longer_than_the_context(preset):
    write_jsonl(Path("data/a.jsonl"), [{"text": (text := "A loom weaves. " * 800)}])
    job(GPT2, *preset)
    rows = [row.input_ids for row in tokloom.loader("out").dataset.rows]
    assert max(map(len, rows)) == transformers.AutoConfig.from_pretrained(GPT2).n_positions
    assert sum(map(len, rows)) == len(transformers.AutoTokenizer.from_pretrained(GPT2).encode(text)) + 1
    assert "above the context" in job(GPT2, *preset, "pack.max_len=2048", status=2).stderr


def test_tokenise_keeps_to_the_context_of_a_model_but_not_of_a_tokenizer():
    write_jsonl(Path("data/a.jsonl"), [{"text": "x" * 99}])
    model = byte_model("model", max_position_embeddings=64)
    call("tokenise", "data", "out", "--model", model)
    assert [len(row.input_ids) for row in tokloom.loader("out").dataset.rows] == [64, 36]
    assert (
        "takes 64" in call("tokenise", "data", "x", "--model", model, "--max-seq-length", 65, status=2).stderr
    )
    tokenise(model, "data", "own", "--max-seq-length", 128)
    assert [len(row.input_ids) for row in tokloom.loader("own").dataset.rows] == [100]


@pytest.mark.parametrize(("model_type", "kind"), [("bert", "an encoder,"), ("t5", "an encoder-decoder")])
@pytest.mark.parametrize("rows", [[chat("Q", "A")], [{"text": "A loom."}], pairs(2)])
def test_a_job_that_the_model_cannot_train_on_stops(model_type, kind, rows):
    keys = ["objective=next_token"] * ("messages" in rows[0] and model_type == "t5")  # else it is seq2seq
    write_jsonl(Path("data/a.jsonl"), rows)
    said = job(model := byte_model("model", model_type), *keys, status=2).stderr
    assert kind in said and "tokenise.tokenizer" in said
    job(None, f"tokenise.tokenizer={model}")


def test_a_text_beyond_an_embedding_models_positions_stops_and_the_advice_works():
    model = byte_model("model", "bert", max_position_embeddings=512)
    write_jsonl(Path("data/a.jsonl"), [*triplets(2), {"query": "Long?", "positive": "x" * 642}])
    assert "set text_max_len: 512" in job(model, status=2).stderr
    job(model, "text_max_len=512")
    assert len(tokloom.load("out")[2].sequences["positive"].input_ids) == 512


def test_an_embedding_model_gets_its_own_prefixes():
    model = byte_model("model", "bert")
    prompts = {"prompts": {"query": "q: ", "document": "d: "}}
    (model / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    write_jsonl(Path("data/a.jsonl"), triplets(1))
    job(model)
    texts = [bytes(one.input_ids.tolist()) for one in tokloom.load("out")[0].sequences.values()]
    assert texts == [b"q: query 0", b"d: passage 0", b"d: other 0"]


@pytest.mark.slow
def test_jinas_captions_are_queries_and_its_images_have_their_own_size(qwen_files):
    model = tiny_models.qwen2_5_vl(Path("jina"), qwen_files)
    config = json.loads((model / "config.json").read_text()) | {"architectures": ["JinaEmbeddingsV4Model"]}
    (model / "config.json").write_text(json.dumps(config))
    photo = write_photo(Path("data/a.png"), 0, (500, 375))
    write_jsonl(Path("data/a.jsonl"), [{"image": "a.png", "caption": "Noise"}])
    job(model)
    (example,) = tokloom.load("out")
    words = transformers.AutoTokenizer.from_pretrained(qwen_files)
    assert example.text_ids.tolist() == words.encode("Query: Noise")
    official = transformers.Qwen2VLImageProcessorPil.from_pretrained(qwen_files)
    pixels = official(transformers.image_utils.load_image(str(photo)))["pixel_values"]
    assert np.array_equal(example.images[0].array(), pixels) and len(pixels) > 256


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("config", "kind", "context"),
    [
        ({"model_type": "gpt2"}, "decoder", 1024),
        ({"model_type": "mpt", "max_seq_len": 4096}, "decoder", 4096),
        ({"model_type": "qwen2", "max_position_embeddings": 32768, "rope_scaling": YARN}, "decoder", 131072),
        ({"model_type": "llava", "text_config": {"max_position_embeddings": 300}}, "decoder", 300),
        ({"model_type": "bert"}, "encoder", 512),
        ({"model_type": "xlm-roberta", "max_position_embeddings": 514}, "encoder", 512),
        ({"model_type": "clip", "text_config": {"hidden_size": 512}}, "encoder", 77),
        ({"model_type": "llava"}, "decoder", None),
        ({"model_type": "deepseek_v3"}, "decoder", None),
        (
            {"model_type": "llama", "max_position_embeddings": 131072, "rope_scaling": LLAMA3},
            "decoder",
            131072,
        ),
        ({"model_type": "bart"}, "encoder-decoder", 1024),
        ({"model_type": "new", "architectures": ["NewForCausalLM"]}, "decoder", None),
        ({"model_type": "new"}, None, None),
    ],
)
def test_the_profile_is_read_from_the_models_files(config, kind, context):
    (path := Path("config.json")).write_text(json.dumps(config))
    profile = read_profile({path.name: path}, {}, 10**30)
    assert (profile.kind, profile.context) == (kind, context)


def test_init_takes_a_models_path_from_the_project():
    write_jsonl(Path("data/a.jsonl"), [{"text": "A loom."}])
    byte_model("own")
    refusal = call("init", "project", "--model", "own", "--data", "data", status=2).stderr
    assert "copy it to project/models/own, and name it models/own" in refusal
    byte_model("project/models/own")
    call("init", "project", "--model", "models/own", "--data", "data")


def test_init_takes_fields_that_name_another_objective(llama):
    write_jsonl(Path("data/a.jsonl"), [{"prompt": "Snow?", "good": "White.", "bad": "Pink."}])
    fields = "-Ssource.fields.chosen=good", "-Ssource.fields.rejected=bad"
    said = call("init", "project", "--model", llama, "--data", "data", *fields).stdout
    assert said.startswith("job: preference")
