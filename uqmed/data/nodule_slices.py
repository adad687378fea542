"""The patch and the readers' masks of one slice of an LIDC nodule."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from uqmed import io
from uqmed.data.case import Case
from uqmed.data.nodule_patches import patch_grid, scaled_patch
from uqmed.data.nodules import locate_nodules
from uqmed.errors import InputError
from uqmed.io.lidc_xml import read_outlines
from uqmed.io.refusals import reading
from uqmed.io.scan import DicomSeries, Limits, Scan

_SERIES_KEPT = 32  # a few megabytes each, as only the patches are kept


def load_nodule_slice(case: Case, limits: Limits) -> tuple[Scan, np.ndarray]:
    (series,), (xml,) = case.images, case.labels
    assert isinstance(series, DicomSeries) and isinstance(xml, Path)
    with reading(series):
        stamps = tuple((stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, (xml, *series.files)))
    slices = _all_slices(series, xml, limits, stamps)
    if (case.nodule, case.position) not in slices:
        raise InputError(f"The files of case {case.case_id} have changed since they were listed. Run the job again.")
    patch, masks = slices[case.nodule, case.position]
    return Scan(patch.array.copy(), patch.affine.copy()), masks.copy()


@lru_cache(maxsize=_SERIES_KEPT)
def _all_slices(
    series: DicomSeries, xml: Path, limits: Limits, stamps: object
) -> dict[tuple[object, object], tuple[Scan, np.ndarray]]:
    """Cut every slice of every nodule from one reading of the CT. ``stamps`` keeps changed files out of the cache."""
    ct = io.read_image(series, limits)
    slices: dict[tuple[object, object], tuple[Scan, np.ndarray]] = {}
    for number, nodule in enumerate(locate_nodules(series, read_outlines(xml, limits), xml)):
        for position in map(nodule.position, nodule.slices):
            grid = patch_grid(ct, position, f"nodule {number}", reach_mm=0)
            slices[number, position] = scaled_patch(ct, grid), nodule.masks(grid)
    return slices
