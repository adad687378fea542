"""Whole cases, read one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from uqmed.data import Case
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError


@dataclass(frozen=True)
class Unreadable:
    case_id: str
    patient_id: str
    message: str


class CaseSet:
    """A ``Sample`` for each case, or the reason why there is none, so that one bad case stops no other."""

    def __init__(self, data: Sequence[Case], reader: CaseReader, *, labelled: bool = True) -> None:
        self.data = data
        self.reader = reader
        self.labelled = labelled

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Sample | Unreadable]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample | Unreadable:
        case = self.data[index]
        try:
            return self.reader.sample(case, labelled=self.labelled)
        except InputError as error:
            return Unreadable(case.case_id, case.patient_id, str(error))
