"""The TIFF files that Pillow misreads: signed, wide or many-channelled ones."""

from pathlib import Path

import numpy as np
import tifffile

from uqmed.errors import InputError
from uqmed.io.refusals import DamageError, check_size
from uqmed.io.scan import Limits

# Orientation tag -> (swap rows with columns, row step, column step)
ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def read_deep_tiff(path: Path, limits: Limits) -> np.ndarray | None:
    """Return (channel, row, column), or None for a file that is left to Pillow, which knows more compressions."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if not (isinstance(page.imagewidth, int) and isinstance(page.imagelength, int)):
            raise DamageError
        check_size(path, (page.imagewidth, page.imagelength), limits, "pixels")
        series = file.series[0]
        check_size(path, series.shape, limits)
        axes = series.get_axes(False)
        stacked = [axis for axis, length in zip(axes, series.get_shape(False), strict=True) if length > 1]
        if len(file.series) > 1 or set(stacked) - set("YXSC") or {"S", "C"} <= set(stacked):
            raise InputError(
                f"{path} has {len(file.pages)} pages, and TIFF does not say where they lie. "
                "Save a volume as NIfTI, or one picture a file."
            )
        if "C" not in stacked and _suits_pillow(page):
            return None
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.photometric not in (1, 2):
            raise InputError(f"{path} is a kind of TIFF that cannot be decoded. Save it uncompressed, as grey or RGB.")
        if (values := series.asarray()).size != series.size:
            raise DamageError
        values = values.reshape(series.get_shape(False))
        values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (-2, -1))
        values = values.reshape(-1, page.imagelength, page.imagewidth)
        if page.photometric == tifffile.PHOTOMETRIC.RGB:
            values = values[:3]
        elif any(page.extrasamples):  # all but the unspecified ones are alpha
            values = values[[0, *(place for place, kind in enumerate(page.extrasamples, start=1) if not kind)]]
        swap, row_step, column_step = ORIENTATIONS.get(page.tags.valueof("Orientation"), (False, 1, 1))
    if values.dtype.kind == "c":
        raise InputError(f"{path} holds complex numbers. Save their magnitude.")
    return (values.swapaxes(1, 2) if swap else values)[:, ::row_step, ::column_step]


def _suits_pillow(page: tifffile.TiffPage) -> bool:
    if page.dtype in (np.uint8, bool):
        # Pillow fails on grey with further samples, or takes one of them for alpha.
        is_grey = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        return not is_grey or page.samplesperpixel == 1 or page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)
    is_plain_grey = page.samplesperpixel == 1 and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
    # Pillow swaps the bytes of compressed big-endian files twice.
    return is_plain_grey and page.parent.byteorder == "<" and page.dtype in (np.uint16, np.int16, np.float32)
