import json

import pytest

from tokloom import UserError
from tokloom.core.config import parse_change, read_config, read_text
from tokloom.core.settings import Settings
from tokloom.pipeline.settings import build_settings


def changed(*changes):
    return build_settings(layers=map(parse_change, changes))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("text_max_len=-1", ["text_max_len", ">= 1", "-1"]),
        ("txt_max_len=64", ["txt_max_len", "did you mean text_max_len?"]),
        ("max_len=64", ["did you mean pack.max_len?"]),
        ("pack.strategy=bets", ["pack.strategy", "did you mean best?"]),
        ("sample.val_share=10", ["sample.val_share", "<= 1.0", "10"]),
        ("sample.val_share=.nan", ["sample.val_share"]),
        ("sample_size=true", ["sample_size", "or all"]),
        ("source=[{fields: {txt: a}}]", ["source[0].fields.txt", "did you mean text?"]),
        ("source=[a, {documents: lin}]", ["source[1].documents", "did you mean line?"]),
        ("pack={1: 2}", ["pack: unknown key"]),
        ("pack=&a {x: *a}", ["pack.x: unknown key"]),
        ("pack.strategy=\udcff", ["not valid UTF-8"]),
        ("batch_size=2.5", ["batch_size", "`int`", "2.5"]),
        ("export.formats=bin", ["export.formats", "a list"]),
        ("export.formats=[parqet]", ["export.formats", "did you mean parquet?"]),
        ("source=[{path: a, imgs: false}]", ["source[0].imgs", "did you mean images?"]),
        ("encode.encoder=features", ["encode.model"]),
        ("vbpe.num_merges=10", ["encode.encoder: codes"]),
        ("pack.mix=[1, 2]", ["pack.mix", "one share for each"]),
        ("seed", ["KEY=VALUE"]),
    ],
)
def test_a_wrong_setting_is_refused_with_its_key_and_the_fix(change, words):
    with pytest.raises(UserError) as refusal:
        changed(change)
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize("text", ["Query: ", "007", "no", "[a]", "# b", " "])
def test_text_stays_text_where_only_text_can_stand(text):
    assert changed(f"tokenise.prefix={text}").tokenise.prefix == text


def test_an_exponent_is_a_number_as_it_is_for_dvc():
    assert changed("sample.val_share=1e-3").sample.val_share == 0.001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        '# mine\nseed: 7\npack:\ntokenise:\n  prefix: "Résumé: "\n',
        json.dumps({"seed": 7, "tokenise": {"prefix": "Résumé: "}}, indent="\t", ensure_ascii=False),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    (tmp_path / "config").write_bytes(text.replace("\n", newline).encode(encoding))
    settings = build_settings(layers=[read_config(tmp_path / "config")])
    assert (settings.seed, settings.tokenise.prefix, settings.pack) == (7, "Résumé: ", Settings().pack)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.yaml", "seed: 1\nbatch_size: 2\nseed: 3\n", "c.yaml:3: .*seed is set twice"),
        ("c.json", '{"seed": 1,\n"seed": 3}', "seed is set twice"),
        ("c.yaml", "pack:\n\tmax_len: 3\n", "c.yaml:2.*plain spaces"),
        ("c.yaml", "seed:\xa01\nbatch_size: 2\n", "no-break spaces"),
        ("c.json", '{"seed": NaN}', "not NaN"),
        ("c.yaml", "- a\n", "key: value"),
        ("c.yaml", "[" * 5000, "c.yaml"),
    ],
)
def test_a_broken_config_file_is_refused_with_its_line(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=words):
        read_config(tmp_path / name)


def test_a_preset_finds_its_source_in_other_data_and_shrinks_only_for_the_demo():
    own, demo = build_settings("vbpe", [{"data": "mine"}]), build_settings("vbpe")
    assert (own.source, own.encode.codebook_size, own.vbpe.num_merges) == ("auto", 8192, 8192)
    assert (demo.source, demo.encode.codebook_size, demo.vbpe.num_merges) == ("conversations.json", 256, 512)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Requête à traiter – €", "cp1252"), ("Запрос пользователя", "cp1251"), ("画像の説明です", "cp932")],
)
def test_a_config_file_in_a_legacy_encoding_is_refused_at_its_line(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text := f'seed: 7\ntokenise:\n  prefix: "{text}: "\n', "utf-8-sig")
    assert read_text(tmp_path / "a") == text
    (tmp_path / "a").write_text(text, encoding)
    with pytest.raises(UserError, match=r"a:3: .*save it as UTF-8"):
        read_text(tmp_path / "a")
