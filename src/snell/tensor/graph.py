"""`Graph`: names a model's inputs, weights, state and outputs, and compiles it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snell.compiler.graph.heuristics import PRESSURES
from snell.driver import building, settings
from snell.driver.function import numbered
from snell.driver.program import Program
from snell.errors import ArgumentError, DTypeError, GraphError, ResourceError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Function, Guard, Node, Op
from snell.ir.symbolic import Expr, Var
from snell.runtime import arrays
from snell.runtime.arrays import Zeros, is_zero
from snell.tensor import closing, scopes, slices
from snell.tensor.base import as_dtype, as_size, fail, valid_shape
from snell.tensor.ops.arithmetic import RECORDING
from snell.tensor.tensor import Tensor

LARGEST_DIM = 1 << 40


class Graph:
    """A static graph. Build it from tensors, name its outputs, and compile it."""

    def __init__(self) -> None:
        self._dims: dict[str, Var] = {}
        self._sources: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._updates: dict[Node, Node] = {}
        self._checks: list[Node] = []
        self._guards: list[Guard] = []  # what the whole graph assumes about its dims
        self._phases: list[int] = []  # the serial at which each but the first begins

    def _claim(self, name: str) -> None:
        if not isinstance(name, str):
            fail(f"a name is a string, not {name!r}", GraphError)
        if name in self._sources or name in self._dims:
            fail(f"the name {name!r} is already taken in this graph", GraphError)

    def dim(self, name: str, *, max: int, min: int = 1) -> Expr:  # noqa: A002
        """A size that each call sets. A call that has no input of this size passes it by name."""
        self._claim(name)
        low, high = as_size(min).lo, as_size(max).lo
        if not 0 <= low <= high <= LARGEST_DIM:
            fail(f"dim {name} needs 0 <= min <= max <= 2**40, and has min {min} and max {max}")
        self._dims[name] = Var(name, low, high)
        return self._dims[name].expr

    def _source(
        self, op: Op, name: str, sizes: Sequence[Any], dtype: DType, *data: object
    ) -> Tensor:
        self._claim(name)
        if recording := RECORDING.get():
            recording.has_other_graph = True
        shape, guards = valid_shape(sizes)
        tensor = Tensor._make(op, (), shape, dtype, (name, *data), guards, graph=self)
        self._sources[name] = tensor._node
        return tensor

    def input(self, name: str, shape: Sequence[Any], dtype: DType = dtypes.f32) -> Tensor:
        return self._source(Op.INPUT, name, shape, as_dtype(dtype))

    def _argument(self, place: int, shape: Sequence[Any], dtype: DType) -> Tensor:
        """An input of some of the functions that are cut from this graph."""
        return Tensor._make(Op.INPUT, (), valid_shape(shape)[0], dtype, (str(place),), graph=self)

    def _between(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Function:
        part = copy.copy(self)
        part._sources = numbered(map(self._own, inputs))
        part._outputs = numbered(map(self._own, outputs))
        return part._function()

    def weight(self, name: str, array: Any) -> Tensor:
        """A constant, which `compile` copies into the layout that its readers want.

        Anything with `shape`, a NumPy `dtype` and `__array__` is read only then, one at a time.
        """
        arrays.require_plain_class(array, f"weight {name!r}")
        on_demand = isinstance(getattr(array, "dtype", None), np.dtype) and hasattr(
            array, "__array__"
        )
        data = array if on_demand else arrays.to_numpy(array, f"weight {name!r}")
        return self._source(Op.WEIGHT, name, data.shape, dtypes.from_numpy(data.dtype), data)

    def state(self, name: str, array: Any) -> Tensor:
        """A value that lives in the program from call to call, and starts as `array`."""
        data = arrays.to_numpy(array, f"state {name!r}")
        dtype = dtypes.from_numpy(data.dtype)
        first = Zeros(data.shape, data.dtype) if is_zero(data) else data.copy()
        return self._source(Op.STATE, name, data.shape, dtype, first)

    def _own(self, value: Any) -> Node:
        tensor = Tensor._tensor(value)
        if tensor._graph not in (self, None):
            fail("this tensor belongs to another graph", GraphError)
        return tensor._node

    def update(self, state: Tensor, value: Tensor) -> None:
        """Give a state a new value after each call. Within the call, `state` is the old one."""
        old, new = self._own(state), self._own(value)
        _require_outermost("a state can't be updated")
        if old.op is not Op.STATE or old is not self._sources[old.name]:
            fail("only a tensor that Graph.state returned can be updated", GraphError)
        if old in self._updates:
            fail(f"state {old.name!r} is already updated in this graph", GraphError)
        if old.shape != new.shape:
            fail(f"state {old.name!r} has shape {old.shape}, and its update has {new.shape}")
        if old.dtype != new.dtype:
            fail(f"state {old.name!r} is {old.dtype}, and its update is {new.dtype}", DTypeError)
        self._updates[old] = new

    def _overwrite(self, given: Tensor, value: Tensor) -> bool:
        """Has each call write a value to an input's own memory, if that spares it a copy: that is,
        if the value only replaces some of the input's elements. Only the device `cpu` can."""
        old, new = self._own(given), self._own(value)
        base = new
        while base.op is Op.SCATTER:
            base = base.args[0]
        is_partial = base is old is not new and old.op is Op.INPUT
        if not is_partial or old.dtype == dtypes.boolean:  # a caller's true may be any byte
            return False
        self._updates[old] = new
        return True

    def output(self, name: str, value: Tensor) -> None:
        _require_outermost("an output can't be named")
        if not isinstance(name, str) or name in self._outputs:
            fail(
                f"each output needs a string of its own as a name, and {name!r} isn't one",
                GraphError,
            )
        self._outputs[name] = self._own(value)

    def require(self, condition: Tensor, message: str) -> None:
        """A call raises `CheckError` with this message, unless every element is true.

        It is checked whether or not a result depends on the same values.
        """
        if not isinstance(message, str):
            fail(f"a message is a string, not {message!r}", GraphError)
        self._checks.append(self._own(Tensor._tensor(condition)._verdict(message)))

    def phase(self) -> None:
        """What is made from here on runs long after what was made so far, as a backward pass does.

        Each earlier value that it reads is either kept until then or computed again.
        """
        self._phases.append(Tensor._tensor(0).serial)

    def compile(
        self,
        *,
        device: str | None = None,
        budget: float | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> Program:
        """`budget` is seconds of search. With none, the best known kernels are used.

        `memory_limit` is in bytes, for the values in between: not weights, state or arguments.
        """
        return compile(
            self, device=device, budget=budget, threads=threads, memory_limit=memory_limit
        )

    def __str__(self) -> str:
        return str(self._function())

    def _function(self, pressure: int = 1) -> Function:
        """The nodes that matter, in the order they were made, with repeated work shared."""
        interface = (node for node in self._sources.values() if node.op is not Op.WEIGHT)
        roots = [*self._outputs.values(), *self._updates.values(), *self._checks, *interface]
        new = closing.distinct(closing.ancestry(roots), roots)
        for node in (x for x in new if x.op is Op.INPUT and x.name not in self._sources):
            raise GraphError(
                "a tensor that was made inside a loop, a branch or a mapped function has no value"
                f" outside it: return it from there\n  {node.origin}"
            )
        nodes = tuple(dict.fromkeys(new.values()))
        needs = [*(guard for node in reversed(new) for guard in node.guards), *self._guards]
        guards = tuple({guard.slack: guard for guard in needs}.values())
        used = closing.dims_of(nodes).union(*(guard.slack.leaves for guard in guards))
        for dim in used.difference(self._dims.values()):
            raise GraphError(f"dim {dim} belongs to another graph")
        function = Function(
            nodes,
            {name: new[node] for name, node in self._outputs.items()},
            {state: new[node] for state, node in self._updates.items()},
            tuple(dim for dim in self._dims.values() if dim in used),
            guards[::-1],
        )
        return slices.shared(closing.in_phases(function, new, self._phases, pressure))


def _require_outermost(problem: str) -> None:
    if scopes.OPEN.get():
        fail(f"{problem} inside a loop or a branch: return the value from there", GraphError)


def compile(  # noqa: A001
    graphs: Graph | Mapping[str, Graph],
    *,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Program:
    """One program with an entry point for each graph. Weights and state are shared by name."""
    chosen = settings.resolve(device, budget, threads)
    named = {"main": graphs} if isinstance(graphs, Graph) else graphs
    if memory_limit is None:
        return building.build(_functions(named, 1), chosen)
    if not isinstance(memory_limit, int | float) or not memory_limit >= 0:
        raise ArgumentError(f"memory_limit is a number of bytes, not {memory_limit!r}")
    needs, limit = [], memory_limit
    has_backward_pass = any(graph._phases for graph in named.values())
    for pressure in PRESSURES if has_backward_pass else PRESSURES[:1]:
        need = building.workspace(functions := _functions(named, pressure), chosen)
        if need <= limit:
            return building.build(
                functions, chosen, admits=lambda x: building.arena_bytes(x) <= limit
            )
        needs.append(need)
    raise ResourceError(
        f"no plan fits a memory_limit of {memory_limit:,} bytes: the smallest takes {min(needs):,}"
    )


def _functions(graphs: Mapping[str, Graph], pressure: int) -> dict[str, Function]:
    functions = {name: graph._function(pressure) for name, graph in graphs.items()}
    if not functions or not all(function.results for function in functions.values()):
        raise GraphError("there is nothing to compute: a graph needs an output or an update")
    seen: dict[str, Node] = {}
    for node in (
        x
        for function in functions.values()
        for x in function.nodes
        if x.op in (Op.WEIGHT, Op.STATE)
    ):
        if not _same_source(seen.setdefault(node.name, node), node):
            raise GraphError(f"the graphs give different values to {node.name!r}\n  {node.origin}")
    return functions


def _same_source(a: Node, b: Node) -> bool:
    if (a.op, a.shape, a.dtype) != (b.op, b.shape, b.dtype):
        return False
    if a.attrs[1] is b.attrs[1]:
        return True
    x, y = (np.asarray(node.attrs[1]).view(f"u{node.dtype.itemsize}") for node in (a, b))
    return (is_zero(x) and is_zero(y)) or np.array_equal(x, y)
