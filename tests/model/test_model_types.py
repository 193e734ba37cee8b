"""A sample of the table of packable model types is still true, and `auto` follows the table."""

import pytest

import tokloom
from tests.runs import write_jsonl
from tests.safety.support import byte_model, job
from tokloom.tokenizer import model_types
from tools.flash import flash_attention
from tools.model_types import classes, encoders, packed_result, tiny_models, verdict


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return packed_result(tmp_path_factory.mktemp("packed"))


def test_the_table_names_every_class_once():
    groups = model_types.PACKABLE, model_types.LEAKING, model_types.UNTESTED
    assert sorted(name for group in groups for name in group) == sorted(classes())
    assert encoders() == model_types.ENCODERS


@pytest.mark.parametrize(
    ("name", "group"),
    [
        *((name, "PACKABLE") for name in ("llama", "gpt2", "qwen3_moe", "gemma3_text", "qwen2_5_vl")),
        *((name, "LEAKING") for name in ("bloom", "mpt", "deepseek_v4", "gpt_neo")),
    ],
)
def test_the_check_gives_what_the_table_says(packed, name, group):
    assert verdict(name, packed)[0] == group and name in getattr(model_types, group)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_the_default_batch_is_safe_under_flash_attention(packed, batch_size):
    model = next(tiny_models("llama"))
    with flash_attention(model):
        assert tokloom.check_packing(model, tokloom.loader(packed, batch_size=batch_size))
        assert not tokloom.check_packing(
            model, tokloom.loader(packed, batch_size=batch_size, isolation="none")
        )


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("config", "strategy"),
    [
        ({"model_type": "llama"}, "best"),
        *(({"model_type": name}, "pad") for name in ("bloom", "mpt", "deepseek_v32", "deepseek_v4", "new")),
        ({"model_type": "llava", "text_config": {"model_type": "bloom"}}, "pad"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "pad"),
    ],
)
def test_auto_packs_only_what_is_proved_safe(tmp_path, monkeypatch, config, strategy):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/a.jsonl", [{"prompt": f"Say {at}.", "answer": "No."} for at in range(3)])
    said = job(byte_model("model", **config)).stdout
    assert tokloom.load("out").settings.strategy == strategy and ("not packed" in said) == (strategy == "pad")
