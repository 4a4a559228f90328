"""Samples a volume at the points of a grid."""

from typing import Any

from snell.interop.torch.tables.registry import last_resorts
from snell.tensor.ops.sampling import MODES, PADDINGS, grid_sample
from snell.tensor.tensor import Tensor


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Any:
    if MODES[mode] == "cubic":
        raise NotImplementedError("it has no cubic sampling of a volume")
    return grid_sample(x, grid, MODES[mode], PADDINGS[padding], aligned)


last_resorts({"grid_sampler_3d": _grid_sample})
