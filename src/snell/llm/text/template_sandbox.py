"""Jinja as transformers sets it up for chat templates, with a template's own text `Written`."""

import json
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2 import filters, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

from snell.llm.text.authorship import Written, followed, joined, own, written

_OWN_LIST = "own_list"  # the filter that makes one


def compiled(source: str) -> jinja2.Template:
    # This tag only marks the assistant's words for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    sandbox = _Sandbox()
    tree = _Literals(sandbox.literals).visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


class _OwnList(list[Any]):
    """One that a template has made, and so may change, as templates in GGUF files do."""


class _Literals(NodeTransformer):
    """Moves a template's strings into a list, since Jinja would compile them to plain ones."""

    def __init__(self, literals: list[Written]) -> None:
        self.literals = literals

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                self.literals.append(own(text))
                index = nodes.Const(len(self.literals) - 1)
                found = nodes.Getitem(nodes.EnvironmentAttribute("literals"), index, "load")
                return found.set_lineno(node.lineno)
            case nodes.List():
                items = self.generic_visit(node)
                return nodes.Filter(items, _OWN_LIST, [], [], None, None).set_lineno(node.lineno)
            case nodes.Concat():
                parts = nodes.List([self.visit(x) for x in node.nodes])
                return nodes.Filter(parts, "join", [], [], None, None).set_lineno(node.lineno)
        return self.generic_visit(node)


class _Sandbox(ImmutableSandboxedEnvironment):
    concat = staticmethod(joined)

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.literals: list[Written] = []
        self.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        self.filters |= {"tojson": _to_json, "join": self._join, "replace": _replace, "safe": _Safe}
        self.filters[_OWN_LIST] = _OwnList
        for name in ("indent", "title", "center", "tojson"):
            self.filters[name] = partial(_filtered, self.filters[name])

    def _join(self, value: Iterable[Any], d: Any = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            value = map(filters.make_attrgetter(self, attribute), value)
        return written(str(d)).join(map(str, value))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        sandboxed = super().wrap_str_format
        if sandboxed(value) is None or not isinstance(value.__self__, Written):
            return sandboxed(value)

        def formatted(text: str, /, *arguments: Any, **named: Any) -> str:
            method = sandboxed(getattr(text, value.__name__))
            assert method is not None
            return method(*arguments, **named)

        return partial(followed, formatted, value.__self__)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        """A template may put its own text into a caller's."""
        text = getattr(function, "__self__", None)
        if type(text) is str and function.__name__ in ("replace", "join"):
            function = getattr(Written(text), function.__name__)
        return super().call(context, function, *arguments, **named)


class _Safe(Markup):
    """What the filter `safe` gives. It escapes whatever is added to it, as Jinja's own does."""

    _text: Written

    def __new__(cls, value: Any = "") -> "_Safe":
        self = super().__new__(cls, value)
        self._text = written(str(value))
        return self

    def __str__(self) -> str:
        return self._text

    def __add__(self, other: Any) -> "_Safe":
        return _Safe(self._text + _escaped(other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> "_Safe":
        return _Safe(_escaped(other) + self._text) if isinstance(other, str) else NotImplemented

    def strip(self, chars: str | None = None, /) -> "_Safe":
        return _Safe(self._text.strip(chars))


def _escaped(text: str) -> str:
    if isinstance(text, Markup):
        return str(text)
    for character in "&<>'\"":
        text = text.replace(character, str(escape(character)))
    return text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _replace(s: Any, old: Any, new: Any, count: int | None = None) -> str:
    return written(str(s)).replace(str(old), str(new), -1 if count is None else count)


def _filtered(function: Callable[..., str], value: Any, /, *arguments: Any, **named: Any) -> str:
    if isinstance(value, Written):
        return followed(function, value, *arguments, **named)
    return function(value, *arguments, **named)
