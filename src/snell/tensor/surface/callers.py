"""What the code that asks a tensor something is about to do with the answer, from its bytecode."""

import dis
import functools
import itertools
from types import CodeType, FrameType

_OF_A_DTYPE = "bits", "is_float", "is_integer", "kind", "name", "numpy", "range"  # only snell's


def is_testing_a_class(frame: FrameType) -> bool:
    return frame.f_lasti in _class_tests(frame.f_code)


def wants_snells_dtype(frame: FrameType) -> bool:
    return frame.f_lasti in _uses_of_dtypes(frame.f_code)


def _pairs(code: CodeType) -> list[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction with the next. A frame's place may be anywhere between their offsets."""
    instructions = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    return list(itertools.pairwise(instructions))


def _start(x: dis.Instruction) -> tuple[int | None, int] | None:
    if x.positions is None or x.positions.col_offset is None:
        return None
    return x.positions.lineno, x.positions.col_offset


@functools.lru_cache(maxsize=1024)
def _class_tests(code: CodeType) -> frozenset[int]:
    """A call of `isinstance` begins in the source where that name does."""
    pairs, found = _pairs(code), set[int]()
    names = (x for x, _ in pairs if x.opname == "LOAD_GLOBAL" and x.argval == "isinstance")
    starts = set(map(_start, names)) - {None}
    for x, after in pairs:
        if x.opname == "MATCH_CLASS" or (x.opname in ("CALL", "PRECALL") and _start(x) in starts):
            found.update(range(x.offset, after.offset))
    return frozenset(found)


@functools.lru_cache(maxsize=1024)
def _uses_of_dtypes(code: CodeType) -> frozenset[int]:
    found = set[int]()
    for x, after in _pairs(code):
        if x.argval == "dtype" and after.opname == "LOAD_ATTR" and after.argval in _OF_A_DTYPE:
            found.update(range(x.offset, after.offset))
    return frozenset(found)
