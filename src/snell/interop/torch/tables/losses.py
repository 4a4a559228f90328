"""Losses that PyTorch decomposes wrongly."""

from snell.interop.torch.tables.registry import maps
from snell.ir.dtypes import widened
from snell.tensor.tensor import Tensor, arange

REDUCTIONS = "none", "mean", "sum"


class _Margins:
    """Of each label over each other class: (row, label, class). A row's labels end at a -1."""

    def __init__(self, x: Tensor, target: Tensor) -> None:
        rows = x.to(widened(x.dtype)).reshape(-1, x.size(-1) if x.ndim else 1)
        self.classes, labels = rows.shape[1], target.reshape(rows.shape)
        counts = labels.lt(0).cumsum(1).eq(0)
        self.labels = labels.where(counts, 0)
        self.is_label = (counts[..., None] & self.labels[..., None].eq(arange(self.classes))).any(1)
        shortfalls = (1 - rows.gather(1, self.labels)[..., None] + rows[:, None]).relu()
        self.shortfalls = shortfalls.where(counts[..., None] & ~self.is_label[:, None], 0)


@maps("multilabel_margin_loss_forward")
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    own = _Margins(x, target)
    losses = (own.shortfalls.sum((1, 2)) / own.classes).reshape(x.shape[:-1])
    return losses._total(REDUCTIONS[reduction]), own.is_label.reshape(target.shape)


@maps("multilabel_margin_loss_backward")
def _multilabel_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, _: Tensor
) -> Tensor:
    own = _Margins(x, target)
    active = own.shortfalls.gt(0).to(own.shortfalls.dtype)
    slopes: Tensor = active.sum(1).scatter_add(1, own.labels, -active.sum(2)) / own.classes
    rows = slopes.shape[0] if REDUCTIONS[reduction] == "mean" else 1
    return slopes.mul(grad.reshape(-1, 1)).div(rows).reshape(x.shape)
