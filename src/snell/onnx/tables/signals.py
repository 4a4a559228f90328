"""Fourier transforms. A last dim of one holds real numbers, and one of two complex ones."""

from typing import Any

import numpy as np
from onnx import TensorProto

from snell import fft
from snell.onnx import elements
from snell.onnx.sizes.questions import Given, dims, fitted, number
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import operator
from snell.onnx.tables.views import axis_of
from snell.tensor.complex_numbers import view_as_complex, view_as_real
from snell.tensor.tensor import Tensor

LONGEST_DIRECT = 64  # frame, that is transformed by a matrix


@operator("DFT")
def _transform(
    x: Tensor,
    length: Given | None = None,
    axis: Given | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    dim = axis_of((1 if opset < 20 else -2) if axis is None else number(axis), x.ndim)
    given = dims().fixed(x._shape[dim])
    x = fitted(x, [given, *[None] * (x.ndim - dim - 1)])
    is_real = dims().fixed(x._shape[-1]) == 1
    signal: Any = widely(x)[..., 0] if is_real else view_as_complex(widely(x))
    count = None if length is None else number(length)
    if onesided and inverse:
        real: Tensor = fft.irfft(signal, count, dim)
        return real.unsqueeze(-1).to(x.dtype)
    transform = fft.rfft if onesided else fft.ifft if inverse else fft.fft
    return view_as_real(transform(signal, count, dim)).to(x.dtype)


def _directly(frames: Tensor, window: Tensor | None, bins: int) -> Tensor:
    """By a matrix, in f64. The butterflies of a fast transform cancel exactly on a constant signal,
    where ONNX Runtime's leaves a trace. Vocoders divide the two parts to find the phase, and 0 / 0
    would make all of their sound NaN."""
    length = frames.shape[-1]
    angles = np.outer(np.arange(length), np.arange(bins)) * (-2 * np.pi / length)
    waves = Tensor._tensor(np.stack([np.cos(angles), np.sin(angles)], -1).reshape(length, -1))
    waves = waves if window is None else waves * window.double()[:, None]
    return (frames.double() @ waves).unflatten(-1, (bins, 2)).to(frames.dtype)


@operator("STFT")
def _short_time(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    onesided: int = 1,
) -> Tensor:
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal
    whole = signal._shape[1] if window is None else window._shape[0]
    length = dims().fixed(whole) if frame_length is None else number(frame_length)
    frames = signal.unfold(1, length, number(step)).mT
    if length <= LONGEST_DIRECT and signal.shape[-1] == 1:
        return _directly(frames[..., 0], window, length // 2 + 1 if onesided else length)
    frames = frames if window is None else frames * window[:, None]
    return _transform(frames, opset=20, onesided=onesided and signal.shape[-1] == 1)


@operator("MelWeightMatrix")
def _mel_weights(*given: Tensor, output_datatype: int = TensorProto.FLOAT) -> Any:
    """Triangles, whose corners are rounded down to bins of the spectrum."""
    bands, length, rate, low, high = map(number, given)
    low, high = (2595 * np.log10(1 + x / 700) for x in (low, high))
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling)).clip(0)
    return Tensor._tensor(weights.astype(elements.numpy(output_datatype)))
