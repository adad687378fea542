"""The XML files in which LIDC-IDRI's radiologists outlined nodules."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pydantic import BaseModel

from uqmed.errors import InputError
from uqmed.io.refusals import DamageError, check_text_size, reading
from uqmed.io.scan import Limits

READERS = 4


class Contour(BaseModel, frozen=True):
    instance_uid: str
    z_mm: float
    is_inclusion: bool  # or else a hole
    points: tuple[tuple[int, int], ...]  # (column, row) of the pixels just outside the nodule


class Outline(NamedTuple):
    """One nodule as one reader saw it."""

    reader: int
    contours: tuple[Contour, ...]


def is_lidc_xml(path: Path) -> bool:
    """Whether the file annotates a CT. Those of LIDC's radiographs have another root element."""
    if path.suffix.lower() == ".xml" and not path.name.startswith(".") and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return b"LidcReadMessage" in file.read(1024)
    return False


def annotated_series(path: Path, limits: Limits) -> str:
    """The SeriesInstanceUID of the CT that the file belongs to."""
    with reading(path):
        if (uid := _root(path, limits).findtext("{*}ResponseHeader/{*}SeriesInstanceUid")) is None:
            raise DamageError
        return uid.strip()


def read_outlines(path: Path, limits: Limits) -> tuple[Outline, ...]:
    """The outlines of nodules of 3 mm or more. Smaller ones are marked by a single point, and are passed over."""
    with reading(path):
        sessions = _root(path, limits).findall("{*}readingSession")
        if len(sessions) > READERS:
            raise InputError(f"{path} has {len(sessions)} readers, and LIDC has {READERS}. Restore the original.")
        outlines = [
            Outline(reader, tuple(map(_contour, nodule.findall("{*}roi"))))
            for reader, session in enumerate(sessions)
            for nodule in session.findall("{*}unblindedReadNodule")
        ]
    return tuple(outline for outline in outlines if any(len(contour.points) > 1 for contour in outline.contours))


def _root(path: Path, limits: Limits) -> Element:
    from defusedxml.ElementTree import parse

    check_text_size(path, limits)
    return parse(path).getroot()


def _contour(roi: Element) -> Contour:
    names = {"instance_uid": "imageSOP_UID", "z_mm": "imageZposition", "is_inclusion": "inclusion"}
    texts = {field: roi.findtext("{*}" + name, "").strip() for field, name in names.items()}
    points = [(edge.findtext("{*}xCoord"), edge.findtext("{*}yCoord")) for edge in roi.findall("{*}edgeMap")]
    return Contour.model_validate(texts | {"points": points})
