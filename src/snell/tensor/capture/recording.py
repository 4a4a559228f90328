"""One run of a function on symbols: its hidden inputs, and what it must not change."""

import contextlib
import itertools
import math
import operator
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from snell.errors import GraphError
from snell.ir import dtypes
from snell.ir.graph import Node
from snell.runtime import arrays, forks
from snell.tensor.base import fail, origin
from snell.tensor.capture import guards, kinds
from snell.tensor.capture.formulas import Floats, Formulas, History
from snell.tensor.capture.guards import MISSING, Guards, Place
from snell.tensor.capture.reach import LOG, Reach
from snell.tensor.capture.watching import StandIn, View, unwrapped
from snell.tensor.complex_numbers import view_as_complex
from snell.tensor.floats import LiveFloat
from snell.tensor.graph import Graph
from snell.tensor.loops.subgraph import for_each_trip
from snell.tensor.ops.arithmetic import RECORDING
from snell.tensor.surface import aliases, boundary
from snell.tensor.tensor import Tensor
from snell.tensor.triangles import triangle_of

INSTEAD = "a jitted function can only return its results, so return the new value and assign it"
_FLOATS = float, np.floating
# No thread looks for places while another fills them with stand-ins.
_PLACING = forks.renewed(threading.RLock())


class Caller(NamedTuple):
    library: str = "numpy"  # whose arrays it has: this, "torch" or "jax"
    fixes_floats: bool = False  # whether it makes a graph, in which floats are constants
    is_narrow: bool = False  # whether inputs can't have 64 bits, so that such arrays are constants


@dataclass(frozen=True)
class Seed:
    """Stands for a hidden input that each call draws from PyTorch's generator."""

    dtype: np.dtype[Any]

    def drawn(self) -> Any:
        torch = sys.modules["torch"]
        with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
            number = torch.randint(np.iinfo(self.dtype).max // 2, (), device="cpu")
            return np.array(int(number), self.dtype)


@dataclass(eq=False)
class _Captured:
    """An array that the function can reach."""

    array: Any
    places: list[Place] = field(default_factory=list)
    tensor: Tensor | None = None  # its hidden input, once it has been an operand
    is_read: bool = False  # by another library, so the trace depends on its elements
    contents: guards.Test | None = None
    needs_torch: bool = False  # when the trace began


class Recording:
    """Arrays that reach a tensor's operation become inputs in one of two ways.

    A captured array is taken from its place at each call. What another library has derived from
    one is held by the trace, which is good until the captured array's elements change. The
    function then runs again, and gives the same graph for new inputs, so nothing is compiled.
    """

    def __init__(
        self, roots: Sequence[object], freezes: bool, caller: Caller, history: History
    ) -> None:
        self.graph, self.inputs = Graph(), list[Tensor]()
        self.pairs: list[int] = []  # the inputs that hold complex arrays
        self._sources: list[Any] = []  # a place or an array, for each hidden input
        self.updates: dict[int, str] = {}  # a line that updates each such input in place
        self.only_for: str | None = None  # the library of the caller, if that has mattered
        self.uses_torch = False
        self.torch: Any = None  # what watches PyTorch while the function runs, if that is imported
        self.written: set[int] = set()  # the ids of PyTorch's tensors that hold traced values
        self._seed: Tensor | None = None
        self._draws = 0
        self.floats = Floats(self.graph, history, self._may_vary)
        self.float_arguments: list[Any] = []  # what the function is given for each
        self._lent: dict[Place, LiveFloat] = {}
        self.freezes, self._caller, self._roots = freezes, caller, roots
        self.is_volatile = False  # whether it is good for one call alone
        self.has_derived = False  # whether an array that isn't captured may differ next time
        self.has_stand_ins = False
        self.has_other_graph = False  # which an operand may join, as a hidden input can't
        self.is_busy = False  # with arrays of its own, which isn't the function's doing
        self.is_running = False
        self._captured: dict[int, _Captured] = {}
        self._views: dict[int, tuple[Any, Any, View]] = {}  # each with the array that it views
        self._strays: list[Place] = []
        self._placed: list[tuple[Place, Any, Any]] = []  # with its value before, and now

    def argument(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        if dtype.kind == "c":
            self.pairs.append(len(self.inputs))
            return view_as_complex(self.argument([*shape, 2], np.finfo(dtype).dtype))
        self.inputs.append(self.graph._argument(len(self.inputs), shape, dtypes.from_numpy(dtype)))
        return self.inputs[-1]

    @contextlib.contextmanager
    def running(self, with_stand_ins: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _PLACING:
                self.reach = reach = Reach(self._roots)
                self._find_arrays()
                self.uses_torch = reach.has_torch
                self._lacks_gradients = self.uses_torch and not _has_gradients(None)
                self.has_other_graph = any(x.value.graph for x in reach.symbols)
                self.is_running = True
                stack.callback(self._clean_up)
                self._watch(with_stand_ins)
                self._lend_floats(with_stand_ins)
            self.has_derived |= bool(reach.generators or reach.opaque) and not self.freezes
            self.floats.is_holding |= self.has_derived
            random_state = _state_of(reach.generators)
            stack.callback(RECORDING.reset, RECORDING.set(self))
            stack.enter_context(aliases.fenced("a jitted function"))
            if "torch" in sys.modules:
                from snell.tensor.capture.watching_torch import watched

                stack.enter_context(watched(self, [x.array for x in self._captured.values()]))
            yield
        self.is_volatile |= _state_of(reach.generators) != random_state
        is_opaque = any(x.name not in self._tallies() for x in reach.opaque)
        self.is_volatile |= is_opaque and not self.freezes
        for place in self._stale[:1]:
            raise GraphError(f"the function writes traced values to {place.path}: {INSTEAD}")
        for leak in self._leaks[:1]:
            raise GraphError(
                f"the function stores a tensor in {leak.path}, and it has no value there: {INSTEAD}"
                f"\n  {leak.value._node.origin}"
            )
        for captured in self._captured.values():
            if captured.contents and not captured.contents(captured.array):
                raise GraphError(_update_of(captured))

    # What the function does

    def operand(self, value: Any) -> Tensor | None:
        """The tensor for an array, or None if it is a constant."""
        if type(value) is StandIn:
            value = value._array if value._watcher is self else unwrapped(value)
        if (symbol := self.symbol(value)) is not value:
            return boundary.frozen(symbol)  # type: ignore[no-any-return]
        return self._tensor(value)

    def symbol(self, value: Any) -> Any:
        return self.torch.adoptions.symbol(value) if self.torch else value

    def seed(self) -> Tensor | None:
        if aliases.is_batched():
            return None
        if self._seed is None:
            source = Seed(np.dtype(np.int32 if self._caller.is_narrow else np.int64))
            self._seed = self.argument((), source.dtype)
            self._sources.append(source)
        self._draws += 1
        return for_each_trip(self._seed + self._draws)

    def library(self) -> str:
        self.only_for = self._caller.library
        return "torch" if self.uses_torch and self.only_for == "numpy" else self.only_for

    def updated(self, source: Node) -> None:
        for place, tensor in enumerate(self.inputs):
            if tensor._node.attrs is source.attrs:  # which the node of its `detach()` has too
                self.updates[place] = origin()

    def stops_gradients(self) -> bool:
        return bool(self.torch and self.torch.stops_gradients())

    def _tensor(self, value: Any) -> Tensor | None:
        if id(value) in self._views:
            _, base, view = self._views[id(value)]
            tensor = self._tensor(base)
            return None if tensor is None else view(tensor)
        with self._busy():
            captured = self._captured.get(id(value))
            if self._is_constant(value) or (captured and self._stays_apart(value)):
                self.read(value)
            elif captured:
                if captured.tensor is None:
                    captured.tensor = self._hidden(captured.places[0], value)
                return captured.tensor
            else:
                return self._derived(value)
        return None

    def has_captured(self, value: object) -> bool:
        return id(value) in self._captured or id(value) in self._views

    def viewed(self, array: Any, result: Any, view: View) -> None:
        if self.is_running and result is not array:
            self._views[id(result)] = result, array, view

    def read(self, array: Any) -> None:
        if self.freezes:
            return
        self.has_derived = self.floats.is_holding = True
        captured = self._owner(array)
        if captured is None:
            self.is_volatile |= self.is_running and not self.is_busy
            return
        is_first, captured.is_read = not captured.is_read, True
        with self._busy():
            if arrays.is_jax(captured.array):
                return  # it can't change, so its guard is that it is the same object
            if not arrays.is_plain(array):
                self.is_volatile = True
            elif is_first and captured.needs_torch:
                captured.contents = guards.same_detached_contents(captured.array)
            elif is_first:
                captured.contents = guards.same_contents(captured.array)

    def refuse_update(self, array: Any) -> None:
        if not (captured := self._owner(array)):
            return
        if RECORDING.get() is self:
            fail(_update_of(captured), GraphError)
        # Another thread may update it, and then the trace has seen no one state of it.
        captured.is_read, captured.contents, self.is_volatile = True, None, True

    # What is kept

    def settle_floats(self, outputs: Sequence[Tensor]) -> Formulas | None:
        """Their inputs come last. None if no call has to make those anew."""
        results = [*(x._node for x in outputs), *self.graph._checks]
        inputs = self.floats.settle(results, len(self.inputs))
        self.inputs += inputs.values()
        self.has_float_inputs = bool(inputs)
        for place, number in self._lent.items():
            if number.slot in self.floats.used or place.parent is self.reach.places[0]:
                place.test = guards.same_type(place.value)
        used = {
            x: y.slot for x, y in self._lent.items() if y.slot in self.floats.used and not x.twin
        }
        formulas = self.floats.formulas(list(used.values()), list(inputs))
        self._float_places = list(used)
        if not used:
            self._sources += formulas.first
        return formulas if used else None

    def guards(self) -> Guards:
        for captured in self._captured.values():
            first, array = captured.places[0], captured.array
            is_fixed = captured.is_read or (self.freezes and captured.tensor is None)
            if captured.contents:
                first.test = captured.contents
            elif is_fixed or not hasattr(array, "shape") or not hasattr(array, "dtype"):
                first.test = guards.same_object(array)
            else:
                first.test = guards.same_form(array)
        places = [*(x for x in self._sources if isinstance(x, Place)), *self._float_places]
        strays = [x for x in self._strays if x.get(None) is not None]
        if self._lacks_gradients:  # so it has seen no `no_grad`, and is good for no other mode
            root = self.reach.places[0]
            strays.append(Place(root, _has_gradients, None, "", "", False, operator.not_))
        return Guards([*self._without_tallies(places), *strays], places)

    def hidden_inputs(self) -> list[Any]:
        return [x.value if type(x) is Place else x for x in self._sources]

    def held_inputs(self) -> list[Any]:
        """None stands for each that has a place."""
        return [None if type(x) is Place else x for x in self._sources]

    def frozen(self) -> list[Any]:
        return [x.array for x in self._captured.values() if self.freezes and x.tensor is None]

    def _tallies(self) -> frozenset[str]:
        mentions = self.reach.mentions
        return (mentions.names - mentions.read) | {LOG}

    def _without_tallies(self, inputs: Sequence[Place]) -> list[Place]:
        """A counter or a log that the function only updates has no bearing on its results."""
        unread = self._tallies()
        dropped: set[Place] = set()
        for place in self.reach.places:
            if place.parent in dropped or place.twin in dropped:
                dropped.add(place)
            elif place.name in unread and place.parent and id(place.value) not in self._captured:
                if _has_changed(place):
                    dropped.add(place)
            elif type(place.value) is dict and place.test and _has_changed(place):
                place.test = _allowing_for(unread, place.value, place.test)
        # An array that was an operand was read after all, by whatever name.
        pending = list(inputs)
        while pending:
            place = pending.pop()
            dropped.discard(place)
            pending += [x for x in (place.parent, place.twin) if x in dropped]
        return [x for x in self.reach.places if x not in dropped]

    # Arrays

    def _find_arrays(self) -> None:
        for place in self.reach.arrays:
            place.value = unwrapped(place.value)  # an outer trace's, or another thread's
            captured = self._captured.setdefault(id(place.value), _Captured(place.value))
            captured.places.append(place)
            with self._busy():
                captured.needs_torch = arrays.needs_torch(place.value)

    def _watch(self, with_stand_ins: bool) -> None:
        mentions = self.reach.mentions
        # A stand-in passes `isinstance`, but has its own `type` and `id`.
        asks_type = "type" in mentions.globals and "ndarray" in mentions.read
        with_stand_ins &= not (asks_type or "id" in mentions.globals)
        for captured in self._captured.values():
            array = captured.array
            if arrays.is_torch(array):
                continue
            is_plain = type(array) in (np.ndarray, np.memmap) and not array.dtype.hasobject
            if not (is_plain and with_stand_ins and all(map(_can_lend, captured.places))):
                self.read(array)
                continue
            self.has_stand_ins, stand_in = True, StandIn(array, self)
            for place in captured.places:
                if _bare(present := _present(place)) is array:
                    self._replace(place, present, stand_in)

    def _lend_floats(self, with_stand_ins: bool) -> None:
        """One that can't be lent is guarded, and the function's plain floats may come from it."""
        mentions, root = self.reach.mentions, self.reach.places[0]
        may_lend = with_stand_ins and not self._caller.fixes_floats
        may_lend &= not {"type", "float"} <= mentions.globals
        assigned = mentions.stored | mentions.tallied
        firsts: dict[int, Place] = {}
        for place in (x for x in self.reach.places if issubclass(type(x.value), _FLOATS)):
            value, is_argument = place.value, place.parent is root
            is_lent = may_lend and type(value) is float and math.isfinite(value)
            present = value if is_argument or not is_lent else _present(place)
            if is_lent and type(present) is LiveFloat and present.owner is self.floats:
                self._lent[place], place.twin = present, firsts[present.slot]
            elif is_lent and (is_argument or (_can_lend(place) and place.name not in assigned)):
                self._lent[place] = number = self.floats.live(value, place.path)
                self.has_stand_ins, firsts[number.slot] = True, place
                if not is_argument:
                    self._replace(place, value, number)
            elif type(value) is not float or math.isfinite(value):
                self.floats.is_holding = True
            if is_argument:
                self.float_arguments.append(self._lent.get(place, value))

    def _may_vary(self, dtype: dtypes.DType) -> bool:
        is_too_wide = self._caller.is_narrow and dtype.bits == 64
        return not (self._caller.fixes_floats or is_too_wide or self._is_apart())

    def _replace(self, place: Place, old: object, new: object) -> None:
        assert place.parent
        if place.swap:
            self._placed.append((place, old, new))
            _swap(place, old, new)
            return
        # A tuple's place is given a new tuple, on top of what was done for its other items.
        items = _present(place.parent)
        if isinstance(items, tuple):
            wanted = [new if x is old else x for x in items]
            self._replace(place.parent, items, tuple.__new__(type(items), wanted))

    def _clean_up(self) -> None:
        """Takes the stand-ins away, and finds the symbols that the function has stored."""
        with _PLACING:
            self.is_running = False
            for place, before, now in reversed(self._placed):
                _swap(place, now, before)
            after = Reach(self._roots, self.reach.mentions)
            for place in after.arrays:
                left = (
                    place.value
                )  # by the function, or in a tuple that another thread's trace made
                if type(left) is StandIn and not left._watcher.is_running and _can_replace(place):
                    self._replace(place, left, left._array)
            for place in after.places:
                self._take_back_floats(place)
        self._placed.clear()  # the stand-ins refer to this recording
        # An array that another thread has put in a place meanwhile wasn't watched.
        assigned = self.reach.mentions.stored | self.reach.mentions.tallied
        for place in self.reach.arrays:
            if place.name not in assigned and _bare(_present(place)) is not place.value:
                self.is_volatile |= _can_replace(place)
        self._stale = [x for x in after.arrays if id(x.value) in self.written]
        self._leaks = [x for x in after.symbols if x.value.graph is self.graph]
        for place in self.reach.places[1:] if self._leaks else ():
            holds_leak = any(x.path.startswith(place.path) for x in self._leaks)
            if holds_leak and place.swap and place.value is not MISSING:
                _swap(place, _present(place), place.value)

    def _take_back_floats(self, place: Place) -> None:
        """Those that the function has stored, perhaps in a list too long to have its own places."""

        def is_ours(x: Any) -> bool:
            return type(x) is LiveFloat and x.owner is self.floats

        if is_ours(place.value) and _can_replace(place):
            self._replace(place, place.value, float(place.value))
        elif type(place.value) is list and LiveFloat in map(type, place.value):
            place.value[:] = [float(x) if is_ours(x) else x for x in place.value]

    def _owner(self, array: Any) -> _Captured | None:
        while id(array) in self._views:
            array = self._views[id(array)][1]
        return self._captured.get(id(array))

    def _is_constant(self, array: Any) -> bool:
        if arrays.is_traced_by_jax(array):
            return False
        if self._caller.is_narrow and arrays.form(array, "an operand")[1].itemsize == 8:
            return True
        return self.freezes and not arrays.is_symbolic(array)

    def _stays_apart(self, array: Any) -> bool:
        return self._is_apart() and arrays.is_plain(array)

    def _is_apart(self) -> bool:
        """Whether a tensor may join another graph, or last in a cache, as only a constant can."""
        frames = traceback.walk_stack(sys._getframe()) if self.reach.cached else ()
        is_cached = any(frame.f_code in self.reach.cached for frame, _ in frames)
        return self.has_other_graph or is_cached

    def _hidden(self, source: Any, array: Any) -> Tensor:
        what = source.path if isinstance(source, Place) else "an operand"
        tensor: Tensor = self.argument(*arrays.form(array, what))
        self._sources.append(source)
        return tensor

    def _derived(self, array: Any) -> Tensor | None:
        """For an array that has no place. The function made it, or has it from a library."""
        if arrays.is_traced_by_jax(array) or arrays.needs_torch(array):
            self.is_volatile = True
            return self._hidden(array, array)
        if not arrays.is_jax(array) and arrays.is_plain(array):
            self._strays.append(_stray(self.reach.places[0], array))
        may_differ = self.has_derived or (self.floats.has_released and not self.freezes)
        if not may_differ or self._stays_apart(array):
            return None
        copy = np.array(arrays.to_numpy(array, "an operand"), order="C")
        return None if triangle_of(copy) else self._hidden(copy, copy)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        if RECORDING.get() is not self:  # another thread has met a stand-in
            yield
            return
        before, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = before


def _stray(root: Place, array: Any) -> Place:
    """Guards an array that outlives the trace, as one in a library's cache does."""
    if isinstance(array, np.ndarray) and type(array.base) is np.ndarray:
        array = array.base
    reference = weakref.ref(array)
    return Place(root, lambda _: reference(), None, "", "", None, guards.same_contents(array))


def _has_gradients(_: object) -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def _update_of(captured: _Captured) -> str:
    return f"the function updates the captured array {captured.places[0].path} in place: {INSTEAD}"


def _bare(value: Any) -> Any:
    return value._array if type(value) is StandIn else value


def _can_lend(place: Place) -> bool:
    """Whether a stand-in can be put there, and taken back. A function's cache would keep it."""
    above = place.parent
    while above and type(above.value) is not kinds.CACHED:
        above = above.parent
    return above is None and _can_replace(place)


def _can_replace(place: Place) -> bool:
    parent = place.parent
    if parent is None or place.swap:
        return parent is not None
    is_item = isinstance(parent.value, tuple) and not hasattr(parent.value, "__dict__")
    return is_item and parent.parent is not None and _can_replace(parent)


def _present(place: Place) -> Any:
    assert place.parent
    is_item = isinstance(place.parent.value, tuple) and _can_replace(place.parent)
    try:
        return place.get(_present(place.parent) if is_item else place.parent.value)
    except (LookupError, TypeError):
        return MISSING


def _swap(place: Place, old: object, new: object) -> None:
    assert place.parent
    assert place.swap
    place.swap(place.parent.value, old, new)


def _has_changed(place: Place) -> bool:
    return place.test is not None and not place.test(_present(place))


def _allowing_for(tallies: Set[str], items: dict[Any, Any], test: guards.Test) -> guards.Test:
    """A dict's test, for one that may have gained keys that are never read."""
    added = set[str]()

    def wider(value: Any) -> object:
        return type(value) is dict and test({k: x for k, x in value.items() if k not in added})

    for key in itertools.takewhile(tallies.__contains__, reversed(list(items))):
        added.add(key)
        if wider(items):
            return wider
    return test


def _state_of(generators: Sequence[Any]) -> object:
    try:
        return pickle.dumps(generators)
    except NotImplementedError:  # the system's own randomness has no state, and never repeats
        return object()
