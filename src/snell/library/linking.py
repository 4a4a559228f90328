"""Compiles a library's sources, and links them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from snell.backends.cpu import toolchain
from snell.ir.digest import digest
from snell.library.platforms import Platform
from snell.runtime import limits
from snell.store.cache import Cache
from snell.store.versions import code_version

SOURCES = Path(__file__).with_name("c")
WASM_STACK = 1 << 22  # bytes
WASM_EXPORTS = "open", "call", "check", "reset", "error", "reserve"


class Linker:
    """`flags` are for the C compiler. Objects are compiled while further sources are written."""

    def __init__(
        self, name: str, platform: Platform, is_static: bool, cache: Cache, flags: Sequence[str]
    ) -> None:
        self.name, self.platform, self.is_static, self.cache = name, platform, is_static, cache
        # An archive may be linked beside another model's, so its symbols have its name.
        self.prefix = "snell" if platform.is_wasm else f"snell_{name}"
        self.flags = [f"-DOWN(x)={self.prefix}_##x", *["-DARCHIVE"] * is_static, *flags]
        self._compilers = ThreadPoolExecutor(limits.cores())
        self._objects: list[Future[bytes]] = []

    def close(self) -> None:
        self._compilers.shutdown(cancel_futures=True)

    def add_kernels(self, source: str, cpu: str) -> None:
        flags = [*toolchain.FLAGS, *toolchain.KERNEL_FLAGS, "-DHOSTED="]
        self._add(
            source,
            toolchain.bare_triple(self.platform.architecture, self.platform.system),
            cpu,
            flags,
        )

    def add_runtime(self, source: str, headers: Mapping[str, str] = {}) -> None:
        """It runs before any instruction set is chosen, so it is for the oldest CPU."""
        flags = [*toolchain.COMMON_FLAGS, "-DHOSTED=static", "-DSHARED=", "-I", str(SOURCES)]
        self._add(source, self.platform.triple, self._baseline, flags, headers)

    @property
    def _baseline(self) -> str:
        return "generic+simd128" if self.platform.is_wasm else "baseline"

    def _add(
        self,
        source: str,
        triple: str,
        cpu: str,
        flags: Sequence[str],
        headers: Mapping[str, str] = {},
    ) -> None:
        arguments = ["cc", "-target", triple, f"-mcpu={cpu}", *flags, *self.flags]
        arguments += ["-I", str(toolchain.SOURCES), "-c", "source.c", "-o", "object.o"]
        files = {"source.c": source, **headers}
        version = toolchain.version(), code_version("backends", "library")
        name = f"kernels/{digest(ascii((version, arguments, files)))}"

        def compiled() -> bytes:
            blob = self.cache.get_blob(self.cache.get(name))
            if blob is None:
                blob = self.cache.put_blob(*toolchain.run_zig(arguments, files, ["object.o"]))
                self.cache.put(name, blob.checksum)
            return blob.data

        self._objects.append(self._compilers.submit(compiled))

    def linked(self) -> dict[str, bytes]:
        """The library, and on Windows the one by which it is imported."""
        platform, target = self.platform, self.platform.library_name(self.name, self.is_static)
        if platform.system in ("windows", "freestanding") and not self.is_static:
            self._add('#include "base.h"', platform.triple, self._baseline, toolchain.FLAGS)
        objects = {f"part{n}.o": x.result() for n, x in enumerate(self._objects)}
        outputs = [target]
        if self.is_static:
            kind = {"macos": "darwin", "windows": "coff"}.get(platform.system, "gnu")
            arguments = ["ar", f"--format={kind}", "rcs", target, *objects]
        else:
            arguments = ["cc", "-target", platform.triple, f"-mcpu={self._baseline}", "-O2", "-s"]
            arguments += [*objects, "-o", target, *self._system_arguments(target)]
            outputs += [f"{self.name}.lib"] * (platform.system == "windows")
        return dict(zip(outputs, toolchain.run_zig(arguments, objects, outputs), strict=True))

    def _system_arguments(self, target: str) -> list[str]:
        match self.platform.system:
            case "linux":
                return ["-shared", f"-Wl,-soname,{target}", "-Wl,-z,defs", "-Wl,--as-needed"]
            case "macos":
                return ["-shared", f"-Wl,-install_name,@rpath/{target}"]
            case "windows":
                return ["-shared", "-nostdlib", "-lkernel32", f"-Wl,--out-implib,{self.name}.lib"]
        exports = [f"-Wl,--export={self.prefix}_{x}" for x in WASM_EXPORTS]
        return ["-Wl,--no-entry", f"-Wl,-z,stack-size={WASM_STACK}", *exports]
