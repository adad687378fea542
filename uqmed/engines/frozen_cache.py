"""Fitting without running the frozen network again and again."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from uqmed.datasets.sample import image_and_label
from uqmed.datasets.seeding import seed_epoch
from uqmed.model import UncertaintyModel

logger = logging.getLogger(__name__)


class FrozenCache:
    """A loader that keeps what the frozen network gave for some passes over another, and serves those in turn.

    A method that has no use for that, and data that exceeds the budget, get the other loader's batches as they are.

    Args:
        views: How many passes, each augmented in its own way, are kept. ``None`` keeps none.
        cache_gb: The budget of main memory for all of them.
    """

    def __init__(
        self, model: UncertaintyModel, loader: Any, views: int | None = 1, cache_gb: float = 2.0, seed: int = 0
    ) -> None:
        self.model = model
        self.loader = loader
        self.views = views
        self.cache_gb = cache_gb
        self.seed = seed
        self._kept: dict[int, list[dict[str, Any]]] = {}
        self._epoch = 1

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        seed_epoch(self.loader, self.seed, epoch)

    def __iter__(self) -> Iterator[Any]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        # The first view decides whether all fit, also in a run that goes on from a later epoch.
        if self.views and self._view(1) and (batches := self._view((epoch - 1) % self.views + 1)):
            order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(self.seed + epoch))
            yield from (batches[index] for index in order)
        else:
            yield from self.loader

    def _view(self, number: int) -> list[dict[str, Any]]:
        if number not in self._kept:
            with torch.random.fork_rng(devices=[]):
                seed_epoch(self.loader, self.seed, number)
                self._kept[number] = self._frozen_pass()
                seed_epoch(self.loader, self.seed, self._epoch - 1)  # should the loader itself have to serve
        return self._kept[number]

    def _frozen_pass(self) -> list[dict[str, Any]]:
        assert self.views
        model, batches, room = self.model, [], self.cache_gb * 2**30 / self.views
        for image, label in map(image_and_label, self.loader):
            maps = model.inferer.frozen_maps(model.placed(image), model.network)
            if maps is None or label is None:
                return []
            if (room := room - label.nbytes - sum(part.nbytes for part in maps)) < 0:
                logger.info("The network's outputs exceed cache_gb, so they are computed anew in each epoch.")
                return []
            batches.append({"image": maps.to("cpu"), "label": label.cpu()})
        return batches
