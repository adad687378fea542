"""The volumes in one DICOM series: its echoes or phases, each without the copies of its slices."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
from pydicom import Dataset

from uqmed.errors import InputError
from uqmed.io.dicom.datasets import number, read_header, silenced
from uqmed.io.dicom.geometry import locate_frames
from uqmed.io.dicom.pixels import real_frames
from uqmed.io.refusals import reading

_TAGS = (
    *("EchoNumbers", "EchoTime", "ImageType", "DiffusionBValue", "TemporalPositionIdentifier"),
    *("TriggerTime", "AcquisitionNumber", "AcquisitionTime"),
)


@dataclass(frozen=True)
class Place:
    """Where a file's first frame lies along the slices' normal, and the tags that tell volumes apart."""

    path: Path
    height: float | None
    thickness: float
    tags: tuple[str, ...]

    @classmethod
    def of(cls, path: Path, header: Dataset) -> Self:
        tags = tuple(str(header.get(keyword)) for keyword in _TAGS)
        with suppress(InputError), reading(path):  # reading the series names the fault
            frame = locate_frames(path, header)[0]
            thickness = abs(number(header, "SliceThickness", 0)) or frame.thickness
            return cls(path, round(float(frame.position @ frame.normal), 2), thickness, tags)
        return cls(path, None, 0, tags)


def volumes_among(places: list[Place]) -> list[list[Path]]:
    volumes = [places]
    for tag in range(len(_TAGS)) if all(place.height is not None for place in places) else ():
        volumes = [part for volume in volumes for part in _divided(volume, tag)]
    return [_without_copies(volume) for volume in volumes]


def _divided(places: list[Place], tag: int) -> list[list[Place]]:
    """By a tag, if its values mark several passes over one region. Slabs, and interleaved thin slices, are one."""
    parts = defaultdict(list)
    for place in places:
        parts[place.tags[tag]].append(place)
    heights = [np.unique([place.height or 0.0 for place in part]) for part in parts.values()]
    if len(parts) < 2:
        return [places]
    steps = np.diff(np.sort(np.concatenate(heights)))
    is_crowded = np.median(steps) < 0.75 * (places[0].thickness or np.inf)
    overlap = (
        2 * (min(a[-1], b[-1]) - max(a[0], b[0])) > min(np.ptp(a), np.ptp(b)) for a, b in combinations(heights, 2)
    )
    are_passes = not steps.any() or (is_crowded and min(map(len, heights)) > 1 and all(overlap))
    # A copy of a single slice that was given another time is no second pass.
    return [*parts.values()] if are_passes and len(_without_copies(places)) > max(map(len, heights)) else [places]


def _without_copies(places: list[Place]) -> list[Path]:
    """A copy has its original's place and values, whatever its UID and its compression."""
    kept: dict[float | None, list[Path]] = defaultdict(list)
    for place in places:
        if not any(_have_same_values(place.path, other) for other in kept[place.height][:2]):
            kept[place.height].append(place.path)
    return sorted(path for paths in kept.values() for path in paths)


def _have_same_values(*paths: Path) -> bool:
    with suppress(InputError), reading(paths[0]), silenced():
        headers = [read_header(path) for path in paths]
        if len({str(header.get("ImagePositionPatient")) for header in headers}) == 1:
            frames = zip_longest(*map(real_frames, paths, headers))
            return all(np.array_equal(first, second) for first, second in frames)
    return False
