"""The functions that loops and branches hold, and the results that those give."""

from functools import cached_property

from snell.ir.digest import digest, signature
from snell.ir.graph import Function, Node, Op


class Body(Function):
    """Its inputs and outputs go by their order. It has no weight and no state of its own."""

    @cached_property
    def key(self) -> str:
        number = {node: n for n, node in enumerate(self.nodes)}
        lines = [(signature(x, map(number.get, x.args)), x.origin * x.can_fail) for x in self.nodes]
        return digest(f"{lines} {[number[x] for x in self.outputs.values()]}")

    def __repr__(self) -> str:
        """A node's signature holds this, so it tells one body from any other."""
        return f"body {self.key}"


def results(control: Node) -> list[Node]:
    """A node for each value that a loop or a branch gives."""
    found = []
    for place, output in enumerate(control.bodies[0].outputs.values()):
        is_stacked = control.op is Op.LOOP and place >= control.attrs[1]
        shape = (control.attrs[0], *output.shape) if is_stacked else output.shape
        found.append(Node(Op.RESULT, (control,), shape, output.dtype, (place,), control.origin))
    return found
