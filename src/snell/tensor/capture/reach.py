"""Finds every place that a function can read, starting from it and from its arguments.

Which attributes of an object it reads isn't known before it runs. So an attribute is followed if
any code that has been reached mentions its name, which may reach more code, until nothing is new.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import operator
import os
import random
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from snell.tensor.base import Base
from snell.tensor.capture import access, guards, kinds
from snell.tensor.capture.guards import MISSING, Place
from snell.tensor.capture.mentions import APPENDERS, Mentions, mentions

LOG = "a log"  # names a container that is reached through a method such as `append`
LONG = 16  # a container of more scalars than this has one guard, and not one for each
# What a library's own code reads of its subclasses: PyTorch's modules, `UserDict`, decorators,
# `ConfigParser`.
_INHERITED = frozenset({"_parameters", "_buffers", "_modules", "training", "data", "_data"})
_INHERITED |= {"__wrapped__", "_sections", "_defaults"}
_WRAPPED = frozenset({"__wrapped__", "registry"})  # the second is `singledispatch`'s
_TORCH_MODES = frozenset({"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"})
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_NEVER_CALLED = frozenset({"__repr__", "__del__", "__init_subclass__", "__annotate_func__"})
_LISTED = set, frozenset, MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items()))
_PARTS: dict[type, tuple[str, ...]] = {
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class Reach:
    """`roots` are the function, and then its arguments that are neither arrays nor scalars."""

    def __init__(self, roots: Sequence[object], known: Mentions | None = None) -> None:
        self.mentions = known or Mentions()
        self._package = str(getattr(roots[0], "__module__", "")).partition(".")[0]
        while True:
            self._followed = self.mentions.names
            self.is_reflective = self.mentions.any_attribute
            self._walk(roots)
            is_settled = self.mentions.any_attribute == self.is_reflective
            if is_settled and self.mentions.names == self._followed:
                break
        if self.mentions.unseeded:
            self.generators.append(random.SystemRandom())

    @property
    def has_torch(self) -> bool:
        """Whether the function reaches PyTorch, or any of its functions, layers or tensors."""
        return "torch" in sys.modules and any(kinds.is_pytorchs(x.value) for x in self.places)

    def _walk(self, roots: Sequence[object]) -> None:
        root = Place(None, tuple, None, "", "", roots)
        self.places = [root]
        self.arrays: list[Place] = []  # for the caller to give a test
        self.symbols: list[Place] = []
        self.generators: list[Any] = []
        self.cached: set[CodeType] = set()  # of functions whose results are kept
        self.instances: set[int] = set()
        self.opaque: list[Place] = []  # whose values can change, and no guard can tell
        self._first: dict[int, Place] = {}
        self._classes: set[tuple[type, bool, bool]] = set()
        self._instantiated: set[type] = set()
        for n, value in enumerate(roots):
            name = getattr(value, "__name__", "") if isinstance(value, FunctionType) else ""
            self._add(root, itemgetter(n), path=name or f"a {type(value).__name__}")
        for place in itertools.islice(self.places, 1, None):  # the list grows meanwhile
            if place.test is None:
                self._visit(place)
        self.places[1].test = None  # the function itself is always the same

    def _add(
        self,
        parent: Place,
        get: Callable[[Any], Any],
        swap: guards.Swap | None = None,
        name: str = "",
        path: str = "",
        test: guards.Test | None = None,
    ) -> Place:
        """A place that is given its test isn't looked into."""
        value = get(parent.value)
        place = Place(parent, get, swap, name or parent.name, path or parent.path, value, test)
        self.places.append(place)
        return place

    def _visit(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if value is MISSING:
            place.test = guards.same_object(value)
        elif kinds.is_scalar(value):
            place.test = guards.same_scalar(value)
        elif kinds.is_array(value):
            place.twin = self._twin(place)
            self.arrays.append(place)
        elif issubclass(kind, Base):
            place.test = guards.same_symbol(value)
            self.symbols.append(place)
        elif issubclass(kind, tuple):  # each place that holds one may be given a new one
            self._sequence(place)
            self._attributes(place)
        elif issubclass(kind, type):
            place.test = guards.same_object(value)
            self._class(place, value, is_called=True)
            self._class(place, kind)  # its metaclass
        elif twin := self._twin(place):
            place.twin = twin
        else:
            self._object(place)

    def _twin(self, place: Place) -> Place | None:
        first = self._first.setdefault(id(place.value), place)
        return None if first is place else first

    def _object(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if kind is FunctionType:
            self._function(place)
        elif issubclass(kind, ModuleType):
            self._module(place)
        elif issubclass(kind, kinds.METHODS):
            self._method(place)
        elif kind in _PARTS:
            place.test = guards.same_type(value)
            for part in _PARTS[kind]:
                self._add(place, attrgetter(part))
        elif issubclass(kind, functools.partial):
            place.test = guards.same_type(value)
            self._add(place, attrgetter("func"))
            self._add(place, attrgetter("args"), access.swap_partial_arguments)
            self._add(place, attrgetter("keywords"))
        elif kind is weakref.ref:
            place.test = guards.same_type(value)
            self._add(place, operator.call)
        elif kind is ContextVar:
            place.test = guards.same_object(value)
            self._add(place, access.variable_value)
        elif issubclass(kind, kinds.GENERATORS):
            place.test = guards.same_object(value)
            self.generators.append(value)
        else:
            if kind in (attrgetter, operator.methodcaller):
                self.mentions |= Mentions(any_attribute=True)
            elif kind is kinds.CACHED and isinstance(value.__wrapped__, FunctionType):
                self.cached.add(value.__wrapped__.__code__)
            self._instance(place)

    # Code

    def _function(self, place: Place) -> None:
        function = place.value
        place.test = _same_code(function)
        if kinds.is_library(function.__globals__.get("__name__")):
            if "__wrapped__" in vars(function):
                self._namespace(place, self._followed | _WRAPPED)
                return
        else:
            self._globals(place)
        for n, name in enumerate(function.__code__.co_freevars):
            self._add(place, *access.cell(n), name, name)
        path = f"the defaults of {function.__name__}"
        if function.__defaults__:
            self._add(place, *access.attribute("__defaults__"), path=path)
        if function.__kwdefaults__:
            self._add(place, *access.attribute("__kwdefaults__"), path=path)
        if vars(function) or self.mentions.stored:
            self._namespace(place, self._followed | {"__wrapped__"})

    def _globals(self, place: Place) -> None:
        function = place.value
        own, variables = mentions(function.__code__), function.__globals__
        self.mentions |= own
        names = own.globals
        if own.any_global:
            names |= {x for x in list(variables) if not x.startswith("__")}
        elif "globals" in own.read:
            names |= own.read.intersection(variables)
        for name in sorted(names):
            if name in variables or name not in function.__builtins__:
                self._add(place, *access.global_variable(name), name, name)
        for name in sorted(own.imports):
            with contextlib.suppress(ImportError):  # a relative import, outside any package
                name = importlib.util.resolve_name(name, variables.get("__package__"))
            if name in sys.modules or not kinds.is_library(name):
                self._add(place, functools.partial(access.imported, name), path=name)

    def _method(self, place: Place) -> None:
        method = place.value
        owner = method.__self__
        if owner is None or isinstance(owner, ModuleType):
            place.test = guards.same_object(method)
            return
        place.test = guards.same_type(method)
        self._add(place, attrgetter("__func__" if hasattr(method, "__func__") else "__name__"))
        is_log = not hasattr(method, "__func__") and method.__name__ in APPENDERS
        self._add(place, attrgetter("__self__"), name=LOG if is_log else "")

    def _module(self, place: Place) -> None:
        module = place.value
        place.test = guards.same_object(module)
        if not kinds.is_library(module.__name__):
            everything = self.is_reflective and not self._is_foreign(module.__name__)
            self._namespace(place, self._followed, everything)
            return
        for name in sorted(self._followed.intersection(vars(module))):
            value = vars(module)[name]
            if value is os.environ or (module, name) == (os, "getenv"):
                self._add(place, lambda _: os.environ, path="os.environ")
            elif module.__name__ == "torch" and name in _TORCH_MODES:
                self._add(place, operator.methodcaller(name), path=f"torch.{name}()")
            elif type(value) is ModuleType and value.__name__.endswith(".random"):
                self._add(place, attrgetter(name))
            elif isinstance(getattr(value, "__self__", None), kinds.GENERATORS):
                self.generators.append(value.__self__)

    def _class(self, place: Place, kind: type, is_called: bool = False) -> None:
        """Whatever `place` holds has been tested to be this class, or to be of it."""
        # A dataclass's `__eq__` mentions every field, and it takes two instances to be called.
        is_compared = is_called or kind in self._instantiated
        self._instantiated.add(kind)
        for base in kind.__mro__:
            key = base, is_called, is_compared
            if key in self._classes or kinds.is_library(base.__module__):
                continue
            self._classes.add(key)
            special = {x for x in vars(base) if x.startswith("__") and callable(vars(base)[x])}
            special -= _NEVER_CALLED if is_called else _NEVER_CALLED | _CONSTRUCTORS
            if not is_compared:
                special -= {"__eq__", "__hash__"}
            holder = self._add(place, access.constant(base), path=base.__name__, test=_always)
            if self._is_foreign(base.__module__):
                self._namespace(holder, self._followed | {"__call__"})
            else:
                self._namespace(holder, self._followed | special | {"forward"}, self.is_reflective)

    def _is_foreign(self, module: str) -> bool:
        """Of another installed package, whose code is only followed where it is called by name.

        From a class's special methods, nearly all of a large package can be reached.
        """
        return kinds.is_installed(module) and module.partition(".")[0] != self._package

    # Data

    def _instance(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if issubclass(kind, dict):
            self._mapping(place)
        elif issubclass(kind, list | collections.deque):
            self._sequence(place)
        elif issubclass(kind, _LISTED):
            place.test = guards.same_type(value)
            self._add(place, access.listed)
        else:
            self.instances.add(id(value))
            place.test = self._test_of(place)
        self._attributes(place)

    def _test_of(self, place: Place) -> guards.Test:
        value, kind = place.value, type(place.value)
        is_library = kinds.is_library(kind.__module__)
        has_attributes = hasattr(value, "__dict__") or bool(_slots(kind))
        if is_library and hasattr(kind, "__next__") and not hasattr(kind, "write"):
            self.opaque.append(place)
        if kinds.has_no_equal(kind):
            if has_attributes and not kind.__weakrefoffset__:
                return guards.same_type(value)
            return guards.same_object(value)
        if kind.__hash__ and (is_library or not has_attributes):  # type: ignore[truthy-function]
            return guards.same_value(value)
        if not has_attributes or (is_library and hasattr(kind, "__array__")):
            self.opaque.append(place)
        return guards.same_type(value)

    def _attributes(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        names, everything = self._followed | _INHERITED, self.is_reflective
        if kinds.is_library(kind.__module__):
            # Its code isn't followed, so any public attribute of a layer or a record may be read.
            is_record = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace")
            everything &= is_record
            if callable(value) or dataclasses.is_dataclass(kind) or issubclass(kind, Collection):
                names |= {x for x in getattr(value, "__dict__", ()) if not x.startswith("_")}
            elif not is_record:
                names = self._followed
        else:
            self._class(place, kind)
            everything |= any(self._is_foreign(base.__module__) for base in kind.__mro__)
        if (kind.__dictoffset__ or kind.__name__ == "_local") and hasattr(value, "__dict__"):
            self._namespace(place, names, everything)
        for name, slot in _slots(kind).items():
            if everything or name in names:
                path = f"{place.path}.{name}"
                get = functools.partial(access.slot_value, slot)
                self._add(place, get, functools.partial(access.swap_slot, slot), name, path)

    def _namespace(self, place: Place, names: frozenset[str], everything: bool = False) -> None:
        """The attributes of an instance, a class, a function or a module."""
        attributes = vars(place.value)
        # An attribute that is only assigned to may come and go.
        stored = self.mentions.stored - self.mentions.read
        if everything:
            test = guards.no_new_names(attributes, stored)
        else:
            test = guards.same_names(attributes, names - stored)
        namespace = self._add(place, vars, test=test)
        for name in list(attributes):
            if name in names or (everything and not str(name).startswith("__")):
                swap = access.item(name)[1]
                if isinstance(place.value, type):
                    swap = functools.partial(access.swap_in_class, place.value, name)
                self._add(namespace, itemgetter(name), swap, name, f"{place.path}.{name}")

    def _sequence(self, place: Place) -> None:
        items = place.value
        if len(items) > LONG and all(map(kinds.is_scalar, items)):
            place.test = guards.same_scalars(items, iter)
            return
        place.test = guards.same_length(items)
        for n in range(len(items)):
            get, swap = access.item(n)
            path = f"{place.path}[{n}]"
            self._add(place, get, None if isinstance(items, tuple) else swap, path=path)

    def _mapping(self, place: Place) -> None:
        items, keys = place.value, access.keys(place.value)
        if len(keys) > LONG and all(map(kinds.is_scalar, access.keys_and_values(items))):
            place.test = guards.same_scalars(items, access.keys_and_values)
            return
        if all(map(kinds.is_scalar, keys)):
            place.test = guards.same_scalars(items, access.keys)
            for key in keys:
                name = key if isinstance(key, str) and key in self._followed else ""
                self._add(place, *access.entry(key), name, f"{place.path}[{key!r}]")
            return
        place.test = guards.same_type(items)
        self._add(place, access.keys)
        values = self._add(place, access.values, test=_always)
        for n, key in enumerate(dict.keys(items)):
            swap = functools.partial(access.swap_value, items, key)
            self._add(values, itemgetter(n), swap, path=f"{place.path}[...]")


def _always(_: object) -> bool:
    return True


def _same_code(function: FunctionType) -> guards.Test:
    """Another closure of the same code is as good, since its cells are tested too."""
    code, module = function.__code__, id(function.__globals__)
    return lambda x: type(x) is FunctionType and x.__code__ is code and id(x.__globals__) == module


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }
