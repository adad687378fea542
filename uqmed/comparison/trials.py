"""The runs of a comparison. Each is an ordinary run of the bundle, in a folder that its settings name."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, cast

from uqmed.comparison.autoencoder import AutoencoderDetector
from uqmed.comparison.plan import Condition
from uqmed.comparison.sharing import BoundedSelection, CachedReader, ReadCache
from uqmed.data.structures import spread
from uqmed.datasets import CaseReader, CaseSet
from uqmed.datasets.sample import Sample
from uqmed.engines import Calibrator
from uqmed.errors import first_cause, input_error_in
from uqmed.files import WriteError, digest_of
from uqmed.inferers import METHODS
from uqmed.model import UncertaintyModel
from uqmed.model.folder import NETWORK_FILE, digest, read_weights
from uqmed.stored import StoredFile
from uqmed.tracking import Tracker
from uqmed.workflow.job import Job, Parent
from uqmed.workflow.stages import run_stages

logger = logging.getLogger(__name__)


class Numbers(StoredFile):
    """What a finished step measured."""

    values: dict[str, float]


@dataclass(eq=False)
class Trial:
    """One method with one seed. Its MLflow run stays open until it has been scored."""

    method: str
    seed: int
    folder: Path
    tracker: Tracker
    load: Callable[[], UncertaintyModel]
    costs: dict[str, float] = field(default_factory=dict)
    results: dict[Condition, dict[str, float]] = field(default_factory=dict)
    failure: str = ""
    opened: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def model(self) -> UncertaintyModel:
        return self.load()

    def fail(self, error: Exception) -> None:
        if isinstance(error, WriteError):
            raise error
        cause = first_cause(error)
        self.failure = str(input_error_in(error) or f"{type(cause).__name__}: {cause}").partition("\n")[0]
        logger.warning("%s with seed %d failed, and the comparison goes on. %s", self.method, self.seed, self.failure)
        self.opened.__exit__(type(error), error, None)


class Trials:
    """Makes the runs that are missing.

    Args:
        base: The job whose split, settings and MLflow run they share.
        open_job: Gives a job of the same bundle with further settings.
    """

    def __init__(self, base: Job, selection: BoundedSelection, open_job: Callable[..., Job]) -> None:
        self.base = base
        self.selection = selection
        self._open_job = open_job
        self._cache = ReadCache(base.settings.cache_gb)
        self.reader = CachedReader(base.get("reader"), self._cache)
        self._training = base.recipe("train", more=selection.digest("train", "val"))
        self._fitting = base.recipe("fit", "calibrate", more=selection.digest("train", "val", "calibration"))

    @cached_property
    def autoencoder(self) -> AutoencoderDetector:
        """It sees only the images, so one serves all methods."""
        training = spread(self.selection.training_cases(), Calibrator.ENOUGH_TRAINING_CASES)
        sets = (
            CaseSet(cases, cast(CaseReader, self.reader)) for cases in (training, self.selection.cases("calibration"))
        )
        return AutoencoderDetector(*((one for one in each if isinstance(one, Sample)) for each in sets))

    def network(self, seed: int) -> tuple[Path, dict[str, float]]:
        """The plain network's weights, and what they cost."""
        if (source := self.base.models.source) is not None:
            return source, {}
        folder = self.base.output_dir / "runs" / f"network-seed{seed}-{self._training}"
        if not (folder / "costs.json").exists():
            logger.info("The plain network with seed %d.", seed)
            with self.base.tracker.nested(f"network seed {seed}") as tracker:
                Numbers(values=self._run(folder, tracker, stages=["train"], seed=seed)[1]).write(folder / "costs.json")
        return folder / "models", Numbers.read(folder / "costs.json").values

    def fitted(self, method: str, settings: Mapping[str, Any], seed: int) -> Trial:
        network, costs = self.network(seed)
        weights = digest(read_weights(network if network.is_file() else network / NETWORK_FILE))
        folder = (
            self.base.output_dir / "runs" / f"{method}-seed{seed}-{digest_of(self._fitting, settings, weights)[:12]}"
        )

        def load() -> UncertaintyModel:
            return self._open_job(stages=["evaluate"], output_dir=str(folder), ckpt_dir=None, **settings).ready_model()

        trial = Trial(method, seed, folder, self.base.tracker.nested(f"{method} seed {seed}"), load)
        trial.opened.enter_context(trial.tracker)
        trial.tracker.log_settings({"variant": method, "seed": seed})
        try:
            if not (folder / "costs.json").exists():
                logger.info("%s with seed %d.", method, seed)
                given = {**settings, "stages": ["fit", "calibrate"], "seed": seed, "ckpt_dir": str(network)}
                given |= {"sample_seed": seed} if "seed" in signature(METHODS[settings["method"]]).parameters else {}
                job, seconds = self._run(folder, trial.tracker, **given)
                added = job.get("inferer").added_parameters
                Numbers(values={"added_parameters": added, **seconds}).write(folder / "costs.json")
            trial.costs = costs | Numbers.read(folder / "costs.json").values
        except Exception as error:
            trial.fail(error)
        return trial

    def _run(self, folder: Path, tracker: Tracker, **settings: Any) -> tuple[Job, dict[str, float]]:
        """Also the first stage's time, unless a killed run has done a part of it."""
        is_resumed = any(folder.glob(".unfinished/*.pt"))
        parent = Parent(self.selection, tracker, self.base.pseudonyms)
        job = self._open_job(output_dir=str(folder), parent=parent, **settings)
        cached = {"_target_": "uqmed.comparison.sharing.CachedReader", "reader": "@own_reader", "cache": self._cache}
        job.set(own_reader=job.config["reader"], reader=cached)
        for section in ("train", "validate"):  # read before the clock starts
            job.get(f"{section}::dataset")
        first, times = next(iter(run_stages(job).items()))
        self.base.problems |= job.problems
        return job, {} if is_resumed else {f"{first}_{clock}": value for clock, value in times.items()}
