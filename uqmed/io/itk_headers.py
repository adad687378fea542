"""What the headers of NRRD and MetaImage state and ITK passes over, and what they leave open and ITK guesses."""

import re
from dataclasses import dataclass

import numpy as np

from uqmed.io.doubts import NO_ORIENTATION
from uqmed.io.refusals import DamageError

MILLIMETRES_PER_UNIT = {
    r"|\?+|mm|millimet(er|re)s?": 1.0,
    r"m|met(er|re)s?": 1e3,
    r"cm|centimet(er|re)s?": 10.0,
    r"[uµμ]m|micro(n|meter|metre)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
}
# ITK turns NRRD's spaces into LPS, but passes those with a time axis on as they are.
UNTURNED_SPACES = {"RAST|right.anterior.superior.time": (-1, -1), "LAST|left.anterior.superior.time": (1, -1)}
_PATIENT_SPACE = r"(RAS|LAS|LPS)T?|(left|right).*"
_MATRIX_FIELDS = {"TransformMatrix", "Orientation", "Rotation", "ElementDirection"}
_UNTURNED = "RAI"  # MetaImage names the side that each axis starts from, so this is LPS
_FLAGS = re.MULTILINE | re.IGNORECASE


@dataclass(frozen=True)
class Corrections:
    factors: np.ndarray  # for each of x, y and z: its unit, and its sign
    doubts: tuple[str, ...]
    slope: float = 1.0
    offset: float = 0.0


def nrrd_corrections(header: str, *, is_volume: bool, has_channels: bool) -> Corrections:
    """A file of two dimensions cannot name a patient's space, and is taken as a picture is."""
    has_directions = re.search(r"^space ?directions:", header, _FLAGS)
    # Plain units go with spacings, and so with axes that are x, y and z, unless one of them holds channels.
    field = re.search(r"^space ?units:(.*)", header, _FLAGS)
    if field is None and not has_channels and not has_directions:
        field = re.search(r"^units:(.*)", header, _FLAGS)
    factors, doubts = _millimetres(re.findall(r'"(.*?)"', field[1])[:3] if field else [])
    for name, signs in UNTURNED_SPACES.items():
        if re.search(rf"^space: *({name})\s*$", header, _FLAGS):
            factors[:2] *= signs
    if is_volume and not (has_directions and re.search(rf"^space: *({_PATIENT_SPACE})\s*$", header, _FLAGS)):
        doubts += (NO_ORIENTATION,)
    return Corrections(factors, doubts)


def metaimage_corrections(header: str, axes: np.ndarray, *, is_volume: bool) -> Corrections:
    """``axes`` are the directions that ITK has read, in LPS."""
    fields = dict(re.findall(r"^\s*(\w+)[ \t]*[=:][ \t]*(.*?)\s*$", header.partition("ElementDataFile")[0], _FLAGS))
    factors, doubts = _millimetres([fields.get("DistanceUnits", "")] * 3)
    letters = fields.get("AnatomicalOrientation", "").upper()
    if is_volume and letters != _UNTURNED:
        # Many writers leave the letters at their default, so they count only against a matrix that is at its own.
        if re.fullmatch("[RLAPSI]{3}", letters) and np.array_equal(axes, np.eye(3)):
            doubts += (
                "The file has an AnatomicalOrientation that no matrix bears out, so left and right are a guess.",
            )
        elif not _MATRIX_FIELDS & fields.keys():
            doubts += (NO_ORIENTATION,)
    if is_volume and not {"ElementSpacing", "ElementSize"} & fields.keys():
        doubts += ("The file states no voxel size, so 1 mm is a guess.",)
    try:
        slope, offset = (float(fields.get(f"ElementToIntensityFunction{part}", 0)) for part in ("Slope", "Offset"))
    except ValueError as error:
        raise DamageError from error
    return Corrections(factors, doubts, slope or 1.0, offset)  # a slope of 0 means none, as in NIfTI


def _millimetres(units: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    factors = np.ones(3)
    for axis, unit in enumerate(units):
        sizes = (size for name, size in MILLIMETRES_PER_UNIT.items() if re.fullmatch(name, unit, re.IGNORECASE))
        factors[axis] = next(sizes, np.nan)
    doubts = ("The file has an unknown unit of length, so millimetres are a guess.",)
    return np.nan_to_num(factors, nan=1.0), doubts if np.isnan(factors).any() else ()
