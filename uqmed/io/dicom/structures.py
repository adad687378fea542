"""DICOM SEG and RTSTRUCT as label files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.io.dicom.contours import Contours, fill_contours
from uqmed.io.dicom.datasets import claimed_shape, functional_group, number, numbers, read_header, silenced
from uqmed.io.dicom.geometry import Frame, locate_frames
from uqmed.io.dicom.pixels import stored_frames
from uqmed.io.dicom.uneven import acquired_index, as_acquired, on_resampled
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.label_files import LabelFile, placed_mask
from uqmed.io.refusals import DamageError, check_size, size_text
from uqmed.io.scan import Limits, Note, Scan
from uqmed.structures.masks import Mask, masks_by_value, union
from uqmed.structures.matching import Segment

_BACKGROUND_CODE = "125040"
_VAGUE_CODES = ("tissue", "organ", "anatomical structure")


def open_structures(path: Path, limits: Limits) -> LabelFile:
    with silenced():
        header = read_header(path)
        return StructureSet(path, header) if header.Modality == "RTSTRUCT" else Segmentation(path, header, limits)


class _DicomLabels(LabelFile):
    source: Path
    _header: Dataset

    def draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        with silenced():
            self._check_frame_of_reference(like)
            return [on_resampled(mask, like) for mask in self._draw(places, like)]

    def _draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        raise NotImplementedError

    def _check_frame_of_reference(self, like: Scan) -> None:
        if like.dicom is None:
            return
        items = [self._header, *self._header.get("ReferencedFrameOfReferenceSequence", ())]
        own = {str(item.FrameOfReferenceUID) for item in items if item.get("FrameOfReferenceUID")}
        wanted = read_header(like.dicom.files[0]).get("FrameOfReferenceUID")
        if not own or not wanted or str(wanted) in own:
            return
        slices = {str(read_header(file).get("SOPInstanceUID") or "") for file in like.dicom.files} - {""}
        if not (drawn_on := self._drawn_on()) or not drawn_on <= slices:
            raise InputError(
                f"{self.source} has another frame of reference than its image. Check that the two belong together."
            )
        self.doubts = (Note("The file has a frame of reference of its own, but its contours name the image's slices."),)

    def _drawn_on(self) -> set[str]:
        return set()


class StructureSet(_DicomLabels):
    """Without names, its structures count from 1 by rising ROI number. Points and lines enclose nothing."""

    def __init__(self, path: Path, header: Dataset) -> None:
        names = {number(roi, "ROINumber"): _text(roi, "ROIName") for roi in header.get("StructureSetROISequence") or ()}
        rois: dict[int, list[Dataset]] = {key: [] for key in names}
        for roi in header.ROIContourSequence:
            rois.setdefault(number(roi, "ReferencedROINumber"), []).extend(roi.get("ContourSequence") or ())
        closed = {
            key: [c for c in rois[key] if str(c.ContourGeometricType).startswith("CLOSED")] for key in sorted(rois)
        }
        kept = [key for key in closed if closed[key] or not rois[key]]
        self._header, self._contours = header, [closed[key] for key in kept]
        is_named = any(names.values())
        segments = [
            Segment((names.get(key) or f"ROI {key}",)) if is_named else Segment((), rank)
            for rank, key in enumerate(kept, start=1)
        ]
        super().__init__(path, segments)

    def _draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        if like.is_picture:
            raise InputError(f"{self.source} is drawn in a patient's space, which a picture lacks. Save it as a PNG.")
        masks = []
        for contours in (self._contours[place] for place in places):
            is_xor = any(contour.ContourGeometricType == "CLOSEDPLANAR_XOR" for contour in contours)
            masks.append(fill_contours(self.source, Contours([*map(_points, contours)], is_xor), like))
        return masks

    def _drawn_on(self) -> set[str]:
        images = (image for roi in self._contours for each in roi for image in each.get("ContourImageSequence") or ())
        return {str(image.get("ReferencedSOPInstanceUID")) for image in images}


class Segmentation(_DicomLabels):
    """A segment goes by its label, or else by the meaning of its code."""

    def __init__(self, path: Path, header: Dataset, limits: Limits) -> None:
        check_size(path, claimed_shape(header)[:2], limits)  # frames are decoded one by one
        items = [item for item in header.get("SegmentSequence") or () if not _is_background(item, header)]
        self._header, self._limits, self._numbers = header, limits, [number(item, "SegmentNumber") for item in items]
        is_named = any(_text(item, "SegmentLabel") for item in items)
        # A binary file has to count from 1, so its numbers are nobody's label values.
        keeps_values = header.SegmentationType == "LABELMAP" or not is_named
        segments = [
            Segment(_names(item) if is_named else (), value if keeps_values else None)
            for item, value in zip(items, self._numbers, strict=True)
        ]
        super().__init__(path, segments)

    def _draw(self, places: Sequence[int], like: Scan) -> list[Mask]:
        header, wanted = self._header, [self._numbers[place] for place in places]
        frames = None if like.is_picture else locate_frames(self.source, header)
        if frames is None and (header.Rows, header.Columns) != like.shape:
            raise InputError(
                f"{self.source} has the size {header.Rows}×{header.Columns}, and its image {size_text(like.shape)}."
            )
        parts: dict[int, list[Mask]] = defaultdict(list)
        for index, label, plane in self._planes():
            if label in wanted:
                parts[label].append(self._placed(plane, frames[index], like) if frames else plane)
        return [union([Mask.empty(len(like.shape)), *parts[label]]) for label in wanted]

    def _placed(self, plane: Mask, frame: Frame, like: Scan) -> Mask:
        if like.acquired is not None:
            place = np.linalg.solve(like.affine, LPS_TO_RAS @ (*frame.position, 1))
            place[2] = acquired_index(place[2], like)
            frame = replace(frame, position=(LPS_TO_RAS @ like.affine @ place)[:3])
        as_slice = Mask(plane.values.T[:, :, None], (*plane.box[::-1], slice(0, 1)))
        placed = placed_mask(as_slice, frame.affine(frame.normal), as_acquired(like))
        if placed is None or (like.acquired is None and _is_thicker(frame, like)) or not _has_pixels_of(frame, like):
            raise InputError(
                f"{self.source} has a segment outside its image, or on another grid. "
                "Check that the two belong together, or export the segmentation on the image's grid."
            )
        return placed

    def _planes(self) -> Iterator[tuple[int, int, Mask]]:
        """The frame's index, the segment's number and the mask, for each segment that a frame shows."""
        header = self._header
        level = number(header, "MaximumFractionalValue") / 2 if header.SegmentationType == "FRACTIONAL" else 0
        for index, stored in enumerate(stored_frames(self.source)):
            if stored.ndim != 2 or stored.dtype.kind != "u" or stored.itemsize > 2:
                raise DamageError
            if header.SegmentationType == "LABELMAP":
                yield from ((index, label - 1, mask) for label, mask in masks_by_value(stored + np.int32(1)).items())
            elif (plane := Mask.of(stored > level)).count:
                segment = functional_group(header, index, "SegmentIdentificationSequence")
                yield index, number(segment, "ReferencedSegmentNumber"), plane


def _text(item: Dataset, keyword: str) -> str:
    return str(item.get(keyword) or "").strip()


def _code(item: Dataset, keyword: str) -> Dataset:
    return (item.get(keyword) or [Dataset()])[0]


def _is_background(item: Dataset, header: Dataset) -> bool:
    is_padding = number(item, "SegmentNumber") == header.get("PixelPaddingValue")
    is_coded = _text(_code(item, "SegmentedPropertyTypeCodeSequence"), "CodeValue") == _BACKGROUND_CODE
    return is_padding or is_coded or _text(item, "SegmentLabel").casefold() == "background"


def _names(item: Dataset) -> tuple[str, ...]:
    label = _text(item, "SegmentLabel") or f"Segment {item.SegmentNumber}"
    code = _code(item, "SegmentedPropertyTypeCodeSequence")
    meaning, side = (
        _text(code, "CodeMeaning"),
        _text(_code(code, "SegmentedPropertyTypeModifierCodeSequence"), "CodeMeaning"),
    )
    if meaning.casefold() in ("", *_VAGUE_CODES):
        return (label,)
    return (label, f"{meaning} {side}", f"{side} {meaning}") if side else (label, meaning)


def _points(contour: Dataset) -> np.ndarray:
    data = contour.ContourData
    values = data.rstrip(b"\0 ").split(b"\\") if isinstance(data, bytes) else data  # very long contours are stored raw
    points = numbers(values)
    if points.shape != (3 * number(contour, "NumberOfContourPoints"),) or not (np.abs(points) < 1e9).all():
        raise DamageError
    return points.reshape(-1, 3)


def _has_pixels_of(frame: Frame, like: Scan) -> bool:
    """A mask that is one pixel wide would fit a lattice of any spacing."""
    steps = np.abs(np.linalg.solve(like.affine[:3, :3], LPS_TO_RAS[:3, :3] @ frame.axes)).max(0)
    return bool(np.allclose(steps, 1, atol=0.01))


def _is_thicker(frame: Frame, like: Scan) -> bool:
    """Frames that fall on every second slice only would give a striped mask."""
    spacing = number(frame.group("PixelMeasuresSequence"), "SpacingBetweenSlices", 0)
    steps = np.abs((LPS_TO_RAS[:3, :3] @ frame.normal) @ like.affine[:3, :3])
    return like.shape[steps.argmax()] > 1 and abs(spacing) > 1.9 * steps.max()
