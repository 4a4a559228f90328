"""Of a program that takes some of its products in fewer bits, says which are still in f32."""

from collections import Counter
from collections.abc import Iterable

from snell.explain.lines import base, line
from snell.explain.text import where
from snell.ir import dtypes
from snell.ir.graph import VIEWS, Function, Node, Op

MOST_LISTED = 8


def left_in_f32(functions: Iterable[Function]) -> str | None:
    products = [x for function in functions for x in _products(function)]
    wide = [x for x in products if not _is_narrow(x)]
    if len(wide) in (0, len(products)):
        return None
    wide.sort(key=lambda x: -x.args[0].bits)
    kinds = [f"{count} {kind}" for kind, count in Counter(map(_described, wide)).items()]
    more = [f"and {len(kinds) - MOST_LISTED} smaller kinds"] * (len(kinds) > MOST_LISTED)
    listed = "; ".join(kinds[:MOST_LISTED] + more)
    return f"Left in f32, {len(wide)} of {len(products)} products: {listed}."


def _products(function: Function) -> Iterable[Node]:
    """Matmuls and convolutions: sums of the products of two views, of which one repeats."""
    for node in function.nodes:
        yield from (x for body in node.bodies for x in _products(body))
        if node.op is Op.SUM_REDUCE and node.args[0].op is Op.MUL:
            factors = node.args[0].args
            are_views = all(_uncast(x).op in VIEWS for x in factors)
            if are_views and any(map(_repeats, factors)):
                yield node


def _repeats(node: Node) -> bool:
    return node.op is Op.EXPAND or (node.op in VIEWS and _repeats(node.args[0]))


def _uncast(node: Node) -> Node:
    return node.args[0] if node.op is Op.CAST else node


def _is_narrow(product: Node) -> bool:
    sources = (_uncast(base(x)) for x in product.args[0].args)
    return product.dtype != dtypes.f32 or all(x.dtype == dtypes.bf16 for x in sources)


def _described(product: Node) -> str:
    steps = " by ".join(str(product.args[0].shape[dim]) for dim in product.attrs)
    found = line(product.origin)
    return f"of {steps} steps" + (f" at {where(found)}" if found else "")
