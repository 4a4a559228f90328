"""Tells whether the tensors that a program took as its weights are still as they were."""

import operator
import weakref
from collections.abc import Sequence

import torch

_VERSION = operator.attrgetter("_version")


class Frozen:
    """A model has hundreds, and each call tests them all. So each fact has a list of its own,
    which is compared with no loop in Python."""

    def __init__(self) -> None:
        self.places: list[int] = []  # among a call's tensors
        self._references: list[weakref.ref[torch.Tensor]] = []
        self._addresses: list[int] = []
        self._versions: dict[int, int] = {}  # by place. A tensor of inference mode has none

    def add(self, place: int, tensor: torch.Tensor) -> None:
        self.places.append(place)
        self._references.append(weakref.ref(tensor))
        self._addresses.append(tensor.data_ptr())
        if not tensor.is_inference():
            self._versions[place] = tensor._version

    @property
    def are_alive(self) -> bool:
        return all(reference() is not None for reference in self._references)

    def are_among(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether each is in its place, and unchanged."""
        given = list(map(tensors.__getitem__, self.places))
        if not all(map(operator.is_, given, map(operator.call, self._references))):
            return False
        versions = map(_VERSION, map(tensors.__getitem__, self._versions))
        is_unmoved = list(map(torch.Tensor.data_ptr, given)) == self._addresses
        return is_unmoved and list(versions) == list(self._versions.values())

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The places that hold the same tensor as before, with other contents."""
        found = set()
        for n, old, address in zip(self.places, self._references, self._addresses, strict=True):
            if old() is tensors[n]:
                is_written = n in self._versions and tensors[n]._version != self._versions[n]
                if is_written or tensors[n].data_ptr() != address:
                    found.add(n)
        return found
