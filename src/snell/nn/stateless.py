"""Dropout, pooling and losses as layers: each keeps the settings for one `Tensor` method."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import snell
from snell import Tensor
from snell.nn.layers import Each
from snell.nn.parameters import Parameters


@dataclass(frozen=True, eq=False)
class Dropout:
    parameters: Parameters
    p: float = 0.5

    def __call__(self, x: Tensor) -> Tensor:
        is_on = self.parameters.training and self.p
        return snell.dropout(x, self.p, seed=self.parameters.seed()) if is_on else x


class _Method:
    method: ClassVar[str]

    def __init_subclass__(cls, method: str = "") -> None:
        cls.method = method

    def __call__(self, x: Tensor, *others: Tensor) -> Tensor:
        result: Tensor = getattr(x, self.method)(*others, **vars(self))
        return result


@dataclass(frozen=True)
class _Pool(_Method):
    kernel_size: Each
    stride: Each | None = None
    padding: Each = 0
    _: KW_ONLY
    ceil_mode: bool = False


class MaxPool1d(_Pool, method="max_pool1d"): ...


class MaxPool2d(_Pool, method="max_pool2d"): ...


class AvgPool1d(_Pool, method="avg_pool1d"): ...


class AvgPool2d(_Pool, method="avg_pool2d"): ...


@dataclass(frozen=True)
class AdaptiveAvgPool2d(_Method, method="adaptive_avg_pool2d"):
    output_size: Each


@dataclass(frozen=True, kw_only=True)
class _Loss(_Method):
    reduction: str = "mean"


class MSELoss(_Loss, method="mse_loss"): ...


class L1Loss(_Loss, method="l1_loss"): ...


@dataclass(frozen=True, kw_only=True)
class BCEWithLogitsLoss(_Loss, method="binary_cross_entropy_with_logits"):
    weight: Tensor | None = None
    pos_weight: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class CrossEntropyLoss(_Loss, method="cross_entropy"):
    weight: Tensor | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
