"""What the values and colours of a label image mean."""

from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.io.pictures import Picture
from uqmed.io.refusals import check_finite, describe
from uqmed.io.scan import Scan, Source
from uqmed.structures.names import HIGHEST_VALUE

WHITE = 255
JPEG_RINGING = 48  # grey levels by which compression moves a flat black or white area at most


def whole_values(source: Source, scan: Scan) -> np.ndarray:
    """A label image's values as whole numbers, refusing any that can be no label."""
    check_finite(source, values := scan.array)
    if values.dtype.kind == "f":
        # An integer file with a scale factor is off by up to half of its step.
        rounded, tolerance = np.rint(values), max(0.01, 0.51 * scan.precision if scan.precision < 0.5 else 0)
        if np.abs(values - rounded).max() > tolerance:
            raise InputError(
                f"{describe(source)} holds fractions ({_listed(values)}), so its labels are ambiguous. "
                "Threshold it, or resample it with nearest neighbours."
            )
        values = rounded
    if values.dtype == np.uint8:
        return values
    if values.min() < 0 or values.max() > HIGHEST_VALUE:
        raise InputError(
            f"{describe(source)} holds the values {_listed(values)}, while labels run from 0 to {HIGHEST_VALUE:,}."
        )
    return values.astype(np.uint16, copy=False)


def picture_labels(path: Path, picture: Picture) -> np.ndarray:
    """Return one value a pixel. A single colour on black or on nothing counts as white."""
    if picture.is_jpeg:
        return _threshold_jpeg(path, picture.values.max(axis=0))
    colours = picture.values
    if picture.alpha is not None and picture.alpha.min() < WHITE:
        colours = _without_transparency(path, colours, picture.alpha)
    if len(colours) == 1 or (colours == colours[0]).all():
        return colours[0]
    drawn = colours.any(axis=0)
    if picture.palette_indices is not None and np.array_equal(picture.palette_indices != 0, drawn):
        return picture.palette_indices
    inks = colours[:, drawn]
    if (inks != inks[:, :1]).any():
        raise InputError(
            f"{path} has several colours or channels, so its labels are ambiguous. "
            "Save the class numbers as grey values or palette indices."
        )
    return np.where(drawn, np.uint8(WHITE), np.uint8(0))


def _without_transparency(path: Path, colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    visible = alpha > 0
    drawn = visible & colours.any(axis=0)
    if not visible.any() and colours.any() and (colours != colours[:, :1, :1]).any():
        raise InputError(f"{path} has a drawing but is wholly transparent, so it is ambiguous. Save it without alpha.")
    if not drawn.any() and not visible.all():  # black ink on nothing
        colours, drawn = visible[None] * np.uint8(WHITE), visible
    if drawn.any() and alpha[drawn].min() != alpha[drawn].max():
        raise InputError(f"{path} has soft, half-transparent edges, so its labels are ambiguous. Threshold it.")
    return colours * visible


def _threshold_jpeg(path: Path, grey: np.ndarray) -> np.ndarray:
    from scipy.ndimage import binary_erosion

    foreground = grey > WHITE // 2
    # Compression leaves grey along edges. A whole patch of grey was there before it.
    has_grey_patch = binary_erosion((grey > JPEG_RINGING) & (grey < WHITE - JPEG_RINGING), np.ones((4, 4))).any()
    if has_grey_patch or (grey.any() and not foreground.any()):
        raise InputError(
            f"{path} is a JPEG with values other than black and white ({_listed(grey)}), so its labels are "
            "ambiguous. Save the original mask as PNG."
        )
    return foreground * np.uint8(WHITE)


def _listed(values: np.ndarray) -> str:
    distinct = [f"{value:g}" for value in np.unique(values)[:9]]
    return ", ".join(distinct if len(distinct) <= 8 else [*distinct[:6], "…", f"{values.max():g}"])
