import pytest

import tokloom
from tests.runs import build
from tests.stored.make import save_byte_tokenizer, write_data


@pytest.mark.parametrize("given", [None, 260])
def test_codes_take_the_ids_that_being_vls_tokenizer_sets_aside_for_them(tmp_path, given):
    placeholders = [f"IMGIMGAAAAA{letter}Z" for letter in "ABCDEFGHIJ"]
    save_byte_tokenizer(tmp_path / "being", ["<reserved08706>", "<eoss>", "<racm3:break>", *placeholders])
    write_data(tmp_path / "data")
    keys = {"encode__codebook_size": 4, "vbpe__num_merges": 4, "image_max_len": 16, "pack__vocab_pad": given}
    build(
        tmp_path / "out",
        "vbpe",
        data=tmp_path / "data",
        source="chat.jsonl",
        tokenise__tokenizer=tmp_path / "being",
        **keys,
    )
    vocabulary = tokloom.load(tmp_path / "out").vocabulary
    assert (vocabulary.vocab_pad, vocabulary.vocab_end, vocabulary.size) == (260, 264, 270)
