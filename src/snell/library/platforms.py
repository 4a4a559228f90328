"""The systems that a library can be built for, and the instruction sets that it carries."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from snell.backends.cpu.targets import INSTRUCTION_SETS, Target, usable_targets
from snell.errors import ArgumentError

WASM = "wasm32"
_ARCHITECTURES = {"x86_64": "x86_64", "x64": "x86_64", "amd64": "x86_64"}
_ARCHITECTURES |= {"aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "linux", "macos": "macos", "darwin": "macos", "windows": "windows"}
_FILLERS = {"pc", "unknown", "apple", "w64", "none", "gnu", "msvc", "mingw32", "freestanding"}
_LIBC = re.compile(r"musl|gnu\.2\.\d\d")
GLIBC = 34  # the first whose libc has the threads too
# For a CPU that is unknown. The last is the one that any has.
USUAL_SETS = {"x86_64": ("avx2", "portable"), "aarch64": ("neon-dot", "neon"), WASM: ("simd128",)}
NAMES = "x86_64 or aarch64, then -linux, -macos or -windows; or wasm32"


@dataclass(frozen=True)
class Platform:
    architecture: str
    system: str
    libc: str = ""  # on Linux

    @classmethod
    def named(cls, name: str | None) -> Self:
        """By default, this machine's."""
        if name is None:
            host = usable_targets()[0]
            if host.architecture not in USUAL_SETS:
                raise ArgumentError(
                    f"snell builds no library for this machine: --target is {NAMES}"
                )
            return cls(host.architecture, host.system, _host_libc() * (host.system == "linux"))
        words = [
            x for x in name.lower().replace("x86-64", "x86_64").split("-") if x not in _FILLERS
        ]
        if words == [WASM]:
            return cls(WASM, "freestanding")
        architectures = [_ARCHITECTURES[x] for x in words if x in _ARCHITECTURES]
        systems = [_SYSTEMS[x] for x in words if x in _SYSTEMS]
        libcs = [x for x in words if _LIBC.fullmatch(x) and systems == ["linux"]]
        if len(architectures) != 1 or len(systems) != 1 or len(words) != 2 + len(libcs[:1]):
            raise ArgumentError(f"there is no target {name!r}: it is {NAMES}")
        libc = (*libcs, f"gnu.2.{GLIBC}")[0] * (systems == ["linux"])
        return cls(architectures[0], systems[0], libc)

    def __str__(self) -> str:
        return WASM if self.is_wasm else f"{self.architecture}-{self.system}"

    @property
    def is_wasm(self) -> bool:
        return self.architecture == WASM

    @property
    def triple(self) -> str:
        """As `zig cc` takes it."""
        ending = {"linux": f"-{self.libc}", "macos": ".11.0", "windows": "-gnu"}.get(
            self.system, ""
        )
        return f"{self.architecture}-{self.system}{ending}"

    def library_name(self, name: str, is_static: bool) -> str:
        forms = {"linux": "lib{}.so", "macos": "lib{}.dylib", "windows": "{}.dll"}
        return ("lib{}.a" if is_static else forms.get(self.system, "{}.wasm")).format(name)

    def targets(self, names: Sequence[str]) -> list[Target]:
        """Best first. By default, this machine's best if it is of this kind, and the usual ones."""
        known = {x.name: x for x in INSTRUCTION_SETS if x.architecture in (self.architecture, None)}
        for name in (x for x in names if x not in known):
            raise ArgumentError(f"{self} has no instruction set {name!r}, only {', '.join(known)}")
        host = usable_targets()[0]
        own = [host.isa.name] * (host.architecture == self.architecture)
        wanted = names or [*own, *USUAL_SETS[self.architecture]]
        return [
            Target(x, self.architecture, self.system) for x in known.values() if x.name in wanted
        ]


def _host_libc() -> str:
    kind, version = platform.libc_ver()
    if kind != "glibc":
        return "musl"
    return f"gnu.2.{min(int(version.split('.')[1]), GLIBC)}"
