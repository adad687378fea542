"""Opening DICOM files without letting their tags reach a log."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder, iter_pixels, pixel_array

from uqmed.errors import InputError
from uqmed.io.dicom.codestreams import check_codestreams
from uqmed.io.refusals import DamageError

# GDCM, which pydicom tries first, aborts the process on some damaged streams. It gets only what no other can read.
DECODERS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEG2000: "pillow",
    uid.JPEG2000Lossless: "pillow",
    uid.JPEGLSLossless: "pyjpegls",
    uid.JPEGLSNearLossless: "pyjpegls",
}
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
    if not isinstance(value, int | float) or not math.isfinite(value):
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


def stored_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame's stored values as (row, column) or (row, column, sample)."""
    dataset = pydicom.dcmread(path, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # files without a preamble do not state it
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    _check_decodable(path, dataset)
    syntax = dataset.file_meta.TransferSyntaxUID
    count = 0
    if dataset.BitsAllocated == 1 and not syntax.is_compressed:
        frames = _bit_frames(dataset)
    elif syntax in uid.JPEG2000TransferSyntaxes and dataset.SamplesPerPixel == 1:
        # pydicom's iterator fails where it has to correct a stream's sign, which some scanners state wrongly.
        pixels = pixel_array(dataset, decoding_plugin=DECODERS.get(syntax, ""))
        frames = iter(pixels.reshape(-1, dataset.Rows, dataset.Columns))
    else:
        frames = iter_pixels(dataset, decoding_plugin=DECODERS.get(syntax, ""))
    for count, frame in enumerate(frames, start=1):
        if count > frame_count(dataset):
            break
        yield frame
    if count != frame_count(dataset):
        raise InputError(f"{path} does not hold the {frame_count(dataset)} frames that it claims. Export it again.")


def _bit_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    """Frames of single bits follow each other within a byte, and pydicom's iterator fails on those that start there."""
    packed, size = np.frombuffer(dataset.PixelData, np.uint8), dataset.Rows * dataset.Columns
    if 8 * len(packed) < size * frame_count(dataset):
        raise DamageError
    for start in range(0, size * frame_count(dataset), size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _check_decodable(path: Path, dataset: Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    samples, allocated = number(dataset, "SamplesPerPixel"), number(dataset, "BitsAllocated")
    stored = number(dataset, "BitsStored", allocated)
    if not isinstance(syntax, uid.UID) or ("PixelData" in dataset and not dataset.PixelData):
        raise DamageError
    try:
        decoder = get_decoder(syntax)
        is_available = decoder.is_available
        if syntax == uid.JPEGExtended12Bit and stored > 8:  # GDCM and Pillow offer it, but for 8 bits only
            is_available = "pylibjpeg" in decoder.available_plugins
    except NotImplementedError:
        is_available = False
    if not is_available:
        raise InputError(f"{path} is compressed in a way that no installed decoder reads. Export it uncompressed.")
    check_codestreams(path, dataset, frame_count(dataset))
    if not syntax.is_compressed and "PixelData" in dataset:
        # pydicom would drop the surplus, and a wrong row length shears the image.
        bits = np.prod(claimed_shape(dataset)) * samples * allocated
        # Frames of single bits that are each padded to a byte have a smaller surplus, and displace one another.
        slack = 0 if allocated == 1 and frame_count(dataset) > 1 else dataset.Rows + 2
        if len(dataset.PixelData) > 2 * math.ceil(bits / 16) + slack:
            raise InputError(f"{path} holds more pixels than its header describes. Export it again.")
        # Old editions allowed values in the upper bits of a word, and pydicom keeps only the lower ones.
        if stored <= number(dataset, "HighBit", 0) < allocated:
            raise InputError(
                f"{path} has a HighBit above its BitsStored, so its values are ambiguous. Export it again."
            )
