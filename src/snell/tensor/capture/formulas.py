"""Follows what a traced function computes from its floats, so that new ones compile nothing.

Python's arithmetic on them is recorded, and done again for each call. What reaches a tensor is a
hidden input, and what decides a branch is a guard. Where a float leaves for other code, such as
`math.sqrt`, the function has to be traced again for a new one. The floats that it uses from then on
are hidden inputs too, so that the graph stays the same.
"""

import collections
import itertools
import math
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from snell.errors import GraphError
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Node, Op
from snell.tensor import closing
from snell.tensor.base import fail, is_snells, origin, users_frame
from snell.tensor.capture import kinds, patterns
from snell.tensor.floats import LiveFloat, Operation
from snell.tensor.ops.arithmetic import as_element
from snell.tensor.tensor import Tensor

MOST_UNCHANGED = 16  # inputs for floats that haven't been seen to change: each slows every call
_OPERATIONS = "snell.tensor.ops", "snell.tensor.special"
_HELD_BY_ALL = 6e4  # up to here no float type overflows, which NumPy would warn of


@dataclass
class History:
    """The floats that a function's traces have met, each by a name that all of them give it."""

    last: dict[Hashable, object] = field(default_factory=dict)
    changed: set[Hashable] = field(default_factory=set)

    def note(self, name: Hashable, value: float) -> None:
        if self.last.setdefault(name, kinds.exact(value)) != kinds.exact(value):
            self.changed.add(name)


class _Step(NamedTuple):
    operation: Operation
    operands: tuple[int, ...]  # slots


class Formulas:
    """From one call's floats to its hidden inputs. Each value on the way has a slot."""

    def __init__(
        self,
        values: Sequence[Any],
        given: Sequence[int],
        steps: dict[_Step, int],
        wanted: Sequence[tuple[int, DType]],
    ) -> None:
        self._values, self._given, self._wanted = list(values), given, wanted
        self._steps = [(*step, slot, type(values[slot]) is float) for step, slot in steps.items()]
        self.count = len(given)
        self.first = self._arrays(values)
        self._last = [values[slot] for slot in given], self.first

    def inputs(self, floats: Sequence[float]) -> list[Array] | None:
        """None if the function would take another path with these."""
        last, arrays = self._last
        if all(map(operator.is_, floats, last)):
            return arrays
        values = self._values.copy()
        for slot, value in zip(self._given, floats, strict=True):
            values[slot] = value
        for operation, operands, slot, is_float in self._steps:
            try:
                value = operation(*[values[x] for x in operands])
            except (ArithmeticError, ValueError):
                return None
            if type(value) is not float if is_float else value != values[slot]:
                return None
            values[slot] = value
        self._last = _, arrays = list(floats), self._arrays(values)
        return arrays

    def _arrays(self, values: Sequence[Any]) -> list[Array]:
        return [_array(values[slot], dtype) for slot, dtype in self._wanted]


def _array(value: float, dtype: DType) -> Array:
    is_plain = dtype.bits > 16 and abs(value) < _HELD_BY_ALL
    return np.array(value if is_plain else as_element(value, dtype), dtype.numpy)


class Floats:
    """The live floats of one trace. `may_vary` says if an input of a dtype can be made just now."""

    def __init__(self, graph: object, history: History, may_vary: Callable[[DType], bool]) -> None:
        self.is_holding = False  # whether a plain float may have been made from one that changes
        self.has_formulas = False  # whether one may be needed only when a gradient is made
        self._graph, self._history = graph, history
        self._may_vary: Callable[[DType], bool] | None = may_vary  # None once it is settled
        self._thread = threading.get_ident()
        self._values: list[Any] = []
        self._names: list[frozenset[Hashable]] = []  # of the floats that each value is made from
        self._constants: dict[object, int] = {}
        self._steps: dict[_Step, int] = {}
        self._counts = collections.Counter[str]()
        self._held: dict[int, LiveFloat] = {}  # by the id of the float, which each keeps alive
        self._released: set[float] = set()
        self._incidental: set[Hashable] = set()  # names of floats that snell's own code has made
        self._tensors: dict[tuple[int, DType], Tensor] = {}
        self.used: set[int] = set()  # slots

    @property
    def has_released(self) -> bool:
        return bool(self._released)

    def _add(self, value: Any, names: frozenset[Hashable]) -> int:
        self._values.append(value)
        self._names.append(names)
        return len(self._values) - 1

    def live(self, value: float, where: str) -> LiveFloat:
        name = where, self._counts[where]
        self._counts[where] += 1
        self._history.note(name, value)
        return LiveFloat(value, self._add(value, frozenset([name])), self)

    def held(self, value: Any, caller: FrameType) -> Any:
        """For a plain float that is about to be an operand. One that is written there stays so."""
        value = float(value)
        literals = itertools.chain(caller.f_code.co_consts, users_frame().f_code.co_consts)
        if not math.isfinite(value) or any(x is value for x in literals):
            return value
        if id(value) not in self._held:
            self._held[id(value)] = number = self.live(value, origin())
            is_ours = is_snells(caller) and not _passes_on(caller)
            if is_ours and value not in self._released:
                self._incidental |= self._names[number.slot]
        return self._held[id(value)]

    # What a live float asks of its owner

    def apply(self, operation: Operation, *operands: Any) -> Any:
        values = [self._value(x) for x in operands]
        result = operation(*values)
        if threading.get_ident() != self._thread:
            return result
        step = _Step(operation, tuple(map(self._slot, operands, values)))
        if step not in self._steps:
            if self._may_vary is None:
                self._require_user()
                return result
            names = frozenset[Hashable]().union(*(self._names[x] for x in step.operands))
            self._steps[step] = self._add(result, names)
            self.used.update(step.operands)
        return LiveFloat(result, self._steps[step], self) if type(result) is float else result

    def _value(self, x: Any) -> Any:
        if type(x) is not LiveFloat:
            return x
        return x.value if x.owner is self else float(x)

    def _slot(self, x: Any, value: Any) -> int:
        if type(x) is LiveFloat and x.owner is self:
            return x.slot
        key = kinds.exact(value)
        if key not in self._constants:
            self._constants[key] = self._add(value, frozenset())
        return self._constants[key]

    def _require_user(self) -> None:
        """A user's code may keep a float after the trace, and that is then as any other."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals["__name__"] in (__name__, LiveFloat.__module__):
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").startswith(_OPERATIONS):
            fail("this derivative needs a float as a constant: write its value there", GraphError)

    def release(self, number: LiveFloat) -> float:
        self.apply(float.hex, number)
        self._released.add(number.value)
        self.is_holding = True
        return number.value * 1  # a new object, which no code has as a literal

    def tensor(self, number: LiveFloat, dtype: DType) -> Tensor | None:
        key = number.slot, dtype
        if self._may_vary is None:
            return self._tensors.get(key)
        if not dtype.is_float or not self._may_vary(dtype):
            return None
        if key not in self._tensors:
            name = f"float {len(self._tensors)}"
            self._tensors[key] = Tensor._make(Op.INPUT, (), (), dtype, [name], graph=self._graph)
            self.used.add(number.slot)
        return self._tensors[key]

    # When the function has returned

    def settle(self, results: Sequence[Node], first_place: int) -> dict[tuple[int, DType], Tensor]:
        """Each tensor becomes a constant, or else one of the inputs, which this gives.

        Only now is it known what a float does in the graph. Nothing has read its node yet, so that
        is changed where it stands, and every tensor and formula that holds it is right.
        """
        nodes = closing.ancestry(results) if self._tensors else []
        values = {x._node: self._values[slot] for (slot, _), x in self._tensors.items()}
        special = patterns.better_known(nodes, values)
        inputs: dict[tuple[int, DType], Tensor] = {}
        constants, unchanged = {}, 0
        for (slot, dtype), tensor in self._tensors.items():
            names, node = self._names[slot], tensor._node
            has_changed = not names.isdisjoint(self._history.changed)
            is_free = node not in special and not names <= self._incidental
            if has_changed or (is_free and unchanged < MOST_UNCHANGED):
                unchanged += not has_changed
                _change(node, attrs=(str(first_place + len(inputs)),))
                inputs[slot, dtype] = tensor
            else:
                self.apply(float.hex, LiveFloat(self._values[slot], slot, self))
                constants[node] = (as_element(self._values[slot], dtype),)
        for node in nodes:
            if node.op in (Op.RESHAPE, Op.EXPAND) and node.args[0] in constants:
                constants[node] = constants[node.args[0]]
        for node, attrs in constants.items():
            _change(node, op=Op.CONST, args=(), attrs=attrs)
        self._may_vary = None
        return inputs

    def formulas(self, given: Sequence[int], wanted: Sequence[tuple[int, DType]]) -> Formulas:
        return Formulas(self._values, given, self._steps, wanted)


def _passes_on(caller: FrameType) -> bool:
    """Whether its code only hands on the arguments of a user's call."""
    module: str = caller.f_globals.get("__name__", "")
    return module.startswith(("snell.tensor.", "snell.interop.torch.calls.names"))


def _change(node: Node, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(node, name, value)
