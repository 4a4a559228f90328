"""Holds a state-space layer's time step within its limits, for one token as for many.

transformers' mixers do so only when they read several tokens, which is how they were trained.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Limited(TorchFunctionMode):
    """The time step is the one softplus in a mixer."""

    def __init__(self, least: float, most: float) -> None:
        super().__init__()
        self.least, self.most = least, most

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found = function(*args, **(kwargs or {}))
        is_step = function is torch.nn.functional.softplus
        return found.clamp(self.least, self.most) if is_step else found


def hold_to_limits(model: torch.nn.Module) -> None:
    for module in model.modules():
        limits = tuple(getattr(module, "time_step_limit", None) or (0, math.inf))
        if limits != (0, math.inf):
            module.forward = _within(_Limited(*limits), module.forward)


def _within(mode: _Limited, forward: Callable[..., Any]) -> Callable[..., Any]:
    def limited(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return forward(*args, **kwargs)

    return limited
