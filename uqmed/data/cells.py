"""The meaning of single cells of a table: paths, split names and millimetres."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from uqmed.errors import InputError

_SPLIT_SPELLINGS = {
    "train": ("train", "training", "tr"),
    "val": ("val", "valid", "validation", "validate", "dev"),
    "calibration": ("calibration", "calib", "cal", "calibrate"),
    "test": ("test", "testing", "ts"),
}
_SPLITS = {spelling: split for split, spellings in _SPLIT_SPELLINGS.items() for spelling in spellings}
# Only one digit may lead: read with a thousands mark, 12,345 would lie twelve metres from the scanner.
_THOUSANDS_OR_DECIMALS = r"[+-]?[1-9][.,][0-9]{3}"


def path_in(folder: Path, cell: str) -> Path:
    path = folder / cell.replace("\\", "/")
    # Dropping "x/.." is wrong where x is a link, so the system decides what such a path means.
    return Path(os.path.realpath(path.parent)) / path.name if ".." in path.parts else path


def split_named(cell: str) -> str | None:
    return _SPLITS.get(cell.casefold())


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these numbers use for decimals beyond doubt."""
    numbers = (_bare_number(cell) for cell in cells)
    certain = (number for number in numbers if not re.fullmatch(_THOUSANDS_OR_DECIMALS, number))
    return {marks[-1] for number in certain if (marks := re.findall("[.,]", number))}


def millimetres(cell: str, marks: set[str]) -> float:
    """The number in a cell, given the decimal marks that its table uses elsewhere."""
    number = _bare_number(cell)
    if re.fullmatch(_THOUSANDS_OR_DECIMALS, number):
        mark = number[-4]
        if (marks or {"."}) != {mark}:
            raise InputError(
                f"{cell!r} can mean {number.replace(',', '.')} or {number.replace(mark, '')} mm. "
                "Write all positions with a decimal point and without thousands marks."
            )
    elif match := re.fullmatch(r"[+-]?[0-9]{1,3}([.,])[0-9]{3}(?!\1)[.,][0-9]+", number):
        number = number.replace(match[1], "")
    if not re.fullmatch(r"[+-]?([0-9]{1,9}([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", number):
        raise InputError(f"{cell!r} is not a number. Give x_mm, y_mm and z_mm in millimetres, such as -117.5.")
    return float(number.replace(",", "."))


def _bare_number(cell: str) -> str:
    number = cell.replace("\N{MINUS SIGN}", "-").removesuffix("mm").strip()
    return re.sub(r"^([+-]?[0-9])\s(?=[0-9]{3}\b)", r"\1", number)  # a space between thousands, as in French
