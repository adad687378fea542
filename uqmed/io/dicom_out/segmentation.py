"""Masks as a DICOM Segmentation."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from uqmed import __version__
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.io.dicom.datasets import silenced
from uqmed.io.dicom_out.origin import SOFTWARE, derived_from, encode, long_string
from uqmed.io.scan import Scan
from uqmed.structures.masks import Mask, layered, whole
from uqmed.structures.names import FEW

SERIES_OFFSET = 1000
# For a name that has no code, these claim no more than is known.
TISSUE = Code("85756007", "SCT", "Tissue")
ANATOMY = Code("123037004", "SCT", "Anatomical Structure")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# The groups of DICOM's part 16 that list anatomy and lesions for segmentations.
_ANATOMY_GROUPS, _LESION_GROUPS = (7192, 7166, 4031, 7153, 7154, 7155, 7152, 7160), (7159, 7194)


def write_segmentation(path: Path, masks: Sequence[Mask], names: list[str], like: Scan, description: str) -> Path:
    """Masks may overlap or be empty. Each segment says ``review``, until ``with_decisions`` is given another word."""
    if len(names) != len(masks) or not names:
        raise ValueError(f"Expected one name for each of at least one mask, got {len(names)} for {len(masks)}.")
    algorithm = highdicom.AlgorithmIdentificationSequence(SOFTWARE, ARTIFICIAL_INTELLIGENCE, __version__)
    segments = [
        highdicom.seg.SegmentDescription(number, long_string(name), *standard_codes(name), "AUTOMATIC", algorithm)
        for number, name in enumerate(names, start=1)
    ]
    for segment in segments:
        segment.SegmentDescription = "review"
    array = layered(masks, range(1, len(masks) + 1), like.shape)
    if overlap := len(array) > 1:
        array = np.stack([mask.within(whole(like.shape)) for mask in masks])
    with whole_file(path) as partial, derived_from(like, array) as origin:
        if origin.planes[0, ..., 0].size < 8:  # highdicom pads each such frame to a byte, which displaces the next
            raise InputError("A DICOM SEG cannot be written for slices of fewer than 8 pixels. Use the NIfTI maps.")
        segmentation = highdicom.seg.Segmentation(
            pixel_array=origin.planes if overlap else origin.planes[..., 0],
            segmentation_type="BINARY",
            segment_descriptions=segments,
            omit_empty_frames=len(masks) > FEW,
            content_label="SEGMENTATION",
            content_description=long_string(description),
            **origin.multi_frame_arguments(),
            **origin.identity(SERIES_OFFSET, description),
        )
        partial.write_bytes(encode(segmentation))
    return path


def with_decisions(path: Path, decisions: Mapping[str, str]) -> memoryview:
    """A SEG or RTSTRUCT of ours, with each structure's decision as its description."""
    by_label = {long_string(name): decision for name, decision in decisions.items()}
    with silenced():
        dataset = pydicom.dcmread(path)
        for segment in dataset.get("SegmentSequence", ()):
            segment.SegmentDescription = by_label.get(segment.SegmentLabel, "review")
        for roi in dataset.get("StructureSetROISequence", ()):
            roi.ROIDescription = by_label.get(roi.ROIName, "review")
        return encode(dataset)


def standard_codes(name: str) -> tuple[Code, Code]:
    """A segment's category and type. A name with a side, such as ``kidney_left``, may get its organ's code."""
    words = re.findall(r"[a-z]+|[0-9]+", name.casefold())
    organ = [word for word in words if word not in ("left", "right", "lt", "rt")]
    by_keyword = TISSUE, getattr(codes.SCT, "".join(map(str.title, organ)) or "Tissue", TISSUE)
    return _known().get(_key(words)) or _known().get(_key(organ)) or by_keyword


@cache
def _known() -> dict[str, tuple[Code, Code]]:
    categories = dict.fromkeys(_ANATOMY_GROUPS, ANATOMY) | dict.fromkeys(
        _LESION_GROUPS, codes.SCT.MorphologicallyAbnormalStructure
    )
    return {
        _key(re.findall(r"[a-z]+|[0-9]+", code.meaning.casefold())): (category, code)
        for group, category in categories.items()
        for code in getattr(codes, f"CID{group}").concepts.values()
    }


def _key(words: list[str]) -> str:
    return "".join(sorted(word for word in words if word != "gland"))
