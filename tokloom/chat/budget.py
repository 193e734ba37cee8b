"""Stops a chat template that loops, or whose text grows without end.

It counts steps and not seconds, so that the same template passes or fails on every machine.
"""

from collections.abc import Iterable, Sized
from typing import Any

from jinja2 import nodes

from tokloom.core.errors import UserError

STEPS = 1_000_000  # passes of loops, for one conversation
PAIR_STEPS = 10  # more for each pair of messages, since some templates search the others for each
CALL_STEPS = 5
SIZE = 2**27  # characters or items; twice the longest record


class TemplateOverBudget(UserError):
    @property
    def problem(self) -> str:
        """For a caller that knows the template's name."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f"the chat template {self.problem}; name another in tokenise.chat_template"


class Budget:
    def __init__(self) -> None:
        self.start(0)

    def start(self, messages: int) -> None:
        self._whole = self._left = STEPS + PAIR_STEPS * messages**2

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TemplateOverBudget(
                f"takes more than its budget of {self._whole:,} steps for one conversation"
            )

    def steps(self, items: Iterable[Any]) -> Any:
        """What a loop goes over."""
        items = items if isinstance(items, Sized) else list(items)
        self.spend(len(items) + 1)
        return items


def count_steps(tree: nodes.Template) -> None:
    """Sends each loop's items, and each value that is assigned, through the budget's filters."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "budget_steps", [], [], None, None)
    for assignment in list(tree.find_all(nodes.Assign)):
        if isinstance(assignment.node, nodes.Add | nodes.Concat) or isinstance(
            assignment.target, nodes.NSRef
        ):
            assignment.node = nodes.Filter(assignment.node, "budget_size", [], [], None, None)


def check_size(size: int) -> None:
    if size > SIZE:
        raise TemplateOverBudget(f"makes more than its budget of {SIZE:,} characters for one conversation")


def bounded(value: Any) -> Any:
    if (kind := type(value)) in (str, list, tuple):
        check_size(len(value) * (1 if kind is str else 8))
    return value


def product(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(times, int) and isinstance(repeated, str | list | tuple):
            check_size(len(repeated) * times * (1 if isinstance(repeated, str) else 8))
        elif isinstance(times, int):
            check_size(times.bit_length() << 12)
    return left * right


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        check_size(base.bit_length() * exponent << 12)
    return base**exponent
