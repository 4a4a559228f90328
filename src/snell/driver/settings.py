"""Arguments, or else environment variables, or else defaults."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs

from snell.errors import ArgumentError, DeviceError
from snell.runtime import limits
from snell.store.cache import DEFAULT_LIMIT

_NUMBER = "0|[1-9][0-9]{0,3}"
DEVICES = re.compile(
    rf"cpu|reference|cuda(:({_NUMBER}|emulated(:sm_(80|89|90a|120))?))?|webgpu(:({_NUMBER}))?(:bare)?"
)
MOST_THREADS = 1024
MIB = 1 << 20
_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    device: str
    budget: float
    threads: int
    cache: Path
    cache_limit: int  # bytes
    debug: int
    strict: bool
    tf32: bool  # whether a GPU may round the factors of an f32 product to 11 bits
    libraries: bool  # whether a vendor's kernels may be candidates


def resolve(
    device: str | None = None, budget: float | None = None, threads: int | None = None
) -> Settings:
    device = _setting(device, "SNELL_DEVICE", str, "cpu")
    budget = _setting(budget, "SNELL_BUDGET", float, 0)
    threads = _setting(threads, "SNELL_THREADS", int, limits.cores())
    if not isinstance(device, str) or not DEVICES.fullmatch(device):
        known = "cpu, cuda, cuda:N, cuda:emulated, webgpu, webgpu:N and reference"
        raise DeviceError(f"there is no device {device!r}; snell has {known}")
    if not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise ArgumentError(f"the budget is in seconds, zero or more, and can't be {budget!r}")
    if not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS:
        raise ArgumentError(f"threads must be from 1 to {MOST_THREADS}, not {threads!r}")
    cache = _setting(None, "SNELL_CACHE_DIR", Path, platformdirs.user_cache_path("snell"))
    cache_limit = _setting(None, "SNELL_CACHE_LIMIT", float, DEFAULT_LIMIT / MIB)
    if not 0 <= cache_limit < math.inf:
        raise ArgumentError(f"SNELL_CACHE_LIMIT is in MiB, zero or more, not {cache_limit!r}")
    return Settings(
        device,
        budget,
        threads,
        cache.expanduser().absolute(),
        int(cache_limit * MIB),
        _setting(None, "SNELL_DEBUG", int, 0),
        bool(_setting(None, "SNELL_STRICT", int, 0)),
        bool(_setting(None, "SNELL_TF32", int, 0)),
        bool(_setting(None, "SNELL_LIBRARIES", int, 1)),
    )


def _setting(given: _T | None, variable: str, parse: Callable[[str], _T], default: _T) -> _T:
    if given is not None:
        return given
    try:
        return parse(text) if (text := os.environ.get(variable)) else default
    except ValueError:
        raise ArgumentError(f"{variable} must be a number, not {text!r}") from None
