"""The files of a DVC project: a user's, through `tokloom init`, and this one's, through `make templates`.

params.yaml and each stage's `params` follow from the declarations in core/settings.py.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec.structs import asdict

from tokloom.core.config import choices, takes_list
from tokloom.core.settings import ABOUT, DEMO, SHAPING, Section, Settings, read_by
from tokloom.core.terminal import GC_THRESHOLD
from tokloom.files.hub_datasets import is_hub
from tokloom.pipeline.run import USED, linked_folders
from tokloom.pipeline.settings import TABLES, build_settings
from tokloom.runner.fingerprints import PACKAGE, PIN
from tokloom.runner.user_code import STEPS


class Stage(NamedTuple):
    purpose: str
    deps: tuple[str, ...]  # under intermediate/, like the outs
    outs: tuple[str, ...]


_STORES = ("sample", "tokenise", "encode", "vbpe", "pack")
STAGES = {
    "validate": Stage("Refuse bad settings before any result is deleted", (), ("validate",)),
    "demo": Stage("Build the demo's data", (), ()),
    "sample": Stage("Read, check, sample and split the records", (), ("sample",)),
    "tokenise": Stage("Tokenise the sampled records", ("sample/records",), ("tokenise",)),
    "encode": Stage("Encode each distinct image", ("sample/images",), ("encode",)),
    "vbpe": Stage("Learn and apply visual merges", ("sample/images", "encode"), ("vbpe",)),
    "pack": Stage("Plan which examples share a row", _STORES[:-1], ("pack",)),
    "export": Stage("Write dense tensors and other tools' layouts", _STORES, ("export",)),
    "report": Stage("Write the metrics, the plots and the page", _STORES, ("report.html", "plots/padding")),
}


def _plot(title: str, x: str, x_label: str, y: str, y_label: str) -> dict[str, str]:
    return {"x": x, "y": y, "title": title, "x_label": x_label, "y_label": y_label}


# Small enough for Git, where `dvc plots diff` and `dvc metrics diff` find them without a cache.
PLOTS = {
    "lengths": _plot("Lengths of examples", "tokens", "length in tokens", "examples", "examples"),
    "fill": _plot("How full the rows are", "percent_full", "% of the row that is filled", "rows", "rows"),
    "merges": _plot("Visual BPE compression", "merges", "merges", "tokens_per_image", "tokens in an image"),
}
COMMENT_COLUMN = 29
OWN_DATA = "data"  # the data folder of a project that starts from the hub
STAGES_INIT = f'''"""One script for each stage of dvc.yaml."""

import gc

gc.set_threshold({GC_THRESHOLD:_})  # with Python's own, a stage's imports take a fifth longer
'''


def comment(key: str) -> str:
    """A parameter's comment in params.yaml: its description, then its choices unless it is a number."""
    words = TABLES.get(key) or choices(key)
    return ": ".join(filter(None, [ABOUT[key].comment, " | ".join(words) if len(words) > 1 else ""]))


def parameter_values(settings: Settings) -> dict[str, Any]:
    """Plain values by dotted key, without the sections themselves."""
    plain = msgspec.json.decode(msgspec.json.encode(settings))
    sections = {key.rpartition(".")[0] for key in ABOUT}
    return {key: reduce(getitem, key.split("."), plain) for key in ABOUT if key not in sections}


def params_yaml(settings: Settings) -> str:
    """Every key, since `dvc exp run -S` can set only those that are there.

    A list's comment stands above it: with one beside it, `dvc exp run -S KEY=[]` writes a broken file.
    """
    values, lines = parameter_values(settings), []
    # The model first, and the other keys outside sections before those.
    for key in sorted(ABOUT, key=lambda key: (key != "model", "." in key or key not in values)):
        section, _, name = key.rpartition(".")
        indent, remark = "  " * bool(section), comment(key)
        if key not in values:
            lines += ["", _remarked(f"{name}:", remark)]
        elif takes_list(key):
            lines += [f"{indent}# {remark}"] * bool(remark)
            lines += _sources(settings) if key == "source" else [f"{indent}{name}: {_scalar(values[key])}"]
        else:
            lines.append(_remarked(f"{indent}{name}: {_scalar(values[key])}", remark))
    return "\n".join(lines) + "\n"


def _remarked(line: str, remark: str) -> str:
    return f"{line:<{COMMENT_COLUMN - 1}} # {remark}" if remark else line


def _sources(settings: Settings) -> list[str]:
    """Only what differs from the defaults, and a bare path where that is all."""
    entries = [{"path": source.path} | _changed(source) for source in settings.sources]
    short = [entry if len(entry) > 1 else entry["path"] for entry in entries]
    source = short if isinstance(settings.source, tuple) else short[0]
    return yaml.safe_dump({"source": source}, sort_keys=False, allow_unicode=True, width=2**20).splitlines()


def _changed(section: Section) -> dict[str, Any]:
    defaults, values = asdict(type(section)()), asdict(section)
    changed = {key: value for key, value in values.items() if value != defaults[key]}
    return {
        key: _changed(value)
        if isinstance(value, Section)
        else list(value)
        if isinstance(value, tuple)
        else value
        for key, value in changed.items()
    }


def _scalar(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value)
    return str(value) if is_word and yaml.safe_load(value) == value else json.dumps(value, ensure_ascii=False)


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


def _params(name: str) -> list[str]:
    """Besides their own keys, export records how the tensors were made, and report shows every key."""
    if name == "report":
        return read_by(*STAGES)
    return [*(SHAPING if name == "export" else ()), *read_by(name)]


def dvc_yaml(*, pinned: bool, demo: bool, links: Mapping[str, Sequence[str]]) -> str:
    """`validate` depends on the package beside it. With `pinned`, every stage depends on the pin instead, so
    that `dvc repro --dry`, which writes no stamps, sees a new one.

    `links` has the linked folders that a stage depends on.
    """
    stages: dict[str, dict[str, Any]] = {}
    for name, stage in STAGES.items():
        stamp = [f"validate/{name}.json"] if name != "validate" else []
        stages[name] = {
            "cmd": f"python -m stages.{name}",
            "deps": [f"stages/{name}.py", *(f"intermediate/{dep}" for dep in (*stamp, *stage.deps))],
            "params": _params(name),
            "outs": [f"intermediate/{out}" for out in stage.outs],
        }
    stages["demo"]["outs"].append(DEMO)
    for entry in stages.values() if pinned else ():
        entry["deps"].append(PIN)
    stages["validate"]["deps"] += ["models", STEPS] if pinned else ["tokloom", "models", STEPS]
    stages["validate"]["params"].append({"params.yaml": None})
    stages["sample"]["deps"] += ["${data}", STEPS, USED]
    for name, folders in links.items():
        stages[name]["deps"] += folders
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


def project_files(settings: Settings, folder: Path, *, pinned: bool) -> dict[str, str]:
    inputs = {"sample": settings.data, "validate": "models"}
    links = {stage: list(linked_folders(folder, name)) for stage, name in inputs.items()}
    demo = settings.data == DEMO
    scripts = {f"stages/{name}.py": stage_script(name) for name in STAGES if demo or name != "demo"}
    return {
        "params.yaml": params_yaml(settings),
        "dvc.yaml": dvc_yaml(pinned=pinned, demo=demo, links=links),
        "stages/__init__.py": STAGES_INIT,
        **scripts,
        "models/.gitkeep": "",
        f"{STEPS}/.gitkeep": "",
        f"{USED}/.gitignore": "# Links to the files that your code read, for DVC to watch.\n*\n!.gitignore\n",
        # Git keeps no empty folder, and ignores any other file in this one.
        **(
            {f"{OWN_DATA}/.gitignore": ""}
            if settings.data == OWN_DATA and is_hub(settings.sources[0].path)
            else {}
        ),
    }


if __name__ == "__main__":
    for file, text in project_files(build_settings(), PACKAGE.parent, pinned=False).items():
        (PACKAGE.parent / file).parent.mkdir(exist_ok=True)
        (PACKAGE.parent / file).write_text(text)
