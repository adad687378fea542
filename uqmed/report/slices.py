"""Choosing the slices that a case is shown by, and shading its image."""

from typing import Any

import numpy as np
from torch import Tensor

from uqmed.report.encoding import shaded
from uqmed.report.views import Box, View

Preview = dict[str, Any]

SLICES, _CANDIDATES, _COARSE_SIDE = 9, 48, 64


def describe(view: View, slices: np.ndarray, start: int) -> Preview:
    return {
        "aspect": view.aspect(view.whole),
        "plane": view.plane,
        "edges": view.edges,
        "slices": slices.tolist(),
        "depth": view.shape[0],
        "start": start,
    }


def filled_slices(view: View, image: Tensor) -> np.ndarray:
    """Some slices that show more than air."""
    slices = spread(np.arange(view.shape[0]), _CANDIDATES)
    if len(slices) <= SLICES:
        return slices
    contrast = view.sample(image[:, :1], slices, view.whole, side=_COARSE_SIDE).std((1, 2, 3))
    return slices[contrast >= 0.2 * contrast.max()]


def choose_slices(
    view: View, worthwhile: np.ndarray, uncertainty: Tensor, box: Box, most: int = SLICES
) -> tuple[np.ndarray, int]:
    """Evenly spread slices, of which one gives way to the most uncertain, and the place of that one among them."""
    candidates = spread(worthwhile if len(worthwhile) else np.arange(view.shape[0]), _CANDIDATES)
    if len(candidates) == 1:
        return candidates, 0
    peak = candidates[view.sample(uncertainty, candidates, box, side=_COARSE_SIDE).sum((1, 2, 3)).argmax()]
    slices = spread(candidates, most)
    start = int(np.abs(slices - peak).argmin())
    slices[start] = peak
    return slices, start


def spread(indices: np.ndarray, most: int) -> np.ndarray:
    count = min(len(indices), most)
    return indices[((np.arange(count) + 0.5) * len(indices) / count).astype(int)]


def shown_channels(maps: Tensor) -> slice:
    """A picture's three channels are colours. Of any others, which may be modalities, the first is shown."""
    return slice(3 if maps.ndim == 4 and maps.shape[1] == 3 else 1)


def channel_note(name: str, maps: Tensor) -> list[str]:
    channels = maps.shape[1]
    return [f"The first of the {name}'s {channels} channels is shown."] if channels > shown_channels(maps).stop else []


def input_layer(view: View, image: Tensor, slices: np.ndarray, box: Box, side: int | None = None) -> list[str]:
    values = view.sample(image[:, shown_channels(image)], slices, box, side=side)
    levels = window(values)
    return [shaded(each, *levels) for each in values]


def window(values: np.ndarray) -> tuple[float, float]:
    """Grey images are stretched, without their few extreme voxels. That would falsify a photograph's colours."""
    least, most = float(values.min()), float(values.max())
    if values.shape[1] == 3:
        return min(least, 0), most
    low, high = np.quantile(values.astype(np.float32), [0.005, 0.998]).tolist()
    return (low, high) if high > low else (least, most)
