"""Runs a module in a child process, so that this one stays without transformers and can still fork."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from tokloom.core.errors import TokloomError, UserError

T = TypeVar("T")


def ask_child(module: str, question: Any, answer_type: type[T], work: str) -> T:
    """The module's main block calls `answer_parent`. `work` names what failed, if it does."""
    child = subprocess.run([sys.executable, "-m", module, msgspec.json.encode(question)], capture_output=True)
    if child.returncode:
        raise TokloomError(f"{work} failed: {child.stderr.decode(errors='replace')[-500:]}")
    answer: T | str = msgspec.json.decode(child.stdout.splitlines()[-1], type=answer_type | str)
    if isinstance(answer, str):
        raise UserError(answer)
    return answer


def answer_parent(function: Callable[[T], Any], question_type: type[T]) -> None:
    try:
        answer = function(msgspec.json.decode(sys.argv[1], type=question_type))
    except UserError as error:
        answer = str(error)
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer))
