"""The names that a piece of code uses, from its bytecode."""

import collections
import dis
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

APPENDERS = frozenset({"add", "append", "appendleft", "extend", "insert", "update", "write"})
_GLOBALS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"})
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})
_LOADS = _ATTRIBUTES | {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CONST"}
_STORES = frozenset({"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"})
_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "setattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
    | {"replace", "copy", "deepcopy", "methodcaller", "__getattribute__"}
)
_GENERATORS = frozenset({"default_rng", "RandomState", "Random", "SystemRandom"})
_FIELD = re.compile(r"\{[^{}]*\}")  # of a format string, such as {0.scale}
_LONGEST_USE = 10  # instructions, from the load of a function to its call
_UNSEEN = frozenset({"EXTENDED_ARG", "PRECALL", "PUSH_NULL"})


@dataclass(frozen=True)
class Mentions:
    """A name is that of a variable or an attribute, or a string, which may be a key."""

    read: frozenset[str] = frozenset()
    # Loaded only to be updated, as a counter or a log is: `n += 1`, `calls.append(1)`.
    tallied: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    globals: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()  # a relative one begins with its dots
    any_attribute: bool = False  # whether it may read one that it doesn't name
    any_global: bool = False
    unseeded: bool = False  # whether it makes a random generator with no seed

    def __or__(self, other: "Mentions") -> "Mentions":
        return Mentions(
            self.read | other.read,
            self.tallied | other.tallied,
            self.stored | other.stored,
            self.globals | other.globals,
            self.imports | other.imports,
            self.any_attribute or other.any_attribute,
            self.any_global or other.any_global,
            self.unseeded or other.unseeded,
        )

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return self.read | self.tallied | self.stored


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """With those of the functions and comprehensions that it defines."""
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _UNSEEN]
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
        elif isinstance(constant, str) and "format" in code.co_names:
            read.update(re.findall(r"\.(\w+)", " ".join(_FIELD.findall(constant))))

    def named_by(opnames: frozenset[str]) -> frozenset[str]:
        return frozenset(
            x.argval for x in instructions if x.opname in opnames and _is_name(x.argval)
        )

    imports = frozenset(
        "." * instructions[n - 2].argval + x.argval  # its level is loaded, and then its names
        for n, x in enumerate(instructions)
        if x.opname == "IMPORT_NAME"
    )
    uses = [instructions[n : n + _LONGEST_USE] for n in loads]
    found = Mentions(
        frozenset(read),
        frozenset(tallied),
        named_by(_STORES),
        named_by(_GLOBALS),
        imports,
        any(map(_reads_any_attribute, uses)),
        any(map(_reads_any_global, uses)),
        any(load.argval in _GENERATORS and _is_call(rest, 0) for load, *rest in uses),
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= mentions(constant)
    return found


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _reads_any_attribute(use: Sequence[dis.Instruction]) -> bool:
    """`w.copy()` and `getattr(self, "bias", None)` don't."""
    load, *rest = use
    if load.argval == "copy":
        return load.opname not in _ATTRIBUTES or not _is_call(rest, 0)
    if load.argval in ("getattr", "hasattr", "setattr"):
        # After the object, which is a variable or an attribute of one
        others = list(itertools.dropwhile(lambda x: x.opname in _ATTRIBUTES, rest[1:]))
        is_named = bool(others) and others[0].opname == "LOAD_CONST"
        return not (is_named and (_is_call(others[1:], 2) or _is_call(others[2:], 3)))
    return load.argval in _REFLECTIVE


def _reads_any_global(use: Sequence[dis.Instruction]) -> bool:
    """`globals()["SCALE"]` doesn't."""
    load, *rest = use
    if load.opname != "LOAD_GLOBAL" or load.argval not in ("globals", "eval", "exec"):
        return False
    if not _is_call(rest, 0) or len(rest) < 3 or rest[1].opname != "LOAD_CONST":
        return True
    return rest[2].opname != "BINARY_SUBSCR" and rest[2].argrepr != "[]"


def _is_call(following: Sequence[dis.Instruction], arguments: int) -> bool:
    return bool(following) and (following[0].opname, following[0].arg) == ("CALL", arguments)


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno


def _updated(
    instructions: Sequence[dis.Instruction], loads: Sequence[dis.Instruction]
) -> set[tuple[int | None, str]]:
    """Each line with a name that it assigns to, or that is part of a subscript that it does."""
    stores = collections.Counter(_line(x) for x in instructions if x.opname.startswith("STORE_"))
    found = {
        (_line(x), x.argval)
        for before, x in itertools.pairwise(instructions)
        # In `old = self.n = self.n + 1` and `(n := n + 1)`, the value goes elsewhere too.
        if x.opname in _STORES and stores[_line(x)] == 1 and before.opname != "COPY"
    }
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
    after = [x.opname for x in instructions[load + 1 : load + 3]]
    return instructions[load - 1].argval == "next" and after == ["CALL", "POP_TOP"]
