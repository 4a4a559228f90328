"""A language model that is the trace of one token's step.

The graphs of several tokens follow from that trace. They are mapped over the tokens, as by `vmap`,
and what a recurrent layer carries from one token to the next becomes a `scan`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snell
from snell import ModelError, Tensor
from snell.ir.graph import Node, Op
from snell.ir.symbolic import product
from snell.models.decoder import Cached, Decoder
from snell.models.step import Step
from snell.models.traced.recurrences import Recurrence, recurrences
from snell.models.traced.replay import Replay
from snell.models.traced.shifts import Shift, shift_of
from snell.models.traced.trace import History, Hole, Product, Trace, hole_of
from snell.models.weights import Weights
from snell.tensor.batching import Batching
from snell.tensor.substitution import placeholder

TOKEN, POSITION, LOGITS = "token", "position", "logits"
STATE = "state."  # how the names of a recurrent state's input and its output start


@dataclass(frozen=True)
class Sample:
    """Of transformers' own forward pass."""

    tokens: list[int]
    logits: NDArray[np.float32]  # after each


@dataclass(frozen=True)
class TracedDecoder(Decoder):
    trace: Trace  # its one dim is the positions that a cache has room for
    key: str
    config: Mapping[str, Any]
    cache_spans: range
    longest: int
    vocabulary: int
    sample: Sample

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config

    @property
    def identity(self) -> str:
        return self.key

    @property
    def parameters(self) -> int:
        return self.trace.parameters

    @property
    def positions(self) -> int:
        return self.longest

    @property
    def spans(self) -> range:
        return self.cache_spans

    @property
    def caches(self) -> Sequence[Cached]:
        holes = ((node, hole_of(node)) for node in self.trace.function.nodes)
        histories = ((node, hole) for node, hole in holes if isinstance(hole, History))
        return [Cached(product(x.args[0].shape).hi, hole.window) for x, hole in histories]

    @property
    def states(self) -> dict[Node, Node]:
        """The next value of each."""
        outputs = self.trace.function.outputs
        return {old: outputs[name] for name, old in self.trace.inputs.items() if name in outputs}

    @property
    def state_bytes(self) -> int:
        return sum(math.ceil(x.bits / 8) for x in self.states)

    def require_whole(self, weights: Weights) -> None:
        """transformers has chosen among the checkpoint's."""
        weights.require_adapters_used()

    def logits(self, weights: Weights, step: Step, every: bool) -> Tensor:
        return _Tokens(self, weights, step, every).logits()


class _Tokens(Replay):
    """Its values are those of one token. `batching` gives each for all the tokens."""

    def __init__(self, model: TracedDecoder, weights: Weights, step: Step, every: bool) -> None:
        self.function = function = model.trace.function
        super().__init__(model.trace, weights, dict.fromkeys(function.dims, step.span))
        weights.graph._guards.clear()  # they hold for every span that a call is given
        self.step, self.every = step, every
        self.batching = Batching([], step.tokens.shape[0])
        given = {TOKEN: step.tokens, POSITION: step.positions}
        for name, node in model.trace.inputs.items():
            if name in given:
                own = given[name].to(node.dtype).reshape(-1, *node.shape)
                self.values[node] = self.member(own)
        shifts = (shift_of(function, *pair) for pair in model.states.items())
        self.shifts = {x.old: x for x in shifts if x}
        others = {old: new for old, new in model.states.items() if old not in self.shifts}
        found = recurrences(function, others)
        self.inside = {node for x in found for node in (x.old, *x.body)}
        self.waiting = {node: x for x in found for node in (x.old, *x.results)}
        self.started: set[Recurrence] = set()
        products = (x for x in function.nodes if isinstance(hole_of(x), Product))
        self.head = None if every else next(reversed(list(products)), None)

    def logits(self) -> Tensor:
        for node in (
            x for x in self.function.nodes if x not in self.inside and x not in self.shifts
        ):
            self.value(node)
        for recurrence in dict.fromkeys(self.waiting.values()):
            if recurrence not in self.started:
                self.scan(recurrence)
        checks = (self.batching(self.value(x)) for x in self.function.checks)
        self.weights.graph._checks += [x._node for x in checks]
        own = self.value(self.function.outputs[LOGITS]).flatten()
        if self.every:
            return self.batching(own)
        whole = self.batching.changed(own)
        return own if whole is None else whole[-1]

    def member(self, whole: Tensor) -> Tensor:
        """What stands for one token's part of a tensor."""
        one = placeholder(whole.shape[1:], whole)
        self.batching.add(one, whole)
        return one

    def value(self, node: Node) -> Tensor:
        if node not in self.values and node in self.shifts:
            self.values[node] = self.member(self.windows(self.shifts[node]))
        elif node not in self.values and node in self.waiting:
            self.scan(self.waiting[node])
        return super().value(node)

    def made(self, node: Node, args: list[Tensor]) -> Tensor:
        hole = hole_of(node)
        is_shared = all(self.batching.changed(x) is None for x in args) if hole else True
        if is_shared and not isinstance(hole, History):
            return super().made(node, args)
        wholes = [self.batching(x) for x in args]
        if node is self.head:
            return super().made(node, [x[-1] for x in wholes])
        found = super().made(node, wholes)
        is_one_text = isinstance(hole, History) and not self.step.is_batch
        return found if is_one_text else self.member(found)

    def filled(self, hole: Hole, args: Sequence[Tensor]) -> Tensor:
        if not isinstance(hole, History):
            return super().filled(hole, args)
        new = args[0].squeeze(-2).transpose(0, 1)
        whole = self.step.cached(self.weights.graph, hole.name, new, bool(hole.window))
        return whole.narrow(-2, 0, self.step.span)

    def windows(self, shift: Shift) -> Tensor:
        """The state that each token finds."""
        own = {shift.old: snell.zeros(*shift.old.shape)}
        for node in shift.path:
            args = [own[arg] if arg in own else self.value(arg) for arg in node.args]
            own[node] = self.made(node, args)
        inputs = self.batching(own[shift.path[-1]].select(shift.dim, -1))
        size = shift.old.shape[shift.dim].lo
        recent = self.step.recent(self.weights.graph, shift.old.name, inputs, size)
        return recent[:, :size].movedim(1, shift.dim + 1)

    def scan(self, recurrence: Recurrence) -> None:
        if recurrence in self.started:
            raise ModelError(f"its state {recurrence.old.name} is entangled with another")
        self.started.add(recurrence)
        shared = {node: self.value(node) for node in recurrence.operands}
        wholes = {node: self.batching.changed(x) for node, x in shared.items()}
        varying = {node: x for node, x in wholes.items() if x is not None}

        def advance(state: Tensor, xs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            own = shared | dict(zip(varying, xs, strict=True)) | {recurrence.old: state}
            for node in recurrence.body:
                own[node] = Replay.made(self, node, [own[arg] for arg in node.args])
            return own[recurrence.new], [own[node] for node in recurrence.results]

        old = recurrence.old
        assert old.op is Op.INPUT
        shape = tuple(size.lo for size in old.shape)
        results = self.step.scan(self.weights.graph, old.name, shape, advance, [*varying.values()])
        self.values |= dict(zip(recurrence.results, map(self.member, results), strict=True))
