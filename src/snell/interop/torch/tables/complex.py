"""Operators with a complex argument or result. One that has no row here is refused.

A value is always what its tensor stands for. So PyTorch's lazy conjugates and negations are made at
once, and the copies that resolve them do nothing.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from snell.fft import spectra
from snell.interop.torch.tables import factories, indexing, pointwise, reductions, views, windows
from snell.interop.torch.tables.registry import COMPLEX, TABLE, Entry, Memory, give_way, table
from snell.tensor import complex_numbers
from snell.tensor.complex.parts import ComplexType, is_complex
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.tensor import Tensor

# Elements. PyTorch's transforms take under half the time of snell's. On more than this, that
# outweighs the cost of cutting the program in two.
LARGEST_TRANSFORM = 1 << 16
REUSED = factories, indexing, pointwise, reductions, views, windows
# Real rows that are linear in the arguments at these places, and so take each part alone
LINEAR = {
    (): "empty empty_strided empty_permuted zeros _efficientzerotensor",
    (0,): """
        alias detach lift_fresh prims::view_of permute transpose.int t flip repeat diagonal
        tril triu select.int unbind.int expand view_copy.default view.default _unsafe_view
        _reshape_alias squeeze unsqueeze prims::collapse_view prims::broadcast_in_dim slice.Tensor
        split.Tensor split_with_sizes cat unfold as_strided prims::as_strided
        reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
        gather index_select index.Tensor _unsafe_index take sum mean cumsum prims::sum
        empty_like new_empty new_empty_strided zeros_like new_zeros scalar_tensor
        unfold_backward masked_scatter_backward
    """,
    (1,): "full",
    (0, 1): """
        slice_scatter select_scatter diagonal_scatter as_strided_scatter full_like fill
    """,
    (0, 2): "constant_pad_nd masked_fill masked_scatter index_put _unsafe_index_put new_full put",
    (0, 3): "index_copy index_fill index_add scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
SAME = """
    abs angle neg reciprocal sqrt rsqrt exp log log2 log10 sin cos tan sinh cosh tanh sigmoid sgn
    isnan isinf eq ne
"""


def _part(name: str, value: Any, is_linear: bool = False) -> Any:
    """The real or the imaginary part of an argument. Only those that the row is linear in split."""
    if isinstance(value, ComplexType):
        return value.part
    if isinstance(value, Memory):
        return value._replace(base=_part(name, value.base, True))
    if isinstance(value, list | tuple):
        return [_part(name, x, is_linear) for x in value]
    if is_complex(value):
        if not is_linear:
            raise NotImplementedError("it takes no complex number there")
        return getattr(value, name)
    if name == "real" or not is_linear:
        return value
    return Tensor._const(0, value.dtype, value._shape) if isinstance(value, Tensor) else 0


def _by_parts(
    function: Callable[..., Any], places: Sequence[int], /, *args: Any, **kwargs: Any
) -> Any:
    def call(name: str) -> Any:
        given = (_part(name, x, n in places) for n, x in enumerate(args))
        return function(*given, **{key: _part(name, x, key == "like") for key, x in kwargs.items()})

    real, imag = call("real"), call("imag")
    if not isinstance(real, Tensor):
        return list(map(ComplexTensor, real, imag))
    first = args[0] if args else None
    is_same = isinstance(first, ComplexTensor) and real is first.real and imag is first.imag
    return first if is_same else ComplexTensor(real, imag)


for _places, _names in LINEAR.items():
    for _name in (x if "::" in x else f"aten::{x}" for x in _names.split()):
        _row = TABLE.get(_name) or TABLE[_name.partition(".")[0]]
        COMPLEX[_name] = Entry(partial(_by_parts, _row.function, _places), _row.extras)


def _promoted(x: Any, like: Any) -> Any:
    """A number or a tensor, in the result's dtype."""
    real = Tensor._tensor(x.real if is_complex(x) else x, like.real.dtype)
    return ComplexTensor(real, x.imag).to(like.dtype) if is_complex(x) else real.to(like.dtype)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _added(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _scaled(a @ b, alpha)
    return product if complex(beta) == 0 else product + _scaled(x, beta)


def _overwritten(_: Any, source: Any, non_blocking: bool = False, *, like: Any) -> Any:
    return complex_numbers.as_tensor(source).to(like.dtype).expand(like.shape)


def _norm(
    x: Any, p: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return abs(x.to(dtype or x.dtype)).norm(p, dim, keepdim)


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    real, imag = (part.var(dim, True, keepdim, correction=correction) for part in (x.real, x.imag))
    return real + imag


def _method(name: str, x: Any, *others: Any) -> Any:
    return getattr(x if is_complex(x) else x.to(ComplexType(x._float_type())), name)(*others)


# Fourier transforms. Their normalisation is twice the power of the size that divides them.


def _transformed(
    kind: Callable[..., Any], x: Any, lengths: Any, norm: int, sign: int, may_fall_back: bool
) -> Any:
    give_way(may_fall_back and x.numel() > LARGEST_TRANSFORM)
    if not all(isinstance(length, int) for length in lengths.values()):
        raise NotImplementedError("its length varies")
    return kind(x, lengths, sign, spectra.factor(lengths, norm / 2))


def _lengths(x: Any, dims: Sequence[int]) -> dict[int, Any]:
    return {dim % x.ndim: x.shape[dim] for dim in dims}


def _complex_to_complex(
    x: Any, dims: Sequence[int], norm: int, forward: bool, *, may_fall_back: bool
) -> Any:
    sign = -1 if forward else 1
    return _transformed(spectra.whole, x, _lengths(x, dims), norm, sign, may_fall_back)


def _real_to_complex(
    x: Any, dims: Sequence[int], norm: int, onesided: bool, *, may_fall_back: bool
) -> Any:
    kind = spectra.halved if onesided else spectra.whole
    return _transformed(kind, x, _lengths(x, dims), norm, -1, may_fall_back)


def _complex_to_real(
    x: Any, dims: Sequence[int], norm: int, length: int, *, may_fall_back: bool
) -> Any:
    lengths = _lengths(x, dims) | {dims[-1] % x.ndim: length}
    return _transformed(spectra.from_half, x, lengths, norm, 1, may_fall_back)


table(
    {
        **{name: partial(_method, name) for name in SAME.split()},
        "complex": complex_numbers.complex,
        "polar": complex_numbers.polar,
        "view_as_complex view_as_complex_copy": complex_numbers.view_as_complex,
        "view_as_real view_as_real_copy": complex_numbers.view_as_real,
        "_conj _conj_copy _conj_physical conj_physical prims::conj": lambda x: x.conj(),
        "_neg_view": operator.neg,
        "_to_copy prims::convert_element_type clone lift_fresh_copy prims::device_put": (
            lambda x, *_, like, **__: x.to(like.dtype)
        ),
        "copy": _overwritten,
        "ones ones_like new_ones": lambda *_, like, **__: like + 1,
        "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
        "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
        "any": lambda x, *args, **kwargs: x.ne(0).any(*args, **kwargs),
        "all": lambda x, *args, **kwargs: x.ne(0).all(*args, **kwargs),
        "mul": operator.mul,
        "div.Tensor div.Scalar true_divide": operator.truediv,
        "pow": lambda a, b, *, like: _promoted(a, like) ** b,
        "mm.default bmm.default mv dot": operator.matmul,
        "addmm.default baddbmm.default": _added,
        "linalg_vector_norm": _norm,
        "var.correction": _variance,
        "std.correction": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
        "_fft_c2c": _complex_to_complex,
        "_fft_r2c": _real_to_complex,
        "_fft_c2r": _complex_to_real,
    },
    COMPLEX,
)
