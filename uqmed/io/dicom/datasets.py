"""Opening DICOM files without letting their tags reach a log."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset

from uqmed.io.refusals import DamageError

_SWITCHES = RLock()  # the libraries' switches belong to the process, so threads take turns


@contextmanager
def silenced() -> Iterator[None]:
    """Silence pydicom and highdicom, whose warnings and log lines quote names and UIDs."""
    with _SWITCHES, warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        levels = {logger: logger.level for logger in map(logging.getLogger, ("pydicom", "highdicom"))}
        try:
            for logger in levels:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def read_header(path: Path) -> Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def number(dataset: Dataset, keyword: str, default: float | None = None) -> Any:
    """A tag that holds one number. In a damaged file it may be missing, or hold text or several."""
    value = dataset.get(keyword) if default is None else dataset.get(keyword) or default
    if not isinstance(value, Real) or not math.isfinite(value):
        raise DamageError(keyword)
    return value


def numbers(values: Any) -> np.ndarray:
    try:
        return np.array(values, float)
    except ValueError as error:
        raise DamageError from error


def frame_count(header: Dataset) -> int:
    return int(number(header, "NumberOfFrames", 1))


def claimed_shape(header: Dataset) -> tuple[int, int, int]:
    return number(header, "Columns"), number(header, "Rows"), frame_count(header)


def functional_group(header: Dataset, frame: int, keyword: str) -> Dataset:
    """The item that describes one frame. Classic images hold the same attributes in the header itself."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if (items := header.get(groups)) and (group := items[index].get(keyword)):
            return group[0]
    return header
