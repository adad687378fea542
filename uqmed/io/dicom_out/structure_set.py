"""Masks as an RTSTRUCT, which planning systems read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage
from skimage.measure import approximate_polygon, find_contours

from uqmed.files import whole_file
from uqmed.io.dicom.geometry import Frame
from uqmed.io.dicom_out.origin import RESEARCH_NOTE, Origin, derived_from, encode, long_string
from uqmed.io.scan import Scan
from uqmed.structures.colours import colour_of
from uqmed.structures.masks import Mask, layered, masks_by_value

SERIES_OFFSET = 4000
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def write_structure_set(path: Path, masks: Sequence[Mask], names: list[str], like: Scan, description: str) -> Path:
    """Contours run between the voxels, so that filling them gives the masks again. A hole has one of its own."""
    with (
        whole_file(path) as partial,
        derived_from(like, layered(masks, range(1, len(masks) + 1), like.shape)) as origin,
    ):
        drawn: dict[int, Mask] = {}
        for layer in np.moveaxis(origin.planes, -1, 0):
            drawn |= masks_by_value(layer)
        dataset, source = _empty_set(origin, description), origin.frames[0].header
        for number, name in enumerate(names, start=1):
            named = {"ROIName": long_string(name), "ROIDescription": "review", "ROIGenerationAlgorithm": "AUTOMATIC"}
            frame = {"ReferencedFrameOfReferenceUID": source.FrameOfReferenceUID}
            dataset.StructureSetROISequence.append(_item(ROINumber=number, **named, **frame))
            contours = {"ContourSequence": _contours(drawn[number], origin.frames)} if number in drawn else {}
            shown = _item(ReferencedROINumber=number, ROIDisplayColor=[*colour_of(number - 1)], **contours)
            dataset.ROIContourSequence.append(shown)
            unknown = {"RTROIInterpretedType": "", "ROIInterpreter": ""}
            dataset.RTROIObservationsSequence.append(
                _item(ObservationNumber=number, ReferencedROINumber=number, **unknown)
            )
        partial.write_bytes(encode(dataset))
    return path


def _empty_set(origin: Origin, description: str) -> Dataset:
    source = origin.frames[0].header
    dataset = highdicom.base.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=ImplicitVRLittleEndian,  # with explicit types a contour can have only 64 kB
        **origin.identity(SERIES_OFFSET, description),
    )
    dataset.copy_patient_and_study_information(source)
    dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator = source.FrameOfReferenceUID, ""
    dataset.StructureSetLabel, dataset.StructureSetName = "uqmed research", RESEARCH_NOTE
    dataset.StructureSetDate, dataset.StructureSetTime, dataset.OperatorsName = "", "", ""
    dataset.ApprovalStatus = "UNAPPROVED"
    series = _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=[*map(_image, origin.frames)])
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame = _item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    return dataset


def _contours(mask: Mask, frames: Sequence[Frame]) -> list[Dataset]:
    """Of a (slice, row, column) mask."""
    corner, items = np.array([span.start - 1 for span in mask.box[1:]]), []
    for frame, plane in zip(frames[mask.box[0]], mask.values, strict=True):
        for outline in find_contours(np.pad(plane, 1), 0.5):
            points = frame.position + (approximate_polygon(outline, 1e-6)[:-1] + corner)[:, ::-1] @ frame.axes.T
            data = {"NumberOfContourPoints": len(points), "ContourData": points.round(3).ravel().tolist()}
            items.append(_item(ContourImageSequence=[_image(frame)], ContourGeometricType="CLOSED_PLANAR", **data))
    return items


def _image(frame: Frame) -> Dataset:
    header = frame.header
    number = {"ReferencedFrameNumber": frame.index + 1} if "PerFrameFunctionalGroupsSequence" in header else {}
    return _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID, **number)


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item
