"""The `options` of `torch.compile`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from snell.driver import settings
from snell.errors import ArgumentError, DeviceError
from snell.quantisation import require_known


@dataclass(frozen=True)
class Options:
    device: str | None = None
    budget: float | None = None
    fallback: bool = True
    freeze: bool = False
    quant: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise ArgumentError(f"snell has no option {name!r}, only {', '.join(known)}")
            if name in ("fallback", "freeze") and not isinstance(value, bool):
                raise ArgumentError(f"option {name!r} is True or False, not {value!r}")
        device = given.get("device")
        options = cls(
            **{**given, "device": str(device) if isinstance(device, torch.device) else device}
        )
        settings.resolve(options.device, options.budget)
        require_known(options.quant)
        if options.quant and not options.freeze:
            raise ArgumentError(
                f"quant={options.quant!r} rounds the weights once, so it needs freeze=True"
            )
        return options

    @property
    def threads(self) -> int | None:
        return None if os.environ.get("SNELL_THREADS") else torch.get_num_threads()

    def device_for(self, tensors: Mapping[str, torch.device]) -> str | None:
        """Tensors on a GPU are computed there. Those on the CPU go to the chosen device."""
        for name, place in ((name, x) for name, x in tensors.items() if x.type == "cuda"):
            own = f"cuda:{place.index or 0}"
            if self.device not in (None, "cuda", own):
                raise DeviceError(
                    f"tensor {name!r} is on {own}, and the option 'device' is {self.device!r}"
                )
            return own
        return self.device
