"""NRRD and MetaImage, through SimpleITK."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from uqmed.errors import InputError
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.itk_headers import metaimage_corrections, nrrd_corrections
from uqmed.io.itk_storage import data_files, header_text, verify_checksums
from uqmed.io.refusals import DamageError, check_size, size_text
from uqmed.io.scan import Limits, Scan


def slicer_segments(fields: dict[str, str], layers: int) -> list[tuple[str, int, int]]:
    """The name, layer and label value of each segment in a header's fields."""
    numbers = sorted(int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_ID", key)))
    # Older files give each segment a layer of its own, without saying so.
    return [
        (
            fields.get(f"Segment{number}_Name", "").encode(errors="surrogateescape").decode(errors="replace").strip(),
            _whole_number(fields.get(f"Segment{number}_Layer", number), layers),
            _whole_number(fields.get(f"Segment{number}_LabelValue", 1), 2**16),
        )
        for number in numbers
    ]


def read_itk(path: Path, limits: Limits) -> tuple[Scan, dict[str, str]]:
    """Return the image, and the further fields of its header."""
    for data_file in data_files(path):
        data_file.stat()  # so that the message names the file that is missing
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    header = header_text(path)
    if is_nrrd and re.search(r"^(?!#|content:|.*:=).{800}", header, re.MULTILINE):
        raise DamageError  # ITK quotes a bad field into a fixed buffer, and a long one kills the process
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    check_size(path, size if components == 1 else (*size, components), limits)
    if sum(length > 1 for length in (*size[3:], components)) > 1:
        raise InputError(f"{path} has the axes {size_text(size)}. Save three of space and at most one of channels.")
    verify_checksums(path)
    image = reader.Execute()
    stored = sitk.GetArrayFromImage(image)
    if stored.dtype.kind == "c":
        raise InputError(f"{path} holds complex numbers. Save their magnitude.")
    array = stored.reshape(-1, *(*size, 1)[:3][::-1], components).transpose(0, 4, 3, 2, 1)
    affine, is_volume = _affine(image), len(size) > 2
    if is_nrrd:
        stated = nrrd_corrections(header, is_volume=is_volume, has_channels=components > 1)
    else:
        axes = np.reshape(image.GetDirection(), (len(size), -1))[:3, :3]
        stated = metaimage_corrections(header, axes, is_volume=is_volume)
    affine[:3] *= stated.factors[:, None]
    if (stated.slope, stated.offset) != (1, 0):
        array = array * stated.slope + stated.offset
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    return Scan(array.reshape(-1, *array.shape[2:]), affine, doubts=stated.doubts), fields


def _whole_number(text: str | int, below: int) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,5}\s*", str(text)) or int(text) >= below:
        raise DamageError
    return int(text)


def _affine(image: sitk.Image) -> np.ndarray:
    dimension = image.GetDimension()
    spatial = min(dimension, 3)
    axes = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = axes[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    return LPS_TO_RAS @ affine
