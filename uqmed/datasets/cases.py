"""Whole cases, read one at a time."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from uqmed.data import Case
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, UnscorableError
from uqmed.memory import is_out_of_memory

T = TypeVar("T")

LARGE = 2**24  # voxels


@dataclass(frozen=True)
class Unreadable:
    case_id: str
    patient_id: str
    message: str
    is_files_fault: bool = True  # else the files are sound, and the model cannot score them

    @classmethod
    def of(cls, case: Case | Sample, error: Exception) -> Self:
        is_files_fault = isinstance(error, InputError) and not isinstance(error, UnscorableError)
        return cls(case.case_id, case.patient_id, failure_text(error), is_files_fault)


class CaseSet:
    """A ``Sample`` for each case, or the reason why there is none, so that one bad case stops no other."""

    def __init__(self, data: Sequence[Case], reader: CaseReader, *, labelled: bool = True) -> None:
        self.data = data
        self.reader = reader
        self.labelled = labelled

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Sample | Unreadable]:
        return read_ahead(partial(self.__getitem__, index) for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample | Unreadable:
        case = self.data[index]
        try:
            return self.reader.sample(case, labelled=self.labelled)
        except Exception as error:
            return Unreadable.of(case, error)


def read_ahead(readers: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """The readers' results. While a sample is in use the next is read in a thread, unless that sample is large."""
    with ThreadPoolExecutor(1, "uqmed-reader") as thread:
        waiting: list[Future[T]] = []
        for reader in readers:
            if waiting and is_large(waiting[0].result()):
                yield waiting.pop().result()
            waiting.append(thread.submit(reader))
            if len(waiting) == 2:
                yield waiting.pop(0).result()
        if waiting:
            yield waiting.pop().result()


def is_large(sample: object) -> bool:
    """Whether no other case should be in memory beside this one."""
    if not isinstance(sample, Sample):
        return False
    return max(sample.inputs.numel(), math.prod(sample.grid.shape if sample.grid else sample.image.shape)) > LARGE


def failure_text(error: BaseException) -> str:
    """Why a case failed, in one line."""
    if isinstance(error, InputError):
        return str(error)
    if os.environ.get("UQMED_DEBUG"):
        raise error
    if is_out_of_memory(error):
        return "The memory ran out on this image. Crop it or use a larger machine; on a GPU, try --device cpu."
    cause = str(error).partition("\n")[0]
    return f"This image cannot be processed. {type(error).__name__}: {cause}"
