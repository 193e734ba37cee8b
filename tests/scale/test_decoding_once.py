"""`tokloom run` encodes photos in place of checking them, and gives what the stages give one by one."""

import shutil

import pytest
import simplejpeg

from tests.runs import build, read_jsonl, tree, write_photo
from tests.scale.support import redone
from tokloom.files import images
from tokloom.pipeline import all_stages


def test_each_photo_is_decoded_once_and_then_never_again(tmp_path, captions, monkeypatch):
    decoded, decode = [], simplejpeg.decode_jpeg
    images._decodes_as_pillow()
    monkeypatch.setattr(all_stages, "STAGES", all_stages.STAGES[:-1])  # the report shows a few
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *given, **more: decoded.append(given[0]) or decode(*given, **more)
    )
    again, shards = redone(build(tmp_path / "out", **captions.keys))
    assert again == shards
    assert redone(build(tmp_path / "out", **captions.keys)) == (0, shards)
    assert len(decoded) == len(set(decoded)) == 200


@pytest.mark.parametrize(
    "more", [{}, {"filter__min_image_side": 40}, {"sample__dedup": True, "sample__val_share": 0.2}]
)
def test_damaged_small_and_repeated_photos_give_the_bytes_of_the_separate_stages(
    tmp_path, captions, monkeypatch, more
):
    data = shutil.copytree(captions.keys["data"], tmp_path / "data")
    shutil.copyfile(data / "3.jpg", data / "90.jpg")
    for number in (20, 21):
        write_photo(data / f"{number}.jpg", number, (64, 32))
    for number in (21, 150):  # a stretch of the coded data is lost, before an intact end marker
        content = (data / f"{number}.jpg").read_bytes()
        (data / f"{number}.jpg").write_bytes(content[:-500] + content[-2:])
    (data / "170.jpg").write_bytes((data / "170.jpg").read_bytes()[:-300])
    keys = captions.keys | {"data": data, **more}
    build(tmp_path / "once/out", **keys)
    monkeypatch.setattr(all_stages, "early_encoding", lambda run, modalities: None)
    build(tmp_path / "apart/out", **keys)
    assert tree(tmp_path / "once/out") == tree(tmp_path / "apart/out")
    rejected = read_jsonl(tmp_path / "once/out/sample/rejected.jsonl")
    assert [(line["index"], line["reason"].split()[0]) for line in rejected] == [
        (21, "damaged"),
        (150, "damaged"),
        (170, "truncated"),
    ]
