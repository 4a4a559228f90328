"""A server holds only saved programs, so an ONNX model is saved as one first."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from snell import ArgumentError, interchange
from snell.driver.saving import Saved
from snell.llm.loading import is_saved
from snell.llm.sources.exported import is_language_model
from snell.quantisation import quantise_products, require_known
from snell.serve.options import MIB

LIVE_VALUES = 4  # of the largest size, that a graph's memory is reckoned to hold at once


def holds_graphs(path: Path) -> bool:
    """And not a language model."""
    if interchange.is_onnx(path):
        return True
    return path.is_file() and is_saved(path) and not is_language_model(Saved(path))


@contextlib.contextmanager
def saved(path: Path, dims: Mapping[str, tuple[int, int]], quant: str, mib: int) -> Iterator[Path]:
    """A dim that isn't given gets a maximum with which a call should fit in so much memory."""
    if not interchange.is_onnx(path):
        if dims or quant != "auto":
            raise ArgumentError(f"--dim and --quant are for a .onnx file, which {path} isn't")
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="snell-", ignore_cleanup_errors=True) as folder:
        target = Path(folder, "model.snell")
        _convert(path, target, dims, None if quant == "auto" else quant, mib * MIB // LIVE_VALUES)
        yield target


def _convert(
    path: Path, target: Path, dims: Mapping[str, tuple[int, int]], quant: str | None, largest: int
) -> None:
    from snell.onnx.conversion import graph_of

    require_known(quant)
    graph = graph_of(path, dims, largest)
    if quant:
        quantise_products(graph, quant)
    graph.compile(device="reference").save(target)
