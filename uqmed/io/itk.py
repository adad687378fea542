"""NRRD and MetaImage, through SimpleITK."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from uqmed.errors import InputError
from uqmed.io.grids import LPS_TO_RAS
from uqmed.io.itk_headers import metaimage_corrections, nrrd_corrections
from uqmed.io.itk_storage import data_files, header_text, verify_checksums
from uqmed.io.labels import merge_segments
from uqmed.io.refusals import DamageError, check_size, size_text
from uqmed.io.scan import Limits, Scan


def read_itk_labels(path: Path, limits: Limits) -> tuple[Scan, bool]:
    """Return the labels, and whether they are a Slicer segmentation, which may be cropped."""
    scan, fields = read_itk(path, limits)
    if not path.name.lower().endswith(".seg.nrrd") and not any(key.startswith("Segment0_") for key in fields):
        return scan, False
    numbers = sorted(int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_ID", key)))
    if len(scan.array) == 1 or not numbers:
        return scan, True
    # Older files give each segment a layer of its own, without saying so.
    layers = [_whole_number(fields.get(f"Segment{number}_Layer", number), len(scan.array)) for number in numbers]
    values = [_whole_number(fields.get(f"Segment{number}_LabelValue", 1), 2**16) for number in numbers]
    # Label values may start again in each layer, and then only the order tells the segments apart.
    labels = values if len(set(values)) == len(values) else range(1, len(values) + 1)
    masks = (scan.array[layer] == value for layer, value in zip(layers, values, strict=True))
    return merge_segments(scan, zip(labels, masks, strict=True), scan.doubts), True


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
