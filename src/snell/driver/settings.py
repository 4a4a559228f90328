"""Arguments, or else environment variables, or else defaults."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import platformdirs

from snell.backends import registry
from snell.backends.backend import DeviceSettings
from snell.errors import ArgumentError
from snell.runtime import limits
from snell.store.cache import DEFAULT_LIMIT

MOST_THREADS = 1024
MIB = 1 << 20
_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings(DeviceSettings):
    budget: float
    debug: int
    strict: bool
    # Sizes of dims. The search for schedules goes to the buckets that hold them.
    focus: Mapping[str, int] = field(default_factory=dict, hash=False)


def resolve(
    device: str | None = None, budget: float | None = None, threads: int | None = None
) -> Settings:
    device = _setting(device, "SNELL_DEVICE", str, "cpu")
    budget = _setting(budget, "SNELL_BUDGET", float, 0)
    threads = _setting(threads, "SNELL_THREADS", int, limits.cores())
    registry.backend(device)  # which raises if there is no such device
    if not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise ArgumentError(f"the budget is in seconds, zero or more, and can't be {budget!r}")
    if not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS:
        raise ArgumentError(f"threads must be from 1 to {MOST_THREADS}, not {threads!r}")
    cache = _setting(None, "SNELL_CACHE_DIR", Path, platformdirs.user_cache_path("snell"))
    cache_limit = _setting(None, "SNELL_CACHE_LIMIT", float, DEFAULT_LIMIT / MIB)
    if not 0 <= cache_limit < math.inf:
        raise ArgumentError(f"SNELL_CACHE_LIMIT is in MiB, zero or more, not {cache_limit!r}")
    return Settings(
        device=device,
        threads=threads,
        cache=cache.expanduser().absolute(),
        cache_limit=int(cache_limit * MIB),
        tf32=bool(_setting(None, "SNELL_TF32", int, 0)),
        libraries=bool(_setting(None, "SNELL_LIBRARIES", int, 1)),
        budget=budget,
        debug=_setting(None, "SNELL_DEBUG", int, 0),
        strict=bool(_setting(None, "SNELL_STRICT", int, 0)),
    )


def _setting(given: _T | None, variable: str, parse: Callable[[str], _T], default: _T) -> _T:
    if given is not None:
        return given
    try:
        return parse(text) if (text := os.environ.get(variable)) else default
    except ValueError:
        raise ArgumentError(f"{variable} must be a number, not {text!r}") from None
