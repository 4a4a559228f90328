"""A jitted function as a PyTorch custom op, `snell::block`, which is told what to run by name."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from types import NoneType
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from snell.errors import ArgumentError, GraphError
from snell.interop import gradients
from snell.interop.torch import dynamo_guards
from snell.interop.torch.kinds import TO_TORCH, dtype_of
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.runtime import arrays
from snell.tensor.results import fill
from snell.tensor.tensor import Tensor
from snell.tensor.traces import TORCH, Call, Form, TracedFunction, Traces

_NUMBERS = int, float, torch.SymInt, torch.SymFloat
# Dynamo would hand over any other object half built, or not notice that it has changed.
_GUARDED = torch.Tensor, np.ndarray, np.generic, *_NUMBERS, str, NoneType, Enum, dtypes.DType

_IN_A_GRAPH = TORCH._replace(fixes_floats=True)
_KEYS = itertools.count()
_known = weakref.WeakValueDictionary[str, TracedFunction]()
_kept: set[TracedFunction] = (
    set()
)  # a graph holds only their names, and may outlive their functions


def call(traces: Traces, structure: Any, leaves: Sequence[Any]) -> Any:
    """Dynamo traces this, so all that it can't follow is in `_prepare`."""
    if not torch.compiler.is_dynamo_compiling():
        return _call(traces, structure, leaves)
    if not all(isinstance(leaf, _GUARDED) for leaf in leaves):
        return _call_with_objects(traces, structure, leaves)
    given = [_tensor(leaf) for leaf in leaves if _is_array(leaf)]
    name, key = _prepare(traces, structure, *map(_described, leaves))
    if not key:
        return _call_outside_graph(traces, structure, leaves)
    result, hidden = getattr(traces.in_graphs, key)
    return fill(result, _apply(traces.title, name, [*given, *hidden]))


def run(found: Call, given: Sequence[Any]) -> Any:
    compiled, inputs = found.trace.compiled, found.inputs(given)
    compiled = compiled and _enrol(compiled, _is_making_graph())
    try:
        outputs = _apply(compiled.title, compiled.full_name, inputs) if compiled else []
    except TypeError as error:
        for x in filter(arrays.is_symbolic, inputs):
            raise ArgumentError(f"a snell function can't take a {type(x).__name__}") from error
        raise
    return fill(found.trace.result, outputs)


def _call(traces: Traces, structure: Any, leaves: Sequence[Any]) -> Any:
    caller = _IN_A_GRAPH if _is_making_graph() else TORCH
    _, found = traces.find(structure, _forms([*map(_described, leaves)]), caller)
    return run(found, list(filter(_is_array, leaves)))


_call_with_objects = torch.compiler.disable(
    _call,
    reason="in a graph, a snell function takes arrays, numbers, strings, enums, dtypes and None",
)
_call_outside_graph = torch.compiler.disable(
    _call,
    reason="this snell function has to run outside the graph: it returns an object, PyTorch"
    " computes from a parameter inside it, or the graph changes something that it reads",
)


@torch.compiler.disable(reason="in a graph, a snell function takes at least one PyTorch tensor")
def outside_graph(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) or (
        not isinstance(leaf, _NUMBERS) and arrays.is_array(leaf)
    )


def _described(leaf: Any) -> Any:
    """A list stands for a tensor: its dtype and sizes."""
    if isinstance(leaf, _NUMBERS):
        return guard_scalar(leaf)
    if _is_array(leaf):
        tensor = _tensor(leaf)
        return [tensor.dtype, *(guard_scalar(int(size)) for size in tensor.shape)]
    return leaf


def _forms(described: Sequence[Any]) -> list[Any]:
    return [Form(tuple(x[1:]), _numpy_type(x[0])) if type(x) is list else x for x in described]


def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    own = dtype_of(dtype.to_real()).numpy
    return np.promote_types(own, np.complex64) if dtype.is_complex else own


def _apply(title: str, name: str, inputs: Sequence[Any]) -> Any:
    tensors = [_tensor(x) for x in inputs]
    tensors = [arrays.to_pairs(x) if x.is_complex() else x for x in tensors]
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise GraphError(f"the snell function {title} has no forward-mode derivative")
    return _op(tensors, name) if name else []


def inline(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    """The outputs of `snell::block(inputs, name)`, as tensors of the inputs' own graph."""
    compiled = _find(name)
    values = dict(zip(compiled.function.sources(Op.INPUT), inputs, strict=True))
    for node, given in values.items():
        if (given._shape, given.dtype) != (node.shape, node.dtype):
            raise GraphError(
                f"{compiled} was traced for {node.dtype}{list(node.shape)}, not {given}"
            )
    for node in (node for node in compiled.function.nodes if node.op is not Op.INPUT):
        args = [values[arg] for arg in node.args]
        values[node] = made = Tensor._make(node.op, args, node.shape, node.dtype, node.attrs)
        made._node = replace(made._node, origin=node.origin)  # for errors, the user's own line
    if graph := next((x.graph for x in inputs if x.graph), None):
        graph._checks.extend(values[node]._node for node in compiled.function.checks)
    return [values[node] for node in compiled.function.outputs.values()]


@torch.compiler.assume_constant_result
def _prepare(traces: Traces, structure: Any, *described: Any) -> tuple[str, str]:
    """The function's name, and the key of its result and hidden inputs, if a graph can hold it."""
    forms = _forms(described)
    compiled, found = traces.find(structure, forms, _IN_A_GRAPH)
    trace, (_, roots) = found.trace, traces.identify(structure, forms)
    are_tensors = all(type(x) is np.ndarray or isinstance(x, torch.Tensor) for x in found.hidden)
    if trace.is_volatile or trace.has_objects or trace.updates or not are_tensors:
        return "", ""
    if trace.guards:
        if dynamo_guards.graph_changes(trace.guards.visit(roots) or ()):
            return "", ""
        dynamo_guards.install(found, roots)
    # Dynamo can't take a dict from here, nor see a key that is added to one.
    key = f"call_{next(_KEYS)}"
    setattr(traces.in_graphs, key, (trace.result, tuple(found.hidden)))
    return _enrol(compiled, keep=True).full_name if compiled else "", key


def _enrol(compiled: TracedFunction, keep: bool) -> TracedFunction:
    """The function that its name stands for, for as long as that is referred to, or is kept."""
    known = _known.setdefault(compiled.full_name, compiled)
    if keep:
        _kept.add(known)
    return known


def _is_making_graph() -> bool:
    is_tracing = torch.jit.is_tracing() or is_in_torch_dispatch_mode()  # type: ignore[attr-defined]
    return bool(is_tracing or torch.compiler.is_compiling())


def _tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():  # which holds NumPy's arrays as tensors already
        return torch.as_tensor(array)
    copy = np.array(arrays.to_numpy(array, "an argument"))
    return cast(torch.Tensor, arrays.like(copy, torch.empty(0)))


def _find(name: str) -> TracedFunction:
    if (compiled := _known.get(name)) is None:
        raise ArgumentError(
            "this graph calls a snell function that this process hasn't traced: first export or"
            " compile a module that calls it, with the same shapes and settings"
        )
    return compiled


@torch.library.custom_op("snell::block", mutates_args=())
def _op(inputs: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    return _find(name).run(inputs)


@_op.register_fake
def _(inputs: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    example = next((x for x in inputs if not x.is_cpu), inputs[0])
    return [
        example.new_empty([size.lo for size in node.shape], dtype=TO_TORCH[node.dtype])
        for node in _find(name).function.outputs.values()
    ]


def _remember(ctx: Any, inputs: tuple[list[torch.Tensor], str], output: Any) -> None:
    tensors, name = inputs
    ctx.compiled = _find(name)
    ctx.wanted = [x.requires_grad for x in tensors]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Any]) -> tuple[list[torch.Tensor | None], None]:
    given = [dtype_of(x) if x is not None and x.is_floating_point() else None for x in grads]
    keep = _is_making_graph()
    with _disable_current_modes():
        compiled = _enrol(gradients.backward(ctx.compiled, ctx.wanted, given), keep)
        name = compiled.full_name
    found = iter(_op([*ctx.saved_tensors, *itertools.compress(grads, given)], name))
    return [next(found) if is_wanted else None for is_wanted in ctx.wanted], None


_op.register_autograd(_backward, setup_context=_remember)
