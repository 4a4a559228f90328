"""ONNX Runtime's `InferenceSession`, which compiles each stage when a call first needs it."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from snell.driver import building, settings
from snell.driver.program import Program
from snell.errors import ArgumentError, CheckError
from snell.ir.dtypes import Array
from snell.ir.symbolic import Expr, Var, as_expr
from snell.onnx import elements, feeds, stages, tables, values
from snell.onnx.conversion import dim_name
from snell.onnx.elements import Narrow
from snell.onnx.feeds import Feed
from snell.onnx.files import reading
from snell.onnx.files.model import Port
from snell.onnx.options import CPU, CUDA, ModelMetadata, NodeArg, RunOptions, SessionOptions
from snell.onnx.sizes.dims import Dims
from snell.onnx.stages import Held, Stage, Start
from snell.onnx.values import Value
from snell.quantisation import quantise_products, require_known
from snell.runtime import cancellation, forks

MOST_VARIANTS = 16  # of one stage. The least recently used makes way
STEADY_VALUES = 2  # that an input is specialised on, before its sizes become dims


class _Variant:
    """A stage that is ready to run, and the variants of the stage after it."""

    def __init__(self, stage: Stage, scope: dict[str, Value], program: Program | None) -> None:
        self.stage, self.scope, self.program = stage, scope, program
        signature = program._signatures["main"] if program else None
        self.inputs = list(signature.inputs) if signature else []
        self.dims = list(signature.dims.values()) if signature else []
        self.next: list[_Variant] = []

    def run(self, arrays: Mapping[str, Array], sizes: Mapping[Var, int]) -> dict[str, Array]:
        given: dict[str, Any] = {name: arrays[name] for name in self.inputs}
        given |= {dim.name: sizes[dim] for dim in self.dims}
        return self.program._run("main", (), given) if self.program else {}


class InferenceSession:
    """As ONNX Runtime's. The keywords are those of `snell.from_onnx` and `Graph.compile`."""

    def __init__(
        self,
        path_or_bytes: reading.Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        device: str | None = None,
        budget: float | None = None,
        threads: int | None = None,
        quant: str | None = None,
    ) -> None:
        require_known(quant)
        self._options = sess_options or SessionOptions()
        self._quant, threads = quant, threads or self._options.intra_op_num_threads or None
        self._settings = settings.resolve(device, budget, threads)
        _note_providers(providers, self.get_providers())
        self._model = reading.read(path_or_bytes)
        tables.require_known(self._model)
        for port in (*self._model.inputs, *self._model.outputs):
            if port.element:
                elements.dtype(port.element)  # which raises if snell lacks it
        self._first: dict[tuple[Any, ...], list[_Variant]] = {}  # by the form of the inputs
        self._programs = weakref.WeakValueDictionary[str, Program]()
        self._specialised = Counter[str]()
        self._lock = forks.renewed(threading.Lock())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or else all of them."""
        model = self._model
        inner = {x.name: own for x, own in zip(model.outputs, model.body.outputs, strict=True)}
        if isinstance(output_names, str):
            raise ArgumentError(f"the outputs are a list of names, such as [{output_names!r}]")
        for name in (x for x in output_names or () if x not in inner):
            raise ArgumentError(f"there is no output {name!r}; the outputs are {list(inner)}")
        feed = feeds.checked(model, input_feed)
        try:
            with cancellation.when(lambda: bool(run_options and run_options.terminate)):
                scope, arrays = self._run(feed)
        except cancellation.CancelledError:
            raise CheckError("the call was ended, since `terminate` is set") from None
        names = output_names or [x.name for x in model.outputs]
        taken = set(feed.arrays)
        return [_result(scope[inner[name]], arrays, taken) for name in names]

    def _run(self, feed: Feed) -> tuple[dict[str, Value], dict[str, Array]]:
        arrays, sizes = dict(feed.arrays), dict[Var, int]()
        variants, before = self._first.setdefault(feed.form, []), None
        while before is None or before.stage.translation.waiting:
            cancellation.check()
            with self._lock:
                found = _matching(variants, arrays, sizes)
                if found is None:
                    start = _after(before, sizes) if before else self._start(feed)
                    variants[:] = [self._variant(start, arrays), *variants[: MOST_VARIANTS - 1]]
                    found = _matching(variants, arrays, sizes)
            assert found, "a stage accepts the arrays that it was made for"
            before, sizes = found
            arrays |= before.run(arrays, sizes)
            variants = before.next
        return before.scope, arrays

    def _start(self, feed: Feed) -> Start:
        model = self._model
        ports = {x.name: x for x in (*model.inputs, *model.defaults)}

        def scope(dims: Dims) -> dict[str, Value]:
            examples: dict[str, int] = {}

            def held(port: Port, name: str) -> Value:
                shape = feed.arrays[name].shape
                sizes = (
                    self._size(port, name, shape, n, dims, examples) for n in range(len(shape))
                )
                is_steady = self._specialised[name] < STEADY_VALUES
                found = Held(name, tuple(sizes), elements.dtype(port.element), None, is_steady)
                return elements.typed(found, port.element)  # type: ignore[arg-type]

            return {
                given: values.mapped(lambda name, port=ports[given]: held(port, name), names)  # type: ignore[misc]
                for given, names in feed.names.items()
            }

        operations = [x for x in model.body.operations if x.key not in feed.names]
        return Start(operations, model.body.outputs, scope)

    def _size(
        self,
        port: Port,
        array: str,
        shape: tuple[int, ...],
        axis: int,
        dims: Dims,
        examples: dict[str, int],
    ) -> Expr:
        """Zero and one are constants, since they broadcast and vanish as no other size does.
        A call may give two sizes to dims of one name, as it may in ONNX Runtime."""
        example, is_declared = shape[axis], port.shape is not None and array == port.name
        if example <= 1 or (is_declared and isinstance((port.shape or ())[axis], int)):
            return as_expr(example)
        name = dim_name(self._model, port, axis) if is_declared else f"{array}_{axis}"
        while examples.setdefault(name, example) != example:
            name += "'"
        return dims.new(name, 2, stages.usual_maximum(example), example, example)

    def _variant(self, start: Start, arrays: Mapping[str, Array]) -> _Variant:
        stage = stages.translate(start, arrays)
        self._specialised.update(stage.constants.keys())
        scope, graph = stage.close(), stage.graph
        if not graph._outputs:
            return _Variant(stage, scope, None)
        if self._quant:
            quantise_products(graph, self._quant)
        functions = {"main": graph._function()}
        # Where only an earlier stage differs, this one is compiled already.
        name = building.fingerprint(functions)
        program = self._programs.get(name) or building.build(functions, self._settings)
        self._programs[name] = program
        return _Variant(stage, scope, program)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._model.defaults))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._model.about)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CUDA, CPU] if self._settings.device.startswith("cuda") else [CPU]

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        _note_providers(providers, self.get_providers())


def _note_providers(asked: Sequence[str | tuple[str, Any]] | None, own: Sequence[str]) -> None:
    names = [x if isinstance(x, str) else x[0] for x in asked or ()]
    if others := [x for x in names if x not in own]:
        message = f"snell has no provider {others[0]}: choose where it runs with `device=`"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _matching(
    variants: list[_Variant], arrays: Mapping[str, Array], sizes: Mapping[Var, int]
) -> tuple[_Variant, dict[Var, int]] | None:
    for place, variant in enumerate(variants):
        if (found := variant.stage.accepts(arrays, sizes)) is not None:
            variants.insert(0, variants.pop(place))
            return variant, found
    return None


def _after(before: _Variant, sizes: Mapping[Var, int]) -> Start:
    start, waiting = before.stage.start, before.stage.translation.waiting
    return Start(waiting, start.wanted, lambda _: before.scope, sizes, number=start.number + 1)


def _result(value: Value, arrays: Mapping[str, Array], taken: set[str]) -> Any:
    """No result shares memory with an input, or with another result."""
    if isinstance(value, list):
        return [_result(x, arrays, taken) for x in value]
    if isinstance(value, Narrow):
        return _result(value.wide, arrays, taken).astype(elements.numpy(value.element))
    if value is None:
        return None
    array = arrays[value.name].copy() if value.name in taken else arrays[value.name]
    taken.add(value.name)
    return array


def _described(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
