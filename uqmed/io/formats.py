"""Which format a source is in."""

from contextlib import suppress
from enum import Enum
from pathlib import Path

from uqmed.errors import InputError
from uqmed.io.scan import DicomSeries


class Format(Enum):
    NIFTI = (".nii", ".nii.gz", ".hdr")
    ITK = (".nrrd", ".nhdr", ".mha", ".mhd")
    PICTURE = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
    DICOM = (".dcm", ".dicom", ".ima")


_PLAIN_SUFFIXES = (".seg.nrrd", *Format.NIFTI.value, *Format.ITK.value, *Format.PICTURE.value, ".npy", ".npz")


def is_plain(path: Path) -> bool:
    """Whether the name is that of a file other than DICOM. Any other path may hold a patient's name or a UID."""
    return path.name.lower().endswith(_PLAIN_SUFFIXES)


def stem(path: Path) -> str:
    suffix = next((suffix for suffix in _PLAIN_SUFFIXES if path.name.lower().endswith(suffix)), path.suffix)
    return path.name[: len(path.name) - len(suffix)] or path.name


def format_by_name(path: Path) -> Format | None:
    name = path.name.lower()
    return next((candidate for candidate in Format if name.endswith(candidate.value)), None)


def may_be_dicom(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    if named := format_by_name(path):
        return named is Format.DICOM
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(132)
    # Old exports have no preamble, and begin with one of the first tags of group 2 or 8. Voxel data can begin so too.
    bare = len(start) == 132 and start[:2] in (b"\x02\x00", b"\x08\x00") and start[2] <= 0x16 and start[3] == 0
    return start[128:] == b"DICM" or (bare and path.suffix.lower() not in (".raw", ".zraw", ".img"))


def format_of(source: Path | DicomSeries) -> Format:
    if isinstance(source, DicomSeries) or source.is_dir():
        return Format.DICOM
    if source.stat().st_size == 0:
        raise InputError(f"{source} is empty. Copy or export it again.")
    if named := format_by_name(source):
        return named
    source.open().close()  # so that a file that may not be read is called so
    if may_be_dicom(source):
        return Format.DICOM
    raise InputError(
        f"{source} is in no known image format. Convert it to DICOM, NIfTI, NRRD, MetaImage, PNG, JPEG or TIFF."
    )
