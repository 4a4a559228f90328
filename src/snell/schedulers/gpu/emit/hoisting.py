"""Starts loads from global memory as early as they can be, so that they are waited for together.

A compiler for a GPU moves no load above a barrier, or out of a branch. A short kernel would then
spend most of its time on one load after another.
"""

from collections.abc import Iterator
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Load
from snell.compiler.roles import Role
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.nest import (
    AwaitEarlier,
    Body,
    Code,
    Fetch,
    Statement,
    Unrolled,
    When,
)
from snell.schedulers.gpu.hardware import WORD
from snell.schedulers.nest import Declare, For, If


def hoisted(body: Body, registers: int) -> Code:
    """Within each loop or branch, so many registers may be loaded early. No `Fetch` is left."""
    return _unwrapped(_moved_up(body, registers))


def _unwrapped(body: Body) -> Code:
    code = Code()
    for statement in body:
        if isinstance(statement, If):
            statement = replace(statement, otherwise=_unwrapped(statement.otherwise))
        if isinstance(statement, For | If | Unrolled | When):
            statement = replace(statement, body=_unwrapped(statement.body))
        if isinstance(statement, Fetch):
            code += [Declare(statement.array), *statement.body]
        else:
            code.append(statement)
    return code


def _moved_up(body: Body, registers: int) -> Code:
    code, spare = Code(), registers
    for statement in _out_of_branches(body):
        if isinstance(statement, If):
            otherwise = _moved_up(statement.otherwise, registers)
            statement = replace(statement, otherwise=otherwise)
        if isinstance(statement, For | If):
            statement = replace(statement, body=_moved_up(statement.body, registers))
        place = len(code)
        if isinstance(statement, Fetch) and (words := _words(statement.array)) <= spare:
            place = _earliest(code, statement)
            spare -= words * any(not isinstance(x, Fetch) for x in code[place:])
        code.insert(place, statement)
    return code


def _words(array: Buffer) -> int:
    return max(array.nbytes.hi // WORD, 1)


def _out_of_branches(body: Body) -> Iterator[Statement]:
    """What some threads fetch becomes a statement of its own."""
    for statement in body:
        if isinstance(statement, When):
            fetches = [x for x in statement.body if isinstance(x, Fetch)]
            yield from (replace(x, body=[When(statement.test, x.body)]) for x in fetches)
            statement = replace(statement, body=[x for x in statement.body if x not in fetches])
        yield statement


def _earliest(code: Code, fetch: Fetch) -> int:
    """After all that it depends on, and after the other fetches there."""
    used = {name for x in nest.flattened(fetch.body) for name in nest.names(x)}
    place = len(code)
    while place and not _holds_up(code[place - 1], used, fetch.source):
        place -= 1
    while place < len(code) and isinstance(code[place], Fetch):
        place += 1
    return place


def _holds_up(statement: Statement, used: set[str], source: Load) -> bool:
    if isinstance(statement, AwaitEarlier):  # only weights are sure not to be written by then
        return any(x.buffer.role is not Role.WEIGHT for x in terms.loads([source]))
    if isinstance(statement, For):  # its registers would be held for long
        return True
    return any(nest.target(x) in used for x in nest.flattened([statement]))
