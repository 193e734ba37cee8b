"""Sends a function that was passed to `tokloom.run` to the workers, with all that it refers to."""

import functools
import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tokloom.core.errors import UserError, first_line
from tokloom.runner.cache import Cache
from tokloom.runner.fingerprints import version
from tokloom.runner.user_code import UserFunction, users_modules

_CACHED = type(functools.cache(len))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the texts in the code, which may name files, and the packages that it uses."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.texts, self.packages = list[str](), set[str]()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.texts += [constant for constant in value.co_consts if isinstance(constant, str)]
        elif isinstance(value, ModuleType | FunctionType | type):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.packages.add(str(module).partition(".")[0])
        elif type(value) is _CACHED and value.__module__ in ("__main__", *users_modules()):
            return _cached, (value.__wrapped__, value.cache_parameters())  # it would go by its name
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def send(key: str, name: str, function: Callable[..., Any], cache: Cache) -> UserFunction:
    """The user's modules go by value, as they are in this process. A worker might import another version."""
    pickler = _Pickler(written := io.BytesIO())
    try:
        with ExitStack() as stack:
            for module in _unregistered():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            pickler.dump(function)
    except Exception as error:
        fix = "open files and connections inside it, or in the __init__ of a class that you pass"
        raise UserError(
            f"{key}: {name} cannot be sent to the workers ({first_line(error)}); {fix}"
        ) from error
    pickled = cloudpickle.dumps((written.getvalue(), pickler.texts))
    versions = [version(package) for package in sorted(pickler.packages)]
    digest = hashlib.sha256(pickled + repr(versions).encode()).hexdigest()
    folder = cache.share(digest, {"function.pickle": pickled})
    return UserFunction(key, name, digest, os.getcwd(), f"{folder}/function.pickle")


def _unregistered() -> Iterator[ModuleType]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = {name: sys.modules[name] for name in users_modules() if name not in registered}
    return (module for name, module in modules.items() if module.__name__ == name)
