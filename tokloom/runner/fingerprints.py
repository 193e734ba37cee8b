"""Which code can change a result, so that an edit redoes the shards and stages that it affects and no others.

A module's code is its own file and every file of tokloom that it imports, at any depth and also inside
functions, except for PLUMBING. Files are hashed by their syntax trees, so comments, docstrings and
formatting do not count. That costs about 20 ms for each 1,000 lines, once in a process.
"""

import ast
import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from tokloom import __version__
from tokloom.files.storage import tree_digest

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
            imports, _ = _parse(path)
            waiting += [file for file in imports if file.stem not in PLUMBING.get(file.parent.name, ())]
    return sorted(files)


def code_digest(*modules: Path) -> str:
    digests = sorted(_parse(path)[1] for path in code_files(*modules))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@cache
def _parse(path: Path) -> tuple[list[Path], bytes]:
    """The files of tokloom that a file imports, and the digest of its syntax tree without docstrings."""
    tree = ast.parse(path.read_bytes())
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return list(filter(None, map(_defining_file, names))), hashlib.sha256(ast.dump(tree).encode()).digest()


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
    return f"{__version__}+{tree_digest(ROOT / 'tokloom')[:12]}"
