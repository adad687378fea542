"""Random state that follows from the seed and the epoch, so that training can go on from any epoch."""

from collections.abc import Iterable

import numpy as np
import torch
from monai.data.utils import set_rnd

from uqmed import processes


def seed_epoch(loader: Iterable, seed: int, epoch: int) -> None:
    """Seed torch, and the order and augmentation of a loader."""
    state = int(np.random.SeedSequence([seed, epoch, processes.rank()]).generate_state(1)[0])
    torch.manual_seed(state)
    set_rnd(getattr(getattr(loader, "dataset", None), "transform", None), state)
    for part in (loader, getattr(loader, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
