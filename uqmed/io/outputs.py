"""Reading what another program has predicted."""

import math
import zipfile
from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.io.grids import is_same_grid, place_on_lattice
from uqmed.io.images import read_image
from uqmed.io.refusals import reading, size_text
from uqmed.io.scan import Limits, Scan

_ARRAY_NAMES = ("probabilities", "softmax")  # nnU-Net 2 and 1


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_output(path: Path, like: Scan, limits: Limits = Limits()) -> np.ndarray:
    """A float32 map of shape (channel, *like.shape). It is never interpolated, as that would change the prediction."""
    if is_array_file(path):
        return _read_nnunet(path, like, limits)
    scan = read_image(path, limits)
    if is_same_grid(scan, like):
        return scan.array
    placement = None if scan.is_picture or like.is_picture else place_on_lattice(scan, like)
    if placement is None or not placement.fills(like.shape):
        raise InputError(
            f"{path} ({size_text(scan.shape)}) lies on another grid than its image ({size_text(like.shape)}). "
            "Pass predictions that were saved on their images' grid, or pass the resampled images."
        )
    return placement.array.copy()


def _read_nnunet(path: Path, like: Scan, limits: Limits) -> np.ndarray:
    """nnU-Net stores (class, k, j, i) with no geometry. The ``.pkl`` beside the file is never opened."""
    with reading(path), zipfile.ZipFile(path) as archive:
        name = next((f"{name}.npy" for name in _ARRAY_NAMES if f"{name}.npy" in archive.namelist()), None)
        if name is None:
            raise InputError(f"{path} holds no array named probabilities. Run nnU-Net with --save_probabilities.")
        with archive.open(name) as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
                file
            )
        if dtype.kind != "f":
            raise InputError(f"{path} holds {dtype} values, not probabilities. Pickled objects are never loaded.")
        expected = [(1, *like.shape), like.shape] if like.is_picture else [like.shape[::-1]]
        if shape[1:] not in expected:
            raise InputError(
                f"{path} has the size {size_text(shape[1:])}, where its image needs {size_text(expected[0])}. "
                "nnU-Net 1 saves cropped probabilities; pass its label maps instead."
            )
        if math.prod(shape) > limits.max_voxels:
            raise InputError(f"{path} holds {math.prod(shape):,} values. Raise --max_voxels to read it.")
        with archive.open(name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    array = array.reshape(-1, *like.shape) if like.is_picture else array.transpose(0, 3, 2, 1)
    array = np.ascontiguousarray(array, np.float32)
    _check_axes(path, array, like, limits)
    return array


def _check_axes(path: Path, probabilities: np.ndarray, like: Scan, limits: Limits) -> None:
    """Some of nnU-Net's readers reorient. The label map that it writes beside the file does have a geometry."""
    for ending in (".nii.gz", ".nii", ".nrrd", ".mha", ".png"):
        if (beside := path.with_name(path.stem + ending)).is_file():
            labels, own = read_output(beside, like, limits)[0], probabilities.argmax(0)
            marked = (labels > 0) | (own > 0)
            if marked.any() and (labels == own)[marked].mean() < 0.5:
                raise InputError(
                    f"{path} does not agree with the label map {beside.name}, so its axes or classes are not those "
                    "of the image. Pass the label maps as predictions instead."
                )
            return
