"""Which classes a data set has, and a case's classes among a model's."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from uqmed.data.case import Case, ClassList
from uqmed.data.search import Search
from uqmed.errors import InputError, listed

# Where labels can coincide, these say that none applies. The second is the NIH's word.
_NO_LABEL = ("none", "no finding")
_ENOUGH_TO_CALL_RARE = 20  # labels


def with_class_list(cases: list[Case], search: Search) -> list[Case]:
    """A name that stands in ``test`` alone is no class: a network could not learn it, and it may be misspelt."""
    pictured = [case for case in cases if not case.problem] or cases  # a row of totals or units gives no class
    known = [case for case in pictured if case.split != "test"] or pictured
    multi_label = any(len(case.classes or ()) > 1 for case in cases)
    uses = Counter(name for case in known for name in case.classes or ())
    names = sorted(uses, key=_natural)
    if search.labelled:
        search.problems += _ambiguities(names)
        if (rare := [name for name in names if uses[name] == 1]) and uses.total() >= _ENOUGH_TO_CALL_RARE:
            search.notes.append(f"Only one case has the class {listed(map(repr, rare))}. Check its spelling.")
    class_list = ClassList(tuple(real_labels(names) if multi_label else names), multi_label)
    return [replace(case, class_list=class_list) for case in cases]


def composed(name: str) -> str:
    """macOS stores the é of a folder's name as e and an accent, while a keyboard gives one character."""
    return unicodedata.normalize("NFC", name)


def _ambiguities(names: Sequence[str]) -> Iterator[str]:
    """Names that would each become a class, though they hardly mean one."""
    spellings = defaultdict(list)
    for name in real_labels(names):
        spellings[re.sub(r"[\s_\u200b\ufeff]|\.$", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            yield f"The classes {listed(map(repr, alike))} look like one. Spell it one way, or name them apart."
    for name in names:
        parts = {part.strip(" []'\"") for part in name.split(",")}
        if "," in name and (parts <= set(names) or re.fullmatch(r"\[.*\]", name)):
            yield f"The class {name!r} looks like several. Put | between a case's labels, or rename the class."


def real_labels(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.casefold() not in _NO_LABEL]


def indicators(case: Case, known: ClassList) -> np.ndarray:
    """A 0 or 1 for each known class. Where no class is named by a number, a number gives a class's place."""
    if case.classes is None:
        cause = "is a file, and a classifier needs a class" if case.labels else "is missing"
        raise InputError(f"The label {cause}. Give the class's name or number in the column label.")
    if not known.multi_label and len(case.classes) != 1:
        raise InputError(
            f"The case has {len(case.classes)} labels, and the model gives one class. Train with --multi_label true."
        )
    found = np.zeros(len(known.names), np.uint8)
    for name in case.classes:
        if name in known.names or not known.multi_label or real_labels([name]):
            found[_place(name, known.names)] = 1
    return found


def _place(name: str, names: tuple[str, ...]) -> int:
    if name in names:
        return names.index(name)
    if name in (alike := [*map(composed, names)]):
        return alike.index(name)
    if re.fullmatch("[0-9]{1,3}", name) and int(name) < len(names) and not any(map(str.isdecimal, names)):
        return int(name)
    raise InputError(
        f"The class {name!r} is unknown: the model has {listed(map(repr, names), most=14)}. "
        "Correct the label, or train with this class."
    )


def _natural(name: str) -> tuple[list[str], str]:
    """Sorts 2 before 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split("([0-9]+)", name)], name
