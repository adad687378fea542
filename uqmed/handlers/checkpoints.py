"""Training that goes on where it was killed."""

import logging
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, SupervisedTrainer

from uqmed import processes
from uqmed.datasets.seeding import seed_epoch
from uqmed.errors import InputError
from uqmed.files import whole_file

logger = logging.getLogger(__name__)

_VALIDATOR_STATE = ("epoch", "best_metric", "best_metric_epoch")


class Resume:
    """Saves training after each epoch, and starts from that file where it exists. Attach it last.

    Each epoch's random state follows from ``seed``, and ``Schedule`` from the step, so neither needs saving.
    With MONAI's ``CheckpointLoader``, a resumed run would draw other batches and forget its best epoch.

    Args:
        path: A file that belongs to these settings and data alone. Without it nothing is saved.

    Example:
        >>> Resume("run/train.pt", validator, seed=0).attach(trainer)
    """

    def __init__(self, path: str | Path | None, validator: Evaluator, seed: int = 0) -> None:
        self.path, self.validator, self.seed = None if path is None else Path(path), validator, seed

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.state_dict_user_keys.append("best_weights")
        engine.state.best_weights = None  # until KeepBest has some
        engine.add_event_handler(Events.STARTED, self._load)
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _seed(self, engine: SupervisedTrainer) -> None:
        torch.manual_seed(seed_epoch(engine.data_loader, self.seed, engine.state.epoch))
        engine.set_data(engine.data_loader)  # or a short epoch would go on with the order of the one before

    def _save(self, engine: SupervisedTrainer) -> None:
        if self.path is None or not processes.is_first():
            return
        saved = {name: part.state_dict() for name, part in _parts(engine).items()}
        saved["validator"] = {name: getattr(self.validator.state, name) for name in _VALIDATOR_STATE}
        saved["stopped"] = bool(engine.should_terminate)
        with whole_file(self.path) as partial, partial.open("wb") as file:
            torch.save(saved, file)

    def _load(self, engine: SupervisedTrainer) -> None:
        if self.path is None or not self.path.exists():
            return
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception:  # torch raises half a dozen kinds for a damaged file
            raise InputError(f"{self.path} is damaged. Delete it, and training starts anew.") from None
        for name, part in _parts(engine).items():
            part.load_state_dict(saved[name])
        vars(self.validator.state).update(saved["validator"])
        logger.info("Going on after epoch %d of %d.", engine.state.epoch, engine.state.max_epochs)
        if saved["stopped"]:
            engine.terminate()


def _parts(engine: SupervisedTrainer) -> dict[str, Any]:
    return {"network": engine.network, "optimizer": engine.optimizer, "trainer": engine}
