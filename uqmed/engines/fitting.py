"""Fitting a method to a frozen network."""

import operator
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler
from monai.inferers import SlidingWindowInferer
from monai.utils import ensure_tuple
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from uqmed.datasets.sample import image_and_label
from uqmed.engines.frozen_cache import FrozenCache
from uqmed.engines.training_pass import TrainingPass
from uqmed.errors import InputError
from uqmed.handlers.checkpoints import Resume
from uqmed.handlers.mlflow import MLFlowHandler
from uqmed.handlers.progress import Progress
from uqmed.handlers.training import ClipGradients, KeepBest, MeanScore, Schedule
from uqmed.model import UncertaintyModel
from uqmed.stored import Settings
from uqmed.tracking import Tracker
from uqmed.transforms import Patchd

Seed = Annotated[int, Field(ge=0, lt=2**32)]  # as NumPy takes them


class TrainingSettings(Settings):
    """How a network or a method is trained, in the bundles and in ``Model.fit`` alike.

    Args:
        val_interval: The epochs between validations.
        patience: Stops after this many epochs without a better validation.
        schedule: Of the learning rates: ``cosine``, ``steps`` or ``constant``.
        fit_views: A cap is fitted on this many augmented passes, whose frozen outputs are computed once.
        cache_gb: Preprocessed training data beyond this is cached on disk.
        amp: Whether training runs in bfloat16. By default on a GPU that has it.
        compile: Whether it runs through ``torch.compile``.
        seed: Of the split and of training.
    """

    val_interval: PositiveInt = 1
    patience: PositiveInt | None = None
    schedule: Literal["cosine", "steps", "constant"] = "cosine"
    fit_views: PositiveInt | None = None
    cache_gb: NonNegativeFloat = 2.0
    amp: bool | None = None
    compile: bool = False
    seed: Seed = 0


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


class MethodTrainer(SupervisedTrainer):
    """Fits a model's method to its frozen network, and ends with the weights of the best validation.

    Args:
        optimizer: Of the method's ``parameter_groups``. By default AdamW at the method's own rate.
        loss_function: By default the method's own.
        tracker: Gets the curves.
        checkpoint: A file from which a run that was killed goes on.

    Example:
        >>> fit(model, MethodTrainer(model, training, validation, max_epochs=5), training, validation)
    """

    def __init__(
        self,
        model: UncertaintyModel,
        train_data_loader: Any,
        val_data_loader: Any,
        max_epochs: int,
        *,
        epoch_length: int | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        learning_rate: float | None = None,
        loss_function: Callable[[Any, Tensor], Tensor] | None = None,
        settings: TrainingSettings | None = None,
        tracker: Tracker | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        settings, method = settings or TrainingSettings(), model.inferer
        loss = loss_function or method.default_loss(model.task.likelihood)
        shared: dict[str, Any] = {"device": model.device, "network": Trainable(model), "decollate": False}
        handlers: list[Any] = [ClipGradients(), *([MLFlowHandler(tracker, "fit")] if tracker else [])]
        validator = None
        if val_data_loader is not None:
            metric: dict[str, Any] = {"loss": MeanScore(loss)}
            validator = SupervisedEvaluator(
                val_data_loader=FrozenCache(model, val_data_loader, cache_gb=settings.cache_gb / 4),
                key_val_metric=metric,
                metric_cmp_fn=operator.lt,
                val_handlers=[MLFlowHandler(tracker, "fit_val")] if tracker else [],
                **shared,
            )
            handlers[:0] = [ValidationHandler(settings.val_interval, validator), KeepBest(validator, settings.patience)]
        handlers += [Progress("Fitting", validator), Schedule(settings.schedule)]
        handlers += [Resume(checkpoint, validator, settings.seed)] if checkpoint and validator else []
        rate = learning_rate or method.learning_rate
        super().__init__(
            max_epochs=max_epochs,
            epoch_length=epoch_length,
            train_data_loader=FrozenCache(
                model, train_data_loader, settings.fit_views, settings.cache_gb, settings.seed
            ),
            inferer=TrainingPass(settings.amp, settings.compile),
            optimizer=optimizer or torch.optim.AdamW(method.parameter_groups(), rate, weight_decay=0),
            loss_function=loss,
            train_handlers=handlers,
            non_blocking=True,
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
