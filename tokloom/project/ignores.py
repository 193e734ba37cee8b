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
    # The first release's lines, which hide DVC's files.
    outdated = ["/models/*", *(f"/{name}/" for name in _input_folders(data) if name != "models")]
    changed = {
        ".gitignore": _ensure_lines(folder / ".gitignore", gitignore_lines(data), outdated),
        ".dvcignore": _ensure_lines(folder / ".dvcignore", DVCIGNORE, ()),
    }
    return [name for name in changed if changed[name]]


def _input_folders(data: str) -> list[str]:
    path = Path(data)
    elsewhere = path.is_absolute() or not path.parts or path.parts[0] in ("data", "models", "..", "~")
    return ["data", "models", *([] if elsewhere else [path.as_posix()])]


def _ensure_lines(path: Path, wanted: Sequence[str], outdated: Sequence[str]) -> bool:
    old = path.read_bytes() if path.exists() else b""
    lines = old.splitlines(keepends=True)
    present = {line.rstrip(b"\r\n") for line in lines}
    ours = [line.encode() for line in wanted]
    if present.issuperset(ours):
        return False
    if ours[-1] in present:
        # tokloom has written here before. The order of its lines matters, so they are written again together.
        stale = {*ours[1:], *(line.encode() for line in outdated)}
        at = next(at for at, line in enumerate(lines) if line.rstrip(b"\r\n") in stale | {ours[-1]})
        above, below = lines[:at], [line for line in lines[at:] if line.rstrip(b"\r\n") not in stale]
    else:
        above, below = lines, []
    kept = {line.rstrip(b"\r\n") for line in [*above, *below]}
    added = [line + b"\n" for at, line in enumerate(ours) if at or line not in kept]
    gap = [b"\n"] if above and not above[-1].endswith(b"\n") else []
    path.write_bytes(b"".join([*above, *gap, *added, *below]))
    return True
