"""Reading what another program has predicted."""

from dataclasses import replace
from pathlib import Path

from uqmed.errors import InputError
from uqmed.io.grids import reoriented
from uqmed.io.images import read_image
from uqmed.io.nnunet import label_map_beside, read_probabilities
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_output_scan(path: Path, like: Scan, limits: Limits = Limits()) -> Scan:
    """A float32 map on ``like``'s grid. It is never interpolated, as that would change the prediction."""
    if is_array_file(path):
        beside = label_map_beside(path)
        return read_probabilities(path, like, read_output_scan(beside, like, limits) if beside else None, limits)
    scan = read_image(path, limits)
    if (array := reoriented(scan, like)) is None:
        raise InputError(
            f"{path} ({size_text(scan.shape)}) lies on another grid than its image ({size_text(like.shape)}). "
            "Pass predictions that were saved on their images' grid, or pass the resampled images."
        )
    return replace(scan, array=array, affine=like.affine)
