"""Packing that cannot leak, and the check that shows it."""

import pytest
import torch
import transformers

import tokloom
from tests.model.test_vision import TALKS, made, official_processor
from tests.model.tiny import tiny_model
from tests.runs import SMOLLM2, SMOLVLM, build, cli, write_jsonl, write_photo
from tests.training.support import built, chat
from tokloom.tokenizer.profile import leaking_layers
from tools.flash import flash_attention

SHORT = [
    chat("Name a colour.", "Teal.", system="Hi"),
    chat("Again.", "Red.", system="Hi"),
    chat("Count.", "One."),
]


@pytest.mark.slow
def test_it_passes_for_smollm2_and_fails_without_isolation(tmp_path):
    built(tmp_path, SHORT, model=SMOLLM2, pack__max_len=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()
    for options in ({}, {"isolation": "mask", "padding_side": "left"}):
        loader = tokloom.loader(tmp_path / "out", **options)
        check = tokloom.check_packing(model, loader)
        assert check.passed and (check.examples, check.rows) == (3, 2) and str(check).startswith("passed")
    assert model.training and loader.state_dict()["row"] == 0
    leaking = tokloom.check_packing(model, tokloom.loader(tmp_path / "out", isolation="none"))
    assert not leaking and leaking.difference > 1
    with pytest.raises(tokloom.UserError, match=r"what tokloom\.loader returned"):
        tokloom.check_packing(model, [])


@pytest.mark.slow
def test_it_passes_for_smolvlm(tmp_path):
    built(
        tmp_path,
        [SHORT[0], chat("<image>What?", "Noise.", images=["0.png"])],
        model=SMOLVLM,
        image_max_len=64,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    check = tokloom.check_packing(model, tokloom.loader(tmp_path / "out"))
    assert check.passed and (check.examples, check.rows) == (2, 1)


@pytest.mark.slow
def test_qwen3_5_is_not_packed_unasked_and_leaks_when_it_is(tmp_path, models):
    folder = models / "qwen3_5"
    model, talks = tiny_model(folder, official_processor(folder)), [TALKS[0], TALKS[3], TALKS[3]]
    assert "not packed: the model has linear attention" in made(tmp_path, talks, model=folder)
    check = tokloom.check_packing(model, tokloom.loader(tmp_path / "out", batch_size=3))
    assert check.passed and check.examples == check.rows == 3
    done = cli("run", "--config", "out/config.json", "-Spack.strategy=best", "--out", "out", cwd=tmp_path)
    assert "warning: pack.strategy is best, but the model has linear attention" in done.stderr
    for isolation in ("positions", "mask"):
        check = tokloom.check_packing(model, tokloom.loader(tmp_path / "out", isolation=isolation))
        assert not check.passed and "leak" in str(check)


@pytest.mark.parametrize(("name", "by_default"), [("qwen3_vl", True), ("mistral3", False)])
@pytest.mark.slow
def test_other_vision_models_keep_packed_examples_apart(tmp_path, models, name, by_default):
    talks, model = (
        [TALKS[0], TALKS[3], TALKS[0]],
        tiny_model(models / name, official_processor(models / name)),
    )
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, 64)  # all logits would take gigabytes
    assert ("not packed" in made(tmp_path, talks, model=models / name)) != by_default
    made(tmp_path, talks, model=models / name, pack__strategy="best")
    check = tokloom.check_packing(model, tokloom.loader(tmp_path / "out"))
    assert check.passed and (check.examples, check.rows) == (3, 1)
    made(tmp_path, talks * 2, model=models / name, pack__strategy="best", pack__max_images=2)
    with flash_attention(model):
        check = tokloom.check_packing(model, tokloom.loader(tmp_path / "out"))
    assert check.passed and check.examples > check.rows == 2


@pytest.mark.parametrize(
    ("kinds", "leaks"),
    [
        (
            "qwen3_5 qwen3_next lfm2 lfm2_vl mamba jamba falcon_h1 recurrent_gemma minimax rwkv",
            True,
        ),
        ("llama gemma3 gemma3n qwen3_vl qwen2_5_omni gpt_oss mllama deepseek_v3 llama4 gpt2 idefics3", False),
    ],
)
def test_layers_that_carry_state_are_known_from_the_configuration(kinds, leaks):
    for kind in kinds.split():
        assert (
            bool(leaking_layers(transformers.AutoConfig.for_model(kind).get_text_config().to_dict())) == leaks
        ), kind


@pytest.mark.parametrize("prompt", ["Describe the image.", "What is <|im_end|> this?", ""])
@pytest.mark.slow
def test_the_prompt_after_a_captions_image_can_be_changed(tmp_path, models, prompt):
    write_photo(tmp_path / "data/a.png", 0, (56, 56))
    write_jsonl(tmp_path / "data/a.jsonl", [{"image": "a.png", "caption": "Noise"}])
    keys = {} if "Describe" in prompt else {"pack__image_prompt": prompt}
    build(tmp_path / "out", data=tmp_path / "data", model=models / "qwen2_5_vl", **keys)
    words = transformers.AutoTokenizer.from_pretrained(models / "qwen2_5_vl")
    expected = words.encode(f"<|im_start|>user\n<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>")
    expected += words.encode(prompt, split_special_tokens=True) + words.encode("<|im_end|>\n")
    inputs = tokloom.prepare_decoder_inputs(tokloom.load(tmp_path / "out")[:1], separate=True)
    assert inputs["image"]["input_ids"][0].tolist() == expected
