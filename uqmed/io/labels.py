"""What the values and colours of a label image mean."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from uqmed.errors import InputError
from uqmed.io.pictures import Picture
from uqmed.io.refusals import check_finite, describe
from uqmed.io.scan import Scan, Source

WHITE = 255
FOREGROUND_VALUES = (WHITE, 65535)  # what 8-bit and 16-bit binary masks hold in place of 1
JPEG_RINGING = 48  # grey levels by which compression moves a flat black or white area at most


def to_classes(source: Source, values: np.ndarray, classes: int) -> np.ndarray:
    """Return class indices as a new uint8 array, refusing any value that names no class."""
    if not 2 <= classes <= 256:
        raise ValueError(f"Expected 2 to 256 classes, background included, got {classes}.")
    check_finite(source, values)
    if values.dtype.kind == "f":
        rounded = np.rint(values)
        if np.abs(values - rounded).max() > 0.01:  # integer files with a scale factor are a little off
            raise InputError(
                f"{describe(source)} holds fractions ({_listed(values)}), so its labels are ambiguous. "
                "Threshold it, or resample it with nearest neighbours."
            )
        values = rounded
    highest = values.max().item()
    if values.min() >= 0 and highest < classes:
        return values.astype(np.uint8, order="C")
    if classes == 2 and highest in FOREGROUND_VALUES and not ((values != 0) & (values != highest)).any():
        return (values != 0).astype(np.uint8, order="C")
    expected = "0 and 1 (or 0 and 255)" if classes == 2 else f"0 to {classes - 1}"
    raise InputError(
        f"{describe(source)} holds the label values {_listed(values)}, but the network's {classes} classes are "
        f"{expected}. Relabel the mask, or keep only the structures that the network knows."
    )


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


def merge_segments(like: Scan, segments: Iterable[tuple[int, np.ndarray]], doubts: tuple[str, ...] = ()) -> Scan:
    """Paint (label, mask) pairs into one label map on ``like``'s grid, each over the ones before."""
    labels = np.zeros(like.shape, np.uint16)
    contested = 0
    for label, mask in segments:
        contested += int(np.count_nonzero(labels[mask]))
        labels[mask] = label
    if contested:
        doubts += (f"The file has overlapping segments, and the earlier ones lose {contested:,} voxels to the later.",)
    return Scan(labels[None], like.affine, doubts=doubts)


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
