"""From the outlines in an LIDC XML file to nodules on the voxels of their CT."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components
from skimage.draw import polygon

from uqmed.errors import InputError
from uqmed.io.dicom.contours import PLANE_TOLERANCE
from uqmed.io.dicom.datasets import silenced
from uqmed.io.dicom.series import series_grid
from uqmed.io.grids import LPS_TO_RAS, paste
from uqmed.io.images import read_image
from uqmed.io.lidc_xml import READERS, Contour, Outline, read_outlines
from uqmed.io.patches import REACH_MM, patch_grid, scaled_patch
from uqmed.io.scan import DicomSeries, Limits, NoduleSlice, Scan

Voxels = set[tuple[int, int, int]]  # (column, row, slice)


@dataclass(frozen=True)
class Nodule:
    readers: tuple[Voxels, ...]  # empty for a reader who did not outline it
    affine: np.ndarray  # the CT's

    @property
    def slices(self) -> list[int]:
        return sorted({k for voxels in self.readers for _, _, k in voxels})

    def position(self, k: int | None = None) -> tuple[float, float, float]:
        """In LPS, the voxel at the centre of all that was outlined, or the one in line with it on slice ``k``."""
        centre = np.mean(list(set().union(*self.readers)), axis=0)
        index = (*np.floor(centre[:2]), round(centre[2]) if k is None else k, 1)
        x, y, z = (LPS_TO_RAS @ self.affine @ index)[:3].round(4).tolist()
        return x, y, z

    def masks(self, grid: Scan) -> np.ndarray:
        """uint8 (reader, *grid.shape)"""
        indices = np.array([(reader, *voxel) for reader, voxels in enumerate(self.readers) for voxel in voxels])
        corner = np.array([0, *indices[:, 1:].min(axis=0)])
        masks = np.zeros((READERS, *(np.ptp(indices[:, 1:], axis=0) + 1)), np.uint8)
        masks[*(indices - corner).T] = 1
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ (*corner[1:], 1)
        return paste(masks, Scan(masks, affine), grid)


def read_nodule_slice(source: NoduleSlice, limits: Limits) -> Scan:
    """Maps of one slice would fill a whole CT, so its grid is the patch. The affine lays that over the CT."""
    stamps = tuple((stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, source.files))
    slices = _all_slices(source.whole, source.xml, source.is_stack, limits, stamps)
    if source.index not in slices:
        raise InputError(f"{source.xml} or its CT has changed since the cases were listed. Run the job again.")
    patch, masks = slices[source.index]
    return Scan((masks if source.is_label else patch.array).copy(), patch.affine.copy())


@lru_cache(maxsize=16)  # a few megabytes each, as only the patches are kept
def _all_slices(
    series: DicomSeries, xml: Path, are_stacks: bool, limits: Limits, stamps: object
) -> dict[object, tuple[Scan, np.ndarray]]:
    """Cut every slice of every nodule from one reading of the CT. ``stamps`` keeps changed files out of the cache."""
    ct = read_image(series, limits)
    slices: dict[object, tuple[Scan, np.ndarray]] = {}
    for number, nodule in enumerate(locate_nodules(series, read_outlines(xml, limits), xml)):
        for position in [nodule.position()] if are_stacks else map(nodule.position, nodule.slices):
            grid = patch_grid(ct, position, f"nodule {number}", REACH_MM * are_stacks)
            slices[number, position] = scaled_patch(ct, grid), nodule.masks(grid)
    return slices


def locate_nodules(series: DicomSeries, outlines: tuple[Outline, ...], xml: Path) -> list[Nodule]:
    """The nodules from feet to head. Readers number them differently, so outlines that overlap are one nodule."""
    slices = _Slices(series, xml)
    drawn = [(outline.reader, voxels) for outline in outlines if (voxels := slices.fill(outline))]
    if not drawn:
        return []
    overlaps = np.array([[not one.isdisjoint(other) for _, other in drawn] for _, one in drawn])
    groups: dict[int, tuple[Voxels, ...]] = defaultdict(lambda: tuple(set() for _ in range(READERS)))
    for group, (reader, voxels) in zip(connected_components(overlaps)[1], drawn, strict=True):
        groups[group][reader].update(voxels)
    nodules = [Nodule(readers, slices.affine) for readers in groups.values()]
    return sorted(nodules, key=lambda nodule: nodule.position()[::-1])


class _Slices:
    """Where the slices of a series lie, from their headers alone."""

    def __init__(self, series: DicomSeries, xml: Path) -> None:
        frames, self.affine, acquired = series_grid(series)
        if acquired is not None:
            raise InputError(f"{xml} outlines a CT whose slices are unevenly spaced. Leave that series out.")
        self.xml = xml
        self.size = frames[0].header.Columns, frames[0].header.Rows
        self.heights = np.array([frame.position[2] for frame in frames])
        with silenced():
            self.by_uid = {str(frame.header.get("SOPInstanceUID")): k for k, frame in enumerate(frames)}
        if len(self.by_uid) < len(frames):  # the frames of one file share its UID
            self.by_uid = {}

    def fill(self, outline: Outline) -> Voxels:
        """LIDC's readers drew around a nodule, so the pixels of a contour itself are no part of it."""
        filled: Voxels = set()
        removed: Voxels = set()
        for contour in filter(lambda contour: contour.points, outline.contours):
            k, points = self._index(contour), np.array(contour.points)
            if (points < 0).any() or (points > self.size).any():
                raise InputError(f"{self.xml} has an outline beyond the edge of its CT. Restore both as published.")
            columns, rows = polygon(points[:, 0], points[:, 1], shape=self.size)
            enclosed = {(i, j, k) for i, j in zip(columns.tolist(), rows.tolist(), strict=True)}
            (filled if contour.is_inclusion else removed).update(enclosed)
            removed.update((i, j, k) for i, j in contour.points)
        return filled - removed

    def _index(self, contour: Contour) -> int:
        if contour.instance_uid in self.by_uid:
            return self.by_uid[contour.instance_uid]
        # Anonymisers renew UIDs, and leave positions as they are.
        distances = np.abs(self.heights - contour.z_mm)
        if not distances.min() <= PLANE_TOLERANCE * np.linalg.norm(self.affine[:3, 2]):
            raise InputError(
                f"{self.xml} has an outline at z = {contour.z_mm:g} mm, where its CT has no slice. "
                "Download the whole series."
            )
        return int(distances.argmin())
