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
        epoch: dict[str, Any] = {}  # one for each engine
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: epoch.update(losses=[], learning_rate=None))
        engine.add_event_handler(Events.ITERATION_STARTED, _note_learning_rate, epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: epoch["losses"].extend(_loss(engine.state.output)))
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log, epoch)

    def _log(self, engine: Engine, epoch: dict[str, Any]) -> None:
        loss = sum(epoch["losses"]) / len(epoch["losses"]) if epoch["losses"] else None
        values = flatten({"loss": loss, "learning_rate": epoch["learning_rate"], **engine.state.metrics}, self.prefix)
        scalars = {name: float(value) for name, value in values.items() if _is_scalar(value)}
        self.tracker.log_metrics(scalars, step=engine.state.epoch)


def _note_learning_rate(engine: Engine, epoch: dict[str, Any]) -> None:
    # By the epoch's end, a scheduler may have set the next epoch's rate.
    if (optimizer := getattr(engine, "optimizer", None)) is not None:
        epoch["learning_rate"] = optimizer.param_groups[0]["lr"]


def _loss(output: Any) -> list[Any]:
    """A step's loss, if any, from a dict, a decollated list of dicts, or the bare number of ignite's own trainers."""
    items = [{"loss": output}] if _is_scalar(output) else output if isinstance(output, list) else [output]
    losses = [item["loss"] for item in items if isinstance(item, Mapping) and item.get("loss") is not None]
    # It stays on its device, so that no step waits for the GPU.
    return [sum(torch.as_tensor(loss).detach().float().mean() for loss in losses) / len(losses)] if losses else []


def _is_scalar(value: object) -> bool:
    return isinstance(value, Real) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))
