"""Several processes on one job, as ``torchrun`` starts them. With one process each function does the obvious."""

import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from uqmed.errors import InputError

T = TypeVar("T")

# The others wait while the first reads a data set or writes a report.
_PATIENCE = timedelta(hours=6)
# Set by ``join`` alone, as a user's own distributed program may call uqmed from just one of its processes.
_place = {"rank": 0, "count": 1}


def join(device: str) -> str:
    """Join the other processes, and give this one's own device."""
    if "RANK" not in os.environ:
        raise InputError(
            "multi_gpu_train.yaml needs torchrun, as in: torchrun --nproc_per_node 2 -m monai.bundle run …"
        )
    if (kind := torch.device(device).type) != "cpu":
        if (index := int(os.environ["LOCAL_RANK"])) >= device_count(kind):
            raise InputError(f"PyTorch finds {device_count(kind)} {kind} devices. Lower --nproc_per_node to that.")
        torch.get_device_module(kind).set_device(device := f"{kind}:{index}")
    if not distributed.is_initialized():
        backend = distributed.Backend.default_device_backend_map.get(kind, "gloo")
        distributed.init_process_group(backend, timeout=_PATIENCE)
    _place.update(rank=distributed.get_rank(), count=distributed.get_world_size())
    return device


def device_count(kind: str) -> int:
    """Of a type of device, such as ``cuda``. PyTorch has names for some that it has no code for."""
    return getattr(getattr(torch, kind, None), "device_count", lambda: 0)()


def leave() -> None:
    """Wait for the first, as torchrun stops all processes when one ends with an error."""
    wait_for_all()
    if count() > 1:
        distributed.destroy_process_group()
        _place.update(count=1)


def become_helper() -> None:
    """In a forked process, which leaves to its parent all that the job has only one of."""
    _place.update(rank=1, count=1)


def count() -> int:
    return _place["count"]


def rank() -> int:
    return _place["rank"]


def share(items: Sequence[T]) -> Sequence[T]:
    """This process's run of the items, which may be empty. In the order of the ranks, the shares make up the whole."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def validation_share(dataset: Sized) -> Sequence[int]:
    """A loader's sampler. With too few items each process takes all, as MONAI skips an evaluator that has none."""
    items = range(len(dataset))
    return share(items) if len(items) >= count() else items


def is_first() -> bool:
    """The first process writes all that the job has only one of."""
    return rank() == 0


def wait_for_all() -> None:
    if count() > 1:
        distributed.barrier()


@contextmanager
def first_before_others() -> Iterator[None]:
    if not is_first():
        wait_for_all()
    yield
    if is_first():
        wait_for_all()


def gathered(part: T) -> list[T]:
    """Each process's part, in the order of their ranks."""
    parts: list[Any] = [part] * count()
    if count() > 1:
        distributed.all_gather_object(parts, part)
    return parts


def take_first_weights(module: nn.Module) -> None:
    for tensor in module.state_dict().values() if count() > 1 else ():
        distributed.broadcast(tensor, 0)
