"""The extensions that this CPU has, and that its system lets programs use."""

import contextlib
import functools
from pathlib import Path

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

# NumPy doesn't look for these. They are named as Linux lists them, and found only there.
LISTED_BY_LINUX = frozenset({"avx_vnni", "bf16"})


@functools.cache
def features() -> frozenset[str]:
    known = {name for name, is_there in _multiarray_umath.__cpu_features__.items() if is_there}
    return frozenset(known | (LISTED_BY_LINUX & _linux_flags()))


def _linux_flags() -> set[str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="latin-1") as lines:
        for line in lines:
            key, _, flags = line.partition(":")
            if key.strip() in ("flags", "Features"):
                return set(flags.split())
    return set()
