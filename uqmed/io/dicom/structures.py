"""DICOM SEG and RTSTRUCT as label maps."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.io.dicom.contours import Structure, fill_contours
from uqmed.io.dicom.datasets import claimed_shape, functional_group, number, numbers, read_header, silenced
from uqmed.io.dicom.geometry import Frame, locate_frames
from uqmed.io.dicom.pixels import stored_frames
from uqmed.io.grids import LPS_TO_RAS, Placement, place_on_lattice
from uqmed.io.labels import merge_segments
from uqmed.io.refusals import DamageError, check_size
from uqmed.io.scan import Limits, Scan


def read_structures(path: Path, like: Scan, limits: Limits) -> Scan:
    """Label each voxel of ``like`` with its SEG segment number, or with its structure's rank in an RTSTRUCT."""
    if like.is_picture:
        raise InputError(f"{path} is drawn in a patient's space, which a picture lacks. Save the mask as a PNG.")
    with silenced():
        header = read_header(path)
        _check_frame_of_reference(path, header, like)
        if header.Modality == "RTSTRUCT":
            masks = (fill_contours(path, structure, like) for structure in _structures(header))
            return merge_segments(like, enumerate(masks, start=1))
        return merge_segments(like, _segments(path, header, like, limits))


def structure_values(path: Path, limits: Limits) -> list[float]:
    with silenced():
        header = read_header(path)
        if header.Modality == "RTSTRUCT":
            return [0.0, *(float(rank) for rank, roi in enumerate(_structures(header), start=1) if roi.contours)]
        return sorted({0.0, *(float(label) for _, label, _ in _drawn_planes(path, header, limits))})


def _check_frame_of_reference(path: Path, header: Dataset, like: Scan) -> None:
    if like.dicom is None:
        return
    items = [header, *header.get("ReferencedFrameOfReferenceSequence", ())]
    own = {str(item.FrameOfReferenceUID) for item in items if item.get("FrameOfReferenceUID")}
    wanted = read_header(like.dicom.files[0]).get("FrameOfReferenceUID")
    if own and wanted and str(wanted) not in own:
        raise InputError(f"{path} has another frame of reference than its image. Check that the two belong together.")


def _structures(header: Dataset) -> list[Structure]:
    """By rising ROI number. Points and lines enclose nothing, and do not count."""
    # A structure that was never drawn may stand in this list alone, and the later ones must not take its class.
    rois: dict[int, list[Dataset]] = {
        number(roi, "ROINumber"): [] for roi in header.get("StructureSetROISequence") or ()
    }
    for roi in header.ROIContourSequence:
        rois.setdefault(number(roi, "ReferencedROINumber"), []).extend(roi.get("ContourSequence") or ())
    structures = []
    for _, contours in sorted(rois.items()):
        closed = [contour for contour in contours if str(contour.ContourGeometricType).startswith("CLOSED")]
        if closed or not contours:
            is_xor = any(contour.ContourGeometricType == "CLOSEDPLANAR_XOR" for contour in closed)
            structures.append(Structure([_points(contour) for contour in closed], is_xor))
    return structures


def _points(contour: Dataset) -> np.ndarray:
    data = contour.ContourData
    values = data.rstrip(b"\0 ").split(b"\\") if isinstance(data, bytes) else data  # very long contours are stored raw
    points = numbers(values)
    if points.shape != (3 * number(contour, "NumberOfContourPoints"),) or not (np.abs(points) < 1e9).all():
        raise DamageError
    return points.reshape(-1, 3)


def _segments(path: Path, header: Dataset, like: Scan, limits: Limits) -> Iterator[tuple[int, np.ndarray]]:
    check_size(path, claimed_shape(header), limits)
    frames = locate_frames(path, header)
    placements: dict[int, list[Placement]] = defaultdict(list)
    for index, label, plane in _drawn_planes(path, header, limits):
        frame = frames[index]
        placement = place_on_lattice(Scan(plane.T[None, :, :, None], frame.affine(frame.normal)), like)
        if placement is None or placement.overlap(like.shape)[1].sum() < plane.sum() or _is_thicker(frame, like):
            raise InputError(
                f"{path} has a segment outside its image, or on another grid. "
                "Check that the two belong together, or export the segmentation on the image's grid."
            )
        placements[label].append(placement)
    for label in sorted(placements):
        mask = np.zeros(like.shape, bool)
        for placement in placements[label]:
            region, part = placement.overlap(like.shape)
            mask[region] |= part[0]
        yield label, mask


def _is_thicker(frame: Frame, like: Scan) -> bool:
    """Frames that fall on every second slice only would give a striped mask."""
    spacing = number(frame.group("PixelMeasuresSequence"), "SpacingBetweenSlices", 0)
    steps = np.abs((LPS_TO_RAS[:3, :3] @ frame.normal) @ like.affine[:3, :3])
    return like.shape[steps.argmax()] > 1 and abs(spacing) > 1.9 * steps.max()


def _drawn_planes(path: Path, header: Dataset, limits: Limits) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the frame's index, the segment number and the mask, for each segment that a frame shows."""
    check_size(path, claimed_shape(header), limits)
    for index, stored in enumerate(stored_frames(path)):
        if header.SegmentationType == "LABELMAP":
            yield from ((index, int(label), stored == label) for label in np.unique(stored) if label)
            continue
        plane = stored > (
            number(header, "MaximumFractionalValue") / 2 if header.SegmentationType == "FRACTIONAL" else 0
        )
        if plane.any():
            segment = functional_group(header, index, "SegmentIdentificationSequence")
            yield index, number(segment, "ReferencedSegmentNumber"), plane
