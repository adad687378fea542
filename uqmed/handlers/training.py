"""Handlers for a ``SupervisedTrainer``."""

import logging
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from ignite.engine import Events
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce
from monai.engines import Evaluator, IterationEvents, SupervisedTrainer
from monai.optimizers import WarmupCosineSchedule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler, MultiStepLR

from uqmed.errors import InputError, choose

logger = logging.getLogger(__name__)


_RATES: dict[str, Callable[[Optimizer, int], LRScheduler]] = {
    "cosine": lambda optimizer, steps: WarmupCosineSchedule(optimizer, steps // 20, steps, warmup_multiplier=0.05),
    "steps": lambda optimizer, steps: MultiStepLR(optimizer, [math.ceil(share * steps) for share in (0.3, 0.6, 0.9)]),
    "constant": lambda optimizer, steps: ConstantLR(optimizer, 1.0),
}


class Schedule:
    """Moves the learning rate, and a loss that has ``anneal(progress)``, along the whole run.

    Args:
        kind: ``"cosine"`` after a short warm-up, ``"constant"``, or ``"steps"`` to a tenth
            at 30, 60 and 90% of the run.
    """

    def __init__(self, kind: str = "cosine") -> None:
        self._make_rates = choose("schedule", kind, _RATES)

    def attach(self, engine: SupervisedTrainer) -> None:
        # A trainer attaches its handlers before it knows its optimiser.
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_STARTED, self._anneal)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.rates.step())

    def _start(self, engine: SupervisedTrainer) -> None:
        self._steps = engine.state.max_epochs * engine.state.epoch_length
        self.rates = self._make_rates(engine.optimizer, self._steps)

    def _anneal(self, engine: SupervisedTrainer) -> None:
        if anneal := getattr(engine.loss_function, "anneal", None):
            anneal((engine.state.iteration - 1) / self._steps)


class ClipGradients:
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
    """Ends training with the weights that ``validator`` scored best. Attach it after the ``ValidationHandler``."""

    def __init__(self, validator: Evaluator) -> None:
        self.validator = validator
        self._best: dict[str, Tensor] | None = None

    def attach(self, engine: SupervisedTrainer) -> None:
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
            self._best = deepcopy(engine.network.state_dict())

    def _restore(self, engine: SupervisedTrainer) -> None:
        # The last epoch is a candidate too where the interval passes over it.
        if self.validator.state.epoch != engine.state.epoch:
            self.validator.run(engine.state.epoch)
        assert self._best is not None
        engine.network.load_state_dict(self._best)
        state = self.validator.state
        logger.info(
            "Kept epoch %d of %d, with a validation %s of %.4g.",
            *(state.best_metric_epoch, engine.state.epoch, state.key_metric_name, state.best_metric),
        )


class MeanScore(Metric):
    """The mean over cases of ``score(pred, label)``, for an engine that does not decollate.

    A loss that changes during training offers ``for_validation``, which is then taken in its place.
    """

    def __init__(self, score: Callable[[Any, Tensor], Tensor]) -> None:
        self.score = getattr(score, "for_validation", score)
        super().__init__(output_transform=lambda output: (output["pred"], output["label"]))

    @reinit__is_reduced
    def reset(self) -> None:
        self._sum: Any = 0.0
        self._cases = 0

    @reinit__is_reduced
    def update(self, output: tuple[Any, Tensor]) -> None:
        prediction, label = output
        self._sum = self._sum + self.score(prediction, label).detach().double().mean() * len(label)
        self._cases += len(label)

    @sync_all_reduce("_sum", "_cases")
    def compute(self) -> float:
        return float(self._sum / self._cases)
