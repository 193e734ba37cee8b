"""Frames and samples equal torchcodec's, and what cannot be decoded is rejected with its reason."""

import tarfile
import tracemalloc
import zipfile

import av
import numpy as np
import pytest

from tests.clips.support import tone, write_audio, write_video
from tokloom.core.errors import RecordError
from tokloom.media.audio import decoding as audio
from tokloom.media.clips import Clip, clip_hash
from tokloom.media.modalities import probe_clip
from tokloom.media.video import decoding as video


def frames_of(data, name, numbers=None, **stretch):
    probed = probe_clip(str(data), Clip("video", name, **stretch))
    return probed, np.stack(list(video.decode(str(data), probed, numbers or range(probed.count))))


def samples_of(data, name, rate=16000, **stretch):
    return audio.decode(str(data), probe_clip(str(data), Clip("audio", name, **stretch)), rate)


def in_order(path):
    with av.open(path) as container:
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode(video=0)]
        )


@pytest.mark.slow
def test_real_videos_equal_torchcodec(media, torchcodec):
    paths = [*media.glob("video/*"), *media.glob("llamafactory/*/*.mp4"), *media.glob("llamafactory/*/*.avi")]
    assert len(paths) == 23
    for path in paths:
        reference = torchcodec.VideoDecoder(path, seek_mode="exact", dimension_order="NHWC")
        facts = reference.metadata
        numbers = sorted({*np.linspace(1, facts.num_frames - 1, 4).astype(int).tolist()})
        probed, frames = frames_of(path.parent, path.name, numbers)
        assert np.array_equal(frames, reference.get_frames_at(numbers).data), path.name
        assert (probed.count, probed.rate, probed.seconds) == (
            facts.num_frames,
            facts.average_fps,
            facts.duration_seconds,
        )
        assert (probed.width, probed.height, probed.is_variable) == (facts.width, facts.height, False)


def test_odd_videos_equal_a_decode_in_order(media):
    paths = list(media.glob("made/edge/*"))
    assert len(paths) == 6
    for path in paths:
        wanted = in_order(path)
        numbers = list(range(len(wanted) - 1, -1, -7))[::-1]
        probed, frames = frames_of(path.parent, path.name, numbers)
        assert np.array_equal(frames, wanted[numbers]) and probed.count == len(wanted), path.name
        assert probed.is_variable == (path.name == "variable_rate.mp4")


def test_real_audio_equals_torchcodec(media, torchcodec):
    clips = [path for path in media.glob("llamafactory/*/*") if path.suffix not in (".mp4", ".avi")]
    for path in [*media.glob("audio/*"), *clips, media / "video/nasa_13013.mp4"]:
        wanted = (
            torchcodec.AudioDecoder(path, sample_rate=16000, num_channels=1).get_all_samples().data[0].numpy()
        )
        assert np.array_equal(samples_of(path.parent, path.name), wanted), path.name
        start, stop = round(len(wanted) * 0.55), round(len(wanted) * 0.85)
        stretch = samples_of(path.parent, path.name, start=start / 16000, seconds=(stop - start) / 16000)
        assert np.array_equal(stretch, wanted[start:stop]), path.name


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_any_frames_and_any_range_are_those_of_a_decode_in_order(suffix, tmp_path):
    wanted, random = in_order(write_video(tmp_path / f"v.{suffix}", 8)), np.random.default_rng(0)
    for count in (1, 2, 5, 30):
        numbers = sorted(random.choice(80, count, replace=False).tolist())
        assert np.array_equal(frames_of(tmp_path, f"v.{suffix}", numbers)[1], wanted[numbers])
    probed, frames = frames_of(tmp_path, f"v.{suffix}", start=4.3, seconds=2)
    assert np.array_equal(frames, wanted[43:63]) and probed.seconds == pytest.approx(2)


def test_a_stretch_of_a_long_file_is_read_alone_also_in_an_archive(tmp_path):
    path = write_audio(tmp_path / "a.wav", 600)
    with tarfile.open(tmp_path / "t.tar", "w") as tar, zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        tar.add(path, "a.wav")
        archive.write(path, "inner/a.wav")
    wanted = tone(600)[500 * 16000 : 502 * 16000] / 2**15
    for place in ("a.wav", "t.tar//a.wav", "z.zip/inner/a.wav"):
        tracemalloc.start()
        samples = samples_of(tmp_path, place, start=500.0, seconds=2.0)
        clip_hash(str(tmp_path), Clip("audio", place))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(samples, wanted), place
        assert peak < path.stat().st_size / 4 + 2 * zipfile.ZipExtFile.MAX_SEEK_READ * ("zip" in place), place


def test_a_duration_alone_that_is_nearly_the_files_is_the_whole_file(tmp_path):
    write_audio(tmp_path / "a.wav", 1.234)
    lengths = [len(samples_of(tmp_path, "a.wav", seconds=seconds)) for seconds in (1.2, 1.3, 0.5)]
    assert lengths == [19744, 19744, 8000]
    for stretch in ({"seconds": 2.0}, {"start": 1.3}, {"start": 100.0, "seconds": 1.0}):
        with pytest.raises(RecordError, match=r"range outside the audio: it has 1\.23 s"):
            samples_of(tmp_path, "a.wav", **stretch)


@pytest.mark.parametrize(
    ("name", "options"),
    [("v.mp4", {}), ("v.mp4", {"movflags": "faststart"}), ("v.mkv", {}), ("v.avi", {}), ("a.wav", None)],
)
def test_a_file_that_was_cut_short_is_rejected(name, options, tmp_path):
    path = write_audio(tmp_path / name) if options is None else write_video(tmp_path / name, 20, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(RecordError, match=rf"^(truncated|damaged) (video|audio): .*, in {name}$"):
        probe_clip(str(tmp_path), Clip("audio" if options is None else "video", name))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty video"),
        (b"<html>Not found</html>", "damaged video"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        # These would open the sound video beside them, or a URL.
        (b"ffconcat version 1.0\nfile real.mp4\n", "damaged video"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.ts\n#EXT-X-ENDLIST\n", "damaged video"),
        (b"v=0\no=- 0 0 IN IP4 127.0.0.1\ns=x\nc=IN IP4 127.0.0.1\nm=video 1 RTP/AVP 96\n", "damaged video"),
    ],
)
def test_what_holds_no_video_of_its_own_is_rejected(content, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "real.mp4")
    write_video(tmp_path / "real.ts")
    for name in ("v.mp4", "v.m3u8", "v.ffconcat"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RecordError, match=reason):
            probe_clip(str(tmp_path), Clip("video", name))


def test_a_stream_that_is_not_there_is_named(tmp_path):
    write_video(tmp_path / "v.mp4")
    write_audio(tmp_path / "a.wav")
    for clip, reason in (
        (Clip("audio", "v.mp4"), "no audio in the file"),
        (Clip("video", "a.wav"), "no video in the file"),
        (Clip("video", "v.mp4", sound=Clip("audio", "v.mp4")), "a video without sound"),
        (Clip("video", "gone.mp4"), "missing video"),
    ):
        with pytest.raises(RecordError, match=reason):
            probe_clip(str(tmp_path), clip)
