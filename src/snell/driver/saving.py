"""Saves a program as a `.snell` file, and reads one. docs/format.md specifies the file.

Weights are read back from the device, and so saved as the program computes with them: folded, and
whatever has become of the arrays that they were copied from.
"""

import contextlib
import functools
import json
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snell.backends.registry import REFERENCE
from snell.compiler.graph.fold import fold
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.roles import Role
from snell.errors import ArgumentError, ProgramFileError
from snell.ir import dtypes, verifier
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Data, Function, Node, Op
from snell.ir.symbolic import as_expr, product
from snell.runtime import layouts
from snell.runtime.arrays import Zeros, is_zero
from snell.runtime.engine import named
from snell.runtime.program import LoadedProgram
from snell.store import container, notation, open_files
from snell.store.cache import replacing
from snell.store.container import Entry
from snell.store.validation import expect, fields
from snell.store.weight_cache import Origin
from snell.tuning import encoding
from snell.tuning.encoding import Winners

PROGRAM, ARRAYS, EXTRAS = "program", "arrays/", "extras/"  # how the names of entries start
LARGEST_DESCRIPTION = 128 << 20  # bytes: some millions of nodes
MOST_FOLDED = 1 << 36  # elements of a node that is computed while the program loads


def save(
    program: LoadedProgram,
    functions: Mapping[str, Function],
    winners: Winners,
    path: str | os.PathLike[str],
    extras: Mapping[str, bytes],
) -> None:
    target = as_path(path)
    if program.device != REFERENCE:
        functions = {name: fold(function).function for name, function in functions.items()}
    with _failing(f"{target} can't be saved"):
        entries = _arrays(program, functions)
        entries[PROGRAM] = Entry.of_bytes(_description(functions, winners))
        entries |= {EXTRAS + name: Entry.of_bytes(data) for name, data in extras.items()}
        _parsed(entries, container.FORMAT)  # better to refuse now than where it is loaded
        if target.exists() and not target.is_file():
            raise ValueError("it isn't a regular file")
        with replacing(Path(os.path.realpath(target))) as partial, partial.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            container.write(file, entries)


class Saved:
    """A file that has been checked. It stays open, so replacing it changes nothing here."""

    def __init__(self, source: Path) -> None:
        with _failing(f"{source} can't be loaded"), contextlib.ExitStack() as on_failure:
            if source.exists() and not source.is_file():
                raise ValueError("it isn't a regular file")
            file = open_files.open_shared(source)
            self.close = weakref.finalize(self, file.close)
            on_failure.callback(self.close)
            entries, version = container.read(file, source)
            # `reset` needs the first values long after the file is closed.
            self.functions, self.winners = _parsed(entries, version, keep=np.array)
            self.checksum = container.stated_checksum(file).hex()
            self.origin = Origin((source.resolve(),), checksum=self.checksum)
            on_failure.pop_all()
        own = (x for x in entries.items() if x[0].startswith(EXTRAS))
        self.extras = {name.removeprefix(EXTRAS): entry for name, entry in own}


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise ArgumentError(f"a path is a string or a Path, not {type(path).__name__}") from None


@contextlib.contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProgramFileError(f"{what}: {error.strerror or error}") from None
    except RecursionError:
        raise ProgramFileError(f"{what}: it is nested too deeply") from None
    except ValueError as error:
        raise ProgramFileError(f"{what}: {error}") from None


def _description(functions: Mapping[str, Function], winners: Winners) -> bytes:
    graphs = [[name, notation.to_json(verifier.unguarded(x))] for name, x in functions.items()]
    whole = {"graphs": graphs, "winners": encoding.winners_to_json(winners)}
    return json.dumps(whole, separators=(",", ":"), sort_keys=True).encode()


def _arrays(program: LoadedProgram, functions: Mapping[str, Function]) -> dict[str, Entry]:
    def weight(name: str) -> Array:
        with program._lock:
            return program._engine.weight(name)

    entries = {
        ARRAYS + name: _entry(node, functools.partial(weight, name))
        for name, node in named(functions, Op.WEIGHT).items()
    }
    for name, node in program._states.items():
        first = node.attrs[1]
        if not is_zero(np.asarray(first)):
            entries[ARRAYS + name] = _entry(node, functools.partial(np.asarray, first))
    return entries


def _entry(node: Node, read: Callable[[], Array]) -> Entry:
    shape = tuple(size.lo for size in node.shape)
    if not node.dtype.is_field:
        return Entry(node.dtype, shape, read)
    flat = _flat(shape, node.dtype)
    nbytes = flat.nbytes.lo if all(shape) else 0

    def packed() -> Array:
        data = np.empty(nbytes, np.uint8)
        layouts.pack(flat.layout, np.ravel(read()), data)
        return data

    return Entry(dtypes.u8, (nbytes,), packed)


def _flat(shape: tuple[int, ...], dtype: DType) -> Buffer:
    """How the file holds fields that are smaller than a byte."""
    layout = Layout.ordered([0]).packing(dtype.bits)
    return Buffer("", (as_expr(math.prod(shape)),), dtype, Role.WEIGHT, layout)


@dataclass(frozen=True)
class _LazyArray:
    """The value of a weight or a state, which is read from its entry on demand."""

    read: Callable[[], Array]
    shape: tuple[int, ...]
    element: DType

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.numpy

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        array, count = self.read(), math.prod(self.shape)
        if self.element.is_field and count:
            layout = _flat(self.shape, self.element).layout
            return layouts.unpack(layout, array, [count], self.element).reshape(self.shape)
        if self.dtype == np.bool_:  # kernels take its byte to be 0 or 1
            return np.asarray(array.view(np.uint8) != 0)
        array = array.view(self.dtype).reshape(self.shape)
        return array.copy() if copy else array


def _parsed(
    entries: Mapping[str, Entry], version: int, keep: Callable[[Data], Data] = lambda first: first
) -> tuple[dict[str, Function], Winners]:
    """All that the entries say, checked. `keep` is applied to each state's first value."""
    unused = {name for name in entries if name != PROGRAM and not name.startswith(EXTRAS)}
    first_value = functools.cache(keep)  # entry points share a state

    def data(node: Node) -> Data:
        shape = tuple(size.lo for size in node.shape)
        entry = entries.get(ARRAYS + node.name)
        unused.discard(ARRAYS + node.name)
        if entry is None:
            expect(node.op is Op.STATE, "an array for each weight", node.name)
            return Zeros(shape, node.dtype.numpy)
        expected = _entry(node, entry.read)
        wanted, found = (expected.dtype, expected.shape), (entry.dtype, entry.shape)
        expect(found == wanted, f"the array {node.name!r:.80} to be {wanted}", found)
        value = _LazyArray(entry.read, shape, node.dtype)
        return first_value(value) if node.op is Op.STATE else value

    graphs, winners = fields(_json(entries), "graphs", "winners")
    functions = {}
    for name, graph in notation.rows(graphs, 2, "an entry point"):
        expect(notation.text(name) not in functions, "entry points with names of their own", name)
        try:
            functions[name] = verifier.guarded(notation.from_json(graph, data))
        except ValueError as error:
            raise ValueError(f"in entry point {name!r:.80}, {error}") from None
    expect(functions, "an entry point", graphs)
    expect(not unused, "only the entries that the program uses", sorted(unused))
    _require_agreement(functions)
    return functions, encoding.winners_from_json(winners, version)


def _json(entries: Mapping[str, Entry]) -> Any:
    expect(PROGRAM in entries, f"an entry named {PROGRAM}", list(entries))
    if entries[PROGRAM].nbytes > LARGEST_DESCRIPTION:
        raise ValueError(f"its graphs take over {LARGEST_DESCRIPTION >> 20} MiB")
    try:
        return json.loads(entries[PROGRAM].read().tobytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"its graphs aren't JSON ({error})") from None


def _require_agreement(functions: Mapping[str, Function]) -> None:
    """A name has one buffer in all entry points, and folding names weights too."""
    folded = [fold(function) for function in functions.values()]
    forms: dict[str, object] = {}
    for function in (*functions.values(), *(rest for rest, _ in folded)):
        for node in (x for x in function.nodes if x.op in (Op.WEIGHT, Op.STATE)):
            form = node.op, node.shape, node.dtype
            same = forms.setdefault(node.name, form) == form
            expect(same, "one kind, shape and dtype for each weight or state", node.name)
    for node in (x for _, folds in folded for one in folds for x in one.function.nodes):
        if product(node.shape).hi > MOST_FOLDED:
            raise ValueError(f"{verifier.described(node)} is too large to compute while loading")
