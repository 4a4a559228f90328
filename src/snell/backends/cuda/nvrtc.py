"""Compiles CUDA text to a cubin with NVRTC. It needs no driver, and no toolkit."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from snell.backends.cuda import bindings
from snell.backends.cuda.printer import SOURCES
from snell.errors import CompilerError, DeviceError

# Each product and each sum rounds, unless a schedule asks for the fused instruction.
OPTIONS = "--std=c++17", "--fmad=false", "--disable-warnings"
# The log says what spills. Beside a driver NVRTC has a cache of its own, whose hits have no log.
OPTIONS_FOR_LOG = "--ptxas-options=-v", "--no-cache"


@dataclass(frozen=True)
class Compiled:
    image: bytes
    log: str = ""

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill (?:stores|loads)", self.log)))


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(bindings.module("nvrtc"), f"nvrtc{name}")(*arguments)
    except RuntimeError as error:  # the bindings look for the library at the first call
        raise DeviceError(
            f"NVRTC can't be loaded ({str(error).splitlines()[0]}); {bindings.INSTALL}"
        ) from None
    if status:
        raise CompilerError(f"nvrtc{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("Version")
    return major, minor


def capabilities() -> list[int]:
    return list(_call("GetSupportedArchs"))


def compile_kernel(source: str, architecture: str) -> Compiled:
    headers = sorted(SOURCES.glob("*.cuh"))
    texts, names = [x.read_bytes() for x in headers], [x.name.encode() for x in headers]
    program = _call("CreateProgram", source.encode(), b"kernel.cu", len(headers), texts, names)

    def fetch(what: str) -> bytes:
        data = bytearray(_call(f"Get{what}Size", program))
        _call(f"Get{what}", program, data)
        return bytes(data)

    try:
        target = f"--gpu-architecture={architecture}"
        options = [x.encode() for x in (*OPTIONS, *OPTIONS_FOR_LOG, target)]
        try:
            _call("CompileProgram", program, len(options), options)
        except CompilerError:
            log = fetch("ProgramLog").decode(errors="replace")
            raise CompilerError(
                f"generated CUDA didn't compile for {architecture}:\n{log[:2000]}"
            ) from None
        return Compiled(fetch("CUBIN"), fetch("ProgramLog").decode(errors="replace"))
    finally:
        _call("DestroyProgram", program)
