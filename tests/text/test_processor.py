import pickle

import datasets
import pytest
from transformers import AutoTokenizer

import tokloom
from tests.runs import GPT2

TEXTS = ["Hello world", "", "Grüße, 世界!\n\n  indented", "I'm 12345"]


def test_hello_world():
    assert tokloom.processor_gpt2_tokenizer({"text": "Hello world"}) == {"ids": [15496, 995], "len": 2}


@pytest.mark.parametrize(
    "options", [{}, {"batched": True}, {"batched": True, "num_proc": 2}, {"num_proc": 2}]
)
def test_it_serves_datasets_map(options):
    mapped = datasets.Dataset.from_dict({"text": TEXTS * 2}).map(tokloom.processor(GPT2), **options)
    wanted = AutoTokenizer.from_pretrained(GPT2)(TEXTS * 2).input_ids
    assert (list(mapped["ids"]), list(mapped["len"])) == (wanted, list(map(len, wanted)))


def test_tiktoken_gives_the_ids_of_the_same_vocabulary():
    wanted = AutoTokenizer.from_pretrained(GPT2)(TEXTS).input_ids
    assert tokloom.processor("tiktoken:gpt2")({"text": TEXTS})["ids"] == wanted


@pytest.mark.slow
def test_the_tokenizers_bos_is_kept_and_no_eos_is_added(tmp_path):
    reference = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    wanted = [reference.bos_token_id, *reference.encode("Hello world", add_special_tokens=False)]
    assert tokloom.processor("FacebookAI/xlm-roberta-base")({"text": "Hello world"})["ids"] == wanted


def test_a_callable_is_a_tokenizer():
    assert tokloom.processor(str.encode)({"text": ["ab"]}) == {"ids": [[97, 98]], "len": [2]}


def test_gemma_pickles_without_being_loaded():
    assert pickle.loads(pickle.dumps(tokloom.processor_gemma3_tokenizer)).tokenizer == "google/gemma-3-270m"


@pytest.mark.parametrize("example", [{"body": "a"}, {"text": None}, {"text": ["a", 7]}, {"text": 7}])
def test_what_is_no_text_is_refused(example):
    with pytest.raises(tokloom.UserError, match="text"):
        tokloom.processor_gpt2_tokenizer(example)
