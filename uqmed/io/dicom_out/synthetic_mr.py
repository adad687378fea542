"""A network's output as a derived MR series."""

from contextlib import ExitStack
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from uqmed.files import whole_file
from uqmed.io.dicom.geometry import Frame
from uqmed.io.dicom_out.origin import Origin, decimals, derived_from, encode, value_range
from uqmed.io.scan import Scan

SERIES_OFFSET = 3000
HIGHEST_STORED = 65535
NOTICE = "Synthetic image, computed by a neural network and not acquired. For research only, not for diagnosis."
# Required, but without a value: the source's timings would misstate the synthetic contrast.
UNKNOWN_KEYWORDS = ("ScanOptions", "MRAcquisitionType", "RepetitionTime", "EchoTime", "EchoTrainLength")


def write_synthetic_mr(folder: Path, array: np.ndarray, like: Scan, description: str) -> Path:
    """Write ``array`` (1, *like.shape) as one file a slice, in 16 bits with a rescale that restores its values."""
    low, high = value_range(array)
    intercept, slope = decimals([low, (high - low) / HIGHEST_STORED])
    written = set()
    # No slice gets its name before all are written, since a series that lacks its end looks whole.
    with ExitStack() as files, derived_from(like, array) as origin:
        image = _series_template(origin, description)
        image.RescaleIntercept, image.RescaleSlope, image.RescaleType = intercept, slope, "US"
        image.WindowCenter, image.WindowWidth = decimals([(low + high) / 2, high - low])
        image.VOILUTFunction = "LINEAR_EXACT"  # the plain linear function allows no window narrower than 1
        for number, (frame, plane) in enumerate(zip(origin.frames, origin.planes, strict=True), start=1):
            stored = np.rint((plane.astype(np.float64) - low) / float(slope)).clip(0, HIGHEST_STORED)
            image.PixelData = stored.astype("<u2").tobytes()
            _set_slice(image, frame, number)
            path = folder / f"slice-{number:04d}.dcm"
            files.enter_context(whole_file(path)).write_bytes(encode(image))
            written.add(path)
    for stale in set(folder.glob("slice-[0-9][0-9][0-9][0-9].dcm")) - written:
        stale.unlink()
    return folder


def _series_template(origin: Origin, description: str) -> Dataset:
    source = origin.frames[0].header
    is_marked = description.lower().startswith("synthetic")
    image = highdicom.base.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=MRImageStorage,
        modality="MR",
        transfer_syntax_uid=ExplicitVRLittleEndian,
        **origin.identity(SERIES_OFFSET, description if is_marked else f"Synthetic {description}"),
    )
    image.copy_patient_and_study_information(source)
    for keyword in ("FrameOfReferenceUID", "PositionReferenceIndicator", "PatientPosition", "Laterality"):
        setattr(image, keyword, source.get(keyword))
    image.ImageType = ["DERIVED", "SECONDARY", "OTHER", "SYNTHETIC"]
    image.DerivationDescription = image.ImageComments = NOTICE
    image.ScanningSequence, image.SequenceVariant = "RM", "NONE"  # research mode
    for keyword in UNKNOWN_KEYWORDS:
        setattr(image, keyword, None)
    if source.get("LossyImageCompression") == "01":
        image.LossyImageCompression = "01"
    image.ImageOrientationPatient = origin.orientation
    image.PixelSpacing = origin.pixel_spacing
    image.SliceThickness = image.SpacingBetweenSlices = decimals([origin.slice_spacing])[0]
    image.Rows, image.Columns = origin.planes.shape[1:3]
    image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 0
    return image


def _set_slice(image: Dataset, frame: Frame, number: int) -> None:
    image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid(prefix=None)
    image.InstanceNumber = number
    image.ImagePositionPatient = decimals(frame.position)
    reference = Dataset()
    reference.ReferencedSOPClassUID = frame.header.SOPClassUID
    reference.ReferencedSOPInstanceUID = frame.header.SOPInstanceUID
    if "NumberOfFrames" in frame.header and "PerFrameFunctionalGroupsSequence" in frame.header:
        reference.ReferencedFrameNumber = frame.index + 1
    image.SourceImageSequence = [reference]
