"""Finds and imports the user's `module:function`, and digests the code that it may run."""

import ast
import hashlib
import importlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, cast

from tokloom.core.errors import UserError, first_line
from tokloom.files import storage

MODELS = "models"

_imported: dict[str, str] = {}  # the digest that each module had when this process imported it


class UserFunction(NamedTuple):
    name: str
    root: Path  # the folder that its module is imported from
    digest: str

    @classmethod
    def find(cls, name: str) -> "UserFunction":
        """This runs none of its code."""
        module = name.partition(":")[0]
        for root in (Path.cwd(), *map(Path, filter(None, sys.path))):
            if _module_file(root, module):
                return cls(name, root.absolute(), _digest(root, module))
        place = f"{MODELS}/{module.rpartition('.')[2]}.py"
        fix = f"save it as {place}, and give {place[:-3].replace('/', '.')}:{name.partition(':')[2]}"
        raise UserError(f"filter.steps: there is no module {module}; {fix}")

    def files(self) -> list[Path]:
        """Its module and what that imports from the same root, unless a package manager has installed it."""
        module = self.name.partition(":")[0]
        return [] if _is_installed(self.root) else list(_local_modules(self.root, module).values())

    def load(self) -> Callable[[dict[str, Any]], Any]:
        module, _, attribute = self.name.partition(":")
        if _imported.get(module) != self.digest:
            if not _module_file(self.root, module) or _digest(self.root, module) != self.digest:
                raise UserError(
                    f"filter.steps: {module} changed during the run, or a worker cannot see {self.root}; "
                    "keep the project on storage that every machine has under the same path"
                )
            _forget(self.root, module)
        try:
            function = reduce(getattr, attribute.split("."), _import(self.root, module))
        except (Exception, SystemExit) as error:
            raise UserError(
                f"filter.steps: cannot import {self.name} ({first_line(error)}); fix it"
            ) from error
        if not callable(function):
            raise UserError(f"filter.steps: {self.name} is not a function; name one that takes a record")
        _imported[module] = self.digest
        return cast(Callable[[dict[str, Any]], Any], function)


def _import(root: Path, module: str) -> Any:
    """Without bytecode, which Python would take for current after a quick edit of the same length."""
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(module)
    finally:
        sys.dont_write_bytecode = before


def _forget(root: Path, module: str) -> None:
    """A notebook or a cluster's worker may hold an earlier version, which must not fill the work cache."""
    if not _is_installed(root):
        for name in _local_modules(root, module):
            for known in {name, name.partition(".")[0]} - {"tokloom"}:
                sys.modules.pop(known, None)
        sys.path[:] = [str(root), *(folder for folder in sys.path if folder != str(root))]
        importlib.invalidate_caches()


def _is_installed(root: Path) -> bool:
    return root.name in ("site-packages", "dist-packages") or root == Path(sysconfig.get_path("stdlib"))


def _digest(root: Path, module: str) -> str:
    """Of the module and those that it imports from the same root. In a package, of its folder's files too."""
    files = _local_modules(root, module)
    digests = {name: storage.sha256(path) for name, path in files.items()}
    if (folder := files[module].parent) != root:
        digests[""] = storage.tree_digest(folder)
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def _local_modules(root: Path, module: str) -> dict[str, Path]:
    files, waiting = dict[str, Path](), [module]
    while waiting:
        name = waiting.pop()
        if name not in files and name.partition(".")[0] != "tokloom" and (path := _module_file(root, name)):
            files[name] = path
            if not _is_installed(root):
                waiting += [name.rpartition(".")[0], *_imports(path, path.relative_to(root).parts[:-1])]
    return files


def _module_file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    files = (path / "__init__.py", path.with_name(f"{path.name}.py")) if module else ()
    return next(filter(Path.is_file, files), None)


def _imports(path: Path, package: tuple[str, ...]) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}; fix it for filter.steps") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            base = [*above, *filter(None, [node.module])]
            yield from (".".join([*base, *name]) for name in ([], *([alias.name] for alias in node.names)))
