"""Arrays as images inside a page."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

# Smaller images are enlarged so much that JPEG's blocks would show.
_LOSSLESS_PIXELS = 96 * 96


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def exact(pixels: np.ndarray) -> str:
    """Of 8-bit (row, column) or (row, column, 3) pixels."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return data_uri(buffer.getvalue(), "png")


def shaded(values: np.ndarray, low: float, high: float) -> str:
    """Of (channel, row, column) values with one or three channels: black at ``low`` and white at ``high``."""
    levels = _levels(values, low, high)
    pixels = levels[0] if len(levels) == 1 else np.moveaxis(levels, 0, -1)
    if levels[0].size <= _LOSSLESS_PIXELS:
        return exact(pixels)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "jpeg", quality=88)
    return data_uri(buffer.getvalue(), "jpeg")


def compact(values: np.ndarray, low: float, high: float) -> str:
    """Of (row, column) values, for the pictures that come by the thousand. JPEG's header would outweigh them."""
    buffer = io.BytesIO()
    Image.fromarray(_levels(values, low, high)).save(buffer, "webp", quality=70, method=2)
    return data_uri(buffer.getvalue(), "webp")


def _levels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return ((values.astype(np.float32) - low) * (255 / (high - low or 1))).clip(0, 255).round().astype(np.uint8)
