"""Divides a thread's program between a producer, which starts the rings' copies, and consumers.

The producer walks the same loops, and works out only what its copies depend on. Nothing holds it
back but a full ring, so it runs ahead of the consumers, from one task into the next.
"""

from dataclasses import replace

from snell.schedulers.gpu.emit.nest import (
    AwaitEarlier,
    Body,
    Code,
    Produce,
    Unrolled,
    When,
    flattened,
    names,
    target,
)
from snell.schedulers.nest import For, If


def of_consumers(body: Body) -> Code:
    code: Code = []
    for statement in body:
        if isinstance(statement, If):
            statement = replace(statement, otherwise=of_consumers(statement.otherwise))
        if isinstance(statement, For | If):
            statement = replace(statement, body=of_consumers(statement.body))
        if not isinstance(statement, Produce):
            code.append(statement)
    return code


def of_producer(body: Body) -> Code:
    needed: set[str] = set()
    while True:
        code = _slice(body, needed)
        used = {name for statement in flattened(code) for name in names(statement)}
        if used <= needed:
            return code
        needed |= used


def _slice(body: Body, needed: set[str]) -> Code:
    """The copies, and what sets the `needed` locals and arrays."""
    code: Code = []
    for statement in body:
        match statement:
            case Produce():
                code += statement.body
            case If():
                inner, otherwise = (
                    _slice(x, needed) for x in (statement.body, statement.otherwise)
                )
                if inner or otherwise:
                    code.append(If(statement.positive, inner, otherwise))
            case For() | Unrolled() | When():
                if inner := _slice(statement.body, needed):
                    code.append(replace(statement, body=inner))
            case _ if isinstance(statement, AwaitEarlier) or target(statement) in needed:
                code.append(statement)
    return code
