"""A name for how tensors are defined. Those that share it have the same derivatives."""

from collections.abc import Iterable

from snell.ir.digest import digest
from snell.ir.graph import SOURCES
from snell.tensor.base import Base


def derivation(outputs: Iterable[Base], given: Iterable[Base] = ()) -> str:
    """It looks no further than what is `given`."""
    places = {x.serial: n for n, x in enumerate(given)}
    done, pending = set(places), list(outputs)

    def place(x: Base) -> int:
        return places.setdefault(x.serial, len(places))

    lines = [str([*map(place, pending)])]
    while pending:
        if (x := pending.pop()).serial not in done:
            done.add(x.serial)
            lines.append(f"{place(x)} {x.dtype} {x.shape}")
            if made := x.definition:
                attrs = made.attrs[:1] if made.op in SOURCES else made.attrs
                lines.append(f"{made.op} {attrs} {[*map(place, made.args)]}")
                pending += made.args
    return digest("\n".join(lines))
