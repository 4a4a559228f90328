"""Tuples, lists and dicts, in which None holds nothing, and a complex value two parts."""

from collections.abc import Iterable, Iterator
from typing import Any

from snell.tensor.complex.parts import is_complex, parts_of
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.complex_numbers import as_tensor


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict | list | tuple):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    if is_complex(tree):
        return list(parts_of(tree if type(tree) is complex else as_tensor(tree)))
    return [] if tree is None else [tree]


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """The same structure, with other leaves."""
    return _filled(tree, iter(values))


def _filled(tree: Any, values: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(item, values) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_filled(item, values) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    if is_complex(tree):
        return ComplexTensor(next(values), next(values))
    return None if tree is None else next(values)


def matched(tree: Any, like: Any) -> list[Any] | None:
    """Its leaves in the order of those of `like`, or None if their structures differ."""
    if isinstance(like, dict) and isinstance(tree, dict) and tree.keys() == like.keys():
        pairs = [(tree[key], item) for key, item in like.items()]
    elif isinstance(like, list | tuple) and isinstance(tree, list | tuple):
        if len(tree) != len(like):
            return None
        pairs = list(zip(tree, like, strict=True))
    else:
        has_branches = any(isinstance(x, dict | list | tuple) for x in (tree, like))
        is_alike = len(leaves(tree)) == len(leaves(like))
        return leaves(tree) if is_alike and not has_branches else None
    found = []
    for pair in pairs:
        if (own := matched(*pair)) is None:
            return None
        found += own
    return found
