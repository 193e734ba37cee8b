"""Translates a parsed Jinja template for minijinja, which renders it several times as fast.

Only what means the same in both is translated. Anything else becomes a call that fails, so a conversation
that reaches it is left to Jinja, and the others are not. A template cannot call any other method of Python's.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import minijinja
from jinja2 import nodes

FUEL = 100_000  # instructions for one conversation. Jinja gets a longer one, and has its own budget.
SIZE = 2**20  # characters or items of a value that is carried on

MARK = "\ufdd2"  # a noncharacter, which no template has as a key

_DECLINE = "tokloom_declines()"
_DECLINED = f"{{{{ {_DECLINE} }}}}"
# Rust does not count the four separators from U+001C on as white space.
_SPACE = json.dumps("".join(filter(str.isspace, map(chr, range(0x3001)))))
_OPERATORS = {
    "eq": "==",
    "ne": "!=",
    "gt": ">",
    "gteq": ">=",
    "lt": "<",
    "lteq": "<=",
    "in": "in",
    "notin": "not in",
}
_TESTS = {
    **{
        name: f"{{0}} is {name}"
        for name in ("defined", "undefined", "none", "string", "mapping", "true", "false")
    },
    "iterable": "{0} is not none and {0} is iterable",
    "sequence": "{0} is string or {0} is mapping or {0} is sequence",
}
_CASES = {"upper": str.upper, "lower": str.lower, "capitalize": str.capitalize}  # by Python's own tables
# Each with the numbers of arguments that it may have.
_FILTERS = {"length": (0,), "list": (0,), "string": (0,), "default": (1, 2), "join": (1,), "replace": (2,)}
_FILTERS |= dict.fromkeys(_CASES, (0,))
_METHODS = {"startswith": (1,), "endswith": (1,), "replace": (2,), "get": (1, 2)}
_STRIPS = ("strip", "lstrip", "rstrip")
_FUNCTIONS = {"namespace", "range", "strftime_now"}
_PYTHONS = {*dir(dict), *dir(list), *dir(str)} - {"index"}  # Jinja would find these before a key


class _Untranslatable(Exception):
    pass


def translated(tree: nodes.Template, variables: Mapping[str, Any]) -> Callable[[dict[str, Any]], str | None]:
    """A function of a conversation's variables. It gives the text, or None where Jinja has to.

    The filter `message_mark` gives what a message holds under MARK, since a call into Python would cost more
    than minijinja saves.
    """
    environment = minijinja.Environment(filters=_CASES, globals=variables, fuel=FUEL, debug=False)
    source = _Translator({macro.name for macro in tree.find_all(nodes.Macro)}).statements(tree.body)
    try:
        environment.add_template("chat", source)
    except minijinja.TemplateError:
        return lambda given: None

    def render(given: dict[str, Any]) -> str | None:
        try:
            return environment.render_template("chat", **given)
        except BaseException as error:  # a panic in Rust is no Exception
            if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
                raise
            return None

    return render


class _Translator:
    def __init__(self, macros: set[str]) -> None:
        self._macros = macros

    def statements(self, body: Iterable[nodes.Node]) -> str:
        return "".join(map(self._or_declined, body))

    def _or_declined(self, node: nodes.Node) -> str:
        try:
            return self._statement(node)
        except _Untranslatable:
            return _DECLINED

    def _statement(self, node: nodes.Node) -> str:
        value, inner = self._value, self.statements
        match node:
            case nodes.Output():
                return "".join(f"{{{{ {value(part)} }}}}" for part in node.nodes)
            case nodes.If():
                branches = [f"if {value(one.test)} %}}{inner(one.body)}" for one in (node, *node.elif_)]
                return f"{{% {'{% el'.join(branches)}{{% else %}}{inner(node.else_)}{{% endif %}}"
            case nodes.For(target=nodes.Name(name=name), recursive=False, else_=[]):
                condition = f" if {value(node.test)}" if node.test else ""
                loop = f"for {name} in {self._items(node.iter)}{condition}"
                return f"{{% {loop} %}}{inner(node.body)}{{% endfor %}}"
            case nodes.Assign(target=nodes.Name() | nodes.NSRef() as target):
                name = f"{target.name}.{target.attr}" if isinstance(target, nodes.NSRef) else target.name
                may_grow = name != target.name and not isinstance(node.node, nodes.Const | nodes.Name)
                return f"{{% set {name} = {value(node.node)} %}}{_bounded(name) * may_grow}"
            case nodes.Macro():
                defaults = [""] * (len(node.args) - len(node.defaults)) + [
                    f"={value(one)}" for one in node.defaults
                ]
                names = [argument.name for argument in node.args]
                checks = "".join(map(_bounded, names))
                signature = f"{node.name}({', '.join(map(str.__add__, names, defaults))})"
                return f"{{% macro {signature} %}}{checks}{inner(node.body)}{{% endmacro %}}"
            case nodes.Scope():
                return f"{{% with %}}{inner(node.body)}{{% endwith %}}"
            case nodes.Break() | nodes.Continue():
                return f"{{% {type(node).__name__.lower()} %}}"
        raise _Untranslatable

    def _items(self, node: nodes.Node) -> str:
        """Jinja's `selectattr` gives a generator, so only a loop or `list` may take its result."""
        match node:
            case nodes.Filter(
                name="selectattr",
                node=nodes.Node() as items,
                args=[nodes.Const(value=str(key)), nodes.Const(value="equalto"), nodes.Const(value=str())],
                kwargs=[],
            ) if _is_key(key):
                return f"({self._value(items)}|selectattr({self._values(node.args)}))"
        return self._value(node)

    def _values(self, listed: Iterable[nodes.Node]) -> str:
        return ", ".join(map(self._value, listed))

    def _value(self, node: nodes.Node) -> str:
        try:
            return self._expression(node)
        except _Untranslatable:
            return _DECLINE

    def _expression(self, node: nodes.Node) -> str:
        value = self._value
        if getattr(node, "dyn_args", None) or getattr(node, "dyn_kwargs", None):
            raise _Untranslatable
        match node:
            case nodes.Const(value=None):
                return "none"
            case nodes.Const(value=str() | int() as constant) | nodes.TemplateData(data=constant):
                return json.dumps(constant)
            case nodes.Name():
                return node.name
            case nodes.List():
                return f"[{self._values(node.items)}]"
            case nodes.Tuple(items=[_, *_]):
                return f"({self._values(node.items)},)"
            case nodes.Getattr() if _is_key(node.attr):
                return f"{value(node.node)}.{node.attr}"
            case nodes.Getitem(arg=nodes.Slice() as cut):
                ends = (value(end) if end else "" for end in (cut.start, cut.stop, cut.step))
                return f"{value(node.node)}[{':'.join(ends)}]"
            case nodes.Getitem(arg=nodes.Const(value=str(key))) if not _is_key(key):
                raise _Untranslatable
            case nodes.Getitem():
                return f"{value(node.node)}[{value(node.arg)}]"
            case nodes.Add() | nodes.Sub() | nodes.And() | nodes.Or() | nodes.Mod(right=nodes.Const(value=2)):
                return f"({value(node.left)} {node.operator} {value(node.right)})"
            case nodes.Not() | nodes.Neg():
                return f"({node.operator} {value(node.node)})"
            case nodes.Concat():
                return f"({' ~ '.join(map(value, node.nodes))})"
            case nodes.Compare(ops=[operand]):
                return f"({value(node.expr)} {_OPERATORS[operand.op]} {value(operand.expr)})"
            case nodes.CondExpr():
                otherwise = f" else {value(node.expr2)}" if node.expr2 else ""
                return f"({value(node.expr1)} if {value(node.test)}{otherwise})"
            case nodes.Test(args=[], kwargs=[]) if node.name in _TESTS:
                return f"({_TESTS[node.name].format(value(node.node))})"
            case nodes.Filter(name="message_mark", node=nodes.Name(name=name)):
                return f"{name}[{json.dumps(MARK)}]"
            case nodes.Filter(name="trim", node=nodes.Node() as text, args=[], kwargs=[]):
                return f"({value(text)}|trim({_SPACE}))"
            case nodes.Filter(node=nodes.Node() as given, kwargs=[]) if len(node.args) in _FILTERS.get(
                node.name, ()
            ):
                subject = self._items(given) if node.name == "list" else value(given)
                return f"({subject}|{node.name}({self._values(node.args)}))"
            case nodes.Call(node=nodes.Getattr() as method, kwargs=[]):
                return self._method(value(method.node), method.attr, node.args)
            case nodes.Call(node=nodes.Name(name=name)) if name in _FUNCTIONS | self._macros:
                named = (f"{keyword.key}={value(keyword.value)}" for keyword in node.kwargs)
                return f"{name}({', '.join([*map(value, node.args), *named])})"
        raise _Untranslatable

    def _method(self, subject: str, name: str, arguments: list[nodes.Expr]) -> str:
        match arguments:
            case [] if name in _CASES:
                return f"({subject}|{name})"
            case [] if name in _STRIPS:
                return f"{subject}.{name}({_SPACE})"
            case [nodes.Const(value=str(text))] if text and name in ("split", *_STRIPS):
                return f"{subject}.{name}({json.dumps(text)})"
            case _ if len(arguments) in _METHODS.get(name, ()):
                return f"{subject}.{name}({self._values(arguments)})"
        raise _Untranslatable


def _is_key(name: str) -> bool:
    return name not in _PYTHONS and not name.startswith("_")


def _bounded(name: str) -> str:
    """Only a namespace or a macro can carry a value on, and so double it again and again."""
    is_large = f"({name} is string or {name} is sequence) and {name}|length > {SIZE}"
    return f"{{% if {is_large} %}}{_DECLINED}{{% endif %}}"
