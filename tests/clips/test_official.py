"""Batches with clips equal those of the official processors, which decode the files by torchcodec."""

import json

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tokloom
from tests import runs
from tests.clips.support import (
    SMOLVLM2,
    WHISPER,
    assert_same,
    assert_same_loss,
    chat,
    official,
    processor_of,
    run,
    tiny,
    write_audio,
    write_video,
)
from tests.runs import cli, slow_unless, write_jsonl, write_photo

pytestmark = pytest.mark.usefixtures("no_report")
VIDEO_FAMILIES = (
    "smolvlm2",
    "qwen2_5_vl",
    "qwen3_vl",
    "glm4_1v",
    "internvl3",
    "llava_onevision",
    "qwen2_5_omni",
)
LONG_ROWS = {"pack__strategy": "pad", "pack__max_len": 8192}


def first_batch(out, size):
    return next(iter(tokloom.loader(out, batch_size=size, shuffle=False)))


@pytest.mark.parametrize("family", slow_unless(VIDEO_FAMILIES, "qwen3_vl"))
def test_videos_give_what_the_processor_makes_of_their_files(family, families, torchcodec, tmp_path):
    """InternVL and OneVision can compare only videos of one length."""
    folder, data = families[family], tmp_path / "data"
    lengths = (2.0, 2.0) if family in ("internvl3", "llava_onevision") else (2.0, 3.3)
    paths = [
        str(write_video(data / f"{at}.mp4", seconds, at, (96 + 64 * at, 64)))
        for at, seconds in enumerate(lengths)
    ]
    rows = [
        chat("<video>What is this?", videos=["0.mp4"]),
        chat("Look at <video>\nplease.", "Yes.", videos=["1.mp4"]),
    ]
    run(tmp_path / "out", write_jsonl(data / "d.jsonl", rows), folder, **LONG_ROWS)
    talks = [(["video", "What is this?"], "It is a test."), (["Look at ", "video", "\nplease."], "Yes.")]
    fps = 1 if family == "smolvlm2" else 2
    wanted = official(folder, talks, videos=paths, videos_kwargs={"do_sample_frames": True, "fps": fps})
    batch = first_batch(tmp_path / "out", 2)
    assert_same(batch, wanted)
    assert_same_loss(tiny(folder), batch, wanted)


@pytest.mark.parametrize("family", slow_unless(("smolvlm2", "qwen2_5_vl", "qwen3_vl")))
def test_real_videos_too(family, families, media, torchcodec, tmp_path):
    source = media / "llamafactory/mllm_video_demo.json"
    run(tmp_path / "out", source, families[family], **LONG_ROWS)
    rows = json.loads(source.read_text())
    talks = [
        (["video", row["messages"][0]["content"].removeprefix("<video>")], row["messages"][1]["content"])
        for row in rows
    ]
    paths = [str(source.parent / row["videos"][0]) for row in rows]
    options = {"do_sample_frames": True, "fps": 1 if family == "smolvlm2" else 2}
    assert_same(
        first_batch(tmp_path / "out", 3),
        official(families[family], talks, videos=paths, videos_kwargs=options),
    )


@pytest.mark.parametrize("family", slow_unless(("qwen2_5_omni", "qwen2_audio"), "qwen2_audio"))
def test_audio_gives_what_the_processor_makes_of_its_files(family, families, media, torchcodec, tmp_path):
    source, folder = media / "llamafactory/mllm_audio_demo.json", families[family]
    run(tmp_path / "out", source, folder)
    rows = json.loads(source.read_text())
    talks = [
        (["audio", row["messages"][0]["content"].removeprefix("<audio>")], row["messages"][1]["content"])
        for row in rows
    ]
    wanted = official(
        folder, talks, audio=[samples(torchcodec, source.parent / row["audios"][0]) for row in rows]
    )
    batch = first_batch(tmp_path / "out", 3)
    assert_same(batch, wanted)
    assert_same_loss(tiny(folder), batch, wanted)


def samples(torchcodec, path, rate=16000):
    return torchcodec.AudioDecoder(path, sample_rate=rate, num_channels=1).get_all_samples().data[0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False])
def test_a_video_comes_with_its_sound_or_with_the_audio_after_it(own, families, torchcodec, tmp_path):
    folder, data = families["qwen2_5_omni"], tmp_path / "data"
    video, audio = write_video(data / "v.mp4", 5, sound=True), write_audio(data / "a.wav", 5, 22050, 300)
    row = (
        chat("<video>What is said?", videos=["v.mp4"])
        if own
        else chat("<video><audio>What is said?", videos=["v.mp4"], audios=["a.wav"])
    )
    run(tmp_path / "out", write_jsonl(data / "d.jsonl", [row]), folder, video__sound=True)
    heard = {
        "audio": [samples(torchcodec, video if own else audio)],
        "load_audio_from_video": True,
        "audio_from_video_indices": [0],
    }
    options = {"do_sample_frames": True, "fps": 2}
    wanted = official(
        folder,
        [(["video", "What is said?"], "It is a test.")],
        videos=[str(video)],
        videos_kwargs=options,
        **heard,
    )
    batch = first_batch(tmp_path / "out", 1)
    assert_same(batch, wanted)
    assert batch["use_audio_in_video"] is True
    assert_same_loss(tiny(folder), batch, wanted | {"use_audio_in_video": True})
    assert "1 videos equal" in cli("verify", tmp_path / "out", "--against-source").stdout


@pytest.mark.parametrize("family", slow_unless(VIDEO_FAMILIES[1:]))
def test_one_conversation_mixes_the_modalities(family, families, torchcodec, tmp_path):
    """OneVision's template moves the image before the video."""
    folder, data = families[family], tmp_path / "data"
    video, photo = write_video(data / "v.mp4"), write_photo(data / "p.png", 0, (120, 90))
    columns, parts, heard = {"videos": ["v.mp4"], "images": ["p.png"]}, ["video", "and", "image", "What?"], {}
    if family == "qwen2_5_omni":
        columns, parts = columns | {"audios": ["a.wav"]}, ["audio", *parts]
        heard = {"audio": [samples(torchcodec, write_audio(data / "a.wav"))]}
    row = chat(
        "".join(f"<{part}>" if part in ("video", "image", "audio") else part for part in parts), **columns
    )
    (example,) = run(tmp_path / "out", write_jsonl(data / "d.jsonl", [row]), folder, **LONG_ROWS)
    assert (len(example.images), len(example.videos), len(example.audios)) == (1, 1, len(heard))
    options = {"do_sample_frames": True, "fps": 2}
    wanted = official(
        folder,
        [(parts, "It is a test.")],
        images=[[Image.open(photo)]],
        videos=[str(video)],
        videos_kwargs=options,
        **heard,
    )
    batch = first_batch(tmp_path / "out", 1)
    assert_same(batch, wanted)
    if family != "glm4_1v":  # whose model cannot tell the two apart in one batch
        assert_same_loss(tiny(folder), batch, wanted)


@pytest.mark.parametrize(
    "family", slow_unless(("qwen3_vl", "qwen2_5_vl", "smolvlm2", "internvl3"), "qwen3_vl")
)
def test_packed_examples_with_videos_have_the_logits_that_they_have_alone(family, families, tmp_path):
    """Also an image between videos of two lengths, which the processors of SmolVLM and InternVL refuse."""
    data = tmp_path / "data"
    for at, seconds in enumerate((2, 1.2, 3.1)):
        write_video(data / f"{at}.mp4", seconds, at, (64 + 32 * at, 64))
    write_photo(data / "p.png", 0, (64, 64))
    rows = [
        chat("<video>What?", videos=["2.mp4"]),
        chat("<video> or <image> or <video>?", videos=["1.mp4", "0.mp4"], images=["p.png"]),
        chat("Hello"),
        chat("<image>What?", images=["p.png"]),
    ]
    keys = {"pack__strategy": "best", "pack__max_len": 4096, "video__fps": 1.5}
    keys["image_max_len"] = {"smolvlm2": 64, "internvl3": 256}.get(family)
    run(tmp_path / "out", write_jsonl(data / "d.jsonl", rows), families[family], **keys)
    check = tokloom.check_packing(tiny(families[family]), tokloom.loader(tmp_path / "out", trim=True))
    assert check and check.examples == 4 and check.rows == 1, str(check)


@pytest.mark.slow
def test_onevision_gets_one_video_at_a_time_unless_all_are_as_long(families, tmp_path):
    data, folder = tmp_path / "data", families["llava_onevision"]
    write_video(data / "0.mp4", 1)
    write_video(data / "1.mp4", 2)
    rows = [chat("<video>", videos=[f"{at}.mp4"]) for at in (0, 1)]
    run(tmp_path / "out", write_jsonl(data / "d.jsonl", rows), folder)
    assert [
        batch["pixel_values_videos"].shape[:2] for batch in tokloom.loader(tmp_path / "out", shuffle=False)
    ] == [(1, 2), (1, 4)]
    with pytest.raises(tokloom.UserError, match=r"batch_size: .* video\.max_frames"):
        tokloom.loader(tmp_path / "out", batch_size=2)
    write_jsonl(data / "d.jsonl", [chat("<video><video>", videos=["0.mp4", "1.mp4"])])
    with pytest.raises(tokloom.UserError, match="videos of different lengths: 2 and 4 frames"):
        run(tmp_path / "out", data / "d.jsonl", folder)
    run(tmp_path / "out", data / "d.jsonl", folder, video__max_frames=2)
    assert first_batch(tmp_path / "out", 2)["pixel_values_videos"].shape[:2] == (2, 2)


@pytest.mark.parametrize("family", slow_unless(VIDEO_FAMILIES))
def test_max_frames_holds_and_a_single_frame_works(family, families, tmp_path):
    data = tmp_path / "data"
    write_video(data / "long.mp4", 12)
    write_video(data / "one.mp4", 0.1)
    rows = [chat("<video>", videos=[name]) for name in ("long.mp4", "one.mp4")]
    long, one = (
        example.videos[0]
        for example in run(
            tmp_path / "out", write_jsonl(data / "d.jsonl", rows), families[family], video__max_frames=5
        )
    )
    assert len(long.frames()) in (4, 5) and long.times[-1] > 8 and set(one.times) == {0}
    model = tiny(families[family])
    batches = list(tokloom.loader(tmp_path / "out", batch_size=1, shuffle=False))
    assert all(torch.isfinite(model(**batch).loss) for batch in batches)
    for name in batches[0].keys() & {"second_per_grid_ts", "video_second_per_grid"}:
        assert max(batch[name].max() for batch in batches) == pytest.approx(2 * 12 / 4)


def test_frames_with_a_variable_rate_get_their_true_times(families, media, tmp_path):
    """Its first 5 s have 30 frames a second, and the other 15 s two."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/v.mp4").write_bytes((media / "made/edge/variable_rate.mp4").read_bytes())
    source = write_jsonl(tmp_path / "data/d.jsonl", [chat("<video>", videos=["v.mp4"])])
    dataset = run(tmp_path / "out", source, families["smolvlm2"], video__max_frames=5)
    (video,) = dataset[0].videos
    with av.open(tmp_path / "data/v.mp4") as container:
        by_time = {
            round(frame.time, 3): frame.to_ndarray(format="rgb24", interpolation="BICUBIC")
            for frame in container.decode(video=0)
        }
    assert np.diff(video.times).round(1).tolist() == [4, 5, 4, 5]
    frames = np.stack([by_time[round(time, 3)] for time in video.times])
    resized = processor_of(families["smolvlm2"]).video_processor(
        frames, do_rescale=False, do_normalize=False, return_tensors="pt"
    )
    assert np.array_equal(resized["pixel_values"][0].permute(0, 2, 3, 1), video.frames())
    assert all(
        f"Frame from 00:{int(time):02d}:" in dataset.decode(dataset[0].input_ids) for time in video.times
    )


def test_whisper_gets_its_features_and_its_labels(media, torchcodec, tmp_path):
    run(tmp_path / "out", media / "ljspeech", WHISPER)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER, language="en", task="transcribe")
    lines = [line.split("|") for line in (media / "ljspeech/metadata.csv").read_text().splitlines()]
    batch = first_batch(tmp_path / "out", 8)
    audio = [samples(torchcodec, media / f"ljspeech/wavs/{name}.wav") for name, *_ in lines]
    features = processor.feature_extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
    texts = processor.tokenizer([text for _, text, _ in lines], padding=True, return_tensors="pt")
    labels = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)[:, 1:]
    assert batch.keys() == {"input_features", "labels"}
    assert torch.equal(batch["input_features"], features) and torch.equal(batch["labels"], labels)


def test_whisper_is_told_each_records_language_and_the_task(tmp_path):
    data = tmp_path / "data"
    rows = [
        {"audio": write_audio(data / f"{at}.wav", pitch=200 + at).name, "text": "Hallo", "locale": name}
        for at, name in enumerate(["de", "zh-CN", "French"])
    ]
    source = write_jsonl(data / "d.jsonl", rows)

    def starts(**keys):
        dataset = run(tmp_path / "out", source, WHISPER, **keys)
        return [dataset.decode(example.labels[:3]) for example in dataset]

    assert starts() == [f"<|{code}|><|transcribe|><|notimestamps|>" for code in ("de", "zh", "fr")]
    assert set(starts(audio__language="hi", audio__task="translate")) == {
        "<|hi|><|translate|><|notimestamps|>"
    }
    write_jsonl(source, [{"audio": "0.wav", "text": "Hallo"}])
    with pytest.raises(tokloom.UserError, match=r"d\.jsonl:1: no language.*audio\.language"):
        starts()
    with pytest.raises(tokloom.UserError, match="has no germn; did you mean german"):
        starts(audio__language="germn")


@pytest.mark.slow
def test_codes_are_mimis(media, torchcodec, tmp_path):
    keys = {"encode__encoder": "codes", "encode__model": "kyutai/mimi", "audio__codebooks": 8}
    dataset = run(
        tmp_path / "out",
        media / "made/audiofolder",
        None,
        tokenise__tokenizer=runs.GPT2,
        export__formats=["bin"],
        **keys,
    )
    mimi = transformers.MimiModel.from_pretrained("kyutai/mimi")
    for example in dataset:
        (audio,) = example.audios
        waveform = torch.from_numpy(samples(torchcodec, media / "made/audiofolder" / audio.place, 24000))
        codes = mimi.encode(waveform[None, None], num_quantizers=8).audio_codes[0].numpy()
        assert np.array_equal(audio.codes(), codes)
        ids = dataset.vocabulary.vocab_pad + codes.T + 2048 * np.arange(8)
        assert example.input_ids[audio.start + 1 : audio.stop - 1].tolist() == ids.ravel().tolist()
    assert dataset.vocabulary.size == 50257 + 2 + 8 * 2048
    assert "2 audio clips equal" in cli("verify", tmp_path / "out", "--against-source").stdout


def two_losses(model, loader, trained):
    model.requires_grad_(False)
    optimiser, batch, losses = (
        torch.optim.AdamW(trained.requires_grad_().parameters(), 1e-4),
        next(iter(loader)),
        [],
    )
    for _ in range(2):
        (loss := model(**batch).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_whisper_trains_on_lj_speech(media, tmp_path):
    run(tmp_path / "out", media / "ljspeech", WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    first, second = two_losses(model, tokloom.loader(tmp_path / "out", num_workers=1), model.model.decoder)
    assert second < first < 2.5  # it has the right clip for each transcript


@pytest.mark.slow
def test_smolvlm2_trains_on_llama_factorys_videos(media, tmp_path):
    run(
        tmp_path / "out",
        media / "llamafactory/mllm_video_demo.json",
        SMOLVLM2,
        video__max_frames=2,
        pack__strategy="pad",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    first, second = two_losses(
        model, tokloom.loader(tmp_path / "out", batch_size=1, num_workers=1), model.model.text_model
    )
    assert second < first < 5


@pytest.mark.slow
def test_max_pixels_shrinks_frames_and_a_transcript_needs_its_question(families, tmp_path):
    write_video(tmp_path / "data/v.mp4", size=(320, 192))
    source = write_jsonl(tmp_path / "data/d.jsonl", [chat("<video>", videos=["v.mp4"])])
    dataset = run(tmp_path / "out", source, families["qwen3_vl"], video__max_pixels=160 * 96)
    assert dataset[0].videos[0].frames().shape == (4, 96, 160, 3)
    write_jsonl(source, [{"audio": write_audio(tmp_path / "data/a.wav").name, "text": "Hi"}])
    with pytest.raises(tokloom.UserError, match=r"audio\.prompt: .*Transcribe"):
        run(tmp_path / "out", source, families["qwen2_audio"])
    dataset = run(tmp_path / "out", source, families["qwen2_audio"], audio__prompt="Say it.")
    assert dataset.decode(dataset[0].input_ids).endswith(
        "Say it.<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>\n"
    )
