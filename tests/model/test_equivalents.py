"""Rewritten definitions on fastokens, and tokens as text, against the `tokenizers` library."""

import json

import pytest
import tokenizers
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from isal import igzip

from tests.model.test_fast_chat import quick, texts
from tests.runs import slow_unless
from tokloom.core.settings import TokeniseSettings
from tokloom.tokenizer.engines import fast_engine, reference_engine
from tokloom.tokenizer.equivalents import equivalent
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.spelling import Speller
from tokloom.tokenizer.tokenizer import from_definition, read_definition

numerals = st.text(
    st.characters(categories=["Nd", "Nl", "No", "Zs"]) | st.sampled_from("019 a\U00011f50\U0001d2c0")
)


def definition_of(model):
    return read_definition(resolve(TokeniseSettings(tokenizer=str(model))).place)


@pytest.mark.parametrize("special_as_text", [False, True])
@pytest.mark.parametrize(("name", "step"), [("smolvlm2", b'"Digits"'), ("phi3_5", b'"Metaspace"')])
def test_a_rewritten_definition_gives_the_references_ids(data, models, name, step, special_as_text):
    reference = from_definition(definition := definition_of(models / name))
    reference.encode_special_tokens = special_as_text
    assert step in definition.encode() and step not in equivalent(definition, reference).definition
    engine, refusal = fast_engine(definition, reference)
    assert refusal is None

    def check(batch):
        try:
            got, wanted = engine(batch), reference_engine(reference)(batch)
        except ValueError as error:  # SmolVLM2 lacks a few bytes, and the reference then redoes the shard
            assert "has no token in vocabulary" in str(error)
            reject()
        assert (got.values.tolist(), got.offsets.tolist()) == (
            wanted.values.tolist(),
            wanted.offsets.tolist(),
        )

    tokens = st.sampled_from([token.content for token in reference.get_added_tokens_decoder().values()])
    joined = st.lists(texts | numerals | tokens, max_size=4).map("".join)
    settings(quick, max_examples=200)(given(st.lists(joined, min_size=1, max_size=4))(check))()
    with igzip.open(min(data.glob("text/corpus/*"))) as file:
        check([json.loads(line)["text"] for line in file][::15])


@pytest.mark.parametrize(
    "name",
    slow_unless(
        [
            "smolvlm2",
            "llava_1_5",
            "phi3_5",
            "gemma2",
            "google/flan-t5-small",
            "sentence-transformers/all-MiniLM-L6-v2",
        ],
        "llava_1_5",
        "smolvlm2",
    ),
)
def test_the_speller_spells_as_the_reference_does(models, name):
    reference = from_definition(definition := definition_of(name if "/" in name else models / name))
    size = reference.get_vocab_size()
    reference.add_special_tokens(["<|appended|>"])
    speller = Speller(definition, {"<|appended|>": size})
    assert list(map(speller.token, range(size + 2))) == list(map(reference.id_to_token, range(size + 2)))

    @settings(quick, max_examples=200)
    @given(
        st.lists(st.integers(0, 400) | st.integers(size - 50, size + 1) | st.integers(0, size), max_size=5)
    )
    def check(ids):
        assert speller.decode(ids) == reference.decode(ids, skip_special_tokens=False)

    check()


@pytest.mark.parametrize(("middle", "merge"), [(",", "a ,"), ('"', 'a "'), (" ", ["a", " "])])
def test_merges_are_joined_unless_a_token_has_a_space(middle, merge):
    vocab = {token: at for at, token in enumerate(["a", middle, "b", f"a{middle}", f"a{middle}b"])}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", middle), (f"a{middle}", "b")]))
    rewritten = equivalent(reference.to_str(), reference).definition.decode()
    assert json.loads(rewritten)["model"]["merges"][0] == merge
    assert from_definition(rewritten).to_str() == reference.to_str()
