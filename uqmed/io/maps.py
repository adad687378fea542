"""Writing a map on the grid of the image that it belongs to."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tifffile

from uqmed.files import whole_file
from uqmed.io.nifti import write_nifti
from uqmed.io.pictures import write_label_png
from uqmed.io.scan import Scan


def write_map(stem: Path, array: np.ndarray, like: Scan, names: Mapping[int, str] = {}) -> Path:
    """Write ``array`` of shape (channel, *like.shape) to ``stem`` plus the ending that suits it, and return the path.

    Volumes give ``.nii.gz``, with any ``names`` of its values. Pictures give ``.png`` for one channel of labels, and
    ``.tiff`` for all else.
    """
    if array.shape[1:] != like.shape:
        raise ValueError(f"Expected a map of shape (channel, {like.shape}), got {array.shape}.")
    array = _in_file_type(array)
    is_label_map = array.dtype == np.uint8 and len(array) == 1
    path = stem.with_name(stem.name + (".nii.gz" if not like.is_picture else ".png" if is_label_map else ".tiff"))
    with whole_file(path) as partial:
        if not like.is_picture:
            write_nifti(partial, array, like.affine, has_orientation=like.has_orientation, names=names)
        elif is_label_map:
            write_label_png(partial, array[0])
        else:  # a page for each channel, marked the way that ImageJ does
            tifffile.imwrite(partial, array, imagej=True, photometric="minisblack", metadata={"axes": "CYX"})
    return path


def _in_file_type(array: np.ndarray) -> np.ndarray:
    if array.dtype == bool:
        return array.view(np.uint8)
    if array.dtype != np.uint8 and array.dtype.kind in "iu" and array.min() >= 0 and (top := array.max()) < 2**16:
        return array.astype(np.uint8 if top < 2**8 else np.uint16)
    if array.dtype == np.uint8:
        return array
    return array.astype(np.float32, copy=False)
