"""Takes in other libraries' arrays as NumPy arrays, and hands results back in their kind."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.runtime import dlpack


@dataclass(frozen=True)
class Zeros:
    """An array of zeros that takes no memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def is_zero(array: Array) -> bool:
    """Whether every bit is zero. An array that only repeats an element is answered at once."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return not distinct.view(f"u{array.itemsize}").any()


def is_array(value: object) -> bool:
    return (
        isinstance(value, (np.ndarray, np.generic))
        or hasattr(value, "__dlpack__")
        or is_traced_by_jax(value)
    )


def _torch(value: object) -> Any:
    """PyTorch, if this is one of its tensors. DLPack can't carry their bf16 to or from NumPy."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def is_torch(value: object) -> bool:
    return _torch(value) is not None


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return is_traced_by_jax(value) or (jax is not None and isinstance(value, jax.Array))


def is_mutable(value: object) -> bool:
    """Whether `value += 1` changes the array itself."""
    return not (isinstance(value, np.generic) or is_jax(value))


def is_traced_by_jax(value: object) -> bool:
    core = sys.modules.get("jax.core")
    return core is not None and isinstance(value, core.Tracer)


def is_in_dynamo() -> bool:
    """Whether `torch.compile` is tracing the caller, or has given up on it and would still trace
    what it calls. PyTorch must have been imported."""
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def is_traced_by_torch(value: Any) -> bool:
    """Whether PyTorch keeps track of what is done with it, to compile or to differentiate."""
    if not (torch := _torch(value)):
        return False
    return bool(
        torch.compiler.is_compiling()
        or needs_torch(value)
        or torch.jit.is_tracing()
        or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    )


def needs_torch(value: Any) -> bool:
    """Whether it is a tensor that is more than its elements, as one with a gradient to come is."""
    if not (torch := _torch(value)):
        return False
    return bool(
        (value.requires_grad and torch.is_grad_enabled())
        or is_symbolic(value)
        or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def is_symbolic(value: Any) -> bool:
    """Whether it is a tensor whose elements only PyTorch can read, if it has any."""
    if not (torch := _torch(value)):
        return False
    return type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta


def is_plain(value: Any) -> bool:
    """Whether it is elements in the CPU's memory, and nothing more."""
    if torch := _torch(value):
        is_dense = value.is_cpu and value.layout == torch.strided and not value.is_nested
        is_readable = not (value.is_quantized or value.is_complex())
        return is_dense and is_readable and not needs_torch(value)
    if isinstance(value, np.ndarray):
        return not _has_own_arithmetic(value.__class__)
    return not (is_traced_by_jax(value) or dlpack.is_on_gpu(value))


def _has_own_arithmetic(kind: type) -> bool:
    """As masked arrays, matrices and arrays with units have."""
    names = "__mul__", "__array_ufunc__", "__array_function__"
    return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in names)


def borrow(value: Any, stream: int | None, what: str) -> dlpack.Borrowed:
    """An array on a GPU. PyTorch lends only what needs no gradient, from its current device."""
    if not (torch := _torch(value)):
        return dlpack.borrow(value, stream, what)
    with torch.cuda.device(value.device):
        if stream is None:
            return dlpack.borrow(value.detach(), dlpack.NO_STREAM, what)
        return dlpack.borrow(value.detach().resolve_neg().contiguous(), stream, what)


def form(value: Any, what: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of an array, wherever it is."""
    if type(value) is np.ndarray or is_traced_by_jax(value):
        return value.shape, value.dtype
    if needs_torch(value) or (is_torch(value) and value.is_complex()):
        name = str(value.dtype).removeprefix("torch.")
        dtype = dtypes.bf16.numpy if name == "bfloat16" else np.dtype(name)
        return tuple(map(int, value.shape)), dtype
    if dlpack.is_on_gpu(value):
        found = borrow(value, None, what)
        return found.shape, found.dtype
    array = to_numpy(value, what)
    return array.shape, array.dtype


def to_numpy(value: Any, what: str) -> Array:
    require_plain_class(value, what)
    try:
        if torch := _torch(value):
            return _from_torch(torch, value)
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        return np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} can't be read as an array on the CPU: {error}") from None


def require_plain_class(value: object, what: str) -> None:
    kind = value.__class__
    if kind is not np.ndarray and issubclass(kind, np.ndarray) and _has_own_arithmetic(kind):
        advice = "its mask as an array of its own" if hasattr(value, "mask") else "np.asarray of it"
        raise ArgumentError(
            f"{what} is a {kind.__name__}, and snell would take its elements alone: pass {advice}"
        )


class _Capsule(NamedTuple):
    """For NumPy to read. A tensor's own `__dlpack__` takes three times as long."""

    held: object

    def __dlpack__(self, **_: object) -> Any:
        return self.held


def _from_torch(torch: Any, tensor: Any) -> Array:
    """It is read-only."""
    dispatch = torch.utils._python_dispatch
    is_watched = dispatch.is_in_torch_dispatch_mode()  # which would make a fake of a real tensor
    with dispatch._disable_current_modes() if is_watched else contextlib.nullcontext():
        if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            tensor = tensor.detach().clone()  # whose memory holds its values
        is_bf16 = tensor.dtype is torch.bfloat16
        capsule = torch.to_dlpack(tensor.detach().view(torch.int16) if is_bf16 else tensor)
    array: Array = np.from_dlpack(_Capsule(capsule))
    return array.view(dtypes.bf16.numpy) if is_bf16 else array


def to_pairs(value: Any) -> Any:
    """A complex array as a real one of its library, with the parts along a new last dim."""
    if torch := _torch(value):
        return torch.view_as_real(value.resolve_conj())
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)[..., None].view(value.real.dtype)
    return value.__array_namespace__().stack([value.real, value.imag], axis=-1)


def from_pairs(value: Any) -> Any:
    """The reverse, for a result. An empty one has no strides that a view could go by."""
    if torch := _torch(value):
        return torch.view_as_complex(value if value.numel() else value.new_empty(value.shape))
    if isinstance(value, np.ndarray):
        pairs = value.astype(np.promote_types(value.dtype, np.float32), order="C", copy=False)
        return pairs.view(np.promote_types(value.dtype, np.complex64))[..., 0]
    if is_jax(value):
        return sys.modules["jax"].lax.complex(value[..., 0], value[..., 1])
    return value[..., 0] + 1j * value[..., 1]


def like(result: Any, example: Any) -> Any:
    if dlpack.is_on_gpu(result):
        library = _torch(example) or getattr(example, "__array_namespace__", lambda: None)()
        library = library or sys.modules[type(example).__module__.partition(".")[0]]
        return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result
    if torch := _torch(example):
        if result.dtype == dtypes.bf16.numpy:
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().asarray(result)
    return result
