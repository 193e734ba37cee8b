"""The layouts in which video and audio come."""

import base64
import csv
import json
import shutil
import tarfile

import pytest

from tests.clips.support import chat, sampled, write_audio, write_video
from tests.runs import read_jsonl, write_jsonl, write_photo
from tokloom import UserError
from tokloom.store.record import marked_text

MODERN, NEVER = "in being comparatively modern.", "has never been surpassed."


def said(records):
    """Each record's first sequence as a text with markers, and the places of its media."""
    return [
        (
            "|".join(marked_text(turn.parts) for turn in first.turns) or marked_text(first.parts),
            [medium if isinstance(medium, str) else medium.clip.place for medium in media],
        )
        for (first, *_), media in records
    ]


@pytest.mark.parametrize(
    ("source", "count", "text", "seconds", "language"),
    [
        ("ljspeech", 8, MODERN, 1.8995, "en"),
        ("made/nemo", 8, MODERN, 1.8995, None),
        ("made/nemo/manifest.json", 8, MODERN, 1.8995, None),
        ("made/common_voice", 3, '"' + MODERN, 1.8995, "en"),
        ("made/audiofolder", 2, MODERN, 1.8995, None),
        ("made/webdataset-000000.tar", 2, MODERN, 1.8995, None),
        ("made/audio.parquet", 2, NEVER, 1.7834, None),
        ("librispeech", 1, "IF THE READER WILL EXCUSE ME", 11.66, "en"),
    ],
)
def test_transcripts(source, count, text, seconds, language, media, tmp_path):
    records = sampled(tmp_path, media, "seq2seq", source=source)
    ((target, clip),) = [(target, clip) for (_, target), (clip,) in records if target.text.startswith(text)]
    assert len(records) == count and clip.seconds == pytest.approx(seconds, abs=1e-3)
    assert target.template_kwargs == (language and {"language": language})


@pytest.mark.parametrize(
    ("name", "delimiter"), [("ljspeech/metadata.csv", "|"), ("made/common_voice/train.tsv", "\t")]
)
def test_transcripts_that_a_spreadsheet_has_saved_keep_their_quotes(name, delimiter, media, tmp_path):
    folder = shutil.copytree((media / name).parent, tmp_path / "data", copy_function=shutil.copyfile)
    with open(folder / (media / name).name, "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            line.split(delimiter) for line in (media / name).read_text().splitlines()
        )
    assert sampled(tmp_path / "a", folder, "seq2seq") == sampled(
        tmp_path / "b", (media / name).parent, "seq2seq"
    )


def test_lj_speech_has_a_second_text(media, tmp_path):
    for fields, ending in (({}, "about 1455,"), ({"text": "normalized_text"}, "about fourteen fifty-five,")):
        records = sampled(tmp_path, media, "seq2seq", source={"path": "ljspeech", "fields": fields})
        assert records[6][0][1].text.endswith(ending)


BABY = (
    "<video>What's in the video?|A baby is playing in the living room.",
    ["llamafactory/mllm_demo_data/3.mp4"],
)


def test_conversations(media, tmp_path):
    def read(source):
        return said(sampled(tmp_path, media, source=source))

    assert read("llamafactory/mllm_video_demo.json")[2] == BABY
    assert read("made/llava_video.json") == [BABY]
    assert read("made/typed_parts.jsonl") == [
        BABY,
        BABY,
        (f"<audio>Transcribe.|{NEVER}", ["ljspeech/wavs/LJ001-0008.wav"]),
    ]
    text, places = read("llamafactory/mllm_video_audio_demo.json")[0]
    assert text.startswith("<video><audio>What") and [place[-5:] for place in places] == ["4.mp4", "4.mp3"]
    assert read("made/video.parquet")[0][1] == ["made/video.parquet//0/video/bytes"]
    ((_, (frames,)),) = sampled(tmp_path, media, source="made/swift_frames.jsonl")
    assert frames.clip.frames == tuple(f"made/frames/f{number}.png" for number in range(3))


@pytest.fixture
def folder(tmp_path):
    write_video(tmp_path / "data/videos/v.mp4")
    write_audio(tmp_path / "data/sounds/a.wav", 3)
    write_photo(tmp_path / "data/photos/p.png", 0)
    return tmp_path / "data"


def rows_give(folder, *rows, **keys):
    write_jsonl(folder / "d.jsonl", rows)
    return sampled(folder.parent, folder, **{"source": "d.jsonl"} | keys)


def test_each_kind_has_its_own_folder_and_its_own_markers(folder):
    columns = {"images": ["p.png"], "videos": ["v.mp4"], "audios": ["a.wav"]}
    rows = [chat("<audio> a <image> b <video>", "A", **columns), chat("No marker", "A", **columns)]
    assert said(rows_give(folder, *rows)) == [
        ("<audio> a <image> b <video>|A", ["sounds/a.wav", "photos/p.png", "videos/v.mp4"]),
        ("<image><video><audio>No marker|A", ["photos/p.png", "videos/v.mp4", "sounds/a.wav"]),
    ]
    assert said(rows_give(folder, *rows, source={"path": "d.jsonl", "images": False}))[0] == (" a  b |A", [])


def test_html_tags_stay_text_where_the_row_has_no_clips(folder):
    (((talk,), media),) = rows_give(folder, chat("How do I use <video> and <audio>?"))
    assert talk.turns[0].parts == ("How do I use <video> and <audio>?",) and not media


def test_parts_of_every_spelling(folder):
    encoded = base64.b64encode((folder / "sounds/a.wav").read_bytes()).decode()
    parts = [
        {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded}"}},
        {"inlineData": {"mimeType": "audio/wav", "data": encoded}},
        {"type": "audio", "audio_url": "sounds/a.wav", "offset": 1, "duration": 0.5},
        {"type": "video", "video": "videos/v.mp4", "video_start": 0.5, "video_end": 1.5},
        {"type": "text", "text": "<audio>sounds/a.wav</audio>"},
    ]
    records = rows_give(folder, *(chat([part]) for part in parts))
    assert [round(clip.seconds, 3) for _, (clip,) in records] == [3, 3, 3, 0.5, 1, 3]


def test_a_folder_of_frames_is_in_the_order_of_their_numbers(folder):
    for number in (1, 2, 10):
        write_photo(folder / f"frames/x/{number}.png", number)
    row = {
        "video": "x",
        "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}],
    }
    ((_, (probed,)),) = rows_give(folder, row)
    assert probed.clip.frames == ("frames/x/1.png", "frames/x/2.png", "frames/x/10.png")


def test_clips_beside_their_captions_in_a_folder_or_a_tar(tmp_path):
    loose = tmp_path / "data/loose"
    for number in range(2):
        write_video(loose / f"{number}.mp4", seed=number).with_suffix(".txt").write_text(f"Clip {number}\n")
    with tarfile.open(tmp_path / "data/t.tar", "w") as tar:
        tar.add(loose, ".")
    for source in ("loose", "t.tar"):
        assert [text for text, _ in said(sampled(tmp_path, tmp_path / "data", source=source))] == [
            "<video>Clip 0",
            "<video>Clip 1",
        ]


def test_bad_records_are_rejected_with_their_reasons(folder):
    (folder / "videos/bad.mp4").write_bytes(b"nonsense" * 100)
    rows = [chat("<video>", videos=[name]) for name in ("v.mp4", "bad.mp4", "gone.mp4")]
    rows.append(chat("<video><video>", videos=["v.mp4"]))
    assert len(rows_give(folder, *rows, sample__max_rejected=1)) == 1
    reasons = [line["reason"] for line in read_jsonl(folder.parent / "out/sample/rejected.jsonl")]
    assert [reason.partition(":")[0] for reason in reasons] == [
        "damaged video",
        "missing video",
        "markers and videos disagree",
    ]
    for name, reason in (
        ("https://example.com/v.mp4", "video is a URL"),
        ("../../v.mp4", "video outside the data"),
    ):
        with pytest.raises(UserError, match=reason):
            rows_give(folder, rows[0], chat("<video>", videos=[name]))


def test_a_second_column_of_clips_is_not_lost_unseen(folder):
    row = {"audio": "a.wav", "text": "Hello", "path": "/elsewhere/a.wav"}
    assert len(rows_give(folder, row)) == 1
    with pytest.raises(
        UserError, match=r"reply holds audio that no record uses; list it in source\.fields\.audio"
    ):
        rows_give(folder, row | {"reply": "a.wav"})


def test_filters_take_durations(folder):
    rows = [
        {"audio_filepath": "sounds/a.wav", "offset": 0, "duration": seconds, "text": "Hi"}
        for seconds in (0.5, 1, 2.5)
    ]
    records = rows_give(
        folder, *rows, filter__min_seconds=0.6, filter__max_seconds=2, filter__min_image_side=500
    )
    assert [clip.seconds for _, (clip,) in records] == [1]
    assert [line["reason"] for line in read_jsonl(folder.parent / "out/sample/filtered.jsonl")] == [
        "min_seconds: 0.50 s, sounds/a.wav",
        "max_seconds: 2.50 s, sounds/a.wav",
    ]


@pytest.mark.parametrize("dedup", [True, "near"])
def test_the_clips_of_one_file_share_a_split_and_are_no_duplicates(dedup, tmp_path):
    import pyarrow as pa

    data, rows = tmp_path / "data", []
    for number in range(24):
        write_audio(data / f"{number}.wav", pitch=100 + number)
        rows += [
            {"audio_filepath": f"{number}.wav", "offset": at / 4, "duration": 0.25, "text": "Yes."}
            for at in range(3)
        ]
    assert (
        len(rows_give(data, *rows, rows[0], objective="seq2seq", sample__val_share=0.4, sample__dedup=dedup))
        == 72
    )
    splits = (
        pa.ipc.open_stream(tmp_path / "out/sample/records/00000.origins.arrow")
        .read_all()["split"]
        .to_pylist()
    )
    assert splits[0::3] == splits[1::3] == splits[2::3] and set(splits) == {0, 1}
    assert json.loads((tmp_path / "out/sample/manifest.json").read_text())["meta"]["images"]["clips"] == {
        "audio": 72
    }
