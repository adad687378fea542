"""nnU-Net's ``.npz`` of probabilities. It has no geometry, and the ``.pkl`` beside it is never opened."""

import zipfile
from itertools import permutations, product
from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.io.npz import StoredArray
from uqmed.io.refusals import check_finite, reading, size_text
from uqmed.io.scan import Limits, Scan

_ARRAY_NAMES = ("probabilities", "softmax")  # nnU-Net 2 and 1
_LABEL_MAP_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif", ".tiff")
# Shares of the marked voxels. The label map is the likeliest class, so only rounding or a postprocessing parts them.
_SAME, _NEAR = 0.99, 0.9
_VOXELS_COMPARED = 200_000  # for each of up to 48 orientations


def label_map_beside(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path.with_suffix(ending) for ending in _LABEL_MAP_ENDINGS)), None)


def read_probabilities(path: Path, like: Scan, labels: Scan | None, limits: Limits) -> Scan:
    """Some of nnU-Net's readers reorient the array. Its label map, here on ``like``'s grid, shows the way back."""
    stored = _read_array(path, like, limits)
    if labels is None:
        if stored.shape[1:] != like.shape:
            raise InputError(f"{path} has other axes than its image. Put nnU-Net's label map beside it, to orient it.")
        doubt = "The file has no label map beside it, so the order and sense of its axes are a guess."
        return Scan(np.array(stored, np.float32, order="C"), like.affine, doubts=(doubt,))
    array, doubts = _oriented(path, stored, labels.array[0])
    return Scan(np.array(array, np.float32, order="C"), like.affine, doubts=doubts + labels.doubts)


def _read_array(path: Path, like: Scan, limits: Limits) -> np.ndarray:
    """As (class, i, j, k) or (class, row, column), if nnU-Net did not reorient."""
    with reading(path), zipfile.ZipFile(path) as archive:
        name = next((name for name in _ARRAY_NAMES if f"{name}.npy" in archive.namelist()), None)
    if name is None:
        raise InputError(f"{path} holds no array named probabilities. Run nnU-Net with --save_probabilities.")
    stored = StoredArray(path, name, limits)
    if stored.dtype.kind != "f":
        raise InputError(f"{path} holds {stored.dtype} values, not probabilities. Pass nnU-Net's own file.")
    shape = stored.shape
    space = shape[2:] if like.is_picture and len(shape) == 4 and shape[1] == 1 else shape[1:]
    if sorted(space) != sorted(like.shape):
        raise InputError(
            f"{path} has the size {size_text(shape[1:])}, where its image has {size_text(like.shape)}. "
            "nnU-Net 1 saves cropped probabilities; pass its label maps instead."
        )
    check_finite(path, array := stored.whole())
    return array.reshape(-1, *space) if like.is_picture else array.transpose(0, 3, 2, 1)


def _oriented(path: Path, stored: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    likeliest = _orientations(stored.argmax(0, keepdims=True), labels.shape)
    marked = np.flatnonzero(labels)
    probes = np.unravel_index(marked[:: len(marked) // _VOXELS_COMPARED + 1], labels.shape)
    misses = np.array([np.count_nonzero(own[0][probes] != labels[probes]) for own in likeliest])
    best = int(misses.argmin())
    own = likeliest[best][0]
    agreement = 1 - np.count_nonzero(own != labels) / (np.count_nonzero((own != 0) | (labels != 0)) or 1)
    if agreement < _NEAR:
        raise InputError(
            f"{path} does not agree with the label map beside it in any orientation. "
            "Keep the two files of one prediction together, or pass the label maps as predictions."
        )
    turned = _orientations(stored, labels.shape)
    rivals = (turned[rival] for rival in np.flatnonzero(misses <= 2 * misses[best]) if rival != best)
    if any(not np.array_equal(rival, turned[best]) for rival in rivals):
        return turned[best], ("The file fits its label map in several orientations, so its own is a guess.",)
    if agreement < _SAME:
        return turned[best], (f"The file differs from its label map in {1 - agreement:.1%} of the marked voxels.",)
    return turned[best], ()


def _orientations(array: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Every view of (channel, ...) with its axes swapped or flipped that has this shape, the unchanged one first."""
    swapped = (array.transpose(0, *order) for order in permutations(range(1, array.ndim)))
    flips = list(product((slice(None), slice(None, None, -1)), repeat=len(shape)))
    return [view[:, *flip] for view in swapped if view.shape[1:] == shape for flip in flips]
