"""The Python side of `handler.c`: makes a compiled function callable by XLA, under its name."""

# mypy: allow-untyped-calls

import ctypes
import math
import threading
from ctypes import addressof, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any, cast

import jax
import jaxlib.version

from snell.backends.cpu.blames import blames
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.calls import BoundCall
from snell.backends.cpu.engine import CpuEngine
from snell.backends.cpu.pool import Pool
from snell.compiler.link.executable import Named
from snell.driver.function import CompiledFunction
from snell.ir.dtypes import Array
from snell.ir.graph import Node, Op
from snell.runtime import forks, memory

TARGET = "snell_block"
UNUSED = -1  # the slot of a buffer that no kernel touches


class _Port(ctypes.Structure):
    _fields_ = (("slot", c_int64), ("nbytes", c_int64), ("copy", c_void_p))


class _Blame(ctypes.Structure):
    _fields_ = (*((x, c_int64) for x in ("fault", "launch", "size", "check")), ("lines", c_char_p))


class _Callee(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *((x, c_void_p) for x in ("pool", "job", "print", "ports", "blames")),
        *((x, c_int64) for x in ("port_count", "blame_count")),
        *((x, c_void_p) for x in ("turn", "next")),
    )


class _Callable:
    """A function as the handler sees it. It owns everything that `native` points to."""

    def __init__(self, compiled: CompiledFunction) -> None:
        self.engine = engine = cast(CpuEngine, compiled.program._engine)
        entry = engine.executable.entries["main"]
        (assembly,) = entry.assemblies
        self.call = call = BoundCall(engine.runtime, entry, assembly, engine.code, engine.stored)
        launches = call.assembly.calls
        self.memory: list[Array] = []
        call.native.scratch = self._reserve(call.scratch_bytes * engine.threads)
        call.place(self._reserve(call.size(())))

        slots = {named: slot for slot, named in self.call.passed}
        inputs = [
            _Port(slots.get(Named(Op.INPUT, node.name), UNUSED), _nbytes(node))
            for node in compiled.function.sources(Op.INPUT)
        ]
        outputs = [
            _Port(slots.get(Named(None, name), UNUSED), _nbytes(node))
            for name, node in compiled.function.outputs.items()
        ]
        # A kernel that reads an output back may read into its slack, and XLA's buffers have none.
        for port in (port for port in outputs if port.slot in call.assembly.slots_read):
            port.copy = self._reserve(port.nbytes)
        self.ports = (_Port * (len(inputs) + len(outputs)))(*inputs, *outputs)
        rows = [
            _Blame(x.fault, x.launch, x.size.lo, x.check, x.lines.encode(errors="replace"))
            for x in blames(launches)
        ]
        self.blames = (_Blame * len(rows))(*rows)
        self.native = _Callee(
            compiled.name.encode(),
            Pool.shared(engine.pool, engine.threads).address,
            addressof(call.native),
            ctypes.cast(ctypes.pythonapi.PyOS_snprintf, c_void_p),
            *(addressof(self.ports), addressof(self.blames)),
            *(len(self.ports), len(self.blames)),
        )

    def _reserve(self, nbytes: int) -> int:
        self.memory.append(memory.reserve(nbytes))
        return memory.address(self.memory[-1])


def _nbytes(node: Node) -> int:
    return math.prod(size.lo for size in node.shape) * node.dtype.itemsize


class _Handler:
    """XLA has one table of handlers for the process, and so this is made once."""

    def __init__(self) -> None:
        self._library: Any = None
        self._callables: dict[str, _Callable] = {}
        self._lock = forks.renewed(threading.Lock())
        # XLA doesn't say when an executable's last call has ended, and one may still be running
        # while the interpreter shuts down. So nothing here is ever freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def enrol(self, compiled: CompiledFunction) -> None:
        """Compile a function, unless one of its name is known, and let XLA call it from now on."""
        with self._lock:
            if compiled.name not in self._callables:
                ready = _Callable(compiled)
                builder = cast(CpuBuilder, compiled.program._builder)
                self._library = self._library or _register(builder)
                self._callables[compiled.name] = ready
                self._library.enrol(ctypes.byref(ready.native))


def _register(builder: CpuBuilder) -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c").read_text(encoding="utf-8")
    versioned = f"// For jaxlib {jaxlib.version.__version__}\n{source}"  # the text is its cache key
    library = builder.handwritten(versioned, ["-I", jax.ffi.include_dir()]).load()
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.handle), platform="cpu")
    return library


enrol = _Handler().enrol
