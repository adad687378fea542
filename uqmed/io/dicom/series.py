"""Reading a DICOM series as one image."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.io.dicom.datasets import claimed_shape, frame_count, number, read_header, silenced
from uqmed.io.dicom.geometry import Stack, locate_frames, stack_frames
from uqmed.io.dicom.grouping import is_picture, series_at
from uqmed.io.dicom.pixels import real_frames, rescaled
from uqmed.io.dicom.uneven import resampled
from uqmed.io.refusals import DamageError, check_size, describe, reading
from uqmed.io.scan import DicomSeries, Limits, Note, Scan


def read_series(source: Path | DicomSeries, limits: Limits) -> Scan:
    """Read a volume with the axes (column, row, slice), or a radiograph or photograph as a picture."""
    series = series_at(source)
    with silenced():
        headers = _read_headers(series)
        path, first = next(iter(headers.items()))
        channels = 3 if first.get("PhotometricInterpretation") == "PALETTE COLOR" else number(first, "SamplesPerPixel")
        if len(headers) == 1 and is_picture(first):
            check_size(path, claimed_shape(first)[:2], limits, "pixels")
            check_size(path, (*claimed_shape(first)[:2], channels), limits)
            return _read_picture(path, first)
        shape = (first.Columns, first.Rows, sum(map(frame_count, headers.values())))
        check_size(series, shape if channels == 1 else (*shape, channels), limits)
        _check_concatenations(series, headers.values())
        frames, affine, acquired = _stack(series, headers)
        if acquired is not None:
            check_size(series, (*shape[:2], acquired[-1] + 1, channels), limits)
        slots = {(frame.path, frame.index): k for k, frame in enumerate(frames)}
        # Whole slices are copied in, as writing across the last axis is several times slower.
        array = np.empty((channels, *shape[::-1]), np.float32)
        for path, header in headers.items():
            with reading(path):
                for index, values in enumerate(real_frames(path, header)):
                    if len(values) != channels:
                        raise DamageError
                    array[:, slots[path, index]] = values
    is_guessed = len(frames) == 1 and not frames[0].thickness
    doubts = ("The file states no thickness for its one slice, so 1 mm is a guess.",) if is_guessed else ()
    if acquired is not None:
        spacing = frames[0].normal @ (frames[-1].position - frames[0].position) / acquired[-1]
        note = Note(f"The file has slices at several spacings, which were resampled to {spacing:.3g} mm.")
        array, doubts = resampled(array, acquired), (note,)
    return Scan(array.transpose(0, 3, 2, 1), affine, series, doubts=doubts, acquired=acquired)


def share_frame_of_reference(*series: DicomSeries) -> bool:
    """Whether their positions can be compared, as far as they say."""
    with silenced():
        return len({str(read_header(each.files[0]).get("FrameOfReferenceUID") or "") for each in series} - {""}) < 2


def series_grid(series: DicomSeries) -> Stack:
    with reading(series), silenced():
        return _stack(series, _read_headers(series))


def _read_headers(series: DicomSeries) -> dict[Path, Dataset]:
    headers = {}
    for path in series.files:
        with reading(path):
            headers[path] = read_header(path)
            claimed_shape(headers[path])  # a header that was cut short fails here, under its own name
    return headers


def _stack(series: DicomSeries, headers: dict[Path, Dataset]) -> Stack:
    frames = []
    for path, header in headers.items():
        with reading(path):
            frames += locate_frames(path, header)
    return stack_frames(series, frames)


def _check_concatenations(series: DicomSeries, headers: Iterable[Dataset]) -> None:
    """An image that is spread over several files leaves no gap when its first or last is lost."""
    parts = Counter(
        (str(each.get("ConcatenationUID")), number(each, "InConcatenationTotalNumber", 0)) for each in headers
    )
    for (_, total), present in parts.items():
        if total and present < total:
            raise InputError(f"{describe(series)} has {present} of the {total} files of its image. Export them all.")


def _read_picture(path: Path, header: Dataset) -> Scan:
    (values,) = real_frames(path, header)
    if header.PhotometricInterpretation == "MONOCHROME1":  # a viewer shows the lowest value as white
        highest = 2**header.BitsStored - 1 if header.PixelRepresentation == 0 else -1
        values = rescaled(np.array([0, highest]), header).sum() - values.astype(np.float32)
    return Scan(values, np.eye(4))
