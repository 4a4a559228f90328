"""Notices when the arguments that share memory with a written one aren't as they were traced.

PyTorch builds their places in that memory into the graph, and doesn't trace again when they change.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from snell.interop.torch import symbols
from snell.interop.torch.translate import RefusalError

_STORAGE = torch._C._storage_address  # type: ignore[attr-defined]


def guarded(
    compiled: Callable[..., Any],
    module: fx.GraphModule,
    examples: Sequence[Any],
    refused: Callable[[RefusalError], None],
) -> Callable[..., Any]:
    nodes = module.graph.find_nodes(op="placeholder")
    written = _written(module, examples)
    if not written:
        return compiled
    known = _overlaps(examples, written)
    places = [n for n, x in enumerate(examples) if _is_plain(x)]

    def call(*arguments: Any) -> Any:
        storages = set(map(_STORAGE, map(arguments.__getitem__, places)))
        if len(storages) == len(places) and not known:  # as is usual, and much quicker to tell
            return compiled(*arguments)
        for n, other, *_ in sorted(_overlaps(arguments, written) ^ known):
            cause = f"how it shares its memory with {nodes[other].name} has changed"
            refused(RefusalError(nodes[n], f"it is written, and {cause}"))
            return module(*arguments)
        return compiled(*arguments)

    return call


def _written(module: fx.GraphModule, examples: Sequence[Any]) -> list[int]:
    """New stand-ins for the arguments go through the graph, and count their writes.

    Dynamo's own can't say: in inference mode, they all seem to have been written.
    """
    known = TracingContext.get().fw_metadata
    if known is not None and not known.mutated_inp_runtime_indices:
        return []
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def stand_in(x: Any) -> Any:
        return mode.from_tensor(x).detach().clone() if torch.is_tensor(x) else symbols.hint(x)

    with mode, enable_python_dispatcher():
        with torch.inference_mode(False):
            copies = [stand_in(x) for x in examples]
        before = {n: x._version for n, x in enumerate(copies) if isinstance(x, torch.Tensor)}
        module(*copies)
    return [n for n, version in before.items() if copies[n]._version != version]


def _overlaps(arguments: Sequence[Any], written: Sequence[int]) -> set[tuple[int, ...]]:
    """Each pair, with where the two lie, and the size of their memory."""
    memory = {n: _STORAGE(x) for n, x in enumerate(arguments) if _is_plain(x)}
    sharers = defaultdict[int, list[int]](list)
    for n, storage in memory.items():
        sharers[storage].append(n)
    return {
        (n, other, *_bytes(a), *_bytes(b), a.untyped_storage().nbytes())
        for n in written
        for other in sharers[memory.get(n, 0)]
        if other != n and _meet(a := arguments[n], b := arguments[other])
    }


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


def _meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, stop), (first, end) = map(_bytes, (a, b))
    return start < end and first < stop


def _bytes(x: torch.Tensor) -> tuple[int, int]:
    reach = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    start = int(x.storage_offset())
    return start * x.itemsize, (start + reach) * x.itemsize
