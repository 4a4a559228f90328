"""`jit`: a function over tensors, traced and compiled for each kind of arguments that it meets."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, overload

import numpy as np

from snell.driver.function import numbered
from snell.errors import GraphError
from snell.runtime import arrays
from snell.tensor.base import is_symbol
from snell.tensor.results import fill
from snell.tensor.traces import (
    JAX,
    NUMPY,
    TORCH,
    Call,
    Form,
    Trace,
    TracedFunction,
    Traces,
    flatten,
)

if TYPE_CHECKING:
    from snell.explain import Report

Function = Callable[..., Any]
_NUMPY = frozenset([np.ndarray])
_NUMPY_AND_FLOATS = _NUMPY | {float}


class Jitted(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def explain(self, *args: Any, **kwargs: Any) -> "Report":
        """The report of the program that a call with these arguments would run."""


@overload
def jit(
    fn: Function,
    *,
    device: str | None = ...,
    budget: float | None = ...,
    threads: int | None = ...,
    freeze: bool = ...,
) -> Jitted: ...
@overload
def jit(
    *,
    device: str | None = ...,
    budget: float | None = ...,
    threads: int | None = ...,
    freeze: bool = ...,
) -> Callable[[Function], Jitted]: ...
def jit(
    fn: Function | None = None,
    *,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
    freeze: bool = False,
) -> Any:
    """Arrays among the arguments become tensors, and those that `fn` captures hidden inputs.

    With `freeze`, captured arrays are constants instead. If any other value that `fn` reads
    changes, it is traced again. The result has the structure that `fn` returned, with new arrays
    of the caller's kind.
    """
    if fn is None:
        return functools.partial(jit, device=device, budget=budget, threads=threads, freeze=freeze)
    traces = Traces(fn, device, budget, threads, freeze)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_compiled = "torch._dynamo" in sys.modules and arrays.is_in_dynamo()
        if not kwargs and not is_compiled and _NUMPY.issuperset(map(type, args)):
            found = traces.find_positional(args)
            if type(found) is Trace:
                return fill(found.result, found.compiled.run_arrays(args) if found.compiled else [])
            assert isinstance(found, Call)
            return _run_numpy(traces, found, args, args)
        if not kwargs and not is_compiled and _NUMPY_AND_FLOATS.issuperset(map(type, args)):
            given = [x for x in args if type(x) is not float]
            return _run_numpy(traces, traces.find_with_floats(args), given, args)
        structure, leaves = flatten((args, kwargs))
        if any(is_symbol(leaf) for leaf in leaves):  # called while another graph is built
            return fn(*args, **kwargs)
        if any(arrays.is_traced_by_torch(leaf) for leaf in leaves):
            from snell.interop.torch import custom_op as in_torch

            return in_torch.call(traces, structure, leaves)
        if is_compiled:
            from snell.interop.torch import custom_op as in_torch

            return in_torch.outside_graph(call, *args, **kwargs)
        if any(arrays.is_traced_by_jax(leaf) for leaf in leaves):
            from snell.interop.jax import primitive as in_jax

            return in_jax.call(traces, structure, leaves)
        return _run(traces, _find(traces, structure, leaves)[1], structure, leaves)

    def explain(*args: Any, **kwargs: Any) -> "Report":
        structure, leaves = flatten((args, kwargs))
        compiled, found = _find(traces, structure, leaves)
        if compiled is None:
            raise GraphError(f"{traces.title} returns no tensor, so there is nothing to explain")
        inputs = numbered(found.inputs(list(filter(arrays.is_array, leaves))))
        return replace(compiled.program.explain(**inputs), title=compiled.title)

    call.explain = explain  # type: ignore[attr-defined]
    return call


def _run_numpy(traces: Traces, found: Call, given: Sequence[Any], args: Sequence[Any]) -> Any:
    """For positional arguments, of which those that are arrays are NumPy's."""
    if not _NUMPY.issuperset(map(type, found.hidden)):
        return _run(traces, found, *flatten((args, {})))
    compiled, inputs = found.trace.compiled, found.inputs(given)
    return fill(found.trace.result, compiled.run_arrays(inputs) if compiled else [])


def _run(traces: Traces, found: Call, structure: Any, leaves: list[Any]) -> Any:
    """No framework is tracing the arguments, but one may be tracing what the function captures."""
    given = list(filter(arrays.is_array, leaves))
    if found.hidden and any(map(arrays.is_traced_by_jax, found.hidden)):
        from snell.interop.jax import primitive as in_jax

        return in_jax.call(traces, structure, leaves)
    needs_torch = found.hidden and any(map(arrays.is_traced_by_torch, found.hidden))
    if needs_torch and (not given or any(map(arrays.is_torch, given))):
        from snell.interop.torch import custom_op as in_torch

        return in_torch.run(found, given)
    compiled, inputs = found.trace.compiled, found.inputs(given)
    return fill(found.trace.result, compiled.run(inputs) if compiled else [])


def _find(traces: Traces, structure: Any, leaves: list[Any]) -> tuple[TracedFunction | None, Call]:
    forms = [Form(*arrays.form(x, "an argument")) if arrays.is_array(x) else x for x in leaves]
    first = next(filter(arrays.is_array, leaves), None)
    caller = TORCH if arrays.is_torch(first) else JAX if arrays.is_jax(first) else NUMPY
    return traces.find(structure, forms, caller)
