"""The names that a piece of code uses, from its bytecode."""

import dis
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

APPENDERS = frozenset({"add", "append", "appendleft", "extend", "insert", "update", "write"})
_GLOBALS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"})
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_LOADS = _ATTRIBUTES | {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CONST"}
_STORES = frozenset({"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"})


@dataclass(frozen=True)
class Mentions:
    """A name is that of a variable or an attribute, or a string, which may be a key."""

    read: frozenset[str] = frozenset()
    # Loaded only to be updated, as a counter or a log is: `n += 1`, `calls.append(1)`.
    tallied: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    globals: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()

    def __or__(self, other: "Mentions") -> "Mentions":
        return Mentions(
            self.read | other.read,
            self.tallied | other.tallied,
            self.stored | other.stored,
            self.globals | other.globals,
            self.imports | other.imports,
        )

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return self.read | self.tallied | self.stored


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """With those of the functions and comprehensions that it defines."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    loads = [n for n, x in enumerate(instructions) if x.opname in _LOADS and _is_name(x.argval)]
    updated = _updated(instructions, [instructions[n] for n in loads])
    read, tallied = set[str](), set[str]()
    for n in loads:
        load = instructions[n]
        is_tally = (_line(load), load.argval) in updated or _is_appended_to(instructions, n)
        is_tally |= _is_only_advanced(instructions, n)
        (tallied if is_tally else read).add(load.argval)
    for constant in code.co_consts:
        if isinstance(constant, tuple | frozenset):  # as in a class pattern, or a list of names
            read.update(filter(_is_name, constant))

    def named_by(opnames: frozenset[str]) -> frozenset[str]:
        return frozenset(
            x.argval for x in instructions if x.opname in opnames and _is_name(x.argval)
        )

    imports = frozenset(x.argval for x in instructions if x.opname == "IMPORT_NAME")
    found = Mentions(
        frozenset(read), frozenset(tallied), named_by(_STORES), named_by(_GLOBALS), imports
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= mentions(constant)
    return found


@functools.lru_cache(maxsize=256)
def augmented_assignments(code: CodeType) -> frozenset[int]:
    """The offset of each instruction such as `+=`."""
    instructions = dis.get_instructions(code)
    return frozenset(
        x.offset for x in instructions if x.opname == "BINARY_OP" and x.argrepr.endswith("=")
    )


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno


def _updated(
    instructions: Sequence[dis.Instruction], loads: Sequence[dis.Instruction]
) -> set[tuple[int | None, str]]:
    """Each line with a name that it assigns to, or that is part of a subscript that it does."""
    found = {(_line(x), x.argval) for x in instructions if x.opname in _STORES}
    for store in instructions:
        if store.opname == "STORE_SUBSCR":
            found |= {(_line(x), x.argval) for x in loads if _lies_within(x, store)}
    return found


def _lies_within(part: dis.Instruction, whole: dis.Instruction) -> bool:
    if not part.positions or not whole.positions or _line(part) != _line(whole):
        return False
    start, end = whole.positions.col_offset or 0, whole.positions.end_col_offset or 0
    return start <= (part.positions.col_offset or 0) <= end


def _is_appended_to(instructions: Sequence[dis.Instruction], load: int) -> bool:
    # A key is followed by the instruction that looks it up.
    after = load + (2 if instructions[load].opname == "LOAD_CONST" else 1)
    return any(
        x.opname in _ATTRIBUTES and x.argval in APPENDERS for x in instructions[after : after + 1]
    )


def _is_only_advanced(instructions: Sequence[dis.Instruction], load: int) -> bool:
    """As in the statement `next(counter)`."""
    after = [x.opname for x in instructions[load + 1 : load + 4] if x.opname != "PRECALL"]
    return instructions[load - 1].argval == "next" and after[:2] == ["CALL", "POP_TOP"]
