"""Reading an ``.npz`` file's arrays row by row, since the largest do not fit in memory. Nothing is unpickled."""

import math
import os
import zipfile
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from uqmed.errors import InputError
from uqmed.io.refusals import check_size, reading
from uqmed.io.scan import ArrayRow, Limits, Scan

_HELD_WHOLE = 2**27  # bytes


class StoredArray:
    """One array of the file. A large one is a stream, so going through its rows in order decompresses it once."""

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        self._path, self._limits = path, limits
        with reading(path), zipfile.ZipFile(path) as archive:
            if f"{name}.npy" not in archive.namelist():
                raise InputError(f"{path} has no {name}. Download it again.")
            self._file = archive.open(f"{name}.npy")  # which outlives the archive's own handle
            is_first_format = npy.read_magic(self._file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
            self.shape, by_column, self.dtype = read_header(self._file)
            self._start, size = self._file.tell(), archive.getinfo(f"{name}.npy").file_size
        if self.dtype.hasobject:
            raise InputError(f"{path} holds pickled objects in {name}, which are never loaded. Save arrays of numbers.")
        if self.dtype.kind not in "buif" or not self.shape:
            raise InputError(f"{name} in {path} is no array of numbers with a row for each image. Save it as one.")
        if size - self._start < math.prod(self.shape) * self.dtype.itemsize:
            raise InputError(f"{name} in {path} is truncated. Download it again.")
        check_size(path, self.shape[1:] or [1], limits)
        self._is_streamed = size > _HELD_WHOLE and not by_column
        self._whole: np.ndarray | None = None

    def whole(self) -> np.ndarray:
        if self._whole is None:
            check_size(self._path, [max(side, 1) for side in self.shape], self._limits)
            with reading(self._path):
                self._file.seek(0)
                self._whole = npy.read_array(self._file, allow_pickle=False)
        return self._whole

    def row(self, index: int) -> np.ndarray:
        if not self._is_streamed:
            return self.whole()[index]
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + index * size)
        return np.frombuffer(self._file.read(size), self.dtype).reshape(self.shape[1:])


def read_row(source: ArrayRow, limits: Limits) -> Scan:
    """A picture with its colours last, or a volume with or without them."""
    stat, (name, index) = source.whole.stat(), source.index
    image = _opened(source.whole, name, limits, (stat.st_mtime_ns, stat.st_size, os.getpid())).row(index)
    has_channels = image.ndim == 4 or (image.ndim == 3 and image.shape[-1] in (1, 3))
    return Scan((np.moveaxis(image, -1, 0) if has_channels else image[None]).copy(), np.eye(4), has_spacing=False)


@lru_cache(maxsize=3)  # train, val and test
def _opened(path: Path, name: str, limits: Limits, version: tuple[int, ...]) -> StoredArray:
    """``version`` tells apart a file that has changed, and processes, which must not share a place in a file."""
    return StoredArray(path, name, limits)
