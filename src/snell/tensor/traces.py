"""Traces a Python function into a graph, and again whenever what it has read has changed."""

import collections
import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from snell.driver import settings
from snell.driver.function import CompiledFunction
from snell.errors import GraphError, SnellError
from snell.ir.digest import digest
from snell.ir.dtypes import Array
from snell.runtime import arrays, forks
from snell.tensor.capture import kinds
from snell.tensor.capture.formulas import Formulas, History
from snell.tensor.capture.guards import Guards
from snell.tensor.capture.recording import INSTEAD, Caller, Recording, Seed
from snell.tensor.complex_numbers import as_pairs
from snell.tensor.derivation import derivation
from snell.tensor.graph import Graph
from snell.tensor.results import Template
from snell.tensor.tensor import Tensor

MOST_TRACES = 256  # kept for one function; the least recently used goes first
MOST_VARIANTS = 16  # of those, for one kind of arguments, since a call may try each in turn
NUMPY, TORCH, JAX = map(Caller, ("numpy", "torch", "jax"))
FLOAT = (float,)  # the key of every float among the arguments
_CLOCK = itertools.count()


class Form(NamedTuple):
    """Stands for an array among the arguments."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TracedFunction(CompiledFunction):
    """One that still has its tensors, from which its derivatives can be made."""

    def __init__(
        self,
        title: str,
        graph: Graph,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        chosen: settings.Settings,
    ) -> None:
        super().__init__(title, graph._between(inputs, outputs), chosen)
        self.graph, self.inputs, self.outputs = graph, inputs, outputs

    @functools.cached_property
    def full_name(self) -> str:
        """Those that share it have the same derivatives too, which `detach` alone could change."""
        return digest(self.name + derivation(self.outputs))


@dataclass(eq=False, slots=True)
class Trace:
    compiled: TracedFunction | None  # none if the function returned no tensor
    result: Any  # a template for `fill`
    guards: Guards | None  # none if the function read nothing but its arguments
    held: Sequence[Any]  # for each hidden input: its array, or None if the guards find it
    updates: dict[int, str]  # the line that updates each such input in place
    pairs: Sequence[int]  # the inputs that hold complex arrays
    is_volatile: bool  # whether it is good for one call alone
    has_objects: bool  # in its result, other than plain containers
    has_copies: bool  # of captured arrays, or of what was derived from them
    library: str | None  # the one whose arrays it is good for, if it differs between them
    formulas: Formulas | None  # for the last hidden inputs, from the last that the guards find
    anchors: list[weakref.ref[Any]] = field(default_factory=list)  # it is dropped with any of these
    last_use: int = 0

    def hidden_inputs(self, roots: Sequence[object]) -> list[Any] | None:
        """None if something that the function read has changed."""
        found = self.guards.check(roots) if self.guards else []
        if found is None:
            return None
        numbers: list[Array] | None = []
        if formulas := self.formulas:
            numbers, found = formulas.inputs(found[-formulas.count :]), found[: -formulas.count]
        if len(found) < len(self.held):
            rest = iter(found)
            found = [next(rest) if x is None else x for x in self.held]
        return None if numbers is None else found + numbers


class Call(NamedTuple):
    """A trace, and what one call gives its function after the arrays among the arguments."""

    trace: Trace
    hidden: Sequence[Any]

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = [*arguments, *[x.drawn() if type(x) is Seed else x for x in self.hidden]]
        for place, line in self.trace.updates.items():
            if arrays.is_mutable(inputs[place]):
                raise GraphError(
                    "the function updates an array in place, and the caller would still see the"
                    f" old value: write `x = x + y` for `x += y`\n  {line}"
                )
        for place in self.trace.pairs:
            inputs[place] = arrays.to_pairs(inputs[place])
        return inputs


def _map(leaf: Callable[[Any], Any], tree: Any) -> Any:
    """The same tuples, lists and dicts, with `leaf` applied to everything else."""
    if isinstance(tree, dict):
        return {key: _map(leaf, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)) and not _has_attributes(tree):
        items = [_map(leaf, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return leaf(tree)


def _has_attributes(items: Sequence[Any]) -> bool:
    return type(items) not in (list, tuple) and bool(getattr(items, "__dict__", None))


def flatten(tree: Any) -> tuple[Any, list[Any]]:
    """Its structure, which has None for each leaf, and its leaves."""
    leaves: list[Any] = []
    return _map(leaves.append, tree), leaves


class Traces:
    def __init__(
        self,
        fn: Callable[..., Any],
        device: str | None,
        budget: float | None,
        threads: int | None,
        freeze: bool = False,
    ) -> None:
        self.title: str = getattr(fn, "__name__", type(fn).__name__)
        self.in_graphs = SimpleNamespace()  # what `torch.compile`'s graphs take from its traces
        self._fn, self._options, self._freeze = fn, (device, budget, threads), freeze
        self._known: dict[Hashable, tuple[Trace, ...]] = {}  # the newest first
        # The functions of the last traces that won't be kept for long, which the next may equal
        self._recent = collections.deque[TracedFunction](maxlen=MOST_VARIANTS)
        self._histories: dict[Hashable, History] = {}  # the oldest first
        self._lock = forks.renewed(threading.RLock())

    def find(
        self, structure: Any, leaves: Sequence[Any], caller: Caller = NUMPY
    ) -> tuple[TracedFunction | None, Call]:
        """For a flattened (args, kwargs), with a form in place of each array."""
        key, roots = self.identify(structure, leaves)
        key = (key, caller) if caller.is_narrow or caller.fixes_floats else key
        call = self._recall(key, roots, caller)
        if call is None:
            with self._lock:
                call = self._recall(key, roots, caller)
                call = call or self._add(key, roots, structure, leaves, caller)
        return call.trace.compiled, call

    def find_positional(self, args: Sequence[Array]) -> Trace | Call:
        """The same, and sooner, for a call with nothing but NumPy arrays.

        It gives a bare trace if that takes the arguments alone.
        """
        forms, roots = tuple([(x.shape, x.dtype) for x in args]), [self._fn]
        for trace in self._known.get(forms, ()):
            hidden = trace.hidden_inputs(roots) if trace.guards else trace.held
            if hidden is not None and trace.library in (None, "numpy"):
                trace.last_use = next(_CLOCK)
                return Call(trace, hidden) if hidden or trace.updates or trace.pairs else trace
        return self.find(flatten((args, {}))[0], [Form(*x) for x in forms])[1]

    def find_with_floats(self, args: Sequence[Any]) -> Call:
        """Likewise for NumPy arrays and floats."""
        key = tuple([FLOAT if type(x) is float else (x.shape, x.dtype) for x in args])
        roots = [self._fn, *[x for x in args if type(x) is float]]
        if call := self._recall(key, roots, NUMPY):
            return call
        leaves = [x if type(x) is float else Form(x.shape, x.dtype) for x in args]
        return self.find(flatten((args, {}))[0], leaves)[1]

    def identify(self, structure: Any, leaves: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        """The key of a kind of arguments, and the objects from which its guards start."""
        roots: list[Any] = [self._fn]
        args, kwargs = structure
        if not kwargs and args.count(None) == len(args):
            # A form is its own key, which equals the pair that `find_positional` makes.
            return tuple([_leaf_key(x, roots) for x in leaves]), roots
        return ("nested", _key(structure, iter(leaves), roots)), roots

    def _recall(self, key: Hashable, roots: Sequence[object], caller: Caller) -> Call | None:
        for trace in self._known.get(key, ()):
            if trace.library not in (None, caller.library):
                continue
            if (hidden := trace.hidden_inputs(roots)) is not None:
                trace.last_use = next(_CLOCK)
                return Call(trace, hidden)
        return None

    def _add(
        self, key: Hashable, roots: list[Any], structure: Any, leaves: Sequence[Any], caller: Caller
    ) -> Call:
        record = self._record
        if "torch._dynamo" in sys.modules:  # which may be compiling each frame that it meets
            record = sys.modules["torch"].compiler.disable(record)
        return record(key, roots, structure, leaves, caller)

    def _record(
        self, key: Hashable, roots: list[Any], structure: Any, leaves: Sequence[Any], caller: Caller
    ) -> Call:
        history = self._history(leaves, roots)
        recording = Recording(roots, self._freeze, caller, history)
        try:
            template = self._run(recording, structure, leaves, with_stand_ins=True)
        except Exception as error:
            if isinstance(error, SnellError) or not recording.has_stand_ins:
                raise
            template = None
        if template is None:  # native code may have wanted a true NumPy array, or a true float
            recording = Recording(roots, self._freeze, caller, history)
            template = self._run(recording, structure, leaves, with_stand_ins=False)
        trace = self._trace(key, recording, template)
        if not trace.is_volatile:
            self._keep(key, trace, [*filter(_has_identity, roots[1:]), *recording.frozen()])
        numbers = trace.formulas.first if trace.formulas else []
        return Call(trace, recording.hidden_inputs() + numbers)

    def _history(self, leaves: Sequence[Any], roots: Sequence[object]) -> History:
        """A float that differs between shapes, or between two layers, hasn't changed."""
        forms = [x for x in leaves if type(x) is Form]
        key = *forms, *map(id, filter(_has_identity, roots))
        history = self._histories[key] = self._histories.pop(key, History())
        if len(self._histories) > MOST_TRACES:
            del self._histories[next(iter(self._histories))]
        return history

    def _run(
        self, recording: Recording, structure: Any, leaves: Sequence[Any], with_stand_ins: bool
    ) -> Template:
        given = [recording.argument(*x) if isinstance(x, Form) else x for x in leaves]
        with recording.running(with_stand_ins):
            floats = iter(recording.float_arguments)
            given = [next(floats) if type(x) is float else x for x in given]
            rest = iter(given)
            arguments = args, kwargs = _map(lambda _: next(rest), structure)
            template = Template(self._fn(*args, **kwargs), recording.reach.instances)
            template.outputs = [Tensor._tensor(as_pairs(x))._copy() for x in template.outputs]
            if recording.floats.has_formulas:  # they must ask for their floats while those are live
                derivation(template.outputs)
        after, left = flatten(arguments)
        if after != structure or any(a is not b for a, b in zip(left, given, strict=True)):
            raise GraphError(f"{self.title} changes a list or a dict that it was given: {INSTEAD}")
        return template

    def _trace(self, key: Hashable, recording: Recording, template: Template) -> Trace:
        formulas = recording.settle_floats(template.outputs)
        guards = recording.guards()
        is_volatile = recording.is_volatile or template.has_outsiders
        compiled = None
        if template.outputs:
            chosen = settings.resolve(*self._options)
            inputs = recording.inputs
            compiled = TracedFunction(self.title, recording.graph, inputs, template.outputs, chosen)
            compiled = self._earlier(key, compiled) or compiled
            may_recur = is_volatile or recording.has_derived or recording.has_float_inputs
            if may_recur and compiled not in self._recent:
                self._recent.append(compiled)
        return Trace(
            compiled,
            template.value,
            None if guards.is_empty else guards,
            recording.held_inputs(),
            recording.updates,
            recording.pairs,
            is_volatile,
            template.has_objects,
            recording.has_derived,
            recording.only_for,
            formulas,
        )

    def _earlier(self, key: Hashable, compiled: TracedFunction) -> TracedFunction | None:
        """An equal function, which has been compiled already."""
        variants = [x.compiled for x in self._known.get(key, ()) if x.compiled]
        size = len(compiled.function.nodes)
        similar = (x for x in (*variants, *self._recent) if len(x.function.nodes) == size)
        return next((x for x in similar if x.full_name == compiled.full_name), None)

    def _keep(self, key: Hashable, trace: Trace, anchors: Sequence[object]) -> None:
        known = self._known
        forget = functools.partial(_forget, weakref.ref(self), key, id(trace))
        for anchor in anchors:
            with contextlib.suppress(TypeError):
                trace.anchors.append(weakref.ref(anchor, forget))
        trace.last_use = next(_CLOCK)
        others = [x for x in known.get(key, ()) if not x.has_copies]  # old elements seldom return
        others.sort(key=lambda x: -x.last_use)
        known[key] = trace, *others[: MOST_VARIANTS - 1]
        kept = [(key, x) for key, variants in known.copy().items() for x in variants]
        if len(kept) > MOST_TRACES:
            key, oldest = min(kept, key=lambda x: x[1].last_use)
            self._drop(key, id(oldest))

    def _drop(self, key: Hashable, trace: int) -> None:
        if rest := tuple(x for x in self._known.get(key, ()) if id(x) != trace):
            self._known[key] = rest
        else:
            self._known.pop(key, None)


def _forget(reference: weakref.ref[Traces], key: Hashable, trace: int, _: object) -> None:
    if traces := reference():
        traces._drop(key, trace)


def _key(structure: Any, leaves: Iterator[Any], roots: list[Any]) -> Hashable:
    if structure is None:
        return _leaf_key(next(leaves), roots)
    if isinstance(structure, dict):
        items = structure.items()
        return dict, *[(_name_key(name, roots), _key(x, leaves, roots)) for name, x in items]
    if type(structure) not in (list, tuple):
        roots.append(type(structure))  # its methods may read more
    return type(structure), *[_key(x, leaves, roots) for x in structure]


def _name_key(name: Any, roots: list[Any]) -> tuple[Any, ...]:
    return kinds.exact(name) if type(name) is float else _leaf_key(name, roots)


def _leaf_key(leaf: Any, roots: list[Any]) -> tuple[Any, ...]:
    """An object joins `roots`, so guards look at what the function reads of it."""
    if type(leaf) is Form:
        return leaf
    if type(leaf) is float:
        roots.append(leaf)
        return FLOAT
    if kinds.is_scalar(leaf):
        return kinds.exact(leaf)
    roots.append(leaf)
    return type(leaf), id(leaf) if _has_identity(leaf) else None


def _has_identity(value: object) -> bool:
    """Whether no other object can be as good as this one."""
    kind = type(value)
    if issubclass(kind, FunctionType | functools.partial):
        return False
    return kinds.has_no_equal(kind) and bool(kind.__weakrefoffset__)
