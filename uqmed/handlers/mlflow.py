"""Training and validation curves in MLflow."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from ignite.engine import Engine, Events

from uqmed.tracking import Tracker
from uqmed.tracking.names import flatten


class MLFlowHandler:
    """Log the loss, the learning rate and the scalar metrics of a MONAI or ignite engine after each epoch.

    The run belongs to the tracker, so that several engines share it and a crash ends it. MONAI's handler of this name
    opens a run of its own, or adopts one that a crashed job left behind.

    Args:
        tracker: The open run.
        prefix: What the names start with: ``"train"`` gives ``train/loss``.

    Example:
        >>> with Tracker(Path("run"), run_name="train") as tracker:
        ...     MLFlowHandler(tracker, "train").attach(trainer)
        ...     trainer.run()
    """

    def __init__(self, tracker: Tracker, prefix: str) -> None:
        self.tracker = tracker
        self.prefix = prefix

    def attach(self, engine: Engine) -> None:
        """Attach this after the engine's metrics, as MONAI's engines do with their ``handlers``."""
        epoch = _EpochSummary()
        engine.add_event_handler(Events.EPOCH_STARTED, epoch.reset)
        engine.add_event_handler(Events.ITERATION_STARTED, epoch.note_learning_rate)
        engine.add_event_handler(Events.ITERATION_COMPLETED, epoch.add_loss)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log, epoch)

    def _log(self, engine: Engine, epoch: "_EpochSummary") -> None:
        values = flatten({**epoch.values(), **engine.state.metrics}, self.prefix)
        scalars = {name: float(value) for name, value in values.items() if _is_scalar(value)}
        self.tracker.log_metrics(scalars, step=engine.state.epoch)


class _EpochSummary:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.loss_sum: torch.Tensor | float = 0.0
        self.steps = 0
        self.learning_rate: float | None = None

    def note_learning_rate(self, engine: Engine) -> None:
        # By the epoch's end, a scheduler may have set the next epoch's rate.
        if (optimizer := getattr(engine, "optimizer", None)) is not None:
            self.learning_rate = optimizer.param_groups[0]["lr"]

    def add_loss(self, engine: Engine) -> None:
        if losses := _losses(engine.state.output):
            # The sum stays on the loss's device, so that no step waits for the GPU.
            self.loss_sum = self.loss_sum + sum(losses) / len(losses)
            self.steps += 1

    def values(self) -> dict[str, Any]:
        return {"loss": self.loss_sum / self.steps if self.steps else None, "learning_rate": self.learning_rate}


def _losses(output: Any) -> list[Any]:
    """Find the losses in a dict, in a decollated list of dicts, or in the bare number of ignite's own trainers."""
    if _is_scalar(output):
        output = {"loss": output}
    items = output if isinstance(output, list) else [output]
    losses = [item["loss"] for item in items if isinstance(item, Mapping) and item.get("loss") is not None]
    return [loss.detach().float().mean() if isinstance(loss, torch.Tensor) else loss for loss in losses]


def _is_scalar(value: object) -> bool:
    return isinstance(value, Real) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))
