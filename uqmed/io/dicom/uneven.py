"""Series whose slices lie closer in one part than in another, as those of many head CTs do."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from uqmed.io.scan import Scan
from uqmed.structures.masks import Mask

_SAME = 0.02  # of a distance
_MOST_PARTS = 3
_WIDEST_RATIO = 8


def has_parts(distances: np.ndarray, instance_numbers: Sequence[object]) -> bool:
    """Whether the distances form a few even runs. A missing slice gives one long step, or a jump in the numbers."""
    changes = np.abs(np.diff(distances)) > _SAME * distances[1:]
    lengths = [len(list(run)) for _, run in groupby(np.append(0, changes.cumsum()))]
    starts = np.cumsum([0, *lengths[:-1]])
    # One step from a part to the next may lie between their two spacings.
    is_bridge = [
        0 < start < len(distances) - 1
        and (distances[start] - distances[start - 1]) * (distances[start + 1] - distances[start]) > 0
        for start in starts
    ]
    parts = [length for length, bridges in zip(lengths, is_bridge, strict=True) if length > 1 or not bridges]
    known = [number for number in instance_numbers if isinstance(number, int)]
    is_counted = len(set(known)) == len(instance_numbers)
    is_complete = max(known) - min(known) < len(known) if is_counted else min(parts) > 3
    is_even = 1 < len(parts) <= _MOST_PARTS and min(parts) > 1
    return bool(is_even and is_complete and distances.max() <= _WIDEST_RATIO * distances.min())


def resampled(slices: np.ndarray, acquired: np.ndarray) -> np.ndarray:
    """(channel, slice, ...) at the places ``acquired``, linearly at every whole number."""
    places = np.interp(np.arange(round(acquired[-1]) + 1), acquired, np.arange(len(acquired)))
    result = np.empty((len(slices), len(places), *slices.shape[2:]), np.float32)
    for index, place in enumerate(places):
        below = min(int(place), len(acquired) - 2)
        result[:, index] = slices[:, below] * (below + 1 - place) + slices[:, below + 1] * (place - below)
    return result


def as_acquired(like: Scan) -> Scan:
    """A grid with one voxel for each acquired slice, on which contours and segments are drawn."""
    return like if like.acquired is None else Scan.blank((*like.shape[:2], len(like.acquired)), like.affine)


def acquired_index(places: np.ndarray, like: Scan) -> np.ndarray:
    """Of places along the resampled grid's last axis."""
    assert like.acquired is not None
    beyond = places - np.clip(places, 0, like.acquired[-1])
    return np.interp(places, like.acquired, np.arange(len(like.acquired))) + beyond


def on_resampled(mask: Mask, like: Scan) -> Mask:
    """Each slice of ``like`` gets the mask of the nearest acquired one."""
    if like.acquired is None or not mask.count:
        return mask
    nearest = acquired_index(np.arange(like.shape[2]), like).round().astype(int)
    box = (*mask.box[:2], slice(0, len(like.acquired)))
    return Mask.of(mask.within(box)[..., nearest], box)
