"""Which code a shard function runs, so that a change to it redoes that function's shards and no others."""

import hashlib
import re
from functools import cache
from importlib import metadata
from pathlib import Path

from tokloom import __version__
from tokloom.files.storage import tree_digest

ROOT = Path(__file__).resolve().parents[2]
PIN = "tokloom.version"  # in a user's project, where it stands for the code in each stage's deps
_IMPORT = re.compile(
    r"^\s*(?:from (tokloom[\w.]*) import (\([^)]*\)|.*)|import (tokloom[\w.]*))", re.MULTILINE
)


def imported_files(start: Path) -> list[Path]:
    """A Python file and every file of tokloom that it imports, at any depth, also inside functions."""
    found, waiting = set(), [start]
    while waiting:
        path = waiting.pop()
        if path not in found:
            found.add(path)
            waiting += _direct_imports(path)
    return sorted(found)


@cache
def _direct_imports(path: Path) -> list[Path]:
    modules = []
    for package, names, module in _IMPORT.findall(path.read_text(encoding="utf-8")):
        modules += [module or package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    candidates = (ROOT / f"{module.replace('.', '/')}.py" for module in modules)
    # The name is compared too, since on macOS `import Store` would find store.py.
    return [file for file in candidates if file.stem.islower() and file.is_file()]


@cache
def version(library: str) -> str:
    """An installed library's version, without importing it or naming its build (`+cpu`)."""
    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "not installed"


@cache
def fingerprint(module_file: str, libraries: tuple[str, ...]) -> dict[str, str]:
    """What besides its arguments decides a function's result: tokloom's code, and libraries' versions."""
    sources = sorted(path.read_bytes() for path in imported_files(Path(module_file).resolve()))
    code = hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]
    names = ("numpy", "pyarrow", "msgspec", *libraries)
    return {"tokloom code": code, **{name: version(name) for name in names}}


@cache
def installed_pin() -> str:
    """The version with a digest of the package's files: two installs from Git can share a version."""
    return f"{__version__}+{tree_digest(ROOT / 'tokloom')[:12]}"
