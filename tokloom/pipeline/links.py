"""DVC does not look behind a linked folder inside a dependency, so each has to be a dependency itself."""

import os
from collections.abc import Iterator
from pathlib import Path

from tokloom.core.config import read_mapping
from tokloom.core.dvc_file import stages_of
from tokloom.core.errors import UserError

PIPELINE = Path("dvc.yaml")


def linked_folders(project: Path, folder: str) -> Iterator[str]:
    """The links at any depth that lead out of a folder, as dvc.yaml would name them."""
    root = project / os.path.expanduser(folder)
    covered = [root.resolve()]
    for above, inner, _ in os.walk(root, followlinks=True):
        for name in sorted(inner):
            path = Path(above, name)
            if name.startswith(".") or (
                path.is_symlink() and any(map(path.resolve().is_relative_to, covered))
            ):
                inner.remove(name)
            elif path.is_symlink():
                covered.append(path.resolve())
                yield f"{folder}/{path.relative_to(root)}"


def refuse_untracked_links(stage: str, folder: str) -> None:
    """Under DVC, in the project's folder."""
    if "DVC_ROOT" not in os.environ or not PIPELINE.is_file():
        return
    deps = stages_of(read_mapping(PIPELINE)).get(stage, {}).get("deps") or ()
    listed = {os.path.abspath(str(dep).replace("${data}", folder)) for dep in deps}
    for link in linked_folders(Path(), folder):
        if os.path.abspath(link) not in listed:
            raise UserError(
                f"{link} is a linked folder, and DVC would not see a change behind it; add it to the deps of "
                f"the stage {stage} in {PIPELINE}, as `tokloom init --upgrade` does"
            )
