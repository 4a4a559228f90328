"""Puts a barrier wherever one thread may touch a tile that another has touched since the last.

An element is always written by the same thread, so only a read and a write can conflict.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Load, Store, Term
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.nest import Barrier, Body, Code, CopyRange, Operand, Statement
from snell.schedulers.nest import For, If


@dataclass(frozen=True)
class Touched:
    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    refilled: frozenset[str] = frozenset()  # by the copy engine, which its readers wait for anyway

    def __or__(self, other: "Touched") -> "Touched":
        """A refill holds up nothing that comes after it."""
        return Touched(self.read | other.read, self.written | other.written)


def insert(body: Body, tiles: Container[str]) -> Code:
    return _visit(body, tiles, Touched())[0]


def _visit(body: Body, tiles: Container[str], since: Touched) -> tuple[Code, Touched]:
    code: Code = []
    for statement in body:
        if isinstance(statement, For) and _waits_only_at_first(statement.body, tiles, since):
            code.append(Barrier())
            since = Touched()
        if isinstance(statement, For | If):
            inner, after = _visit(statement.body, tiles, since)
            if isinstance(statement, For):  # a step also follows the one before it
                inner, after = _visit(inner, tiles, since | after)
            else:
                otherwise, besides = _visit(statement.otherwise, tiles, since)
                statement, after = replace(statement, otherwise=otherwise), after | besides
            code.append(replace(statement, body=inner))
            since |= after
            continue
        own = _touched(statement, tiles)
        if isinstance(statement, Barrier):
            since = Touched()
        elif own.read & since.written or (own.written | own.refilled) & since.read:
            code.append(Barrier())
            since = Touched()
        code.append(statement)
        since |= own
    return code, since


def _waits_only_at_first(body: Body, tiles: Container[str], since: Touched) -> bool:
    """Whether a loop reads what was written before it, and has no other reason for a barrier."""
    own = Touched()
    for statement in body:
        if any(isinstance(x, Barrier) for x in nest.flattened([statement])):
            break
        own |= _touched(statement, tiles)
    return bool(own.read & since.written) and not own.read & own.written


def _touched(statement: Statement, tiles: Container[str]) -> Touched:
    read, written, refilled = set[str](), set[str](), set[str]()
    for inner in nest.flattened([statement]):
        if isinstance(inner, CopyRange):
            refilled.add(inner.slot.buffer.name)
            continue
        for role, term in _terms(inner):
            if isinstance(term, Store) or (isinstance(term, Load) and role == "target"):
                written.add(term.buffer.name)
            sources = term.children if role == "target" else [term]
            read.update(x.buffer.name for x in terms.loads(sources))
    return Touched(
        *(frozenset(x for x in names if x in tiles) for names in (read, written, refilled))
    )


def _terms(statement: Statement) -> Iterator[tuple[str, Term]]:
    for role, part in nest.fields(statement):
        if isinstance(part, Operand):
            yield role, part.first
        elif isinstance(part, Term):
            yield role, part
