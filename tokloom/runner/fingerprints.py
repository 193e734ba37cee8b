"""Which code can change a result, so that an edit redoes the shards and stages that it affects and no others.

A module's code is its own file and every file of tokloom that it imports, at any depth and also inside
functions, except for PLUMBING. Files are hashed by their syntax trees, so comments, docstrings and
formatting do not count. Parsing costs about 50 ms for each 1,000 lines, so its result is kept in the
user's cache, by the digest of the file's bytes.
"""

import ast
import hashlib
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tokloom import __version__
from tokloom.files import storage

ROOT = Path(__file__).resolve().parents[2]
PIN = "tokloom.version"  # in a user's project, where it stands for the code in each stage's deps

# Modules that move, schedule, check or print, and whose imports are not followed. Whatever decides a stored
# byte belongs in another module. Settings reach a shard function as arguments, which are in its task's key.
PLUMBING = {
    "core": ("config", "errors", "settings", "terminal"),
    "files": ("hub", "storage"),
    "pipeline": ("run",),
    "runner": ("cache", "executors", "fingerprints", "memory", "runner", "tasks"),
    "store": ("publish",),
}
# A shard's files are serialised and its reasons worded by these, whether or not its function imports them.
SHARD_WRITERS = (ROOT / "tokloom/store/store.py", ROOT / "tokloom/core/wording.py")


def code_files(*modules: Path) -> list[Path]:
    """These Python files and what they import of tokloom, without the plumbing."""
    files, waiting = set(), list(modules)
    while waiting:
        path = waiting.pop()
        if path not in files:
            files.add(path)
            imports = filter(None, map(_defining_file, _syntax(path)[0]))
            waiting += [file for file in imports if file.stem not in PLUMBING.get(file.parent.name, ())]
    return sorted(files)


def code_digest(*modules: Path) -> str:
    digests = sorted(_syntax(path)[1] for path in code_files(*modules))
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


@cache
def _syntax(path: Path) -> tuple[list[str], str]:
    source = path.read_bytes()
    key = hashlib.sha256(source + sys.version.encode() + Path(__file__).read_bytes()).hexdigest()[:32]
    saved = storage.user_cache() / "syntax" / f"{key}.digest"
    try:
        names, digest = json.loads(saved.read_bytes())
    except (OSError, ValueError):
        names, digest = _parse(source)
        with suppress(OSError):
            storage.write_bytes(saved, json.dumps([names, digest]).encode())
    return names, digest


def forget_digests() -> None:
    for saved in storage.user_cache().glob(f"syntax/{'[0-9a-f]' * 32}.digest"):
        storage.remove(saved)


def _parse(source: bytes) -> tuple[list[str], str]:
    """The dotted names that a module imports, and the digest of its syntax tree without docstrings."""
    tree = ast.parse(source)
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return names, hashlib.sha256(ast.dump(tree).encode()).hexdigest()


@cache
def _defining_file(name: str) -> Path | None:
    """The file of a dotted module or attribute. None outside tokloom's packages, as for `__version__`."""
    parts = name.split(".")
    while parts[0] == "tokloom" and len(parts) > 1:
        path = ROOT.joinpath(*parts)
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            # On macOS, `import Store` would otherwise find store.py.
            if path.name.islower() and file.is_file():
                return file
        parts.pop()
    return None


@cache
def version(library: str) -> str:
    """An installed library's version, without importing it or naming its build (`+cpu`)."""
    from importlib import metadata  # which is slow to import, and most stages do without

    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "not installed"


@cache
def fingerprint(module_file: str, libraries: tuple[str, ...]) -> dict[str, str]:
    """What besides its arguments decides a function's result: tokloom's code, and libraries' versions."""
    code = code_digest(Path(module_file).resolve(), *SHARD_WRITERS)
    names = ("numpy", "pyarrow", "msgspec", *libraries)
    return {"tokloom code": code, **{name: version(name) for name in names}}


@cache
def installed_pin() -> str:
    """The version with a digest of the package's files: two installs from Git can share a version."""
    return f"{__version__}+{storage.tree_digest(ROOT / 'tokloom')[:12]}"
