"""nnU-Net's ``.npz`` of probabilities. It has no geometry, and the ``.pkl`` beside it is never opened."""

import zipfile
from collections.abc import Iterator
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uqmed.errors import InputError
from uqmed.io.npz import StoredArray
from uqmed.io.refusals import check_finite, reading, size_text
from uqmed.io.scan import Limits, Scan
from uqmed.structures import Box

_ARRAY_NAMES = ("probabilities", "softmax")  # nnU-Net 2 and 1
_LABEL_MAP_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif", ".tiff")
# Shares of the marked voxels. The label map is the likeliest class, so only rounding or a postprocessing parts them.
_SAME, _NEAR = 0.99, 0.9
_VOXELS_COMPARED = 200_000  # for each of up to 48 orientations


class Turn(NamedTuple):
    """A swap of axes, and then flips."""

    order: tuple[int, ...]
    flips: tuple[bool, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order)[tuple(slice(None, None, -1 if flip else 1) for flip in self.flips)]

    def of_box(self, box: Box, turned_shape: tuple[int, ...]) -> Box:
        spans = zip((box[axis] for axis in self.order), self.flips, turned_shape, strict=True)
        return tuple(slice(side - span.stop, side - span.start) if flip else span for span, flip, side in spans)


def label_map_beside(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path.with_suffix(ending) for ending in _LABEL_MAP_ENDINGS)), None)


def open_probabilities(path: Path, limits: Limits) -> StoredArray:
    with reading(path), zipfile.ZipFile(path) as archive:
        name = next((name for name in _ARRAY_NAMES if f"{name}.npy" in archive.namelist()), None)
    if name is None:
        raise InputError(f"{path} holds no array named probabilities. Run nnU-Net with --save_probabilities.")
    stored = StoredArray(path, name, limits)
    if stored.dtype.kind != "f":
        raise InputError(f"{path} holds {stored.dtype} values, not probabilities. Pass nnU-Net's own file.")
    return stored


def read_channels(path: Path, like: Scan, limits: Limits) -> Iterator[np.ndarray]:
    """One at a time, as (i, j, k) or (row, column) if nnU-Net did not reorient."""
    stored = open_probabilities(path, limits)
    shape = stored.shape
    space = shape[2:] if like.is_picture and len(shape) == 4 and shape[1] == 1 else shape[1:]
    if sorted(space) != sorted(like.shape):
        raise InputError(
            f"{path} has the size {size_text(shape[1:])}, where its image has {size_text(like.shape)}. "
            "nnU-Net 1 saves cropped probabilities; pass its label maps instead."
        )
    for index in range(shape[0]):
        with reading(path):
            check_finite(path, channel := stored.row(index))
        yield channel.reshape(space) if like.is_picture else channel.T


def orientation(
    path: Path, likeliest: np.ndarray, first: np.ndarray, labels: np.ndarray | None, shape: tuple[int, ...]
) -> tuple[Turn, tuple[str, ...]]:
    """Some of nnU-Net's readers reorient the array. Its label map, on the image's grid, shows the way back.

    ``likeliest`` holds the array's own labels, and ``first`` its first channel. Also gives any doubts.
    """
    orders = (order for order in permutations(range(len(shape))) if likeliest.transpose(order).shape == shape)
    turns = [Turn(order, flips) for order in orders for flips in product((False, True), repeat=len(shape))]
    if labels is None:
        if likeliest.shape != shape:
            raise InputError(f"{path} has other axes than its image. Put nnU-Net's label map beside it, to orient it.")
        return turns[0], ("The file has no label map beside it, so the order and sense of its axes are a guess.",)
    marked = np.flatnonzero(labels.T)
    probes = np.unravel_index(marked[:: len(marked) // _VOXELS_COMPARED + 1], shape[::-1])[::-1]
    misses = np.array([np.count_nonzero(turn(likeliest)[probes] != labels[probes]) for turn in turns])
    own = (best := turns[misses.argmin()])(likeliest)
    agreement = 1 - np.count_nonzero(own != labels) / (np.count_nonzero((own != 0) | (labels != 0)) or 1)
    if agreement < _NEAR:
        raise InputError(
            f"{path} does not agree with the label map beside it in any orientation. "
            "Keep the two files of one prediction together, or pass the label maps as predictions."
        )
    rivals = (turns[rival] for rival in np.flatnonzero(misses <= 2 * misses.min()))
    if any(rival != best and not np.array_equal(rival(first), best(first)) for rival in rivals):
        return best, ("The file fits its label map in several orientations, so its own is a guess.",)
    if agreement < _SAME:
        return best, (f"The file differs from its label map in {1 - agreement:.1%} of the marked voxels.",)
    return best, ()
