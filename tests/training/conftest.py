import pytest

from tests import tiny_models
from tests.runs import SMOLLM2, SMOLVLM
from tokloom.pipeline import all_stages as stages


@pytest.fixture(scope="package", autouse=True)
def no_report():
    """Nothing here reads the report, which is the slowest stage of a small run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "STAGES", stages.STAGES[:-1])
        yield


@pytest.fixture(scope="package")
def smollm2_words():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="package")
def qwen_words(qwen_files):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(qwen_files)


@pytest.fixture(scope="package")
def qwen(qwen_files, tmp_path_factory):
    """A tiny Qwen2.5-VL, with weights large enough for its context to matter."""
    import torch
    from transformers import AutoModelForImageTextToText

    folder = tiny_models.qwen2_5_vl(tmp_path_factory.mktemp("qwen"), qwen_files)
    model = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
    for weights in model.parameters():
        if weights.ndim > 1:
            weights.normal_(0, 0.4, generator=torch.Generator().manual_seed(weights.numel()))
    return model


@pytest.fixture(scope="package")
def qwen_keys(qwen_files):
    return {"tokenise__tokenizer": qwen_files, "encode__encoder": "patches", "encode__model": qwen_files}


@pytest.fixture(scope="package")
def tiny_smolvlm(tmp_path_factory):
    """The folder of a tiny SmolVLM with the real one's tokenizer and template."""
    import transformers as t

    folder = tiny_models.smolvlm(tmp_path_factory.mktemp("smolvlm"))
    words = t.AutoProcessor.from_pretrained(SMOLVLM)
    model = t.AutoModelForImageTextToText.from_pretrained(folder)
    model.resize_token_embeddings(len(words.tokenizer), mean_resizing=False)
    model.config.image_token_id = words.image_token_id
    model.save_pretrained(folder)
    words.tokenizer.chat_template = words.chat_template
    words.tokenizer.save_pretrained(folder)
    return folder
