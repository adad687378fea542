"""An image in memory, and the places that images come from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation


@dataclass(frozen=True)
class DicomSeries:
    """The files of one DICOM series. Both identifiers are private: they reach outputs only as pseudonyms."""

    files: tuple[Path, ...]
    series_uid: str
    patient_id: str
    modality: str


@dataclass(frozen=True)
class ArrayRow:
    """One image of an ``.npz`` file that holds many, as MedMNIST's do."""

    whole: Path
    index: tuple[str, int]  # the array's name, and the row in it

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.whole,)


@dataclass(frozen=True)
class NoduleSlice:
    """The patch around one slice of an LIDC nodule, or as a label, the four readers' masks on that patch."""

    whole: DicomSeries
    index: tuple[int, tuple[float, float, float]]  # the nodule's number, and the patch's centre in LPS
    xml: Path
    is_label: bool = False
    is_stack: bool = False  # with the slices above and below, as a case with a position is cut

    @property
    def files(self) -> tuple[Path, ...]:
        return *self.whole.files, self.xml


@dataclass(frozen=True)
class PatchStack:
    """The pictures in one folder of LIDC's patch set, from feet to head, as a volume."""

    whole: Path
    files: tuple[Path, ...]
    is_label: bool = False


Source = Path | DicomSeries | ArrayRow | NoduleSlice | PatchStack


def whole_source(source: Source) -> Path | DicomSeries:
    return source.whole if isinstance(source, ArrayRow | NoduleSlice | PatchStack) else source


def first_file(source: Source) -> Path:
    return source if isinstance(source, Path) else source.files[0]


class Note(str):
    """Among a scan's ``doubts``, a remark that its row shows and that sends nothing to review."""


@dataclass(frozen=True)
class Scan:
    """An image on its own grid.

    A volume's ``array`` is (channel, i, j, k), and ``affine`` maps (i, j, k, 1) to RAS millimetres. A picture's is
    (channel, row, column) as a viewer shows it, and its ``affine`` is the identity.
    """

    array: np.ndarray
    affine: np.ndarray
    dicom: DicomSeries | None = None
    has_spacing: bool = True  # false where the affine gives only the axes' directions
    has_orientation: bool = True  # false where the file states none, and the affine is a guess
    doubts: tuple[str, ...] = ()  # sentences on what was guessed in reading it, which send its case to review
    precision: float = 0.0  # the step between the values that a file with a scale factor can hold
    acquired: np.ndarray | None = None  # where uneven slices lay along the last axis, before they were resampled

    @classmethod
    def blank(cls, shape: Iterable[int], affine: np.ndarray) -> Self:
        """A grid, which takes no memory."""
        return cls(np.broadcast_to(np.float32(0), (1, *shape)), affine)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def is_picture(self) -> bool:
        return len(self.shape) == 2

    @property
    def voxel_volume(self) -> float:
        """In mm³ for a volume; 1 for a picture, whose sizes are counted in pixels."""
        return float(abs(np.linalg.det(self.affine[:3, :3])))


@dataclass(frozen=True)
class Limits:
    """What a file may claim before it is refused unread."""

    max_voxels: int = 600_000_000
    max_pixels: int = 100_000_000
    max_table_bytes: int = 100_000_000
    memory_gb: float | None = None  # by default the machine's


def content_hash(scan: Scan) -> str:
    """16 hex digits of the voxels, whatever format, orientation and number type they were stored in."""
    array = scan.array
    if not scan.is_picture:
        array = np.moveaxis(apply_orientation(np.moveaxis(array, 0, -1), io_orientation(scan.affine)), -1, 0)
    digest = hashlib.sha256(str(array.shape).encode())
    for channel in array:
        for plane in channel if channel.ndim > 2 else [channel]:
            digest.update((plane.astype("<f4") + 0.0).tobytes())  # adding zero turns -0.0 into 0.0
    return digest.hexdigest()[:16]
