"""Compiles C to a shared library with the `ziglang` wheel's clang. No system compiler is used."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata, util
from pathlib import Path

from snell.backends.cpu.targets import Target
from snell.errors import CompilerError, DeviceError

SOURCES = Path(__file__).with_name("c")
COMMON_FLAGS = (
    *("-O2", "-g0", "-w", "-fPIC", "-fno-stack-protector", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing"),
)
FLAGS = (
    *COMMON_FLAGS,
    *("-nostdlib", "-ffreestanding", "-fno-builtin"),  # or zig first builds a C library, for 5 s
    *("-ffp-contract=off", "-fno-math-errno"),
    # Loops are as the schedule has them. Left on, these passes only cost time.
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"),
    # Looking for dead stores and for idioms takes long over a large tile, and finds nothing.
    *("-mllvm", "-dse-memoryssa-scanlimit=0", "-mllvm", "-dse-optimize-memoryssa=0"),
    *("-mllvm", "-disable-loop-idiom-all"),
    *("-fomit-frame-pointer", "-flax-vector-conversions=none"),
)
# An input may start at any byte, as the weights in some safetensors files do when they are mapped.
KERNEL_FLAGS = ("-fmax-type-align=1",)
# A library uses nothing of the system's, so it asks for the first macOS that runs on both of
# Apple's architectures. With no version, zig would ask for a recent one.
_TRIPLES = {"linux": "linux-none", "macos": "macos.11.0", "windows": "windows-gnu"}


def version() -> str:
    return metadata.version("ziglang")


def zig() -> Path:
    spec = util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise DeviceError("snell compiles for the CPU with ziglang: pip install ziglang")
    return Path(spec.origin).with_name("zig.exe" if os.name == "nt" else "zig")


def bare_triple(architecture: str, system: str) -> str:
    """For code that needs no C library."""
    return f"{architecture}-{_TRIPLES.get(system, system)}"


def compile_library(
    source: str, target: Target, flags: Sequence[str] = (), closed: bool = True
) -> bytes:
    """A `closed` library needs nothing from the process that loads it."""
    triple = bare_triple(target.architecture, target.system)
    strict = ["-Wl,-z,defs"] * (closed and target.system == "linux")
    command = ["cc", "-target", triple, f"-mcpu={target.isa.cpu}", *FLAGS, *flags, *strict]
    command += ["-I", str(SOURCES), "-shared", "kernel.c", "-o", "kernel.bin"]
    return run_zig(command, {"kernel.c": source}, ["kernel.bin"])[0]


def run_zig(
    arguments: Sequence[str], files: Mapping[str, str | bytes], outputs: Sequence[str]
) -> list[bytes]:
    """In a folder of its own, which has these files. Gives those that it writes there."""
    with tempfile.TemporaryDirectory(prefix="snell-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data.encode() if isinstance(data, str) else data)
        done = subprocess.run(
            [str(zig()), *arguments],
            cwd=folder,
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode:
            command = " ".join(arguments[:3])
            raise CompilerError(f"generated C didn't compile, by {command}:\n{done.stderr[:2000]}")
        return [Path(folder, name).read_bytes() for name in outputs]
