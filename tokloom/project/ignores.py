"""A project's .gitignore and .dvcignore. tokloom adds its own lines, and leaves the user's alone."""

import re
from collections.abc import Sequence
from pathlib import Path

DVCIGNORE = ("__pycache__", ".DS_Store")


def gitignore_lines(data: str) -> list[str]:
    """Git is to ignore the inputs, since `dvc exp run` would commit them, but not DVC's files among them."""
    lines = ["__pycache__/", "/.work/", "/dvc_plots/"]
    for folder in _input_folders(data):
        # Git never looks into a folder that it ignores, so only the files are ignored.
        root = "/" + re.sub(r"([*?\[\\])", r"\\\1", folder)
        lines += [f"!{root}/", f"{root}/**", f"!{root}/**/", f"!{root}/**/*.dvc", f"!{root}/**/.gitignore"]
    results = ["/intermediate/*", "!/intermediate/metrics.json", "!/intermediate/plots/"]
    return [*lines, "!/models/.gitkeep", *results, "/intermediate/plots/padding/"]


def write_ignores(folder: Path, data: str) -> list[str]:
    """Returns the names of the files that changed."""
    changed = {
        ".gitignore": _ensure_lines(folder / ".gitignore", gitignore_lines(data)),
        ".dvcignore": _ensure_lines(folder / ".dvcignore", DVCIGNORE),
    }
    return [name for name in changed if changed[name]]


def _input_folders(data: str) -> list[str]:
    path = Path(data)
    elsewhere = path.is_absolute() or not path.parts or path.parts[0] in ("data", "models", "..", "~")
    return ["data", "models", *([] if elsewhere else [path.as_posix()])]


def _ensure_lines(path: Path, wanted: Sequence[str]) -> bool:
    """The order of tokloom's lines matters, so if one is missing all are written again, at the end."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    ours = [line.encode() for line in wanted]
    if {line.rstrip(b"\r\n") for line in lines}.issuperset(ours):
        return False
    theirs = [line if line.endswith(b"\n") else line + b"\n" for line in lines if line.rstrip() not in ours]
    path.write_bytes(b"".join(theirs) + b"\n".join(ours) + b"\n")
    return True
