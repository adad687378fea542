"""Classes in a table's column ``label``."""

import os
import re
from collections import Counter
from pathlib import Path

from uqmed.data.cells import path_in
from uqmed.data.classes import composed
from uqmed.data.table import Table
from uqmed.io.formats import is_plain


def labels_are_classes(table: Table) -> bool:
    """The cells vote, so that one missing file does not turn a column of files into classes."""
    pairs = [
        (row.cells[column], row.cells[[*table.family("image"), *table.family("prediction")][0]])
        for column in table.family("label")
        for row in table.rows
        if row.cells[column]
    ]
    uses = Counter(label for label, _ in pairs)
    voters = pairs[:: max(1, len(pairs) // 50)]
    files = sum(_names_a_file(label, image, table.path.parent, is_shared=uses[label] > 1) for label, image in voters)
    return 2 * files < len(voters)


def classes_in(cell: str) -> tuple[str, ...]:
    """``a|b`` and ``a;b`` are two labels."""
    return tuple(dict.fromkeys(filter(None, (_class_name(name.strip()) for name in re.split("[|;]", cell)))))


def stands_for_a_gap(cell: str) -> bool:
    """What pandas, R, databases and spreadsheets write where they have no value."""
    return re.fullmatch(r"(?i)nan|<?na>?|#?n/a|null|-?inf|\?|#[a-z/0]+[!?]", cell) is not None


def _class_name(text: str) -> str:
    """A spreadsheet's ``2.0`` and NumPy's ``2.000e+00`` are the class 2."""
    if text.isdecimal():  # a Japanese keyboard's ２
        return "".join(str(int(digit)) for digit in text)
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0[0-2]", text) and float(text).is_integer():
        return str(int(float(text)))
    return re.sub(r"^([0-9]+)\.0+$", r"\1", composed(text))


def _names_a_file(label: str, image: str, folder: Path, *, is_shared: bool) -> bool:
    path = path_in(folder, label)
    # os.path, since pathlib raises on a name that is too long.
    if is_plain(path) or path.suffix.lower() in (".dcm", ".xml") or os.path.isfile(path):  # noqa: PTH113
        return True
    if is_shared or path in path_in(folder, image).parents:  # a class may have a folder of its name
        return False
    return os.path.isdir(path) or bool(re.search(r"[/\\]", label))  # noqa: PTH112
