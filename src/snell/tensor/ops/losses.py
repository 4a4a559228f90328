"""The losses of `torch.nn.functional`. Narrow floats are computed in f32 and rounded once."""

from typing import Any, Self

from snell.errors import ArgumentError, DTypeError
from snell.ir.dtypes import DType, i64, widened
from snell.tensor.base import fail
from snell.tensor.ops.activations import Activations
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.checks import Checks
from snell.tensor.ops.elementary import Elementary
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.views import with_size

LOWEST_LOG, LEAST_DIVISOR = -100, 1e-12  # as in PyTorch, for a binary cross entropy and its slope
NO_PROBABILITY = "binary_cross_entropy: all elements of {} should be between 0 and 1"


class Losses(Activations, Checks, Elementary, Indexing):
    __slots__ = ()

    def _against(self, target: Operand) -> tuple[Self, Self, DType]:
        """Both as the floats that a loss is computed in, and the type of the result."""
        dtype = self._float_type(target)
        return self.to(widened(dtype)), self._tensor(target, widened(dtype)), dtype

    def _total(self, reduction: str, weights: Self | None = None) -> Self:
        """Of losses. Their mean is over the sum of `weights`, if there are any."""
        if reduction not in ("none", "sum", "mean"):
            fail(f"reduction is 'none', 'sum' or 'mean', not {reduction!r}", ArgumentError)
        if reduction == "mean":
            return self.mean() if weights is None else self.sum() / weights.sum()
        return self.sum() if reduction == "sum" else self

    def _weighted(self, weight: Operand) -> Self:
        return self if weight is None else self * self._tensor(weight, self.dtype).expand_as(self)

    # Distances

    def mse_loss(self, target: Operand, reduction: str = "mean") -> Self:
        x, y, dtype = self._against(target)
        return (x - y).square()._total(reduction).to(dtype)

    def l1_loss(self, target: Operand, reduction: str = "mean") -> Self:
        x, y, dtype = self._against(target)
        return (x - y).abs()._total(reduction).to(dtype)

    def smooth_l1_loss(self, target: Operand, reduction: str = "mean", beta: float = 1.0) -> Self:
        if beta < 0:
            fail(f"smooth_l1_loss's beta is zero or more, not {beta}", ArgumentError)
        x, y, dtype = self._against(target)
        error = (x - y)._magnitude()
        losses = self._select(error < beta, error / beta * error * 0.5, error - beta / 2)
        return losses._total(reduction).to(dtype)

    def huber_loss(self, target: Operand, reduction: str = "mean", delta: float = 1.0) -> Self:
        if delta <= 0:
            fail(f"huber_loss's delta is more than zero, not {delta}", ArgumentError)
        x, y, dtype = self._against(target)
        error = (x - y)._magnitude()
        losses = self._select(error < delta, error * 0.5 * error, (error - delta / 2) * delta)
        return losses._total(reduction).to(dtype)

    def cosine_similarity(self, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Self:
        x, y, dtype = self._against(x2)
        both = (v.expand_as(x + y) for v in (x, y))
        x, y = (v / v.square().sum(dim, True)._root().clamp_min(eps) for v in both)
        return (x * y).sum(dim).to(dtype)

    # Two classes

    def _same_shape(self, target: Self) -> None:
        if target._shape != self._shape:
            fail(f"a target of shape {target.shape} doesn't fit an input of shape {self.shape}")

    def binary_cross_entropy(
        self, target: Operand, weight: Operand = None, reduction: str = "mean"
    ) -> Self:
        """A probability or a target outside zero to one is a `CheckError` in the call."""
        p, y, dtype = self._against(target)
        p._same_shape(y)
        for x, name in ((p, "input"), (y, "target")):
            p = p._requiring((x >= 0) & (x <= 1), NO_PROBABILITY.format(name))
        losses = (y - 1) * (-p).log1p().clamp_min(LOWEST_LOG) - y * p.log().clamp_min(LOWEST_LOG)

        def logarithm(x: Self) -> Self:
            return x.clamp_min(LEAST_DIVISOR)._as_if(lambda: x).log()

        def formula() -> Any:
            q = p.detach().where(p.eq(y) & (p.eq(0) | p.eq(1)), p)  # flat there, as in PyTorch
            return (y - 1) * logarithm(1 - q) - y * logarithm(q)

        losses = losses._as_if(formula)
        return losses._weighted(weight)._total(reduction).to(dtype)

    def binary_cross_entropy_with_logits(
        self,
        target: Operand,
        weight: Operand = None,
        pos_weight: Operand = None,
        reduction: str = "mean",
    ) -> Self:
        x, y, dtype = self._against(target)
        x._same_shape(y)
        losses = (y - 1) * (-x).logsigmoid() - y._weighted(pos_weight) * x.logsigmoid()
        return losses._weighted(weight)._total(reduction).to(dtype)

    # Many classes, along dim 1 or the only dim

    def kl_div(self, target: Operand, reduction: str = "mean", log_target: bool = False) -> Self:
        """This tensor holds logarithms. The reduction may also be 'batchmean'."""
        x, y, dtype = self._against(target)
        losses = y.exp() * (y - x) if log_target else y.xlogy(y) - y * x
        if reduction == "batchmean":
            return (losses.sum() / (self.shape[0] if self.ndim else 1)).to(dtype)
        return losses._total(reduction).to(dtype)

    def nll_loss(
        self,
        target: Operand,
        weight: Operand = None,
        reduction: str = "mean",
        ignore_index: int = -100,
    ) -> Self:
        self._need_floats("nll_loss")
        logs = self.to(widened(self.dtype))
        return logs._surprise(target, weight, reduction, ignore_index, 0).to(self.dtype)

    def cross_entropy(
        self,
        target: Operand,
        weight: Operand = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Self:
        """The target holds each sample's class, or else the probability of every class."""
        self._need_floats("cross_entropy")
        if not 0 <= label_smoothing <= 1:
            fail(f"label_smoothing is from zero to one, not {label_smoothing}", ArgumentError)
        dim, target = self._class_dim(), self._tensor(target)
        logs = self.to(widened(self.dtype)).log_softmax(dim)
        if not target.dtype.is_float:
            loss = logs._surprise(target, weight, reduction, ignore_index, label_smoothing)
            return loss.to(self.dtype)
        _, chances, dtype = self._against(target)
        self._same_shape(chances)
        if label_smoothing:
            chances = chances * (1 - label_smoothing) + label_smoothing / logs._class_count()
        losses = -(logs * chances * logs._class_weights(weight)).sum(dim)
        return losses._total(reduction).to(dtype)

    def _class_dim(self) -> int:
        return min(self.ndim - 1, 1) if self.ndim else fail("a scalar has no dim of classes")

    def _class_count(self) -> Self:
        return self._tensor(self.shape[self._class_dim()], self.dtype)

    def _class_weights(self, weight: Operand) -> Self:
        """At every element."""
        if weight is None:
            return self._const(1, self.dtype, self._shape)
        dim, weights = self._class_dim(), self._tensor(weight, self.dtype)
        if weights._shape != (self._shape[dim],):
            fail(f"{self.shape[dim]} classes need as many weights, not shape {weights.shape}")
        return self._along(weights, self._shape, dim)

    def _surprise(
        self, target: Operand, weight: Operand, reduction: str, ignore_index: int, smoothing: float
    ) -> Self:
        """Of logarithms of probabilities, at the classes that the target names."""
        dim, classes = self._class_dim(), self._tensor(target)
        if not classes.dtype.is_integer:
            fail(f"classes must be integers, not {classes.dtype}", DTypeError)
        if self.ndim == 1 and classes.shape == (1,):
            classes = classes.reshape(())
        if classes._shape != with_size(self._shape, dim):
            fail(f"classes of shape {classes.shape} don't fit an input of shape {self.shape}")
        ignored = classes.eq(ignore_index)
        index = classes.to(i64).masked_fill(ignored, 0).unsqueeze(dim)
        weights = self._class_weights(weight)
        chosen = 1 if weight is None else weights.gather(dim, index).squeeze(dim)
        logs = self.gather(dim, index).squeeze(dim) * chosen
        if smoothing:
            spread = (self * weights).sum(dim) / self._class_count()
            logs = logs * (1 - smoothing) + spread * smoothing
        counted = self._select(ignored, 0, self._tensor(chosen, self.dtype))
        return (-logs).masked_fill(ignored, 0)._total(reduction, counted)
