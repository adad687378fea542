"""The XML files in which LIDC-IDRI's radiologists outlined nodules."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from uqmed.errors import InputError
from uqmed.io.refusals import reading
from uqmed.io.scan import Limits

READERS = 4


@dataclass(frozen=True)
class Contour:
    instance_uid: str
    z_mm: float
    is_hole: bool
    points: tuple[tuple[int, int], ...]  # (column, row) of the pixels just outside the nodule


@dataclass(frozen=True)
class Outline:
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
        return _text(_root(path, limits), "ResponseHeader/{*}SeriesInstanceUid")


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

    if (size := path.stat().st_size) > limits.max_table_bytes:
        raise InputError(
            f"{path} has {size:,} bytes, above the limit of {limits.max_table_bytes:,}. "
            "If that size is right, raise --max_table_bytes."
        )
    return parse(path).getroot()


def _contour(roi: Element) -> Contour:
    return Contour(
        instance_uid=roi.findtext("{*}imageSOP_UID", "").strip(),
        z_mm=float(_text(roi, "imageZposition")),
        is_hole={"TRUE": False, "FALSE": True}[_text(roi, "inclusion").upper()],
        points=tuple((int(_text(edge, "xCoord")), int(_text(edge, "yCoord"))) for edge in roi.findall("{*}edgeMap")),
    )


def _text(parent: Element, name: str) -> str:
    text = parent.findtext("{*}" + name)
    if text is None:
        raise KeyError(name)
    return text.strip()
