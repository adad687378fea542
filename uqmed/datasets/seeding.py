"""Random state that follows from the seed and the epoch, so that training can go on from any epoch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from monai.data.utils import set_rnd

from uqmed import processes


def seed_epoch(loader: Iterable, seed: int, epoch: int) -> int:
    """Seed torch on the CPU, and the order and augmentation of a loader. Gives the seed that this epoch has."""
    state = int(np.random.SeedSequence([seed, epoch, processes.rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(state)
    set_rnd(getattr(getattr(loader, "dataset", None), "transform", None), state)
    for part in (loader, getattr(loader, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    return state


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch on the CPU and on one device, and give the caller back the random state that it had."""
    others = [] if device.type == "cpu" else [device.index]
    with torch.random.fork_rng(devices=others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif others:
            torch.get_device_module(device).manual_seed_all(seed)
        yield
