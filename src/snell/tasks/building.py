"""From a model's files to its trace, and from that to a program that agrees with transformers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import numpy as np

import snell
from snell import ArgumentError, ModelError, Program, ResourceError, Tensor
from snell.driver import building, settings
from snell.ir.graph import Function
from snell.models import checkpoint
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.models.traced import recalling
from snell.models.traced.replay import replay
from snell.models.traced.trace import Trace
from snell.models.weights import Weights, require_quant
from snell.store.weight_cache import Origin
from snell.tasks.traced import RESULT, STATE, Floats, Traced

TOLERANCE = 1e-3  # of the spread of a result
_EXACT = "auto", "none", "f32"  # the formats that round no weight
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_VOCABULARIES = "vocab.txt", "vocab.json", "merges.txt"
_SENTENCEPIECE = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"
_T = TypeVar("_T", bound=Traced)


class Options(TypedDict, total=False):
    """Those of the commands."""

    quant: str
    device: str | None
    budget: float | None
    threads: int | None


class Compiled(Generic[_T]):
    """`details` is all that `trace` depends on, besides the config, weights and tokenizer."""

    def __init__(
        self,
        files: Files,
        raw: dict[str, Any],
        trace: Callable[[Checkpoint], _T],
        details: object,
        options: Options,
    ) -> None:
        for name in sorted(options.keys() - Options.__annotations__.keys()):
            raise ArgumentError(f"there is no option {name!r}")
        quant = options.get("quant", "auto")
        require_quant(quant)
        chosen = settings.resolve(
            options.get("device"), options.get("budget"), options.get("threads")
        )
        self.name, self.device = files.model, chosen.device
        recalling.recalled(recalling.trace_key(None, "known", raw), lambda: self._is_known(raw))
        beside = _tokenizer_files(files)
        self._stored = stored = checkpoint.read(files)
        everything = replace(stored, files=(*stored.files, *beside))
        self._key = recalling.trace_key(everything, raw, details)

        def traced() -> _T:
            self._is_known(raw)
            return trace(stored)

        self.traced = recalling.recalled(self._key, traced)
        self._inputs = {entry: x.inputs.keys() for entry, x in self.traced.traces.items()}
        self.program = self._compared(quant, chosen)

    def __call__(self, entry: str, **inputs: Any) -> Floats:
        return self._run(self.program, entry, inputs)

    def _run(self, program: Program, entry: str, inputs: Any) -> Floats:
        """An entry point that only writes state gives an empty array."""
        taken = self._inputs[entry]
        outputs = program[entry](**{name: x for name, x in inputs.items() if name in taken})
        return np.asarray(outputs.get(RESULT, ()), np.float32)

    def _is_known(self, raw: dict[str, Any]) -> bool:
        """It comes before the weights are fetched."""
        recalling.require_extra(f"snell traces {self.name} at its first start")
        from snell.models.tracing.loading import config_of

        return config_of(raw) is not None

    def _compared(self, quant: str, chosen: settings.Settings) -> Program:
        """It is compared once, with no rounding that the user asked for."""
        key, origin = (
            recalling.trace_key(None, "agrees", self._key),
            Origin(self._stored.files, quant),
        )
        if quant in _EXACT:
            program = self._built(quant, chosen, origin)
            recalling.recalled(key, lambda: self._agrees(program))
            return program
        try:
            plain = replace(chosen, budget=0)
            recalling.recalled(key, lambda: self._agrees(self._built("none", plain, None)))
        except ResourceError:
            message = f"{self.name} wasn't compared with transformers, for lack of memory"
            warnings.warn(message, stacklevel=2)
        return self._built(quant, chosen, origin)

    def _built(self, quant: str, chosen: settings.Settings, origin: Origin | None) -> Program:
        def functions() -> building.Functions:
            traces = self.traced.traces.items()
            return {entry: _function(x, self._stored, quant) for entry, x in traces}

        return building.build_known(repr((self._key, quant)), functions, chosen, origin)

    def _agrees(self, program: Program) -> bool:
        for call in self.traced.sample:
            result = self._run(program, call.entry, call.inputs)
            if call.expected is None:
                continue
            ours, theirs = result[call.counted], call.expected
            if not np.isfinite(theirs).all():
                raise ModelError(
                    f"the results of {self.name} aren't finite: its weights are damaged"
                )
            size, error = np.abs(theirs).max(), np.abs(ours - theirs).max()
            if not error <= TOLERANCE * max(np.ptp(theirs), size) + 1e-5:
                raise ModelError(
                    f"snell's trace of {self.name} disagrees with transformers: results of up to "
                    f"{size:.3g} differ by {error:.3g}"
                )
        return True


def _tokenizer_files(files: Files) -> Sequence[Path]:
    """Fetches those that transformers reads."""
    names = [*_TOKENIZER_SETTINGS, "chat_template.jinja", "tokenizer.json"]
    if files._optional("tokenizer.json") is None:
        names += *_VOCABULARIES, *_SENTENCEPIECE
    return [path for name in names if (path := files._optional(name))]


def _function(trace: Trace, stored: Checkpoint, quant: str) -> Function:
    """With the trace's own inputs, outputs and dims."""
    graph, states = snell.Graph(), dict[str, Tensor]()
    dims = {x: graph.dim(x.name, min=x.lo, max=x.hi) for x in trace.function.dims}
    inputs = {}
    for name, node in (trace.inputs | dict(trace.function.outputs)).items():
        if name.startswith(STATE):
            zeros = np.broadcast_to(np.float32(0), [size.lo for size in node.shape])
            states[name] = graph.state(name, zeros)
        elif name in trace.inputs:
            shape = [size.substitute(dims) for size in node.shape]
            inputs[name] = graph.input(name, shape, node.dtype)
    for name, value in replay(trace, Weights(graph, stored, quant), inputs | states).items():
        if name in states:
            graph.update(states[name], value)
        else:
            graph.output(name, value)
    return graph._function()
