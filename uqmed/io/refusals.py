"""The checks that all readers share, and the words that they refuse a file with."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from uqmed.errors import InputError
from uqmed.io.scan import DicomSeries, Limits, Source


def describe(source: Source) -> str:
    """Name a source by path alone, since DICOM's own identifiers are private."""
    if isinstance(source, DicomSeries):
        return str(source.files[0]) if len(source.files) == 1 else f"The DICOM series of {source.files[0]}"
    return str(source)


def size_text(shape: Iterable[int]) -> str:
    return "×".join(str(length) for length in shape)


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into an ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or describe(source)} does not exist. Check the path.") from None
    except PermissionError as error:
        raise InputError(f"{error.filename or describe(source)} may not be read. Check its permissions.") from None
    except MemoryError:
        raise InputError(f"{describe(source)} does not fit in memory. Crop it or use a larger machine.") from None
    except Exception as error:
        # A library's own message may quote a header, and with it a patient.
        raise InputError(
            f"{describe(source)} is truncated or damaged ({type(error).__name__}). Copy or export it again."
        ) from None


def check_voxels(source: Source, shape: Iterable[int], limits: Limits) -> None:
    _check_size(source, shape, limits.max_voxels, "voxels")


def check_pixels(source: Source, shape: Iterable[int], limits: Limits) -> None:
    _check_size(source, shape, limits.max_pixels, "pixels")


def _check_size(source: Source, shape: Iterable[int], limit: int, unit: str) -> None:
    lengths = [int(length) for length in shape]
    if not lengths or min(lengths) < 1:
        raise InputError(f"{describe(source)} claims a size of {size_text(lengths) or 0} {unit}. Export it again.")
    if math.prod(lengths) > limit:
        raise InputError(
            f"{describe(source)} claims {size_text(lengths)} {unit}, above the limit of {limit:,}. "
            f"If that size is right, raise --max_{unit}."
        )


def check_affine(source: Source, affine: np.ndarray) -> None:
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-4 * np.linalg.norm(axes, axis=0).prod():
        raise InputError(
            f"{describe(source)} has a singular or undefined affine, so its voxels have no place. "
            "Repair the spacing and orientation in its header."
        )


def check_finite(source: Source, array: np.ndarray) -> None:
    # The extremes reveal NaN too, and need no array of the image's size.
    if array.dtype.kind == "f" and not (np.isfinite(array.min()) and np.isfinite(array.max())):
        count = array.size - np.count_nonzero(np.isfinite(array))
        raise InputError(f"{describe(source)} holds {count:,} NaN or infinite values. Replace them with numbers.")
