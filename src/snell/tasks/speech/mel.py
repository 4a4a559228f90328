"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from snell.tasks.traced import Floats

AT_ONCE = 1024  # frames, so that an hour of sound needs little more memory than its result
DECADES = 8  # below the loudest value, past which all are alike


def spectrogram(samples: Floats, filters: Floats, hop: int) -> Floats:
    """Of the shape (mels, frames). `filters` has the shape (frequencies, mels)."""
    width = 2 * (len(filters) - 1)
    hann = np.hanning(width + 1)[:-1].astype(np.float32)
    padded = np.pad(samples, width // 2, "reflect")
    frames = sliding_window_view(padded, width)[::hop][: len(samples) // hop]
    mels = np.empty((len(frames), filters.shape[1]), np.float32)
    for start in range(0, len(frames), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        spectrum = np.fft.rfft(frames[part] * hann)
        mels[part] = np.log10(np.maximum(np.abs(spectrum) ** 2 @ filters, 1e-10))
    np.maximum(mels, mels.max() - DECADES, out=mels)
    mels += 4
    mels /= 4
    return mels.T
