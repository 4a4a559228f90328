"""Files of graphs. The package onnx is imported only when one of its own is met."""

import os
from collections.abc import Mapping

from snell.driver import loading
from snell.driver.program import Program
from snell.driver.saving import as_path
from snell.quantisation import quantise_products, require_known
from snell.tensor.graph import Graph


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """Such a file starts with nothing by which to tell it."""
    return as_path(path).suffix.lower() == ".onnx"


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
) -> Program:
    """The program that `Program.save` wrote, or that of a `.onnx` file.

    The options are those of `Graph.compile`. A budget is spent only on what the file has no winner
    for, on this hardware.
    """
    if is_onnx(path):
        return from_onnx(path).compile(device=device, budget=budget, threads=threads)
    return loading.load(path, device=device, budget=budget, threads=threads)


def from_onnx(
    path: str | os.PathLike[str] | bytes,
    *,
    dims: Mapping[str, int | tuple[int, int]] = {},
    quant: str | None = None,
) -> Graph:
    """An ONNX model as a graph, from its file or its bytes.

    `dims` fixes named dims, or gives them a range as (min, max). With a `quant` of "int8" or
    "bf16", products with weights are taken in that type.
    """
    from snell.onnx.conversion import graph_of

    require_known(quant)
    graph = graph_of(path, dims)
    if quant:
        quantise_products(graph, quant)
    return graph


def to_onnx(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write a graph as an ONNX file: by default in the oldest opset, from 13, that can hold it."""
    from snell.onnx.export.saving import save

    save(graph, path, opset)
