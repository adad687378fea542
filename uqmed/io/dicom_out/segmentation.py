"""Masks as a DICOM Segmentation."""

from pathlib import Path

import highdicom
import numpy as np
from pydicom.sr.coding import Code

from uqmed import __version__
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.io.dicom_out.origin import SOFTWARE, derived_from, encode, long_string
from uqmed.io.scan import Scan

SERIES_OFFSET = 1000
# A network's classes come with names only, so the codes claim no more than this.
TISSUE = Code("85756007", "SCT", "Tissue")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def write_segmentation(path: Path, masks: np.ndarray, names: list[str], like: Scan, description: str) -> Path:
    """Write boolean ``masks`` (segment, *like.shape), which may overlap or be empty, as segments 1, 2, …"""
    if len(names) != len(masks) or not names:
        raise ValueError(f"Expected one name for each of at least one mask, got {len(names)} for {len(masks)}.")
    algorithm = highdicom.AlgorithmIdentificationSequence(SOFTWARE, ARTIFICIAL_INTELLIGENCE, __version__)
    segments = [
        highdicom.seg.SegmentDescription(number, long_string(name), TISSUE, TISSUE, "AUTOMATIC", algorithm)
        for number, name in enumerate(names, start=1)
    ]
    with whole_file(path) as partial, derived_from(like, masks.astype(bool, copy=False)) as origin:
        if origin.planes[0, ..., 0].size < 8:  # highdicom pads each such frame to a byte, which displaces the next
            raise InputError("A DICOM SEG cannot be written for slices of fewer than 8 pixels. Use the NIfTI maps.")
        segmentation = highdicom.seg.Segmentation(
            pixel_array=origin.planes,
            segmentation_type="BINARY",
            segment_descriptions=segments,
            omit_empty_frames=False,
            content_label="SEGMENTATION",
            content_description=long_string(description),
            **origin.multi_frame_arguments(),
            **origin.identity(SERIES_OFFSET, description),
        )
        partial.write_bytes(encode(segmentation))
    return path
