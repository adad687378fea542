"""What a derived object takes from its source series."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from uqmed import __version__
from uqmed.errors import InputError
from uqmed.files import file_digest
from uqmed.io.dicom.datasets import frame_count, number, silenced
from uqmed.io.dicom.geometry import Frame
from uqmed.io.dicom.series import series_grid
from uqmed.io.grids import LPS_TO_RAS, reoriented
from uqmed.io.refusals import describe, is_damage
from uqmed.io.scan import Scan

SOFTWARE = "uqmed"
RESEARCH_NOTE = "research use only"
_CLASSES = {"MR": MRImageStorage}  # for a source whose own was emptied
# Derived objects must carry these, if only empty, and anonymisers remove them.
REQUIRED_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
    "PositionReferenceIndicator",
)


@dataclass(frozen=True)
class Origin:
    """The source's frames in spatial order, and for each the map's values as (row, column, channel)."""

    frames: list[Frame]
    planes: np.ndarray
    slice_spacing: float

    @property
    def headers(self) -> list[Dataset]:
        return list({frame.path: frame.header for frame in self.frames}.values())

    @property
    def pixel_spacing(self) -> list[str]:
        return decimals(self.frames[0].group("PixelMeasuresSequence").PixelSpacing)

    @property
    def orientation(self) -> list[str]:
        axes = self.frames[0].axes
        return decimals((axes / np.linalg.norm(axes, axis=0)).T.ravel().round(12))

    def identity(self, series_offset: int, description: str) -> dict[str, Any]:
        """The arguments that name a new series in highdicom's constructors."""
        suffix = f" ({RESEARCH_NOTE})"
        return {
            "series_instance_uid": generate_uid(prefix=None),
            "series_number": int(number(self.frames[0].header, "SeriesNumber", 0)) % 10**9 + series_offset,
            "series_description": long_string(description, 64 - len(suffix)) + suffix,
            "sop_instance_uid": generate_uid(prefix=None),
            "instance_number": 1,
            "manufacturer": SOFTWARE,
            "manufacturer_model_name": SOFTWARE,
            "software_versions": __version__,
            "device_serial_number": "none",
            "specific_character_set": "ISO_IR 192",
        }

    def multi_frame_arguments(self) -> dict[str, Any]:
        """Sources and geometry for highdicom, which would guess the place of a bare array."""
        headers = self.headers
        is_multi_frame = any(frame_count(each) > 1 or "SharedFunctionalGroupsSequence" in each for each in headers)
        (spacing,) = map(float, decimals([self.slice_spacing]))
        return {
            "source_images": headers[:1] if is_multi_frame else headers,
            "further_source_images": (is_multi_frame and headers[1:]) or None,
            "plane_positions": [
                highdicom.PlanePositionSequence("PATIENT", list(frame.position)) for frame in self.frames
            ],
            "plane_orientation": highdicom.PlaneOrientationSequence("PATIENT", list(map(float, self.orientation))),
            "pixel_measures": highdicom.PixelMeasuresSequence(list(map(float, self.pixel_spacing)), spacing, spacing),
        }


@contextmanager
def derived_from(like: Scan, array: np.ndarray) -> Iterator[Origin]:
    """Pair ``array`` (channel, *like.shape) with its source frames, and keep the source's tags out of any error."""
    if like.dicom is None:
        raise ValueError("DICOM can be written only for an image that was read from DICOM.")
    if array.shape[1:] != like.shape:
        raise ValueError(f"Expected a map of shape (channel, {like.shape}), got {array.shape}.")
    frames, affine, acquired = series_grid(like.dicom)
    slices = np.arange(len(frames)) if acquired is None else acquired.round().astype(int)
    grid = Scan.blank((frames[0].header.Columns, frames[0].header.Rows, slices[-1] + 1), affine)
    if (planes := reoriented(Scan(array, like.affine), grid)) is None:
        raise InputError(f"{describe(like.dicom)} no longer has the grid that it was read with. Run the case again.")
    spacing = float(frames[0].normal @ (LPS_TO_RAS @ affine)[:3, 2])
    origin = Origin(frames, (planes if acquired is None else planes[..., slices]).transpose(3, 2, 1, 0), spacing)
    try:
        with silenced():
            series = file_digest(like.dicom.files[0])
            for header in origin.headers:
                _complete(header, series)
            yield origin
    except Exception as error:
        if isinstance(error, OSError) or not is_damage(error):
            raise
        raise InputError(
            f"{describe(like.dicom)} has tags from which no valid DICOM can be derived ({type(error).__name__}). "
            "Use the NIfTI maps, or export the series again."
        ) from None


def value_range(array: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value of a one-channel map, kept apart even where it is constant."""
    if len(array) != 1:
        raise ValueError(f"Expected a map of one channel, got {len(array)}.")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise InputError(
            "The result holds NaN or infinite values, which DICOM cannot show. Check the network's output."
        )
    return low, high if high > low else low + max(1.0, abs(low))


def encode(dataset: Dataset) -> memoryview:
    """Encode in memory, as pydicom buries a full disk's error in a traceback."""
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getbuffer()


def decimals(values: Any) -> list[str]:
    """Numbers within the 16 characters of a decimal string."""
    return [format_number_as_ds(float(value)) for value in values]


def long_string(text: str, length: int = 64) -> str:
    """Text within the rules of the value representation LO."""
    printable = " ".join(text.replace("\\", "/").split())
    return printable.encode()[:length].decode(errors="ignore").strip()


def _complete(header: Dataset, series: str) -> None:
    header.decode()  # the derived object is in UTF-8, whatever its source was in
    for keyword in REQUIRED_KEYWORDS:
        header.setdefault(keyword, "")
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    if not re.fullmatch(r"\d{3}[DWMY]", str(header.get("PatientAge"))):  # converters write plain numbers
        header.pop("PatientAge", None)
    if not header.get("SOPClassUID"):
        header.SOPClassUID = _CLASSES.get(header.get("Modality"), CTImageStorage)
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID"):
        if not header.get(keyword):  # repeatable, so that all objects of one source agree
            place = str(header.get("ImagePositionPatient")) * (keyword == "SOPInstanceUID")
            setattr(
                header, keyword, generate_uid(entropy_srcs=[keyword, header.get("SeriesInstanceUID") or series, place])
            )
