"""The user's functions: `module:function(key=VALUE)`, or one that was passed to `tokloom.run`.

A function runs with its own fresh copy of the user's modules. So every file that they read is seen, even in a
notebook or on a cluster's worker that has imported an earlier version.
"""

import ast
import importlib
import inspect
import os
import pickle
import random
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError, first_line
from tokloom.files import storage
from tokloom.runner.reads import CONTENT, STAMP, Recorder, fingerprint, is_library, is_users

STEPS = "steps"  # the folder of a project that holds the user's code
PASSED = "python:"
MOST_READS = 2000  # after so many files a function is loaded anew, or each result would list them all
_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)\s*(\(.*\))?\s*", re.DOTALL)

passed: dict[str, "UserFunction"] = {}  # by name, while `tokloom.run` runs
F = TypeVar("F")


def batched(function: F) -> F:
    """Marks a step, or a step's class, as taking a list of records and returning a verdict for each."""
    function.takes_batches = True  # type: ignore[attr-defined]
    return function


def literal_arguments(key: str, name: str) -> dict[str, Any]:
    """Those in the brackets that end a name. No code runs."""
    stem, bracket, rest = name.partition("(")
    try:
        call = ast.parse(f"f({rest.strip()}" if bracket else "f()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError(name)
        return {one.arg or "": ast.literal_eval(_AsYaml().visit(one.value)) for one in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        fix = f"write {stem}(key=VALUE), with numbers, quoted text, lists, True, False or None"
        raise UserError(f"{key}: cannot read {name}; {fix}") from None


class _AsYaml(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node


@dataclass(frozen=True)
class UserFunction:
    """Its repr names it in cache keys. The files that it reads, its code among them, complete those."""

    key: str = field(repr=False)  # the setting that names it
    name: str
    module: str = ""  # its file, as seen from `root`; or the digest of a function that was passed
    root: str = field(default="", repr=False)  # the project's folder
    place: str = field(default="", repr=False)  # the folder that it is imported from, or its pickle

    @classmethod
    def find(cls, key: str, name: str, *, trusted: bool) -> "UserFunction":
        """This runs none of its code."""
        if name in passed:
            return passed[name]
        if name.startswith(PASSED):
            raise UserError(
                f"{key}: {name} was passed to tokloom.run; pass it again, or give module:function"
            )
        if not (match := _NAME.fullmatch(name)) or match[1].endswith(".py"):
            fix = f"give module:function, such as {STEPS}.clean:keep for {STEPS}/clean.py"
            raise UserError(f"{key}: cannot read {name}; {fix}")
        literal_arguments(key, name)
        if not trusted:
            fix = "allow it with tokenise.trust_remote_code: true"
            raise UserError(f"{key}: {name} is code that would be run; {fix}")
        for folder in (Path.cwd(), *map(Path, filter(None, sys.path))):
            path = folder.absolute().joinpath(*match[1].split("."))
            for file in filter(Path.is_file, (path / "__init__.py", path.with_name(f"{path.name}.py"))):
                module = str(file).removeprefix(f"{os.getcwd()}/")
                return cls(key, name, module, os.getcwd(), str(folder.absolute()))
        stem = match[1].rpartition(".")[2]
        fix = f"save it as {STEPS}/{stem}.py, and give {STEPS}.{stem}:{match[2]}"
        raise UserError(f"{key}: there is no module {match[1]}; {fix}")

    @contextmanager
    def running(self) -> Iterator["Loaded"]:
        """Afterwards its `reads` has all that it has read since it was loaded, which it may remember."""
        with _alone:
            loaded = _loaded.pop((self.key, self.name), None)
            if loaded is None or loaded.of != self or not loaded.is_current():
                loaded = Loaded(self)
            with loaded.own_modules(), loaded.recorder.recording():
                loaded.function = loaded.function or self._load(loaded.recorder)
                yield loaded
            _loaded[self.key, self.name] = loaded

    def _load(self, recorder: Recorder) -> Any:
        if not storage.exists(self.place):
            fix = "keep the project on storage that every machine has under the same path"
            raise UserError(f"{self.key}: a worker cannot see {self.place}; {fix}")
        arguments = {} if self.name.startswith(PASSED) else literal_arguments(self.key, self.name)
        for value in arguments.values():
            _note_if_file(recorder, value)
        try:
            function = self._imported(recorder)
            if inspect.isclass(function):
                function, arguments = function(**arguments), {}
        except SyntaxError as error:
            raise UserError(f"{error.filename}:{error.lineno}: {error.msg}; fix it for {self.key}") from None
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.key}: cannot load {self.name} ({first_line(error)}); fix it") from error
        try:
            with suppress(ValueError):  # a function in C has no signature
                inspect.signature(function).bind(None, **arguments)
        except TypeError as error:
            fix = "it gets one row or record, and the arguments in the brackets"
            raise UserError(f"{self.key}: cannot call {self.name} ({error}); {fix}") from None
        return partial(function, **arguments)

    def _imported(self, recorder: Recorder) -> Any:
        if self.name.startswith(PASSED):
            written = storage.read_bytes(self.place)
            recorder.reads.clear()  # the digest stands for it
            function, texts = pickle.loads(written)
            for text in texts:
                _note_if_file(recorder, text)
            return pickle.loads(function)
        module, _, attribute = self.name.partition("(")[0].strip().partition(":")
        importlib.invalidate_caches()
        return reduce(getattr, attribute.split("."), importlib.import_module(module))


class Loaded:
    """A function in this process, with its modules."""

    def __init__(self, of: UserFunction) -> None:
        self.of, self.recorder = of, Recorder(of.root)
        self.function: Any = None
        self._modules: dict[str, ModuleType] = {}

    @property
    def takes_batches(self) -> bool:
        return bool(getattr(self.function.func, "takes_batches", False))

    def is_current(self) -> bool:
        reads = self.recorder.reads
        return len(reads) < MOST_READS and all(
            fingerprint(self.of.root, read) == old for read, old in reads.items()
        )

    def __call__(self, argument: Any, content: bytes) -> Any:
        """`random` is seeded by the content, so that no result depends on the worker or on the order."""
        random.seed(xxh3_64_intdigest(content))
        try:
            result = self.function(argument)
            return list(result) if isinstance(result, Iterator) else result
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next(filter(lambda frame: is_users(frame.filename), reversed(frames)), frames[-1])
            place = f"{os.path.basename(last.filename)}:{last.lineno}"
            raise UserError(
                f"raised {type(error).__name__} at {place} ({first_line(error)}); fix it"
            ) from error

    @contextmanager
    def own_modules(self) -> Iterator[None]:
        """No bytecode is written, which Python would take for current after a quick edit."""
        others = {name: sys.modules.pop(name) for name in users_modules()}
        before = sys.path.copy(), sys.dont_write_bytecode, random.getstate()
        sys.modules.update(self._modules)
        sys.path.insert(0, self.of.root if self.of.name.startswith(PASSED) else self.of.place)
        sys.dont_write_bytecode = True
        try:
            yield
        finally:
            known, self._modules = self._modules, {name: sys.modules.pop(name) for name in users_modules()}
            sys.modules.update(others)
            sys.path[:], sys.dont_write_bytecode, state = before
            random.setstate(state)
        for name in self._modules.keys() - known.keys():
            self._note_source(getattr(self._modules[name], "__file__", None))
        if is_library(self.of.module):
            self.recorder.note(STAMP, self.of.module)

    def _note_source(self, file: str | None) -> None:
        """Also the libraries that it imports, and the files that it names, which they may open in C."""
        if file is None:
            return
        self.recorder.note(CONTENT, file)
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Constant):
                _note_if_file(self.recorder, node.value)
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
                if is_library(path := getattr(sys.modules.get(name), "__file__", None) or ""):
                    self.recorder.note(STAMP, path)


_loaded: dict[tuple[str, str], Loaded] = {}
_alone = threading.RLock()  # a process has one table of modules
forget_functions = _loaded.clear  # which may hold a model each, or what they have seen


def _note_if_file(recorder: Recorder, value: object) -> None:
    if isinstance(value, str) and os.path.isfile(value):
        recorder.note(CONTENT, value)


def users_modules() -> list[str]:
    """The imported ones that no package manager has installed.

    One with a part in C cannot be loaded twice.
    """
    found, compiled = [], {"__main__", "__mp_main__", "tokloom"}
    for name, module in list(sys.modules.items()):
        attributes = vars(module) if type(module) is ModuleType else {}
        file = attributes.get("__file__")
        if file is None and "__path__" in attributes:  # a folder without __init__.py
            with suppress(KeyError, TypeError, AttributeError):
                file = next((f"{folder}/.py" for folder in attributes["__path__"]), None)
        if isinstance(file, str) and os.path.isabs(file) and is_users(file):
            found.append(name)
            compiled.update([] if file.endswith(".py") else [name.partition(".")[0]])
    return [name for name in found if name.partition(".")[0] not in compiled]
