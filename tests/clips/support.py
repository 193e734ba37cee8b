"""Small clips, and what transformers makes of conversations with them."""

import wave
from functools import lru_cache

import av
import numpy as np
import torch
import transformers

import tokloom
from tests import runs
from tests.model.tiny import tiny_model

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WHISPER = "openai/whisper-tiny"


def tone(seconds, rate=16000, pitch=440):
    times = np.arange(round(seconds * rate)) / rate
    return (8000 * np.sin(2 * np.pi * pitch * times * (1 + times / 9))).astype(np.int16)


def write_audio(path, seconds=1.0, rate=16000, pitch=440):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(tone(seconds, rate, pitch).tobytes())
    return path


def write_video(path, seconds=2.0, seed=0, size=(96, 64), rate=10, sound=False, **options):
    """A texture that drifts, so that no two frames are alike."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texture = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream("libx264", rate, {"g": "10"}, width=size[0], height=size[1])
        if sound:
            audio = container.add_stream("aac", 16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(tone(seconds)[None], "s16", "mono")
            frame.rate, frame.pts = 16000, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
        for number in range(round(seconds * rate)):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(texture, number, 1), "rgb24")))
        container.mux(video.encode(None))
    return path


def chat(question, answer="It is a test.", **columns):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **columns,
    }


def run(out, data, model, **keys):
    """As `tokloom run` without a preset, in this process. Returns all of its examples."""
    layers = {"runtime": {"workers": 1, "work_dir": str(out.parent / ".work")}}
    for key, value in keys.items():
        section, _, name = key.partition("__")
        layers[section] = layers.get(section, {}) | {name: value} if name else value
    tokloom.run(str(data), model=model and str(model), out=out, **layers)
    return tokloom.load(out, "all")


def sampled(tmp_path, data, objective="next_token", **keys):
    """The sample stage alone, which needs no model. Returns each record's sequences and clips."""
    from tokloom.media.clip_shards import clips_in
    from tokloom.pipeline.run import Run
    from tokloom.pipeline.sample import sample
    from tokloom.store.record import decode_sequences, modality_of

    out = tmp_path / "out"
    with Run.open(runs.settings_for(out, None, data=data, objective=objective, **keys), out) as job:
        sample(job)
        media, records, by_hash = job.store("sample/images"), job.store("sample/records"), {}
    for at, shard in enumerate(media.shards):
        table = media.read(at, "images.arrow")
        described = table["place"].to_pylist() if modality_of(shard) == "image" else clips_in(table)
        by_hash |= zip(table["hash"].to_pylist(), described, strict=True)
    rows = [row for at in range(len(records.shards)) for row in records.read(at, "records.arrow").to_pylist()]
    return [
        (
            decode_sequences(row["kind"], row["text"], row["images"]),
            [by_hash[digest] for digest in row["images"]],
        )
        for row in rows
    ]


@lru_cache(maxsize=1)
def processor_of(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if hasattr(processor, "image_processor"):
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor


def official(folder, conversations, **given):
    """The processor's batch. A conversation is its user's parts, and its answer."""
    processor, texts = processor_of(folder), []
    for parts, answer in conversations:
        content = [
            {"type": part} if part in ("image", "video", "audio") else {"type": "text", "text": part}
            for part in parts
        ]
        messages = [
            {"role": "user", "content": content},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        if "glm" in str(folder):  # whose template prints a list of parts as it is
            messages[1]["content"] = answer
        texts.append(processor.apply_chat_template(messages))
    bos = processor.tokenizer.bos_token
    given |= {"add_special_tokens": False} if bos and texts[0].startswith(bos) else {}
    return dict(processor(text=texts, padding=True, padding_side="right", return_tensors="pt", **given))


def assert_same(batch, wanted):
    """GLM's template ends an answer with no stop token, so tokloom's rows are one longer."""
    width = wanted["input_ids"].shape[1]
    assert batch["input_ids"].shape[1] - width in (0, 1)
    real = wanted["attention_mask"].bool()
    for name, tensor in wanted.items():
        made = batch[name]
        if tensor.shape == real.shape and "grid" not in name:
            made, tensor = made[:, :width][real], tensor[real]
        assert made.dtype == tensor.dtype and torch.equal(made, tensor), name


def tiny(folder):
    processor = processor_of(folder)
    model = tiny_model(folder, processor)
    for kind in ("video", "audio"):
        if hasattr(processor, f"{kind}_token") and hasattr(model.config, f"{kind}_token_id"):
            token = processor.tokenizer.convert_tokens_to_ids(getattr(processor, f"{kind}_token"))
            for config in (model.config, model.model.config):
                setattr(config, f"{kind}_token_id", token)
    return model


def assert_same_loss(model, batch, wanted):
    """On the official tensors the model makes its own positions."""
    width = wanted["input_ids"].shape[1]
    labels = batch["labels"].clone()
    labels[:, :width][~wanted["attention_mask"].bool()] = labels[:, width:] = -100
    with torch.no_grad():
        theirs = model(**wanted, labels=labels[:, :width]).loss
        assert torch.isfinite(theirs) and torch.allclose(
            model(**{**batch, "labels": labels}).loss, theirs, atol=1e-5
        )
