"""From an image's file to its pixels, as a viewer would show them."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np

from snell import ArgumentError

if TYPE_CHECKING:
    from PIL.Image import Image

Given: TypeAlias = "str | os.PathLike[str] | bytes | Image"

MOST_PIXELS = 1 << 26
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"  # Pillow runs programs for others


def from_url(url: str) -> bytes:
    """Nothing is ever fetched."""
    kind, _, data = url.partition(",")
    if not (kind.lower().startswith("data:") and kind.lower().endswith(";base64")):
        raise ArgumentError("an image must be a data: URL in base64, since snell fetches no other")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise ArgumentError("an image's data: URL isn't valid base64") from None


def decoded(given: Given) -> "Image":
    """In RGB. Of an animation it is the first frame."""
    from PIL.Image import Image

    if isinstance(given, Image):
        return _shown(given)
    if isinstance(given, bytes):
        return _read(io.BytesIO(given))
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"it must be a path, bytes or Pillow's, not {type(given).__name__}")
    try:
        file = Path(given).expanduser().open("rb")
    except OSError as error:
        raise ArgumentError(f"it can't be read: {error.strerror}") from None
    with file:
        return _read(file)


def _read(file: BinaryIO) -> "Image":
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            return _shown(Image.open(file, formats=FORMATS))
    except UnidentifiedImageError:
        raise ArgumentError(f"it is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ArgumentError(f"it has over {MOST_PIXELS:,} pixels") from None
    except ArgumentError:
        raise
    except Exception as error:  # a decoder may raise anything
        raise ArgumentError(f"it is damaged: {error}") from None


def _shown(image: "Image") -> "Image":
    """Upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MOST_PIXELS:
        size = f"{image.width:,} by {image.height:,}"
        raise ArgumentError(f"it has {size} pixels, and may have from 1 to {MOST_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
