"""Whether a DICOM series has all its images. Few say so, and one that lacks its end looks whole."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.files import digest_of
from uqmed.io.dicom.datasets import frame_count, read_header, silenced
from uqmed.io.dicom.grouping import is_picture
from uqmed.io.refusals import reading

_COUNTS = ("NumberOfSeriesRelatedInstances", "ImagesInAcquisition", "NumberOfSlices")


class Completeness(NamedTuple):
    slices: frozenset[str] = frozenset()  # a digest for each, which is the same for a copy
    is_shown: bool = True
    lack: str = ""  # what shows the series to be incomplete


def completeness(files: Iterable[Path], series_uid: str) -> Completeness:
    """Of those of the files that belong to the series."""
    images, stated, numbers = set(), set(), set()
    for path in files:
        with suppress(InputError), reading(path), silenced():  # reading the series names the damage
            header = read_header(path)
            if str(header.get("SeriesInstanceUID") or "") != series_uid or _stands_alone(header):
                continue
            number, echo = header.get("InstanceNumber"), str(header.get("EchoNumbers"))
            images.add(digest_of(str(number), str(header.get("ImagePositionPatient")), echo)[:12])
            numbers.add(int(number) if isinstance(number, int) else None)
            stated |= {int(count) for count in map(header.get, _COUNTS) if isinstance(count, int)}
    slices, known = frozenset(images), [number for number in numbers if number is not None]
    if not slices or len(slices) == max(stated, default=0) > 1:
        return Completeness(slices)
    lack = ""
    if len(slices) < max(stated, default=0):
        lack = f"The series has {len(slices)} of the {max(stated)} images that it states."
    elif known and max(known) - min(*known, 1) >= len(known):
        lack = f"The series lacks images: it has {len(known)}, and their numbers reach {max(known)}."
    return Completeness(slices, False, lack)


def _stands_alone(header: Dataset) -> bool:
    """A volume in one file, or a radiograph."""
    return is_picture(header) if frame_count(header) == 1 else "ConcatenationUID" not in header
