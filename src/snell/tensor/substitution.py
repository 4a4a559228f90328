"""Makes traced tensors again, with other tensors in place of some that they were made from."""

from collections.abc import Iterable, Sequence
from typing import Any

from snell.ir.graph import Node, Op
from snell.ir.symbolic import as_expr
from snell.tensor.base import ORIGIN, Definition, _Twin
from snell.tensor.tensor import Tensor


def placeholder(shape: Sequence[Any], like: Tensor) -> Tensor:
    """Stands for an argument while a function is traced, and must then be substituted for."""
    name = "an argument of a traced function"
    return Tensor._make(
        Op.INPUT, (), tuple(map(as_expr, shape)), like.dtype, [name], (), like.graph
    )


class Substitution:
    """Each pair is an old tensor and the new one in its place.

    What depends on none of the old ones is left as it is. Gradients go as they did before.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._new: dict[Node, Tensor | None] = {old._node: new for old, new in pairs}
        self._oldest = min((node.serial for node in self._new), default=0)

    def __call__(self, tensor: Tensor) -> Tensor:
        new = self.changed(tensor)
        return self._unchanged(tensor) if new is None else new

    def add(self, old: Tensor, new: Tensor) -> None:
        """One more pair, before anything that is made from `old` has been asked for."""
        self._new[old._node] = new

    def changed(self, tensor: Tensor) -> Tensor | None:
        """The new tensor, or None if this one depends on none of the old ones."""
        for node in self.unseen([tensor]):
            self._new[node] = self._remade(Tensor(node, tensor.graph))
        return self._new.get(tensor._node)

    def unseen(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The nodes that may yet have to be made again for these tensors, oldest first."""
        found: set[Node] = set()
        pending = [x._node for x in tensors]
        while pending:
            node = pending.pop()
            if node.serial > self._oldest and node not in self._new and node not in found:
                found.add(node)
                pending += self._sources(node)
        return sorted(found, key=lambda node: node.serial)

    def _sources(self, node: Node) -> Sequence[Node]:
        return (node.original,) if isinstance(node, _Twin) and node.original else node.args

    def _unchanged(self, tensor: Tensor) -> Tensor:
        return tensor

    def _applied(self, old: Tensor, args: Sequence[Tensor | None]) -> Tensor:
        """The operation that gave `old`, on new arguments. None is one that stays."""
        node = old._node
        operands = [
            Tensor(before, old.graph) if new is None else new
            for before, new in zip(node.args, args, strict=True)
        ]
        return Tensor._make(node.op, operands, node.shape, node.dtype, node.attrs, node.guards)

    def _remade(self, old: Tensor) -> Tensor | None:
        node = old._node
        args = [self._new.get(arg) for arg in self._sources(node)]
        if all(arg is None for arg in args):
            return None
        token = ORIGIN.set(node.origin)
        try:
            return self._twin(old, args) if isinstance(node, _Twin) else self._applied(old, args)
        finally:
            ORIGIN.reset(token)

    def _twin(self, old: Tensor, args: Sequence[Tensor | None]) -> Tensor | None:
        node, (new,) = old._node, args
        assert isinstance(node, _Twin) and new is not None
        return new._defined(node.definition and (lambda _: self._definition(old)))

    def _definition(self, old: Tensor) -> Definition:
        """A twin's formula is traced, and so substituted, only when a gradient asks for it."""
        made = old.definition
        assert made is not None
        attrs = (self(x.expand_as(old)) if isinstance(x, Tensor) else x for x in made.attrs)
        return Definition(made.op, tuple(map(self, made.args)), tuple(attrs))
