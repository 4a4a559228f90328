"""The error for a name that snell lacks, which says what to write in its place."""

import difflib
from collections.abc import Iterable
from typing import NoReturn

from snell.errors import MissingError
from snell.tensor.base import origin

_BY_ADVICE = {
    "its result's shape would depend on data: keep the shape, with snell.where, masked_fill, sort"
    " or topk": "argwhere bincount masked_select nonzero unique unique_consecutive",
    "its result is a Python bool, which would depend on data: use (a == b).all() or"
    " a.isclose(b).all()": "allclose equal is_nonzero",
    "a gradient is more nodes of the graph: use snell.autograd.grad(loss, x), and detach() to stop"
    " one": """backward enable_grad grad grad_fn inference_mode is_leaf no_grad register_hook
        requires_grad requires_grad_ retain_grad set_grad_enabled""",
    "the compiler chooses how a tensor lies in memory: use reshape, permute or clone": """
        data_ptr dim_order is_pinned layout pin_memory share_memory_ storage
        storage_offset stride untyped_storage""",
    "a write changes only a tensor's elements: assign the result of the method without the"
    " underscore": """as_strided_ detach_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
        transpose_ unsqueeze_""",
    "random numbers have no hidden state: give seed= to snell.rand, randn, randint or"
    " dropout": "Generator initial_seed manual_seed seed",
    "that is NumPy's name: use to(dtype)": "astype",
    "that is NumPy's name: use clone()": "copy",
    "that is NumPy's name: use unsqueeze": "expand_dims",
    "that is NumPy's name: use snell.tensor": "array",
    "that is JAX's spelling: write y = x.clone(), and then y[i] = value": "at",
}
_ADVICE = {name: advice for advice, names in _BY_ADVICE.items() for name in names.split()}
_THROUGH_TORCH = "if PyTorch has it, import torch and call that, which works on snell's tensors too"


def has_reason(name: str) -> bool:
    """Whether it is left out on purpose, so that PyTorch's own wouldn't work either."""
    return name in _ADVICE


def refuse(owner: str, name: str, known: Iterable[str]) -> NoReturn:
    advice = _ADVICE.get(name)
    if advice is None:
        near = difflib.get_close_matches(name, [x for x in known if not x.startswith("_")], 2, 0.7)
        advice = f"did you mean {' or '.join(near)}? Or " * bool(near) + _THROUGH_TORCH
    raise MissingError(f"{owner} has no {name!r}: {advice}\n  {origin()}")
