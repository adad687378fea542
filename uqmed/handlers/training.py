"""Handlers for a ``SupervisedTrainer``."""

import logging
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from ignite.engine import Events
from ignite.metrics import Metric
from monai.engines import Evaluator, IterationEvents, SupervisedTrainer
from monai.optimizers import WarmupCosineSchedule
from torch import Tensor
from torch.optim.lr_scheduler import MultiStepLR

from uqmed import processes
from uqmed.errors import InputError, choose

logger = logging.getLogger(__name__)

_SCHEDULERS: dict[str, Callable[..., object]] = {
    "cosine": lambda optimizer, n, **at: WarmupCosineSchedule(optimizer, n // 20, n, warmup_multiplier=0.05, **at),
    "steps": lambda optimizer, n, **at: MultiStepLR(optimizer, [math.ceil(n * k / 10) for k in (3, 6, 9)], **at),
    "constant": lambda optimizer, n, **at: MultiStepLR(optimizer, [], **at),
}


class Schedule:
    """Moves the learning rate, and a loss that has ``anneal(progress)``, along the whole run.

    Args:
        kind: ``"cosine"`` after a short warm-up, ``"constant"``, or ``"steps"`` to a tenth at 30, 60 and 90%.

    Example:
        >>> Schedule("cosine").attach(trainer)
    """

    def __init__(self, kind: str = "cosine") -> None:
        self._scheduler = choose("schedule", kind, _SCHEDULERS)

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self._set)

    def _set(self, engine: SupervisedTrainer) -> None:
        step, steps = engine.state.iteration - 1, engine.state.max_epochs * engine.state.epoch_length
        # A new scheduler sets its step's rate, so a resumed run has none to restore.
        self._scheduler(engine.optimizer, steps, last_epoch=step - 1)
        if anneal := getattr(engine.loss_function, "anneal", None):
            anneal(step / steps)


class ClipGradients:
    """Scales the gradients down to a norm of at most ``max_norm`` before each step.

    Example:
        >>> ClipGradients(max_norm=1.0).attach(trainer)
    """

    def __init__(self, max_norm: float = 1.0) -> None:
        self.max_norm = max_norm

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._clip)

    def _clip(self, engine: SupervisedTrainer) -> None:
        if engine.scaler is not None:
            engine.scaler.unscale_(engine.optimizer)
        weights = [weight for group in engine.optimizer.param_groups for weight in group["params"]]
        torch.nn.utils.clip_grad_norm_(weights, self.max_norm)


class KeepBest:
    """Ends training with the weights that ``validator`` scored best. Attach it after the ``ValidationHandler``.

    MONAI's ``CheckpointSaver`` and ``EarlyStopHandler`` take the highest score for the best, whatever the validator's
    ``metric_cmp_fn``, and patience would start anew when a run is resumed.

    Args:
        patience: Training stops once this many epochs have brought no better score. ``None`` runs all.

    Example:
        >>> train_handlers = [ValidationHandler(1, validator), KeepBest(validator, patience=20)]
    """

    def __init__(self, validator: Evaluator, patience: int | None = None) -> None:
        self.validator, self.patience = validator, patience

    def attach(self, engine: SupervisedTrainer) -> None:
        # Each process has batch-norm statistics of its own, and their shares are to score one network.
        self.validator.add_event_handler(Events.STARTED, lambda: processes.take_first_weights(engine.network))
        self.validator.add_event_handler(Events.COMPLETED, lambda: self._consider(engine))
        engine.add_event_handler(Events.COMPLETED, self._restore)

    def _consider(self, engine: SupervisedTrainer) -> None:
        state = self.validator.state
        if not math.isfinite(score := state.metrics[state.key_metric_name]):
            raise InputError(
                f"Training diverged: the validation {state.key_metric_name} is {score} after epoch {state.epoch}. "
                "Lower the learning rate."
            )
        if state.best_metric_epoch == state.epoch:
            engine.state.best_weights = deepcopy(engine.network.state_dict())
        elif self.patience is not None and state.epoch - state.best_metric_epoch >= self.patience:
            engine.terminate()

    def _restore(self, engine: SupervisedTrainer) -> None:
        # The last epoch is a candidate too where the interval passes over it.
        if self.validator.state.epoch != engine.state.epoch:
            self.validator.run(engine.state.epoch)
        engine.network.load_state_dict(engine.state.best_weights)
        state = self.validator.state
        logger.info(
            "Kept epoch %d of %d, with a validation %s of %.4g.",
            *(state.best_metric_epoch, engine.state.epoch, state.key_metric_name, state.best_metric),
        )


class MeanScore(Metric):
    """The mean over cases of ``score(pred, label)``, for an engine that does not decollate.

    A loss that changes during training offers ``for_validation``, which is then taken in its place.

    Example:
        >>> key_val_metric = {"loss": MeanScore(nn.MSELoss())}
    """

    def __init__(self, score: Callable[[Any, Tensor], Tensor]) -> None:
        self.score = getattr(score, "for_validation", score)
        super().__init__(output_transform=lambda output: (output["pred"], output["label"]))

    def reset(self) -> None:
        self._sum: Any = 0.0
        self._cases = 0

    def update(self, output: tuple[Any, Tensor]) -> None:
        prediction, label = output
        self._sum = self._sum + self.score(prediction, label).detach().double().mean() * len(label)
        self._cases += len(label)

    def compute(self) -> float:
        # ignite's own reduction would also wait for the processes of a user's program that calls from just one.
        sums, cases = zip(*processes.gathered((float(self._sum), self._cases)), strict=True)
        return sum(sums) / sum(cases)
