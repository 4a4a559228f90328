"""What code that was written for PyTorch asks of a tensor, and the answer where snell has none."""

import sys
from typing import TYPE_CHECKING, Any

from snell.errors import DTypeError, GraphError
from snell.ir import reference
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Function, Node, Op
from snell.ir.symbolic import Expr
from snell.tensor.base import Base, fail, is_snells
from snell.tensor.ops.arithmetic import RECORDING
from snell.tensor.surface import callers, missing
from snell.tensor.surface.boundary import frozen, torch_method

_NO_VALUE = "a tensor has no value while its graph is being built"


class Questions(Base):
    __slots__ = ()
    is_cuda = is_nested = is_sparse = is_meta = False

    @property
    def dtype(self) -> DType:
        """It is PyTorch's own in a jitted function that uses PyTorch, which takes no other."""
        dtype, recording = self._node.dtype, RECORDING.get()
        if recording is None or not recording.uses_torch or is_snells(sys._getframe(1)):
            return dtype
        if callers.wants_snells_dtype(sys._getframe(1)):
            return dtype
        return getattr(sys.modules["torch"], dtype.numpy.name)  # type: ignore[no-any-return]

    @property
    def device(self) -> Any:
        """Where to make a tensor that is to meet this one, wherever the program will run."""
        torch = sys.modules.get("torch")
        return torch.device("cpu") if torch else "cpu"

    def is_contiguous(self, memory_format: object = None) -> bool:
        """No operation needs more of it."""
        return True

    if not TYPE_CHECKING:  # which would take any name for an attribute

        @property
        def __class__(self):
            """`isinstance` takes it for PyTorch's tensor too, in a function that uses PyTorch.

            Native code asks the same question, and has to have the true answer.
            """
            recording, caller = RECORDING.get(), sys._getframe(1)
            if recording is None or not recording.uses_torch or is_snells(caller):
                return type(self)
            if caller.f_globals.get("__name__", "").startswith("torch._"):  # on its way to that
                return type(self)
            is_asked = callers.is_testing_a_class(caller)
            return sys.modules["torch"].Tensor if is_asked else type(self)

        def __getattr__(self, name):
            if name in ("_node", "_graph"):  # a write has taken them
                self._alias.refresh(self)
                return getattr(self, name)
            return lacking(self, name)

    # A tensor that is made from constants alone has values already.

    def _values(self, advice: str, error: type[GraphError] = DTypeError) -> Array:
        result: Node = frozen(self)._node
        nodes, pending = {result}, [result]
        while pending:
            fresh = set(pending.pop().args) - nodes
            nodes |= fresh
            pending += fresh
        if self.graph is not None or any(map(_is_variable, nodes)):
            fail(f"{_NO_VALUE}: {advice}", error)
        function = Function(tuple(sorted(nodes, key=lambda x: x.serial)), {"": result}, {})
        weights = {node.name: node.attrs[1] for node in function.sources(Op.WEIGHT)}
        return reference.interpret(function, weights, {})[result].copy()

    def numpy(self) -> Array:
        return self._values("return it from a jitted function, or make it an output")

    def __array__(self, dtype: Any = None, copy: object = None) -> Array:
        values = self._values("NumPy can't compute with it, so use snell's function of that name")
        return values if dtype is None else values.astype(dtype)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            fail(f"only a tensor of one element is a number, and this one has shape {self.shape}")
        return self._values("compute with the tensor itself, in place of a number").item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        self._values("use snell.where or snell.cond", GraphError)
        return bool(self.item())


def lacking(tensor: Any, name: str) -> Any:
    """For a name that its class lacks: PyTorch's method, or an error that says what to do."""
    if name.startswith("_"):
        raise AttributeError(f"a tensor has no {name!r}")
    method = None if missing.has_reason(name) else torch_method(tensor, name)
    return method or missing.refuse("a tensor", name, dir(type(tensor)))


def _is_variable(node: Node) -> bool:
    sizes = (x for x in (*node.shape, *node.attrs) if isinstance(x, Expr))
    return node.op is Op.INPUT or any(size.leaves for size in sizes)
