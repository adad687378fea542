"""Whole cases, read one at a time."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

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
        except Exception as error:
            return Unreadable(case.case_id, case.patient_id, failure_text(error))


def failure_text(error: BaseException) -> str:
    """Why a case failed, in one line."""
    if isinstance(error, InputError):
        return str(error)
    if os.environ.get("UQMED_DEBUG"):
        raise error
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "The memory ran out. Use --device cpu or a larger machine, or train with a lower --batch_size."
    cause = str(error).partition("\n")[0]
    return f"The model cannot run on this image. {type(error).__name__}: {cause}"
