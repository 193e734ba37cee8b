"""What a project's dvc.yaml says about params.yaml: which keys its stages read."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def listed_keys(stage: Any) -> Iterator[str]:
    """The dotted keys of params.yaml in a stage's `params`, also under `foreach`."""
    body = stage.get("do", stage) if isinstance(stage, Mapping) else {}
    for item in body.get("params") or ():
        names = item.get("params.yaml") or () if isinstance(item, Mapping) else [item]
        yield from map(str, names)


def used_names(document: Mapping[str, Any]) -> set[str]:
    """The top-level keys that any stage lists, or that appear in a `${...}`."""
    listed = {key.partition(".")[0] for stage in stages_of(document).values() for key in listed_keys(stage)}
    return listed | set(re.findall(r"\$\{\s*([^\s.\[}]+)", str(document)))


def stages_of(document: Mapping[str, Any]) -> Mapping[str, Any]:
    stages = document.get("stages")
    return stages if isinstance(stages, Mapping) else {}


def is_tokloom_stage(name: str, stage: Any) -> bool:
    """Whether it runs the script that `tokloom init` writes for that name, by whatever command."""
    return isinstance(stage, Mapping) and re.search(rf"stages[./]{name}\b", str(stage.get("cmd"))) is not None
