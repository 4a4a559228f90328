"""A jitted function as a JAX primitive, which lowers to one custom call."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from snell.driver.function import CompiledFunction, numbered
from snell.errors import DeviceError, DTypeError
from snell.interop import gradients
from snell.interop.jax import handler
from snell.interop.jax.batching import batched
from snell.ir import dtypes
from snell.ir.graph import CONTROL, Function, Node, Op, needed
from snell.runtime import arrays
from snell.tensor.results import fill
from snell.tensor.traces import JAX, Form, TracedFunction, Traces

_primitive = Primitive("snell")
_primitive.multiple_results = True


@dataclass(frozen=True)
class _Callee:
    """JAX's caches compare a primitive's parameters, and functions of one name are the same."""

    name: str = field(repr=False)
    compiled: CompiledFunction = field(compare=False)


def call(traces: Traces, structure: Any, leaves: Sequence[Any]) -> Any:
    forms = [_form(x) if arrays.is_array(x) else x for x in leaves]
    is_narrow = jax.dtypes.canonicalize_dtype(float).itemsize < 8
    compiled, found = traces.find(structure, forms, JAX._replace(is_narrow=is_narrow))
    inputs, result = found.inputs(list(filter(arrays.is_array, leaves))), found.trace.result
    operands = [x if arrays.is_jax(x) else arrays.to_numpy(x, "an argument") for x in inputs]
    if compiled is None:
        return fill(result, [])
    if (device := compiled.settings.device) != "cpu":
        raise DeviceError(f"JAX can trace {compiled} only for snell's device cpu, not for {device}")
    if any(
        x.dtype == dtypes.u4 for x in (*compiled.function.sources(Op.INPUT), *_outputs(compiled))
    ):
        raise DTypeError(f"XLA packs u4 in its own way: pass u8 to and from {compiled}")
    return fill(result, _apply(compiled, operands))


# Outside `jit`, `shard_map` refuses a rule that takes symbolic zeros.
@functools.partial(jax.jit, static_argnums=0)
def _apply(compiled: TracedFunction, operands: Sequence[Any]) -> Any:
    # Under `shard_map`, the gradient of what all devices share is summed by this cast's own rule.
    own = [jax.typeof(x).manual_axis_type.varying for x in operands]
    lacking = [tuple(frozenset().union(*own) - x) for x in own]
    pairs = zip(operands, lacking, strict=True)
    varied = [jax.lax.pcast(x, y, to="varying") if y else x for x, y in pairs]
    return _differentiable(compiled, *varied)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(compiled: TracedFunction, *operands: Any) -> Any:
    return _bind(compiled, _canonical(compiled.function), operands)


def _forward(compiled: TracedFunction, *primals: Any) -> Any:
    # JAX remembers one structure of saved values, so it can't tell which gradients are wanted.
    operands = [x.value for x in primals]
    return _differentiable(compiled, *operands), operands


def _backward(compiled: TracedFunction, operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """Of every float. `_prune` drops those that nothing reads."""
    wanted = [x.dtype.is_float for x in compiled.inputs]
    given = [
        None
        if isinstance(x, jax.custom_derivatives.SymbolicZero) or not output.dtype.is_float
        else dtypes.from_numpy(x.dtype)
        for x, output in zip(cotangents, compiled.outputs, strict=True)
    ]
    if not any(wanted):
        return (None,) * len(wanted)
    arguments = [*operands, *itertools.compress(cotangents, given)]
    found = iter(_apply(gradients.backward(compiled, wanted, given), arguments))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def _form(value: Any) -> Form:
    found = jax.typeof(value)
    return Form(found.shape, found.dtype)


def _outputs(compiled: CompiledFunction) -> list[Node]:
    return list(compiled.function.outputs.values())


def _canonical(function: Function) -> Function:
    """Unless JAX has 64-bit types enabled, outputs are narrowed as its own would be."""
    casts = {}
    for name, node in function.outputs.items():
        dtype = dtypes.from_numpy(jax.dtypes.canonicalize_dtype(node.dtype.numpy))
        if dtype != node.dtype:
            casts[name] = Node(Op.CAST, (node,), node.shape, dtype, (None,), node.origin)
    nodes = (*function.nodes, *casts.values())
    return replace(function, nodes=nodes, outputs={**function.outputs, **casts})


def _bind(original: CompiledFunction, function: Function, operands: Sequence[Any]) -> Any:
    compiled = CompiledFunction(original.title, function, original.settings)
    return _primitive.bind(*operands, callee=_Callee(compiled.name, compiled))


@_primitive.def_impl
@functools.partial(jax.jit, static_argnames="callee")
def _run(*operands: Any, callee: _Callee) -> Any:
    return _primitive.bind(*operands, callee=callee)


@_primitive.def_abstract_eval
def _types(*operands: Any, callee: _Callee) -> list[Any]:
    # Under `shard_map`, an output differs between devices if any input does.
    varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
    return [
        jax.core.ShapedArray(
            tuple(size.lo for size in node.shape),
            node.dtype.numpy,
            sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P()),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for node in _outputs(callee.compiled)
    ]


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, callee: _Callee) -> Any:
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    moved = [x if dim is None else jax.numpy.moveaxis(x, dim, 0) for x, dim in pairs]
    if any(node.op in CONTROL for node in callee.compiled.function.nodes):
        return _one_by_one(moved, [dim is not None for dim in dims], callee)
    function = batched(callee.compiled.function, [dim is not None for dim in dims], size)
    outputs = _bind(callee.compiled, function, moved)
    return outputs, [0] * len(outputs)


def _one_by_one(operands: Sequence[Any], mapped: Sequence[bool], callee: _Callee) -> Any:
    """Each member of the batch then takes its own branches, and its own number of trips."""

    def member(slices: Sequence[Any]) -> Any:
        own = iter(slices)
        pairs = zip(operands, mapped, strict=True)
        return _primitive.bind(*(next(own) if is_own else x for x, is_own in pairs), callee=callee)

    outputs = jax.lax.map(member, list(itertools.compress(operands, mapped)))
    return outputs, [0] * len(outputs)


def _prune(used: Sequence[bool], *rest: Any) -> Any:
    # From JAX 0.12.1, which references are live comes before the equation. Ours take none.
    equation = rest[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    whole = equation.params["callee"].compiled
    outputs = numbered(itertools.compress(_outputs(whole), used))
    roots = [*outputs.values(), *whole.function.checks, *whole.function.sources(Op.INPUT)]
    nodes = tuple(needed(whole.function.nodes, roots))
    compiled = CompiledFunction(
        whole.title, replace(whole.function, nodes=nodes, outputs=outputs), whole.settings
    )
    kept = list(itertools.compress(equation.outvars, used))
    pruned = equation.replace(outvars=kept, params={"callee": _Callee(compiled.name, compiled)})
    return [True] * len(equation.invars), pruned


def _lower(context: Any, *operands: Any, callee: _Callee) -> Any:
    if (platforms := list(context.module_context.platforms)) != ["cpu"]:
        raise DeviceError(f"{callee.compiled} runs only on JAX's cpu platform, not on {platforms}")
    handler.enrol(callee.compiled)
    return jax.ffi.ffi_lowering(handler.TARGET)(context, *operands, name=callee.name)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
batching.primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _prune
mlir.register_lowering(_primitive, _lower)
