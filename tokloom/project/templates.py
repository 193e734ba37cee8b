"""The files of a DVC project: a user's, through `tokloom init`, and this one's, through `make templates`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from tokloom.core.settings import DEMO, SHAPING, Settings
from tokloom.runner.fingerprints import PIN, ROOT, imported_files


class Stage(NamedTuple):
    purpose: str
    params: tuple[str, ...]
    deps: tuple[str, ...]  # under intermediate/, like the outs
    outs: tuple[str, ...]


_STAMPED = ("sample", "tokenise", "encode", "vbpe")
_STORES = (*_STAMPED, "pack")
STAGES = {
    "demo": Stage("Build the demo's data", (), (), ()),
    "validate": Stage("Refuse bad settings before any result is deleted", (), (), ("validate",)),
    "sample": Stage(
        "Read, check, sample and split the records",
        ("source", "sample_size", "seed", "sample"),
        (),
        ("sample",),
    ),
    "tokenise": Stage(
        "Tokenise the sampled records", ("text_max_len", "tokenise"), ("sample/records",), ("tokenise",)
    ),
    "encode": Stage(
        "Encode each distinct image",
        ("image_max_len", "batch_size", "seed", "encode"),
        ("sample/images",),
        ("encode",),
    ),
    "vbpe": Stage("Learn and apply visual merges", ("seed", "vbpe"), ("sample/images", "encode"), ("vbpe",)),
    "pack": Stage(
        "Plan which examples share a row",
        ("batch_size", "seed", "sample.max_rejected", "pack"),
        _STAMPED,
        ("pack",),
    ),
    "export": Stage(
        "Write dense tensors and other tools' layouts",
        (*SHAPING, "save_tensors", "export"),
        _STORES,
        ("export",),
    ),
    "report": Stage(
        "Write the metrics, the plots and the page",
        ("source", *SHAPING, "save_tensors", "vbpe", "pack", "export"),
        _STORES,
        ("report.html", "plots/padding"),
    ),
}
# Small enough for Git, where `dvc plots diff` and `dvc metrics diff` find them without a cache.
PLOTS = {
    "lengths": {"x": "tokens", "y": "examples", "title": "Lengths of examples"},
    "fill": {"x": "percent_full", "y": "rows", "title": "How full the rows are"},
    "merges": {"x": "merges", "y": "tokens_per_image", "title": "Visual BPE compression"},
}

COMMENTS = {
    "data": "the folder DVC tracks; every input lies under it",
    "source": "a file, folder or glob in it, or auto; or a list of them",
    "sample_size": "records, or all",
    "seed": "decides the sample, the splits and a fitted codebook",
    "text_max_len": "text tokens kept for each record, from its start; null keeps all",
    "image_max_len": "positions for each image, resized to fit; null is the model's own size",
    "batch_size": "rows in a batch, for a frozen encoder and for the decoder",
    "save_tensors": "also write text_input_ids.npy and img_tokens.npy, dense",
    "sample.val_share": "both 0: the source's own splits, else all train",
    "sample.dedup": "keep only the first of exact duplicates",
    "sample.max_rejected": "share of bad records above which the run fails",
    "sample.own_splits": "with a share set, the source's val and test: replace | keep",
    "tokenise.tokenizer": "a hub name, NAME@REVISION, or a folder in models/",
    "tokenise.prefix": "put before each caption or document",
    "tokenise.eos_token": "null is the tokenizer's own",
    "tokenise.chat_template": "a file in models/; null is the model's own",
    "tokenise.train_on": "assistant | last | all",
    "tokenise.trust_remote_code": "let a tokenizer, or your module:function, run its code",
    "encode.encoder": "patches | pixels | features | codes",
    "encode.model": "a hub name, NAME@REVISION, or a folder in models/",
    "encode.device": "auto | cpu | cuda | mps",
    "encode.dtype": "float32 | float16 | bfloat16, for a frozen model",
    "encode.lazy": "store only sizes, and read each image while loading",
    "encode.codebook": "a saved one in models/; null fits one",
    "vbpe.method": "spatial | being",
    "vbpe.merges": "saved ones in models/; null learns them",
    "pack.strategy": "pad | fixed | greedy | binpack | balanced | best | concat",
    "pack.max_len": "tokens in a row",
    "pack.max_images": "images in a row",
    "pack.overflow": "an example longer than a row: drop | split",
    "pack.append_eos": "after a whole document or caption",
    "pack.mix": "each source's share of the training tokens",
    "pack.image_start": "markers round codes; null finds or appends them",
    "pack.vocab_pad": "the first code's id; null follows the tokenizer",
    "pack.vocab_end": "the first merge's id; null follows the codes",
    "export.formats": "parquet | arrow | bin | llmc | megatron | being_vl",
    "export.compression": "none | gzip | snappy | zstd, for parquet; arrow has zstd",
    "export.chunk_size": "rows in a parquet or arrow file",
    "export.mode": "being_vl: pt (the first exchange) | sft (all)",
    "export.name": "being_vl: the NAME of NAME_base.jsonl",
    "export.max_dense_gb": "save_tensors refuses larger arrays",
    "runtime": "these never change a byte, so no working stage lists them",
    "runtime.scheduler": "a Dask scheduler's address, or local",
    "runtime.work_dir": "the work cache, a folder or a URL; null is .work",
}


def params_yaml(settings: Settings) -> str:
    """Every key, since `dvc exp run -S` can set only those that are there."""

    def line(key: str, text: str) -> str:
        return f"{text:<28} # {COMMENTS[key]}" if key in COMMENTS else text

    lines = []
    for name, value in msgspec.json.decode(msgspec.json.encode(settings)).items():
        if isinstance(value, dict) and name != "source":
            lines += ["", line(name, f"{name}:")]
            lines += [line(f"{name}.{key}", f"  {key}: {_scalar(item)}") for key, item in value.items()]
        else:
            lines.append(line(name, f"{name}: {_scalar(value)}"))
    return "\n".join(lines) + "\n"


def _scalar(value: Any) -> str:
    bare = (
        isinstance(value, str)
        and re.fullmatch(r"[A-Za-z/][\w./-]*", value)
        and yaml.safe_load(value) == value
    )
    return str(value) if bare else json.dumps(value, ensure_ascii=False)


def stage_script(name: str) -> str:
    if name == "demo":
        imports = "from pathlib import Path\n\nfrom tokloom.core.terminal import program, say\n"
        imports += "from tokloom.pipeline.demo import build_demo\n"
        body = f'    with program():\n        say(build_demo(Path("{DEMO}")))\n'
    else:
        modules = sorted(
            [f"pipeline.{name} import {name}", "pipeline.run import Run", "core.terminal import say"]
        )
        imports = "".join(f"from tokloom.{module}\n" for module in modules)
        body = f'    with Run.from_params("params.yaml") as run:\n        say({name}(run))\n'
    return f'"""{STAGES[name].purpose}."""\n\n{imports}\nif __name__ == "__main__":\n{body}'


def _code_deps(name: str) -> list[str]:
    """The packages that a stage imports; of the pipeline's own, which all stages share, only the files."""
    modules = {f"tokloom/pipeline/{module}.py" for module in (name, *(() if name == "demo" else ("run",)))}
    imported = {path.relative_to(ROOT) for module in modules for path in imported_files(ROOT / module)}
    deps = {str(path if path.parts[1] == "pipeline" else Path(*path.parts[:2])) for path in imported}
    return sorted(deps | {"tokloom/__init__.py", *(["tokloom/demo_texts"] if name == "demo" else [])})


def dvc_yaml(*, pinned: bool, demo: bool) -> str:
    """`pinned` stages depend on the installed version; the others on the code beside them."""
    stages: dict[str, dict[str, Any]] = {}
    for name, stage in STAGES.items():
        stamp = [f"validate/{name}.json"] if name in _STAMPED else []
        deps = [f"stages/{name}.py", *([PIN] if pinned else _code_deps(name))]
        stages[name] = {
            "cmd": f"python -m stages.{name}",
            "deps": deps + [f"intermediate/{dep}" for dep in (*stamp, *stage.deps)],
            "params": list(stage.params),
            "outs": [f"intermediate/{out}" for out in stage.outs],
        }
    stages["demo"]["outs"].append(DEMO)
    stages["validate"]["deps"].append("models")
    stages["validate"]["params"].append({"params.yaml": None})
    stages["sample"]["deps"].append("${data}")
    stages["report"]["outs"] += [{f"intermediate/plots/{name}.csv": {"cache": False}} for name in PLOTS]
    stages["report"]["metrics"] = [{"intermediate/metrics.json": {"cache": False}}]
    document = {
        "stages": {
            name: {key: value for key, value in stage.items() if value}
            for name, stage in stages.items()
            if demo or name != "demo"
        },
        "plots": [
            *({f"intermediate/plots/{name}.csv": axes} for name, axes in PLOTS.items()),
            "intermediate/plots/padding",
        ],
    }
    return yaml.safe_dump(document, sort_keys=False)


def project_files(settings: Settings, *, pinned: bool) -> dict[str, str]:
    demo = settings.data == DEMO
    scripts = {f"stages/{name}.py": stage_script(name) for name in STAGES if demo or name != "demo"}
    return {
        "params.yaml": params_yaml(settings),
        "dvc.yaml": dvc_yaml(pinned=pinned, demo=demo),
        "stages/__init__.py": '"""One script for each stage of dvc.yaml."""\n',
        **scripts,
        "models/.gitkeep": "",
    }


if __name__ == "__main__":
    for file, text in project_files(Settings(), pinned=False).items():
        (ROOT / file).write_text(text)
