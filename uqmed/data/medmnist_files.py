"""Going through the images of MedMNIST's ``.npz`` files one by one, since the largest do not fit in memory."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from uqmed.data.case import Case
from uqmed.errors import InputError
from uqmed.io.refusals import check_voxels, reading
from uqmed.io.scan import Limits, Scan

_SPLITS = ("train", "val", "test")


def medmnist_files(folder: Path) -> list[Path]:
    paths = [folder] if folder.suffix == ".npz" else sorted(folder.glob("[!.]*.npz"))
    return [path for path in paths if zipfile.is_zipfile(path) and _has_training_images(path)]


def medmnist_images(path: Path, limits: Limits) -> Iterator[tuple[Case, Scan, list[int]]]:
    """Each image with its classes. A row of several labels gives the numbers of those that are present."""
    with reading(path), zipfile.ZipFile(path) as archive:
        for split in _SPLITS:
            if missing := {f"{split}_images.npy", f"{split}_labels.npy"} - set(archive.namelist()):
                raise InputError(f"{path} has no {min(missing).removesuffix('.npy')}. Download it again.")
            with archive.open(f"{split}_images.npy") as images, archive.open(f"{split}_labels.npy") as labels:
                rows = zip(_rows(images, path, limits), _rows(labels, path, limits), strict=True)
                for number, (image, label) in enumerate(rows):
                    name = f"{path.stem}_{split}_{number}"
                    array = np.moveaxis(image, -1, 0) if image.ndim == 3 and image.shape[-1] == 3 else image[None]
                    classes = np.flatnonzero(label) if label.size > 1 else label.ravel()
                    yield Case(name, name, (path,), split=split), Scan(array, np.eye(4)), classes.tolist()


def _has_training_images(path: Path) -> bool:
    with reading(path), zipfile.ZipFile(path) as archive:
        return "train_images.npy" in archive.namelist()


def _rows(file: IO[bytes], path: Path, limits: Limits) -> Iterator[np.ndarray]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    (count, *shape), is_by_column, dtype = read_header(file)
    check_voxels(path, [count, *shape] if is_by_column else shape or [1], limits)
    size = math.prod(shape) * dtype.itemsize
    if is_by_column:
        yield from np.frombuffer(file.read(count * size), dtype).reshape((count, *shape), order="F")
    else:
        yield from (np.frombuffer(file.read(size), dtype).reshape(shape) for _ in range(count))
