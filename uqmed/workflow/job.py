"""One run of a bundle."""

import inspect
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import set_determinism

from uqmed import __version__, processes
from uqmed.data import Case, Pseudonyms, find_cases
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.model import UncertaintyModel
from uqmed.model.folder import Manifest, digest
from uqmed.results import names_in_use
from uqmed.tracking import Tracker
from uqmed.tracking.tracker import SilentTracker
from uqmed.workflow import closing, settings, stages
from uqmed.workflow.config import Config, short_digest
from uqmed.workflow.failures import stopped_with_a_message
from uqmed.workflow.models import ModelStore
from uqmed.workflow.selection import Selection, refuse_inputs_below
from uqmed.workflow.unfinished import Unfinished, alone_in

logger = logging.getLogger(__name__)


def current_job() -> "Job":
    """The job of the workflow that is resolving this item.

    MONAI hands a config no way to reach its workflow, and settings must be checked before anything is built from
    them, so the workflow is taken from the call stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(caller, ConfigParser) and "job" in vars(caller):
            return vars(caller)["job"]
        if isinstance(caller, ConfigWorkflow):
            return vars(caller.parser).setdefault("job", Job(caller))
    raise InputError("This config runs in a workflow. Use `uqmed run`, `monai.bundle run` or `create_workflow`.")


class Job(Config):
    """Chooses the model and the cases, and runs the stages in one MLflow run."""

    def __init__(self, workflow: ConfigWorkflow) -> None:
        super().__init__(workflow)
        self.notes: list[str] = []
        self.problems: dict[str, str] = {}
        self.closing_lines: list[str] = []
        self.times: dict[str, dict[str, float]] = {}

    def join_processes(self) -> None:
        """For ``initialize``, after ``check``: share the job among the processes that torchrun started."""
        with stopped_with_a_message():
            self.set(device=processes.join(self.get("device")))
        if not processes.is_first():
            logging.disable(logging.WARNING)

    def run(self) -> None:
        with stopped_with_a_message(self.scrub):
            if int(os.environ.get("WORLD_SIZE", 1)) > processes.count():
                if self._learns:
                    raise InputError("To train under torchrun, add the overlay multi_gpu_train.yaml.")
                self.join_processes()
            with alone_in(self.output_dir):
                logger.info("Model: %s.", self.models.origin if self.models.source else "a new network")
                self.take_stored_settings()
                calibration = self.models.current and self.models.current.calibration
                self.require_effect(calibration.thresholds if calibration else None)
                with self.scrubbed_log():
                    with processes.first_before_others():  # it saves the split and the pseudonyms
                        for note in self.selection.notes:
                            logger.info(note)
                    with self.tracker:
                        self.run_stages()
            processes.leave()
            # These name the output folder as the user has to type it.
            for line in [*self.closing_lines, *filter(None, [self.get("note")]), closing.mlflow_line(self.tracker)]:
                logger.info(line)
            if self.problems and processes.is_first():
                raise InputError(closing.problem_text(self.problems))

    def run_stages(self) -> None:
        self.tracker.log_settings({"bundle": self.configs.parent.name, **self.plain_settings()})
        for stage in self.stages:
            logger.info("Stage %s, on %s.", stage, self.get("device"))
            processes.wait_for_all()
            started, cpu_started = time.monotonic(), time.process_time()
            set_determinism(self.get("seed"))
            stages.RUN[stage](self)
            self.times[stage] = {
                "seconds": time.monotonic() - started,
                "cpu_seconds": time.process_time() - cpu_started,
            }
            self.tracker.log_metrics({f"{stage}/{clock}": value for clock, value in self.times[stage].items()})
        if self.models.current is not None:
            self.tracker.log_settings({"model": self.models.current.manifest.settings, **self.calibrated_settings()})
        if processes.is_first() and self._learns:
            self.unfinished.clear()

    @property
    def _learns(self) -> bool:
        return "train" in self.stages or "fit" in self.stages

    def become_part_of(self, whole: "Job", selection: Selection, tracker: Tracker) -> None:
        """For ``run_stages`` within a larger job, which has chosen the cases and opened the MLflow run."""
        self.selection, self.tracker, self.pseudonyms = selection, tracker, whole.pseudonyms

    def checkpoint(self, stage: str) -> Path | None:
        """The file that ``Resume`` keeps for a stage with these settings, data and first weights."""
        if not self._has_data:
            return None
        start = digest(self.models.current.network) if self.models.current else None
        data = [self.get(f"{section}::dataset").checksum for section in ("train", "validate")]
        return self.unfinished.checkpoint(f"{stage}-{short_digest(self.recipe(stage), start, data)}")

    @cached_property
    def unfinished(self) -> Unfinished:
        return Unfinished(self.output_dir, self.recipe("train", "fit", "dataset_dir", "ckpt_dir"))

    @cached_property
    def output_dir(self) -> Path:
        if not self.get("output_dir"):
            raise InputError("Give the folder for the results with --output_dir.")
        folder = Path(self.get("output_dir")).expanduser().absolute()
        if any(path.is_file() for path in (folder, *folder.parents)):
            raise InputError(f"--output_dir {folder} is a file, or lies in one. Choose a folder.")
        return folder

    @cached_property
    def limits(self) -> Limits:
        return Limits(**{name: self.get(name) for name in Limits.__dataclass_fields__})

    @cached_property
    def pseudonyms(self) -> Pseudonyms:
        return Pseudonyms(self.output_dir / "pseudonyms.json", names_in_use(self.output_dir))

    @cached_property
    def tracker(self) -> Tracker:
        return self.new_tracker("+".join(self.stages))

    def new_tracker(self, purpose: str) -> Tracker:
        options = {name: self.get(name) for name in ("tracking_uri", "experiment", "share_private")}
        kind = Tracker if processes.is_first() else SilentTracker
        return kind(self.output_dir, run_name=f"{self.configs.parent.name} {purpose}", **options)

    @cached_property
    def models(self) -> ModelStore:
        shipped, overwrite = Path(self.get("bundle_root")).absolute() / "models", self.config.get("overwrite", False)
        brought = "shipped" if self.stages[0] == "fit" and not self._trains else None
        source, target = self.get("ckpt_dir") or brought, self.output_dir / "models"
        return ModelStore(self.stages, source, shipped, target, overwrite, self.unfinished)

    @cached_property
    def selection(self) -> Selection:
        if not self._has_data:
            raise InputError("Give the folder of the data with --dataset_dir.")
        folder = Path(self.get("dataset_dir")).expanduser()
        labelled = self.stages != ["infer"] and ("needs_labels" not in self.config or self.get("needs_labels"))
        cohort = find_cases(
            folder, labelled=labelled, limits=self.limits, pseudonyms=self.pseudonyms, exclude=self.output_dir
        )
        self.pseudonyms.save()
        refuse_inputs_below(self.output_dir / "cases", cohort)
        return Selection(
            cohort,
            self.stages,
            split=self.get("split"),
            seed=self.get("seed"),
            saved=self.output_dir / "splits.json",
            model=self.models.current.manifest if self.models.current else Manifest(),
            limits=self.limits,
        )

    def cases(self, role: str) -> Sequence[Case]:
        return self.selection.cases(role) if self._has_data else ()

    @property
    def training_cases(self) -> Sequence[Case]:
        return self.selection.training_cases() if self._has_data else ()

    @property
    def _has_data(self) -> bool:
        """MONAI's ``check_properties`` builds the data sets and engines of a config that names no data."""
        return bool(self.get("dataset_dir"))

    def ready_model(self) -> UncertaintyModel:
        """The config's model, with the weights and the calibration that the job has so far."""
        model, stored = self.get("model"), self.models.current
        assert stored is not None
        if model.manifest.method is None:
            model.restore(stored, self.models.place)
        return model

    @property
    def facts(self) -> dict[str, str]:
        """What ran on what, for the report."""
        if not self._has_data:
            return {}
        return {
            "Bundle": self.configs.parent.name,
            "Model": self.pseudonyms.scrub(self.models.origin),
            "Data": self.pseudonyms.scrub(
                f"{Path(self.get('dataset_dir')).absolute()} ({self.selection.cohort.layout})"
            ),
            "Run": f"uqmed {__version__} on {self.get('device')}, {datetime.now():%Y-%m-%d %H:%M}",
        }

    @property
    def all_notes(self) -> list[str]:
        chosen = [*(self.selection.notes if self._has_data else ()), *self.notes]
        notes = (self.get("note"), " ".join(chosen))
        return [self.pseudonyms.scrub(note) for note in notes if note]

    def take_stored_settings(self) -> None:
        self.take_settings(self.models.current.manifest.settings if self.models.current else {})

    def scrub(self, text: str) -> str:
        return self.pseudonyms.scrub(text) if "pseudonyms" in vars(self) else text

    def plain_settings(self) -> dict[str, Any]:
        """Those that this job goes by. The calibration's are the model's own, whatever the config says."""
        idle = set(self.config.get("calibration_settings", ()))
        if not self._learns:
            in_use = self._referred_to("model", "reader", "calibrate", "evaluate", "evaluator")
            described = {*self.config.get("network_settings", ()), *self.config.get("method_settings", ())}
            idle |= self._referred_to("train", "validate", "fit") - in_use - described - {"seed", "device"}
        return {
            name: self.pseudonyms.scrub(value) if isinstance(value, str) else value
            for name, value in self.config.items()
            if name not in idle and not isinstance(value, dict | list) and not settings.is_expression(value)
        }

    def calibrated_settings(self) -> dict[str, Any]:
        calibration = self.models.current and self.models.current.calibration
        if not (calibration and (thresholds := calibration.thresholds)):
            return {}
        return thresholds.settings

    def _referred_to(self, *sections: str) -> Set[str]:
        found, waiting = set[str](), set(sections)
        while waiting := (waiting & self.config.keys()) - found:
            found |= waiting
            waiting = set(re.findall(r"[@%](\w+)", repr([self.config[name] for name in waiting])))
        return found

    @contextmanager
    def scrubbed_log(self) -> Iterator[None]:
        def scrub(record: logging.LogRecord) -> bool:
            record.msg, record.args = self.pseudonyms.scrub(record.getMessage()), ()
            return True

        handlers = logging.getLogger().handlers
        for handler in handlers:
            handler.addFilter(scrub)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(scrub)
