"""The checks that all readers share, and the words that they refuse a file with."""

import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from traceback import walk_tb

import numpy as np

from uqmed.errors import InputError
from uqmed.io.scan import DicomSeries, Limits, Source, first_file
from uqmed.memory import require_memory

_PARSERS = ("nibabel", "SimpleITK", "pydicom", "highdicom", "PIL", "tifffile", "defusedxml", "xml", "pydantic")
_UNPACKERS = ("gzip", "isal", "zipfile", "numpy.lib._format", "numpy.lib.format")

_LEAST_BYTES_A_VOXEL = 8  # the image and one map


class DamageError(Exception):
    """One of our own parsers has found nonsense in a file."""


def describe(source: Source) -> str:
    """Name a source by path alone, since DICOM's own identifiers are private."""
    is_series = isinstance(source, DicomSeries) and len(source.files) > 1
    return f"The DICOM series of {first_file(source)}" if is_series else str(first_file(source))


def size_text(shape: Iterable[int]) -> str:
    return "×".join(str(length) for length in shape)


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn what a library raises on a bad file into an ``InputError``. A fault of our own code passes."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or describe(source)} does not exist. Check the path.") from None
    except PermissionError as error:
        raise InputError(f"{error.filename or describe(source)} may not be read. Check its permissions.") from None
    except MemoryError:
        raise InputError(f"{describe(source)} does not fit in memory. Crop it or use a larger machine.") from None
    except Exception as error:
        if not is_damage(error):
            raise
        # A library's own message may quote a header, and with it a patient.
        raise InputError(
            f"{describe(source)} is truncated or damaged ({type(error).__name__}). Copy or export it again."
        ) from None


def is_damage(error: Exception) -> bool:
    """The libraries raise every kind of error on a bad file, so it counts where one arose, not what it is."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    called_by_us = takewhile(lambda module: not module.startswith("uqmed"), reversed(modules))
    is_from_library = any(module.startswith(_PARSERS + _UNPACKERS) for module in called_by_us)
    return is_from_library or isinstance(error, DamageError | OSError | struct.error | zlib.error)


def check_text_size(path: Path, limits: Limits) -> None:
    if (size := path.stat().st_size) > limits.max_table_bytes:
        raise InputError(
            f"{path} has {size:,} bytes, above the limit of {limits.max_table_bytes:,}. "
            "If that size is right, raise --max_table_bytes."
        )


def check_size(source: Source, shape: Iterable[int], limits: Limits, unit: str = "voxels") -> None:
    limit = getattr(limits, f"max_{unit}")
    lengths = [int(length) for length in shape]
    if not lengths or min(lengths) < 1:
        raise InputError(f"{describe(source)} claims a size of {size_text(lengths) or 0} {unit}. Export it again.")
    if math.prod(lengths) > limit:
        raise InputError(
            f"{describe(source)} claims {size_text(lengths)} {unit}, above the limit of {limit:,}. "
            f"If that size is right, raise --max_{unit}."
        )
    what = f"{describe(source)}, with {size_text(lengths)} {unit},"
    require_memory(_LEAST_BYTES_A_VOXEL * math.prod(lengths), limits.memory_gb, what, "Crop it.")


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
