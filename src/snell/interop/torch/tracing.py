"""Makes PyTorch's trace say what eager does, where it would say otherwise.

Nothing of PyTorch's is changed for that: the graph is our own to rewrite, and a dispatch mode
belongs to its thread.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from snell.interop.torch import assertions, preconditions, strides, tables
from snell.interop.torch.loops import recurrent

aten = torch.ops.aten


def rewrite(module: fx.GraphModule) -> None:
    """Replaces the calls that PyTorch would decompose wrongly, in subgraphs too."""
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in (x for x in part.graph.nodes if x.op in ("call_function", "call_method")):
            if replacement := _replacement(node):
                node.op, node.target = "call_function", replacement
        assertions.about_tensors(part.graph)
        part.recompile()


def _replacement(node: fx.Node) -> Callable[..., Any] | None:
    target: Any = node.target
    if isinstance(target, str):
        target = getattr(torch.Tensor, target, None)
    name = getattr(getattr(target, "overloadpacket", target), "__name__", "")
    if name not in REPLACEMENTS or not _is_pytorchs(target):
        return None

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return REPLACEMENTS[name](name, target, args, kwargs)

    return replacement


def _is_pytorchs(target: Any) -> bool:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")
    return (getattr(target, "__module__", None) or "torch").partition(".")[0] == "torch"


def _scanned(name: str, _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A packed sequence never gets here, since its lengths are data."""
    return recurrent.LAYERS[name](*args, **kwargs)


def _checked(name: str, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a composite, which is gone before a dispatch mode could see it."""
    preconditions.require(name, args, kwargs)
    return op(*args, **kwargs)


def _whole(_: str, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For an operator that the Python dispatcher would decompose, whatever the tables have."""
    with no_python_dispatcher():
        return op(*args, **kwargs)


REPLACEMENTS = {
    **dict.fromkeys(recurrent.LAYERS, _scanned),
    **dict.fromkeys(("one_hot", "quantile", "nanquantile"), _checked),
    "multilabel_margin_loss": _whole,
}


def _is_composite(op: Any) -> bool:
    """Whether eager computes it by calling other operators."""
    if not any("Tensor" in str(x.type) for x in op._schema.returns):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), "CompositeImplicitAutograd")
        and not has_kernel(op.name(), "CPU")
    )


class AsInEager(TorchDispatchMode):
    """While it is on, an operator refuses the values that it does in eager, and has its strides."""

    supports_higher_order_operators = True

    def __init__(self, may_fall_back: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.may_fall_back = may_fall_back
        self.restrided: list[Any] = []  # operators whose results PyTorch would lay out otherwise

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
            return op(*args, **kwargs)
        if op is aten._assert_async.default:  # which PyTorch would drop as dead code
            return aten._assert_async.msg(*args, "an assertion of the model's failed")
        if op is aten._linalg_check_errors.default and not self.may_fall_back:
            return preconditions.factorisation_succeeded(*args)
        if _is_composite(op) and not tables.find(op):  # inference mode leaves composites whole
            with self:
                return op.decompose(*args, **kwargs)
        preconditions.require(op.overloadpacket.__name__, args, kwargs)
        if op._schema.is_mutable:
            return strides.written_in_place(op, args, kwargs)
        traced = op(*args, **kwargs)
        result = strides.as_in_eager(op, args, kwargs, traced)
        if result is not traced:
            self.restrided.append(op)
        return result
