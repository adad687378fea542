"""An image in memory, and the places that images come from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class DicomSeries:
    """The files of one DICOM series. Both identifiers are private: they reach outputs only as pseudonyms."""

    files: tuple[Path, ...]
    series_uid: str
    patient_id: str
    modality: str


Source = Path | DicomSeries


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
