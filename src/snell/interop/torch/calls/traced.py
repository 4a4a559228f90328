"""Traces one call of PyTorch's to ATen operators, on tensors with no data, and translates those."""

# mypy: allow-untyped-calls

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from snell.errors import ShapeError, SnellError, UnsupportedError
from snell.interop.torch import preconditions, symbols, tables, tracing
from snell.interop.torch.calls.dims import Dims
from snell.interop.torch.translate import Translator, is_assertion, is_check, root
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr
from snell.runtime import arrays
from snell.tensor.base import fail, is_symbol
from snell.tensor.complex.parts import PART, is_complex
from snell.tensor.complex_numbers import as_tensor
from snell.tensor.ops.arithmetic import RECORDING
from snell.tensor.surface import aliases, boundary
from snell.tensor.tensor import Tensor

aten = torch.ops.aten
MOST_TRACES = 1024
_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class _Operand(NamedTuple):
    """Stands for a tensor among the arguments. One that is given twice has one place."""

    place: int
    shape: tuple[Any, ...]
    dtype: torch.dtype


class _Trace(NamedTuple):
    graph: fx.Graph  # whose outputs are the tensors among the results
    results: list[Any]  # with `_NEW` for each of those, and the `_Operand` for an argument itself
    structure: Any
    dims: Dims


_NEW = object()


def call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType) -> Any:
    options = dict(kwargs)
    out = options.pop("out", None)
    leaves, structure = pytree.tree_flatten((tuple(args), options))
    given: list[Any] = []
    described = tuple(_described(leaf, given) for leaf in leaves)
    tensors = [x if is_symbol(x) else aliases.given(as_tensor(x)) for x in given]
    trace = _trace(func, structure, described)
    results = _translated(trace, tensors, func.__name__, frame)
    result = pytree.tree_unflatten(results, trace.structure)
    return result if out is None else boundary.assign(out, result)


def _described(leaf: Any, given: list[Any]) -> Any:
    """What a trace depends on. A tensor joins `given`."""
    if is_symbol(leaf) or (arrays.is_array(leaf) and not isinstance(leaf, float)):
        place = next((n for n, x in enumerate(given) if x is leaf), len(given))
        given[place : place + 1] = [leaf]
        tensor = as_tensor(leaf)
        return _Operand(place, tensor.shape, _torch_dtype(tensor.dtype))
    if isinstance(leaf, float):
        return float(leaf)
    return _torch_dtype(leaf) if isinstance(leaf, DType) else leaf


def _torch_dtype(dtype: Any) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.numpy.name if type(dtype) is DType else str(dtype))
    return found


# Tracing


def _trace(func: Any, structure: Any, described: tuple[Any, ...]) -> _Trace:
    try:
        return _remembered(func, structure, _Arguments(described))
    except SnellError:
        raise
    except _NEEDS_DATA:
        _refuse_data(func.__name__)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        fail(f"PyTorch's {func.__name__} refuses these arguments: {error}", ShapeError)


def _refuse_data(name: str) -> NoReturn:
    fail(
        f"{name} would take a shape or a Python number from a tensor's data, which a graph can't:"
        " keep the shape fixed, with snell.where, masked_fill, sort or topk",
        UnsupportedError,
    )


class _Arguments:
    """Equal only to those that give the same trace, so 1, 1.0 and True differ, as the zeros do."""

    def __init__(self, leaves: tuple[Any, ...]) -> None:
        self.leaves = leaves
        # A dim equals any other of its name, whatever their ranges are.
        sizes = (n for x in leaves for n in (x.shape if type(x) is _Operand else [x]))
        is_plain = all(isinstance(x, _COMPARABLE) for x in sizes)
        self._key = repr(leaves) if is_plain else object()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arguments) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


_COMPARABLE = int, float, complex, str, type(None), torch.dtype, torch.device, torch.memory_format


class _Refusing(TorchDispatchMode):
    """While it is on, an operator refuses the values that it does in eager."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._linalg_check_errors.default:
            return preconditions.factorisation_succeeded(*args)
        if isinstance(op, torch._ops.OpOverload):
            preconditions.require(op.overloadpacket.__name__, args, kwargs or {})
        return op(*args, **kwargs or {})


@functools.lru_cache(maxsize=MOST_TRACES)
def _remembered(func: Any, structure: Any, arguments: _Arguments) -> _Trace:
    operands = {x.place: x for x in arguments.leaves if type(x) is _Operand}
    sizes = [n for x in arguments.leaves for n in (x.shape if type(x) is _Operand else [x])]
    dims = Dims([x for x in sizes if isinstance(x, Expr)])
    found: list[Any] = []

    def run(*fakes: Any) -> list[Any]:
        leaves = [fakes[x.place] if type(x) is _Operand else dims[x] for x in arguments.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        results, result_structure = pytree.tree_flatten(_as_in_eager(func)(*args, **kwargs))
        own = {id(fake): operands[place] for place, fake in enumerate(fakes)}
        marks = [own.get(id(x), _NEW) if isinstance(x, torch.Tensor) else x for x in results]
        found[:] = marks, result_structure
        return [x for x, mark in zip(results, marks, strict=True) if mark is _NEW]

    def refusing(*fakes: Any) -> Any:
        with _Refusing():
            return torch.func.functionalize(run)(*fakes)

    with _apart():
        with fake_tensor.FakeTensorMode(shape_env=dims.environment, allow_non_fake_inputs=True):
            fakes = [
                torch.empty([dims[n] for n in x.shape], dtype=x.dtype) for x in operands.values()
            ]
        with enable_python_dispatcher():
            module = _in_operators(refusing, fakes)
            # An operator that is made of others may hide its writes from the first pass.
            if any(map(_is_write, module.graph.nodes)):
                module = _in_operators(torch.func.functionalize(module), fakes)
    module.graph.eliminate_dead_code()
    return _Trace(module.graph, *found, dims)  # type: ignore[call-arg]


def _in_operators(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    return make_fx(function, tables.decompositions(), tracing_mode="fake")(*fakes)


def _is_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _as_in_eager(func: Any) -> Callable[..., Any]:
    name = func.__name__
    if name not in tracing.REPLACEMENTS:
        return func  # type: ignore[no-any-return]
    return lambda *args, **kwargs: tracing.REPLACEMENTS[name](name, func, args, kwargs)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """From whatever the caller is doing in PyTorch."""
    with (
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


# Translating


def _translated(trace: _Trace, tensors: list[Any], name: str, frame: FrameType) -> list[Any]:
    places = dict(zip(trace.graph.find_nodes(op="placeholder"), tensors, strict=True))
    graph = next((x.graph for x in tensors if x.graph is not None), None)
    trace.dims.assume(graph, name)
    checks: list[tuple[Tensor, str]] = []

    def outside(node: fx.Node) -> Any:
        if node in places:
            return boundary.frozen(places[node])
        return as_tensor(
            arrays.to_numpy(getattr(trace.graph.owning_module, str(node.target)), name)
        )

    seed = functools.cache(functools.partial(_seed, name))
    translator = Translator(trace.dims.sizes, outside, seed, lambda *check: checks.append(check))
    line = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}'
    writes = {}
    for node in (x for x in trace.graph.nodes if x.op == "call_function"):
        node.meta["stack_trace"] = line
        if node.target is aten.copy_.default and node.args[0] in places:
            writes[node.args[0]] = translator[node.args[1]]
        elif node.target is aten._local_scalar_dense.default or _has_unknown_size(node, trace.dims):
            _refuse_data(name)
        elif is_assertion(node) or not (is_check(node) or symbols.is_number(node.meta.get("val"))):
            translator.add(node)
            _mend_gradient(node, translator)

    def handed_out(node: fx.Node) -> Any:
        value = translator[node]
        if not isinstance(value, Tensor):
            return value
        if is_complex(places.get(root(node))):
            return boundary.new_tensor(value)._lock(PART)
        if root(node) in places:
            return aliases.view(places[root(node)], boundary.new_tensor(value), name, False)
        for condition, message in checks if graph is None else ():
            value = value._requiring(condition, message)
        return boundary.new_tensor(value.clone() if _is_old(value, tensors) else value)

    for condition, message in checks if graph is not None else ():
        graph.require(condition, message)  # type: ignore[union-attr]
    outputs: Any = trace.graph.output_node().args[0]
    made = iter(list(map(handed_out, outputs)))
    for node, value in writes.items():
        boundary.overwrite(places[node], value)
    return [
        next(made) if x is _NEW else tensors[x.place] if type(x) is _Operand else x
        for x in trace.results
    ]


def _has_unknown_size(node: fx.Node, dims: Dims) -> bool:
    return bool(symbols.free(node.meta.get("val")).keys() - dims.sizes.keys())


def _is_old(value: Tensor, tensors: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.serial == value.serial for x in tensors)


def _mend_gradient(node: fx.Node, translator: Translator) -> None:
    """The tables give values alone, since under the back end PyTorch makes the gradients."""
    if node.target is aten.detach.default:
        translator.values[node] = translator[node].detach()
    elif node.target is aten.embedding.default:
        index, options = node.all_input_nodes[1], node.args[2:]
        padding: Any = options[0] if options else -1
        if any(options[1:2]):
            fail("snell has no embedding with scale_grad_by_freq", UnsupportedError)
        if padding >= 0:
            rows, is_padding = translator[node], translator[index].eq(padding).unsqueeze(-1)
            translator.values[node] = rows.detach().where(is_padding, rows)


def _seed(name: str) -> Tensor:
    recording = RECORDING.get()
    seed: Tensor | None = recording.seed() if recording else None
    if seed is None:
        fail(
            f"{name} draws random numbers, which in a Graph or under vmap would never change:"
            " give seed= to snell.rand, randn or dropout",
            UnsupportedError,
        )
    return seed
