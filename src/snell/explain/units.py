"""Quantities, written to three digits."""

from collections.abc import Sequence


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= base
    return (f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}").rstrip()


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB"))


def bandwidth(rate: float) -> str:
    return _scaled(rate, 1000, ("B/s", "kB/s", "MB/s", "GB/s"))


def amount(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T"))


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"
