"""Where the frames of DICOM files lie, and the regular grid that they form."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.io.dicom.datasets import frame_count, functional_group, number, numbers
from uqmed.io.dicom.uneven import has_parts
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.refusals import describe
from uqmed.io.scan import Source

POSITION_TOLERANCE = 0.1  # voxels: scanners round their positions, while a missing slice shifts one by a half or more
SAME_POSITION = 0.001  # mm


@dataclass(frozen=True)
class Frame:
    """One slice, in LPS millimetres."""

    path: Path
    header: Dataset
    index: int
    position: np.ndarray
    axes: np.ndarray  # (3, 2): the steps to the next column and to the next row

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.axes.T)
        return normal / np.linalg.norm(normal)

    @property
    def thickness(self) -> float:
        """0 where the file states none."""
        measures = self.group("PixelMeasuresSequence")
        return abs(number(measures, "SpacingBetweenSlices", 0) or number(measures, "SliceThickness", 0))

    def group(self, keyword: str) -> Dataset:
        return functional_group(self.header, self.index, keyword)

    def affine(self, step: np.ndarray) -> np.ndarray:
        """From (column, row, slice) to RAS, for a stack that starts at this frame."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.axes, step, self.position])
        return LPS_TO_RAS @ affine


def locate_frames(path: Path, header: Dataset) -> list[Frame]:
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise InputError(f"{path} is a mosaic of many slices in one frame. Convert it to NIfTI first.")
    if len(offsets := np.atleast_1d(numbers(header.get("GridFrameOffsetVector") or ()))) == frame_count(header) > 1:
        first = _locate(path, header, 0)  # an RT dose
        positions = first.position + np.outer(offsets - offsets[0], first.normal)
        return [replace(first, index=index, position=position) for index, position in enumerate(positions)]
    if frame_count(header) > 1 and "PerFrameFunctionalGroupsSequence" not in header:
        raise InputError(
            f"{path} has {frame_count(header)} frames but no position for each. Convert it to NIfTI first."
        )
    return [_locate(path, header, index) for index in range(frame_count(header))]


class Stack(NamedTuple):
    frames: list[Frame]  # in the order of the volume's last axis
    affine: np.ndarray
    acquired: np.ndarray | None = None  # as in ``Scan``


def stack_frames(source: Source, frames: list[Frame]) -> Stack:
    """Order the frames in space. A tilted gantry gives a sheared affine, and uneven slices that of the closest."""
    _check_parallel(source, frames)
    normal = frames[0].normal
    frames = sorted(frames, key=lambda frame: frame.position @ normal)
    first = frames[0]
    if len(frames) == 1:
        return Stack(frames, first.affine(normal * (first.thickness or 1)))
    offsets = np.array([frame.position for frame in frames]) - first.position
    heights = offsets @ normal
    if (distances := np.diff(heights)).min() < SAME_POSITION:
        raise InputError(
            f"{describe(source)} has different images at the position of slice {distances.argmin() + 1}, and no tag "
            "tells them apart as echoes or phases. Export one volume a series."
        )
    steps, acquired = len(frames) - 1, None
    if np.abs(heights / heights[-1] * steps - np.arange(len(frames))).max() > POSITION_TOLERANCE:
        if not has_parts(distances, [frame.header.get("InstanceNumber") for frame in frames]):
            raise InputError(_name_gap(source, frames, distances))
        steps = round(heights[-1] / distances.min())
        acquired = heights / heights[-1] * steps
    # Rounding alone must not give a shear, which many programs refuse.
    for step in (normal * heights[-1] / steps, offsets[-1] / steps):
        if np.abs(np.linalg.solve(np.column_stack([first.axes, step]), offsets.T)[:2]).max() <= POSITION_TOLERANCE:
            return Stack(frames, first.affine(step), acquired)
    raise InputError(f"{describe(source)} has slices that are shifted against each other. Resample it to one grid.")


def _locate(path: Path, header: Dataset, index: int) -> Frame:
    def vector(group: str, keyword: str, count: int) -> np.ndarray:
        values = numbers(functional_group(header, index, group).get(keyword) or ())
        if values.shape != (count,) or not np.isfinite(values).all():
            raise InputError(f"{path} has no valid {keyword}, so its pixels have no place. Export it again.")
        return values

    position = vector("PlanePositionSequence", "ImagePositionPatient", 3)
    directions = vector("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3).T
    spacing = vector("PixelMeasuresSequence", "PixelSpacing", 2)[::-1]
    left, lengths, right = np.linalg.svd(directions, full_matrices=False)
    if np.abs(lengths - 1).max() > 0.01 or spacing.min() <= 0:
        raise InputError(f"{path} has an impossible ImageOrientationPatient or PixelSpacing. Export it again.")
    is_rounded = np.abs(lengths - 1).max() > 1e-9
    return Frame(path, header, index, position, (left @ right if is_rounded else directions) * spacing)


def _check_parallel(source: Source, frames: list[Frame]) -> None:
    first = frames[0]
    size = first.header.Columns, first.header.Rows
    tolerance = POSITION_TOLERANCE * np.linalg.norm(first.axes, axis=0).min()
    for frame in frames:
        if (frame.header.Columns, frame.header.Rows) != size:
            difference = "sizes"
        elif (np.abs(frame.axes - first.axes) @ size).max() > tolerance:
            difference = "orientations or pixel spacings"
        elif frame.header.get("FrameOfReferenceUID") != first.header.get("FrameOfReferenceUID"):
            difference = "frames of reference"
        else:
            continue
        raise InputError(
            f"{describe(source)} mixes slices of different {difference}, as in the slice {_which(frame)}. "
            "Export one volume a series."
        )


def _name_gap(source: Source, frames: list[Frame], distances: np.ndarray) -> str:
    usual = np.quantile(distances, 0.5, method="lower")
    worst = int(np.abs(distances - usual).argmax())
    return (
        f"{describe(source)} has a gap of {distances[worst]:.3g} mm between slices {worst + 1} and {worst + 2} "
        f"({_which(frames[worst])} and {_which(frames[worst + 1])}), while others are {usual:.3g} mm apart. "
        "Export the missing slices."
    )


def _which(frame: Frame) -> str:
    """By nothing that a pseudonym would replace."""
    instance = frame.header.get("InstanceNumber")
    named = f"numbered {int(instance)} " if isinstance(instance, int) and frame_count(frame.header) == 1 else ""
    return f"{named}at {frame.position @ frame.normal:.1f} mm"
