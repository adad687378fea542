"""What a model's or a data set's structures are called, and which label values stand for them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from uqmed.errors import InputError, listed
from uqmed.stored import Record

HIGHEST_VALUE = 65535
MOST_STRUCTURES = 255  # so that a byte tells them apart
FEW = 8  # up to this many, a written map may have a channel for each

BACKGROUND, _IGNORE = "background", "ignore"
_SIDES = dict.fromkeys(("l", "lt", "li", "left"), "left") | dict.fromkeys(("r", "rt", "re", "right"), "right")
_NEAR = 0.8
_LONGEST_NAME = 200

Value = Annotated[int, Field(ge=1, le=HIGHEST_VALUE)]


class Structure(Record):
    name: str = Field(min_length=1, max_length=_LONGEST_NAME)
    values: tuple[Value, ...] = Field(min_length=1)  # several make a region, as BraTS's whole tumour
    aliases: tuple[str, ...] = ()
    is_lesion: bool = False  # a patient may have any number of it, anywhere
    is_judged: bool = True  # else it stays in the maps, and gets no row

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


class Structures(Record):
    """In the order of a network's outputs. Without real names, the value 17 is the structure ``17``.

    Example:
        >>> Structures.parse({"1": "liver", "17": ["spleen", "Milz"]}).find("MILZ")
        1
    """

    members: tuple[Structure, ...] = Field(min_length=1, max_length=MOST_STRUCTURES)
    is_named: bool = True
    has_values: bool = True  # false where names came from files, and say nothing about a plain label map
    ignore: Value | None = None  # the value of voxels that nobody has annotated
    background: tuple[str, ...] = ()  # names that are known to be none of these

    @model_validator(mode="after")
    def _check(self) -> Self:
        uses = Counter(key for member in self.members for key in set(map(name_key, member.names)))
        if repeated := [key for key, count in uses.items() if count > 1]:
            raise ValueError(f"the name {repeated[0]!r} stands for several structures")
        return self

    @classmethod
    def of(cls, names: Sequence[str] | None, regions: Sequence[Sequence[int]]) -> Self:
        if len(regions) > MOST_STRUCTURES:
            raise InputError(f"There are {len(regions):,} structures, and uqmed takes up to {MOST_STRUCTURES}.")
        if names is not None and (len(names) != len(regions) or len(set(map(name_key, names)) - {""}) < len(names)):
            raise InputError(f"Expected {len(regions)} different names, one for each structure, got {listed(names)}.")
        if long := [name for name in names or () if len(name) > _LONGEST_NAME]:
            raise InputError(
                f"The structure {long[0][:30]!r}… has a name of over {_LONGEST_NAME} characters. Shorten it."
            )
        is_plain = all(len(region) == 1 for region in regions) and len({*map(tuple, regions)}) == len(regions)
        numbers = [str(region[0] if is_plain else place) for place, region in enumerate(regions, start=1)]
        named = zip(names or numbers, regions, strict=True)
        members = (Structure(name=name, values=tuple(region)) for name, region in named)
        return cls(members=tuple(members), is_named=names is not None)

    @classmethod
    def numbered(cls, count: int, names: Sequence[str] | None = None) -> Self:
        return cls.of(names, [[value] for value in range(1, count + 1)])

    @classmethod
    def parse(cls, labels: Mapping[str, Any]) -> Self:
        """From ``{"1": "liver"}``, with a list for aliases, or nnU-Net's ``{"liver": 1}``, with a list for a region."""
        members, ignore, background = [], None, list[str]()
        by_value = all(_is_number(key) and not isinstance(entry, int) for key, entry in labels.items())
        for key, entry in labels.items():
            entries = entry if isinstance(entry, list) else [entry]
            names, numbers = (entries, [key]) if by_value else ([key], entries)
            if not numbers or not all(_is_number(number) and int(number) <= HIGHEST_VALUE for number in numbers):
                raise ValueError(f"the label {key!r} needs a whole number from 0 to {HIGHEST_VALUE:,}")
            names, values = [*map(_tidied, names)], sorted({*map(int, numbers)} - {0})
            if not names or not all(name_key(name) and name.isprintable() for name in names):
                raise ValueError(f"the label {key!r} needs a name of printable characters")
            if not values:
                background += names
            elif name_key(names[0]) == BACKGROUND:
                raise ValueError("the background must have the value 0")
            elif name_key(names[0]) == _IGNORE:
                ignore = values[0]
            else:
                members.append(Structure(name=names[0], values=tuple(values), aliases=tuple(names[1:])))
        if not 0 < len(members) <= MOST_STRUCTURES:
            raise ValueError(f"it names {len(members):,} structures, where 1 to {MOST_STRUCTURES} are possible")
        if all(len(member.values) == 1 for member in members):  # regions keep the order of their channels
            members.sort(key=lambda member: member.values)
            if repeated := [value for value, uses in Counter(m.values[0] for m in members).items() if uses > 1]:
                raise ValueError(f"the value {repeated[0]} has several names; give them as one list")
        return cls(members=tuple(members), ignore=ignore, background=tuple(background))

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Structure:
        return self.members[index]

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def values(self) -> list[int]:
        return sorted({value for member in self.members for value in member.values})

    @property
    def judged(self) -> list[int]:
        return [index for index, member in enumerate(self.members) if member.is_judged]

    @property
    def has_regions(self) -> bool:
        return any(len(member.values) > 1 for member in self.members) or len(self.values) < len(self)

    @property
    def written_values(self) -> list[int]:
        """One for each structure. Regions share theirs, so they are counted."""
        return list(range(1, len(self) + 1)) if self.has_regions else [member.values[0] for member in self.members]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name_key(name): index for index, member in enumerate(self.members) for name in member.names}

    def find(self, *names: str) -> int | None:
        """The place of the structure that the first known one of these names means."""
        return next((self._places[key] for key in map(name_key, names) if key in self._places), None)

    def knows(self, name: str) -> bool:
        return self.find(name) is not None or name_key(name) in map(name_key, self.background)

    def spoken(self, index: int) -> str:
        """As it begins a sentence, where a bare number would puzzle."""
        return self[index].name if self.is_named else f"Structure {self[index].name}"

    def named_by(self, naming: "Structures | None") -> "Structures":
        """With the names that a data set gives these values, if it names them all."""
        by_values = {member.values: member for member in naming.members} if naming else {}
        found = [by_values.get(tuple(sorted(member.values))) for member in self.members]
        if self.is_named or None in found or len(set(found)) < len(found):
            return self
        names = [{"name": other.name, "aliases": other.aliases} for other in found if other]
        return self._with(names).model_copy(update={"is_named": True})

    def valued_as(self, values: Sequence[Sequence[int] | None]) -> "Structures":
        """With a file's own values, where it has them for all."""
        return self if not all(values) else self._with({"values": tuple(own or ())} for own in values)

    def choosing(self, judged: Sequence[str] | None, lesions: Sequence[str] | None) -> "Structures":
        """``None`` leaves a choice as it is."""
        changes: list[dict[str, bool]] = [{} for _ in self.members]
        for field, setting, names in (("is_judged", "structures", judged), ("is_lesion", "lesions", lesions)):
            if unknown := [name for name in names or () if self.find(name) is None]:
                raise InputError(f"--{setting} names {unknown[0]!r}. Choose from: {listed(self.names, most=30)}.")
            for index, change in enumerate(changes if names is not None else ()):
                change[field] = index in map(self.find, names or ())
        return self._with(changes)

    def _with(self, changes: Iterable[Mapping[str, Any]]) -> "Structures":
        members = (member.model_copy(update=change) for member, change in zip(self.members, changes, strict=True))
        return Structures(members=tuple(members), **self.model_dump(exclude={"members"}))


def name_key(name: str) -> str:
    """Case, spaces, ``-`` and ``_`` do not matter."""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def is_near_miss(first: str, second: str) -> bool:
    """Whether two names look like one: ``Parotid_L`` and ``left parotid``. Another side or number never does."""
    (marks, words), (other_marks, other_words) = _parts(first), _parts(second)
    spellings = [("".join(words), "".join(other_words)), ("".join(sorted(words)), "".join(sorted(other_words)))]
    is_counted = not (marks and other_marks) and all(map(str.isdecimal, marks | other_marks))  # as in "Nodule 1"
    return (marks == other_marks or is_counted) and any(
        SequenceMatcher(None, *pair).ratio() >= _NEAR for pair in spellings
    )


def _parts(name: str) -> tuple[set[str], list[str]]:
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    # A single letter beside a number tells the vertebra T4 from L4.
    is_mark = [word in _SIDES or word.isdecimal() or len(word) == 1 for word in words]
    marks = {_SIDES.get(word, word.lstrip("0") or "0") for word, mark in zip(words, is_mark, strict=True) if mark}
    return marks, [word for word, mark in zip(words, is_mark, strict=True) if not mark]


def _tidied(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split()) if isinstance(name, str) else ""


def _is_number(entry: object) -> bool:
    return isinstance(entry, int | str) and re.fullmatch(r"\s*[0-9]{1,6}\s*", str(entry)) is not None
