"""What holds for images holds for clips."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import tokloom
from tests.clips.support import SMOLVLM2, WHISPER, chat, run, write_audio, write_video
from tests.runs import SMOLLM2, cli, read_jsonl, tree, write_jsonl
from tokloom import UserError

LONG_ANSWER = "It drifts to the right, and then it drifts some more. " * 8


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        write_video(tmp_path / f"data/{number}.mp4", 2 + number, number)
    shutil.copy(tmp_path / "data/0.mp4", tmp_path / "data/copy.mp4")
    names = ["0.mp4", "1.mp4", "2.mp4", "copy.mp4"]
    return write_jsonl(
        tmp_path / "data/d.jsonl",
        [chat(f"<video>What is {name}?", LONG_ANSWER, videos=[name]) for name in names],
    )


@pytest.fixture
def opened(monkeypatch):
    """The files that FFmpeg is given from now on."""
    import av

    files, original = [], av.open
    monkeypatch.setattr(
        av, "open", lambda file, *words, **keys: files.append(file) or original(file, *words, **keys)
    )
    return files


def tensors(out):
    return [
        {name: value for name, value in batch.items() if torch.is_tensor(value)}
        for batch in tokloom.loader(out, shuffle=False)
    ]


def assert_equal(first, second):
    assert [batch.keys() for batch in first] == [batch.keys() for batch in second]
    assert all(
        torch.equal(one[name], other[name]) for one, other in zip(first, second, strict=True) for name in one
    )


def test_a_clip_is_encoded_once_counted_whole_and_never_decoded_again(source, tmp_path, opened, no_report):
    whole = run(tmp_path / "out", source, SMOLVLM2)
    assert len(whole.stores.encoded) == 3 and whole[0].videos[0].entry == whole[3].videos[0].entry
    lengths = [len(example.input_ids) for example in whole]
    assert whole.pack_array("lengths").tolist() == lengths and whole.pack.meta.tokens == sum(lengths)
    blocks = [example.input_ids[example.videos[0].start : example.videos[0].stop] for example in whole]
    opened.clear()
    cut = run(tmp_path / "out", source, SMOLVLM2, text_max_len=64)
    assert len(tensors(tmp_path / "out")) == 1 and not opened
    for example, block in zip(cut, blocks, strict=True):
        (video,) = example.videos
        assert example.cut and np.array_equal(example.input_ids[video.start : video.stop], block)
        assert set(example.labels[: video.stop]) == {-100}


def test_lazy_and_other_workers_give_the_same(source, tmp_path, no_report):
    run(tmp_path / "a/out", source, SMOLVLM2)
    run(tmp_path / "b/out", source, SMOLVLM2, runtime__workers=2)
    assert tree(tmp_path / "a/out") == tree(tmp_path / "b/out")
    lazy = run(tmp_path / "c/out", source, SMOLVLM2, encode__lazy=True)
    assert not len(lazy.stores.encoded.read(0, "values.npy"))
    assert_equal(tensors(tmp_path / "a/out"), tensors(tmp_path / "c/out"))
    write_video(source.with_name("1.mp4"), seed=9)
    with pytest.raises(UserError, match=r"1\.mp4: not the video that was sampled"):
        tensors(tmp_path / "c/out")


@pytest.mark.parametrize("lazy", [False, True])
def test_damage_inside_a_video_drops_its_record(lazy, source, tmp_path, no_report):
    path = write_video(source.with_name("2.mp4"), 6, size=(320, 240), movflags="faststart")
    content = path.read_bytes()
    path.write_bytes(
        content[: len(content) // 3] + bytes(len(content) // 3) + content[2 * (len(content) // 3) :]
    )
    assert len(run(tmp_path / "out", source, SMOLVLM2, sample__max_rejected=0.5, encode__lazy=lazy)) == 3
    (line,) = read_jsonl(tmp_path / "out/pack/dropped.jsonl")
    assert (
        line["line"] == 3 and line["reason"].startswith("damaged video") and line["reason"].endswith("2.mp4")
    )


def test_a_video_that_fits_no_row_stops_the_run_before_it_is_decoded(source, tmp_path, no_report):
    write_video(source.with_name("2.mp4"), 15)
    keys = {"video__fps": 10, "video__max_frames": 200}
    with pytest.raises(UserError, match=r"d\.jsonl:3 .*clip longer.*lower video\.max_frames"):
        run(tmp_path / "out", source, SMOLVLM2, **keys)
    dataset = run(tmp_path / "out", source, SMOLVLM2, pack__overflow="drop", **keys)
    assert len(dataset) == 3 and not len(dataset.stores.encoded.entry(2, "values"))


def test_a_list_of_frames_needs_its_rate(tmp_path, no_report):
    from tests.runs import write_photo

    names = [write_photo(tmp_path / f"data/{number}.png", number).name for number in range(3)]
    source = write_jsonl(tmp_path / "data/d.jsonl", [chat("<video>", videos=[names])])
    with pytest.raises(UserError, match=r"video\.fps: 0\.png is a list of frames"):
        run(tmp_path / "out", source, SMOLVLM2)
    assert run(tmp_path / "out", source, SMOLVLM2, video__fps=0.5)[0].videos[0].times.tolist() == [0, 2, 4]


def test_audio_is_never_cut_unasked(tmp_path, caplog, no_report):
    rows = [
        {"audio": write_audio(tmp_path / f"data/{at}.wav", at).name, "text": "Hi", "language": "en"}
        for at in (30, 31)
    ]
    source = write_jsonl(tmp_path / "data/d.jsonl", rows)
    with pytest.raises(
        UserError, match=r"31\.wav: 31\.00 s of audio, and the model takes 30 s \(1 clip in all\)"
    ):
        run(tmp_path / "out", source, WHISPER)
    with pytest.raises(UserError, match=r"audio\.max_seconds: the model takes 30 s at most"):
        run(tmp_path / "out", source, WHISPER, audio__max_seconds=31)
    assert len(run(tmp_path / "out", source, WHISPER, filter__max_seconds=30)) == 1
    dataset = run(tmp_path / "out", source, WHISPER, audio__max_seconds=10)
    assert [len(example.audios[0].waveform()) for example in dataset] == [160_000, 160_000]
    assert "audio.max_seconds cuts 41.0 s off 2 clips" in caplog.text
    assert dataset[0].audios[0].values.dtype == np.int16


def test_a_model_that_takes_no_clips_is_named(source, tmp_path):
    with pytest.raises(UserError, match=r"takes no video.*source\.images to false"):
        run(tmp_path / "out", source, SMOLLM2)
    with pytest.raises(UserError, match=r"video\.sound: .* does not take"):
        write_video(source.with_name("s.mp4"), sound=True)
        run(
            tmp_path / "out",
            write_jsonl(source, [chat("<video>", videos=["s.mp4"])]),
            SMOLVLM2,
            video__sound=True,
        )


def test_captions_pairs_and_prompts_take_videos(source, tmp_path, no_report):
    captions = run(tmp_path / "out", write_jsonl(source, [{"video": "0.mp4", "caption": "Drift."}]), SMOLVLM2)
    assert captions.decode(captions[0].input_ids).endswith(
        "Describe the video.<end_of_utterance>\nAssistant: Drift.<end_of_utterance>\n"
    )
    pair = {"prompt": "<video>Which way?", "chosen": "Right.", "rejected": "Left.", "videos": ["1.mp4"]}
    run(tmp_path / "out", write_jsonl(source, [pair]), SMOLVLM2)
    batch = next(iter(tokloom.loader(tmp_path / "out")))
    assert (
        batch["chosen"]["pixel_values"].shape
        == batch["rejected"]["pixel_values"].shape
        == (1, 3, 3, 512, 512)
    )
    run(
        tmp_path / "out",
        write_jsonl(source, [{"prompt": "<video>Which way?", "videos": ["1.mp4"]}]),
        SMOLVLM2,
        objective="prompt",
    )
    assert next(iter(tokloom.loader(tmp_path / "out"))).keys() == {
        "input_ids",
        "attention_mask",
        "pixel_values",
        "pixel_attention_mask",
    }


@pytest.mark.slow
def test_the_commands_and_the_exports_know_videos(source, tmp_path):
    out = tmp_path / "out"
    said = cli(
        "run",
        "--model",
        SMOLVLM2,
        "--data",
        source,
        "--out",
        out,
        "-S",
        "export.formats=[jsonl,parquet]",
        cwd=tmp_path,
    )
    assert (
        "3 distinct videos (9.0 s)" in said.stdout and "clips take up to 7.1 MB" in said.stdout + said.stderr
    )
    assert "conversation, 1 video" in cli("check", source, "--model", SMOLVLM2, cwd=tmp_path).stdout
    assert "0.mp4 (2 frames of 512×512 from 2.0 s)" in cli("show", out, "--example", 0).stdout
    assert json.loads(cli("show", out, "--example", 0, "--json").stdout)["videos"][0]["times"] == [0, 1.9]
    assert "4 texts equal, 3 videos equal" in cli("verify", out, "--against-source").stdout
    assert (out / "report.html").read_text().count("The video as the model gets it") == 4
    (row,) = pq.read_table(
        next(out.glob("export/parquet/train*")), columns=["videos", "input_ids"]
    ).to_pylist()
    assert len(row["videos"]) == 4
    run(tmp_path / "again", out / "export/jsonl", SMOLVLM2)
    assert_equal(tensors(out), tensors(tmp_path / "again"))
    run(tmp_path / "other", source, SMOLVLM2, video__max_frames=2)
    diff = json.loads(cli("diff", out, tmp_path / "other", "--json").stdout)
    assert (diff["changed"], diff["unchanged"], diff["differs"]["images"]) == (2, 2, 2)
    with pytest.raises(UserError, match=r"no video or audio; use tokloom\.loader"):
        tokloom.load(out).to_datasets()


@pytest.mark.slow
def test_the_commands_and_the_exports_know_transcripts(media, tmp_path):
    out = tmp_path / "out"
    run(out, media / "made/nemo", WHISPER, audio__language="en", export__formats=["jsonl", "arrow"])
    assert "1.90 s from 9.655 s at 16,000 Hz) " in cli("show", out, "--example", 1).stdout
    assert "8 texts equal, 8 audio clips equal" in cli("verify", out, "--against-source").stdout
    assert "The audio as the model gets it" in (out / "report.html").read_text()
    run(tmp_path / "again", out / "export/jsonl", WHISPER, audio__language="en")
    assert_equal(tensors(out), tensors(tmp_path / "again"))
    with pytest.raises(tokloom.UserError, match="no record is left"):
        run(tmp_path / "rest", media / "made/nemo", WHISPER, audio__language="en", filter__exclude=[str(out)])
