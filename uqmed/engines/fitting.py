"""Fitting a method to a frozen network."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler
from monai.inferers import SlidingWindowInferer
from monai.utils import ensure_tuple
from torch import Tensor, nn

from uqmed.datasets.sample import image_and_label
from uqmed.engines.frozen_cache import FrozenCache
from uqmed.engines.training_pass import TrainingPass
from uqmed.errors import InputError
from uqmed.handlers.progress import Progress
from uqmed.handlers.training import ClipGradients, KeepBest, MeanScore, Schedule
from uqmed.model import UncertaintyModel
from uqmed.transforms import Patchd


class Trainable(nn.Module):
    """A model as a trainer's network. The frozen network is no child of it, so ``train()`` never reaches that."""

    def __init__(self, model: UncertaintyModel) -> None:
        super().__init__()
        self.inferer = model.inferer
        self._model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.inferer.training_output(inputs, self._model.network)


def fit(model: UncertaintyModel, trainer: SupervisedTrainer | None, training: Iterable, validation: Iterable) -> None:
    """Run a trainer of the model's ``Trainable``, with the method's own steps before and after it."""
    model.inferer.before_fit(model.network, Pairs(model, training))
    try:
        if trainer is not None:
            trainer.run()
    finally:
        model.inferer.eval()
    model.inferer.after_fit(model.network, lambda run: model.task.fitness(run, Pairs(model, validation)))


def default_trainer(
    model: UncertaintyModel,
    training: FrozenCache,
    validation: Iterable | None,
    inferer: TrainingPass,
    max_epochs: int,
    learning_rate: float,
    patience: int | None,
) -> SupervisedTrainer | None:
    """What the bundles' ``fit`` sections declare, with the method's default loss. A method without weights has none."""
    if not model.inferer.has_weights:
        return None
    network, loss = Trainable(model), model.inferer.default_loss(model.task.likelihood)
    shared: dict[str, Any] = {
        "device": model.device,
        "network": network,
        "decollate": False,
        "non_blocking": True,
    }
    handlers: list[Any] = [Schedule(), ClipGradients()]
    validator = None
    if validation is not None:
        metric: dict[str, Any] = {"loss": MeanScore(loss)}
        validator = SupervisedEvaluator(
            val_data_loader=FrozenCache(model, Pairs(model, validation), cache_gb=0.5),
            key_val_metric=metric,
            metric_cmp_fn=operator.lt,
            **shared,
        )
        handlers += [ValidationHandler(1, validator), KeepBest(validator, patience)]
    return SupervisedTrainer(
        max_epochs=max_epochs,
        train_data_loader=training,
        inferer=inferer,
        optimizer=torch.optim.AdamW(model.inferer.parameter_groups(), learning_rate, weight_decay=0),
        loss_function=loss,
        train_handlers=[*handlers, Progress("Fitting", validator)],
        **shared,
    )


class Pairs:
    """A loader's batches as (image, label) on the model's device, cut to its windows."""

    def __init__(self, model: UncertaintyModel, loader: Any, *, random: bool = False) -> None:
        self.model = model
        self.loader = loader
        self.random = random

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for image, label in map(image_and_label, self.loader):
            if label is None:
                raise InputError(
                    'A batch has no labels. Pass batches as {"image": ..., "label": ...} or (image, label).'
                )
            image, label = in_patches(self.model, image, label, random=self.random)
            yield self.model.placed(image), label.to(self.model.device, non_blocking=label.is_pinned())


def in_patches(model: UncertaintyModel, images: Tensor, labels: Any, *, random: bool = False) -> tuple[Tensor, Any]:
    """For a network that runs in sliding windows, one window of each image."""
    roi_size = getattr(model.inferer.window, "roi_size", None)
    if not isinstance(model.inferer.window, SlidingWindowInferer) or len(ensure_tuple(roi_size)) not in (
        1,
        images.ndim - 2,
    ):
        return images, labels
    cut = Patchd(roi_size, random=random)
    cut.set_random_state(int(torch.randint(2**31, ())) if random else 0)
    known = images[:, :1] * 0 if labels is None else labels.reshape(len(labels), -1, *labels.shape[2 - images.ndim :])
    if known.shape[2:] != images.shape[2:]:
        return images, labels
    patches = [cut({"image": image, "label": label}) for image, label in zip(images, known, strict=True)]
    return torch.stack([patch["image"] for patch in patches]), torch.stack([patch["label"] for patch in patches])
