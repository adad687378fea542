"""Spreading cases over processes, where no network is there to use the cores."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from uqmed.errors import InputError
from uqmed.model import UncertaintyModel

T = TypeVar("T")


class _Calls(Dataset):
    def __init__(self, work: Callable[[int], Any]) -> None:
        self.work = work

    def __getitem__(self, index: int) -> Any:
        try:
            return self.work(index)
        except InputError as error:  # PyTorch would add a traceback to its message
            return error


def workers_for(model: UncertaintyModel, wanted: int, cases: int) -> int:
    """0 where this process is to do the work."""
    if model.inferer.runs_network or model.device.type != "cpu" or min(wanted, cases) < 2:
        return 0
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("--num_workers needs a system that can fork, such as Linux. Leave it out.")
    return min(wanted, cases)


def in_workers(work: Callable[[int], T], indices: Sequence[int], count: int) -> Iterator[T]:
    """In the order of ``indices``. The workers end with this process, also if it is killed."""
    options: dict[str, Any] = {"batch_size": None, "collate_fn": lambda one: one, "multiprocessing_context": "fork"}
    try:
        for result in DataLoader(_Calls(work), sampler=indices, num_workers=count, **options):
            if isinstance(result, InputError):
                raise result
            yield result
    except RuntimeError as error:
        if str(error).startswith("DataLoader worker"):
            raise InputError("A worker was killed, probably for lack of memory. Lower --num_workers.") from None
        raise
