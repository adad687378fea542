"""Several images of a case as the channels of one."""

from dataclasses import replace

import numpy as np

from uqmed.io.doubts import doubts_about
from uqmed.io.grids import covered, is_same_grid, resample_like
from uqmed.io.scan import Scan

_ORDINALS = {2: "second", 3: "third", 4: "fourth"}
_MOST_UNCOVERED = 0.05  # of the first image's tissue; the fields of view of two sequences seldom end alike


def frame_doubts(role: str, scan: Scan, like: Scan) -> tuple[str, ...]:
    """Resampling goes by positions, which DICOM makes comparable only within one frame of reference."""
    if not (scan.dicom and like.dicom) or is_same_grid(scan, like):
        return ()
    from uqmed.io.dicom.series import share_frame_of_reference  # which imports pydicom

    if share_frame_of_reference(scan.dicom, like.dicom):
        return ()
    return (f"The {role} has a DICOM frame of reference of its own, so it may not be aligned.",)


def stacked(scans: list[Scan], noun: str) -> Scan:
    """As channels on the grid of the first. Their doubts call each an "image" or whatever ``noun`` is."""
    first, *others = scans
    if not others:
        return replace(first, doubts=doubts_about(noun, first))
    array = np.concatenate([first.array, *(resample_like(scan, first).array for scan in others)])
    doubts = doubts_about(f"first {noun}", first)
    for number, scan in enumerate(others, start=2):
        role = _ORDINALS.get(number, f"{number}th") + f" {noun}"
        doubts += doubts_about(role, scan) + frame_doubts(role, scan, first)
        if (inside := covered(scan, first)) is not None:
            tissue = first.array[0] >= first.array[0].mean()
            if (share := np.count_nonzero(tissue & ~inside) / (np.count_nonzero(tissue) or 1)) > _MOST_UNCOVERED:
                doubts += (f"The {role} misses {share:.0%} of the tissue in the first, and is taken as 0 there.",)
    return replace(first, array=array, doubts=doubts)
