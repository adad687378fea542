"""Opening DICOM files without letting their tags reach a log."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder, iter_pixels, pixel_array

from uqmed.errors import InputError
from uqmed.io.dicom.codestreams import check_codestreams

LIBRARY_LOGGERS = ("pydicom", "highdicom")
# GDCM, which pydicom tries first, aborts the process on some damaged streams. It gets only what no other can read.
DECODERS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEG2000: "pillow",
    uid.JPEG2000Lossless: "pillow",
    uid.JPEGLSLossless: "pyjpegls",
    uid.JPEGLSNearLossless: "pyjpegls",
}


class _Discretion:
    """The libraries' switches belong to the process, and one thread reads a case while another writes one."""

    def __init__(self) -> None:
        self._lock, self._users, self._switches = Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._switches.enter_context(_silenced())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._switches.close()


discreetly = _Discretion()


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence pydicom and highdicom, whose warnings and log lines quote names and UIDs."""
    levels = {logger: logger.level for logger in map(logging.getLogger, LIBRARY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def read_header(path: Path) -> Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def claimed_shape(header: Dataset) -> tuple[int, int, int]:
    return int(header.Columns), int(header.Rows), frame_count(header)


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
    for start in range(0, size * frame_count(dataset), size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _check_decodable(path: Path, dataset: Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
        is_available = decoder.is_available
        if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:  # GDCM and Pillow offer it, but for 8 bits only
            is_available = "pylibjpeg" in decoder.available_plugins
    except NotImplementedError:
        is_available = False
    if not is_available:
        raise InputError(f"{path} is compressed in a way that no installed decoder reads. Export it uncompressed.")
    check_codestreams(path, dataset, frame_count(dataset))
    if not syntax.is_compressed and "PixelData" in dataset:
        # pydicom would drop the surplus, and a wrong row length shears the image.
        bits = np.prod(claimed_shape(dataset)) * dataset.SamplesPerPixel * dataset.BitsAllocated
        # Frames of single bits that are each padded to a byte have a smaller surplus, and displace one another.
        slack = 0 if dataset.BitsAllocated == 1 and frame_count(dataset) > 1 else dataset.Rows + 2
        if len(dataset.PixelData) > 2 * math.ceil(bits / 16) + slack:
            raise InputError(f"{path} holds more pixels than its header describes. Export it again.")
        # Old editions allowed values in the upper bits of a word, and pydicom keeps only the lower ones.
        if dataset.BitsStored <= (dataset.get("HighBit") or 0) < dataset.BitsAllocated:
            raise InputError(
                f"{path} has a HighBit above its BitsStored, so its values are ambiguous. Export it again."
            )
