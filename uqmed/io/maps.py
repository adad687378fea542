"""Writing a map on the grid of the image that it belongs to."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from uqmed.files import whole_file
from uqmed.io.nifti import write_nifti
from uqmed.io.pictures import write_label_png
from uqmed.io.scan import Scan


def write_map(stem: Path, array: np.ndarray, like: Scan) -> Path:
    """Write ``array`` of shape (channel, *like.shape) to ``stem`` plus the ending that suits it, and return the path.

    Volumes give ``.nii.gz``. Pictures give ``.png`` for one channel of labels, and ``.tiff`` for all else.
    """
    if array.shape[1:] != like.shape:
        raise ValueError(f"Expected a map of shape (channel, {like.shape}), got {array.shape}.")
    array = _in_file_type(array)
    if not like.is_picture:
        return _write(
            stem, ".nii.gz", lambda path: write_nifti(path, array, like.affine, has_orientation=like.has_orientation)
        )
    if array.dtype == np.uint8 and len(array) == 1:
        return _write(stem, ".png", lambda path: write_label_png(path, array[0]))
    from uqmed.io.tiff import write_tiff

    return _write(stem, ".tiff", lambda path: write_tiff(path, array))


def _write(stem: Path, ending: str, write: Callable[[Path], None]) -> Path:
    path = stem.with_name(stem.name + ending)
    with whole_file(path) as partial:
        write(partial)
    return path


def _in_file_type(array: np.ndarray) -> np.ndarray:
    if array.dtype == bool:
        return array.view(np.uint8)
    if array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(np.uint8, copy=False)
    return array.astype(np.float32, copy=False)
