"""NIfTI 1 and 2."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import nibabel
import numpy as np
from defusedxml import ElementTree
from isal import igzip
from nibabel.nifti1 import Nifti1Extension
from numpy.lib.recfunctions import structured_to_unstructured

from uqmed.errors import InputError
from uqmed.io.nifti_forms import form_doubts, has_placeholder_spacing
from uqmed.io.refusals import check_size, size_text
from uqmed.io.scan import Limits, Scan

MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the codes for metre and micron
LONGEST_NIFTI1_AXIS = 32767
_LONGEST_HEADER = 1 << 20


def read_nifti(path: Path, limits: Limits) -> Scan:
    """Read the values in their stored type.

    ``nibabel.load`` would return damaged voxels without comparing gzip's checksum, make up a spacing that is 0, and
    refuse a rounded quaternion or a misnamed file.
    """
    with _open(path) as file:
        header = _parse_header(path, file.read(nibabel.Nifti2Header.sizeof_hdr))
    shape = header.get_data_shape()
    check_size(path, shape, limits)
    if sum(length > 1 for length in shape[3:]) > 1:
        raise InputError(f"{path} has the axes {size_text(shape)}. Save three of space and at most one of channels.")
    if header.get_data_dtype().kind == "c":
        raise InputError(f"{path} holds complex numbers. Save their magnitude.")
    with _open(nifti_files(path)[-1]) as file:
        array = header.data_from_fileobj(file)
        while file.read(1 << 20):  # gzip compares its checksum only on reaching the end
            pass
    if array.dtype.names:
        array = structured_to_unstructured(array)[..., :3]
    space = (*shape, 1, 1)[:3]
    array, is_stated = np.moveaxis(array.reshape(*space, -1), -1, 0), bool(header["sform_code"] or header["qform_code"])
    slope = abs(header.get_slope_inter()[0] or 0) * (header.get_data_dtype().kind in "iu")
    doubts = form_doubts(header, space)
    return Scan(array, _affine(header, space), has_orientation=is_stated, doubts=doubts, precision=slope)


def read_label_names(path: Path) -> dict[int, str]:
    """Those of the table in a header's extension, as TotalSegmentator writes it."""
    with _open(path) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        end = _parse_header(path, start).get_data_offset() if len(nifti_files(path)) == 1 else _LONGEST_HEADER
        start += file.read(max(min(end, _LONGEST_HEADER) - len(start), 0))
    if not (table := re.search(rb"<LabelTable>.*?</LabelTable>", start[:end], re.DOTALL)):
        return {}
    entries = ((label.get("Key", ""), (label.text or "").strip()) for label in ElementTree.fromstring(table[0]))
    return {int(key): name for key, name in entries if re.fullmatch("[0-9]{1,5}", key) and int(key) and name}


def nifti_files(path: Path) -> list[Path]:
    """The header's file, then the data's where that is another."""
    if path.suffix.lower() == ".hdr":
        return [path, path.with_suffix(".IMG" if path.suffix.isupper() else ".img")]
    return [path]


def write_nifti(
    path: Path, array: np.ndarray, affine: np.ndarray, *, has_orientation: bool = True, names: Mapping[int, str] = {}
) -> None:
    data = array[0] if len(array) == 1 else np.moveaxis(array, 0, -1)
    kind = nibabel.Nifti1Image if max(data.shape) <= LONGEST_NIFTI1_AXIS else nibabel.Nifti2Image
    image = kind(data, affine, dtype=data.dtype)
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    is_sheared = not np.allclose(directions.T @ directions, np.eye(3), atol=1e-4)
    image.set_sform(affine, code="scanner")
    # A qform cannot hold shear, and a viewer that trusted it would misplace the map.
    image.set_qform(affine, code="unknown" if is_sheared else "scanner")
    if not has_orientation:  # each viewer has its own guess, and must make the same for the map as for its image
        image.header["sform_code"] = image.header["qform_code"] = 0
    image.header.set_xyzt_units("mm")
    if names:
        table = "".join(f'<Label Key="{value}">{escape(name)}</Label>' for value, name in names.items())
        volume = f'<VolumeInformation Index="0"><LabelTable>{table}</LabelTable></VolumeInformation>'
        image.header.extensions.append(Nifti1Extension(0, f"<CaretExtension>{volume}</CaretExtension>".encode()))
    # Python's own gzip takes seven times as long for a float map, and longer than a small network.
    with path.open("wb") as file, igzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
        image.to_stream(stream)


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_compressed = file.read(3) == b"\x1f\x8b\x08" and path.suffix.lower() != ".img"
    return igzip.open(path) if is_compressed else path.open("rb")


def _parse_header(path: Path, start: bytes) -> nibabel.Nifti1Header:
    kind = nibabel.Nifti2Header if start[4:7] in (b"n+2", b"ni2") else nibabel.Nifti1Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    is_pair = len(nifti_files(path)) == 2
    if header["magic"].item() != (kind.pair_magic if is_pair else kind.single_magic):
        raise InputError(f"{path} has no NIfTI header. Export it again as NIfTI.")
    if not is_pair:
        header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # many writers leave the handedness at 0
    # Rounding takes the quaternion of a half turn beyond length 1. The reference library scales it, and nibabel fails.
    parts = ("quatern_b", "quatern_c", "quatern_d")
    if 1 < (length := math.hypot(*(header[part] for part in parts))) < 1.001:
        for part in parts:
            header[part] = float(header[part]) / length
        header.quaternion_threshold = nibabel.Nifti1Header.quaternion_threshold  # NIfTI-2's allows no rounding at all
    return header


def _affine(header: nibabel.Nifti1Header, shape: tuple[int, ...]) -> np.ndarray:
    spacing = header["pixdim"][1:4]
    spacing[:] = np.abs(spacing)
    spacing[(spacing == 0) & (np.array(shape) == 1)] = 1
    affine = header.get_best_affine()
    if has_placeholder_spacing(header):
        affine[:3, :3] *= spacing
    if header["sform_code"] and shape[2] == 1 and not affine[:3, 2].any():
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    affine[:3] *= millimetres_per_unit(header)
    return affine


def millimetres_per_unit(header: nibabel.Nifti1Header) -> float:
    return MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
