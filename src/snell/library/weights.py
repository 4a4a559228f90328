"""`NAME.weights`: a header, and then each weight and first value in the layout of its kernels."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from snell.backends.cpu.builder import CpuBuilder
from snell.compiler.kernel.layout import ALIGNMENT, SLACK
from snell.compiler.link.executable import Executable, Named
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Op
from snell.runtime.engine import named

KIND = b"snell weights 1\n"
HEADER_BYTES = 64


class Weights:
    """`host` runs the kernels that make weights from other weights, whatever they are for."""

    def __init__(
        self, executable: Executable, functions: Mapping[str, Function], host: CpuBuilder
    ) -> None:
        data = {name: node.attrs[1] for name, node in named(functions, Op.WEIGHT).items()}
        engine = host.load(replace(executable, entries={}), data, None)
        for name, node in named(functions, Op.STATE).items():
            engine.write(name, np.asarray(node.attrs[1]))
        self._arrays: dict[Named, Array] = {
            key: x for key, x in engine.stored.items() if key not in engine.blank
        }
        self.offsets: dict[Named, int] = {}
        self.nbytes, hashed = HEADER_BYTES, hashlib.sha256()
        for key, array in self._arrays.items():
            self.offsets[key] = self.nbytes
            self.nbytes += -(-len(array) // ALIGNMENT) * ALIGNMENT + SLACK
            hashed.update(ascii((key, executable.buffers[key].key)).encode())
            hashed.update(array.data)
        self.header = (KIND + hashed.hexdigest().encode())[:HEADER_BYTES]

    def write(self, file: BinaryIO) -> None:
        file.write(self.header)
        for key, array in self._arrays.items():
            file.seek(self.offsets[key])
            file.write(array.data)
        file.truncate(self.nbytes)
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # only what is read back in gets huge pages
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
