"""Which of a file's segments make each of a model's structures."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from uqmed.errors import InputError, listed
from uqmed.structures.names import Structures, is_near_miss

WHITES = (255, 65535)  # what 8-bit and 16-bit binary masks hold in place of 1


class Segment(NamedTuple):
    """One entry of a label file. A plain label map has one for each value in it, without names."""

    names: tuple[str, ...]  # its own, and then any that its code has
    value: int | None = None


class Match(NamedTuple):
    segments: list[list[int] | None]  # the places of each structure's; None where the file knows nothing of it
    ignored: list[int]
    values: Sequence[tuple[int, ...] | None]  # that each structure has in this file


def match(file: str, segments: Sequence[Segment], wanted: Structures, naming: Structures | None) -> Match:
    """By names wherever there are any: the file's own, else those that ``naming`` gives its values."""
    wanted = wanted.named_by(naming)
    if any(segment.names for segment in segments):
        return _by_name(file, segments, wanted, naming)
    known = naming if naming and naming.is_named and wanted.is_named else wanted
    values = [member.values for member in wanted.members] if known is wanted else _values_in(known, wanted)
    ignore = (naming or wanted).ignore
    present = [segment.value or 0 for segment in segments]
    if len(known) == 1 and len(present) == 1 and present[0] in WHITES and present[0] != ignore:
        return Match([[0] if own else None for own in values], [], values)
    if not known.has_values and len(known) > 1:
        raise InputError(
            f"{file} holds numbers, while the model's structures have names. Say which is which in a labels.json "
            f"beside the data, in this form: {example_of_labels(present, wanted.names)}"
        )
    if unknown := sorted({*present} - {*known.values, ignore or 0}):
        raise InputError(
            f"{file} holds the label value {listed(unknown)}, which is no structure: "
            f"{'the model' if known is wanted else 'the data set'} has {listed(known.values, most=12)}. "
            "Correct the mask, or name all its values in labels.json."
        )
    found = [[place for place, value in enumerate(present) if value in own] if own else None for own in values]
    return Match(found, [place for place, value in enumerate(present) if value == ignore], values)


def _values_in(naming: Structures, wanted: Structures) -> list[tuple[int, ...] | None]:
    entries = [Segment(member.names[:1]) for member in naming.members]
    places = _places("The data set's list of labels", entries, wanted, naming)
    if not any(places):
        raise InputError(
            f"The data set's labels ({listed(naming.names)}) name none of the model's structures "
            f"({listed(wanted.names)}). Give aliases in labels.json, in this form: "
            + json.dumps({naming.values[0]: [naming.names[0], wanted.names[0]]}, ensure_ascii=False)
        )
    return [tuple(value for place in own for value in naming[place].values) or None for own in places]


def example_of_labels(values: Sequence[int], names: Sequence[str]) -> str:
    return json.dumps(dict(zip(map(str, values[:3]), names, strict=False)), ensure_ascii=False)


def _by_name(file: str, segments: Sequence[Segment], wanted: Structures, naming: Structures | None) -> Match:
    names = [segment.names[0] for segment in segments if segment.names]
    if not wanted.is_named and not all(wanted.find(name) is not None for name in names):
        if len(wanted) == len(segments) == 1 and naming is None:  # so nothing can be confused
            return Match([[0]], [], [None])
        raise InputError(
            f"{file} names its structures ({listed(names)}), while the model's are the numbers "
            f"{listed(wanted.values)}. Say which is which in a labels.json beside the data, in this form: "
            + example_of_labels(wanted.values, names)
        )
    places = _places(file, segments, wanted, naming)
    own_values = [tuple(filter(None, (segments[place].value for place in own))) for own in places]
    # Never some of each, as two structures might then share a value.
    values = own_values if all(own_values) else _listed_values(wanted, naming)
    return Match([own or None for own in places], [], values)


def _listed_values(wanted: Structures, naming: Structures | None) -> list[tuple[int, ...] | None]:
    values = {wanted.find(*member.names): member.values for member in naming.members} if naming else {}
    return [values.get(index) for index in range(len(wanted))]


def _places(file: str, segments: Sequence[Segment], wanted: Structures, naming: Structures | None) -> list[list[int]]:
    places: list[list[int]] = [[] for _ in wanted.members]
    by_code: list[list[int]] = [[] for _ in wanted.members]
    strangers: list[str] = []
    for place, (names, _) in enumerate(segments):
        listed_at = naming.find(*names[:1]) if naming else None
        aliases = naming[listed_at].names if naming and listed_at is not None else ()
        if (index := wanted.find(*names[:1], *aliases)) is not None:
            places[index].append(place)
        elif not any(known and known.knows(name) for known in (wanted, naming) for name in names[:1]):
            strangers += names[:1]
            if (index := wanted.find(*names[1:])) is not None:
                by_code[index].append(place)
    # A code may be less exact than a name, as "Kidney" is for both sides, so it counts only where it stands alone.
    places = [own or (coded if len(coded) == 1 else []) for own, coded in zip(places, by_code, strict=True)]
    for index in (index for index in wanted.judged if not places[index]):
        member = wanted[index]
        if near := [name for name in strangers if any(is_near_miss(name, own) for own in member.names)]:
            alias, other = (
                json.dumps(pair, ensure_ascii=False) for pair in ([member.name, near[0]], ["background", near[0]])
            )
            raise InputError(
                f"{file} has {near[0]!r} and no {member.name!r}. If they are one structure, give it the alias in "
                f'labels.json: "{member.values[0]}": {alias}. If not, add "0": {other}.'
            )
    return places
