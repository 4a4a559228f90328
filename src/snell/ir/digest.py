"""Names that follow from content. They are the keys of the cache and of tuning records."""

import hashlib
from collections.abc import Iterable

from snell.ir.graph import Node, Op
from snell.ir.symbolic import Expr


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def signature(node: Node, args: Iterable[object]) -> str:
    """Text that tells a node from any other, given that of its arguments."""
    attrs = node.attrs if node.args or node.op in (Op.CONST, Op.IOTA, Op.LOOP) else ()
    details = [x.key if isinstance(x, Expr) else x for x in (*node.shape, "|", *attrs)]
    return f"{node.op.name} {node.dtype.name} {details} {list(args)}"
