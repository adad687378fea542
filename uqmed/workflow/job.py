"""One run of a bundle: its model, its cases and its MLflow run."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from uqmed import __version__, processes
from uqmed.bundle_folders import make_importable
from uqmed.data import Case, Pseudonyms, find_cases
from uqmed.data.structures import require_raters
from uqmed.engines.calibrator import has_estimates
from uqmed.engines.fitting import TrainingSettings
from uqmed.errors import InputError
from uqmed.files import digest_of
from uqmed.io.scan import Limits
from uqmed.model import UncertaintyModel
from uqmed.model.folder import Manifest, digest, read_manifest
from uqmed.results import names_in_use
from uqmed.structures import Structures
from uqmed.tracking import Tracker
from uqmed.tracking.stores import choose_store
from uqmed.tracking.tracker import SilentTracker
from uqmed.workflow.config import Config
from uqmed.workflow.models import ModelStore
from uqmed.workflow.packing import Wrapping, portable_config, require_same_model
from uqmed.workflow.run_names import run_name
from uqmed.workflow.selection import Selection, refuse_inputs_below
from uqmed.workflow.settings import CALIBRATION_FIELDS, RunSettings, is_plain
from uqmed.workflow.structures import choose_structures
from uqmed.workflow.unfinished import Unfinished


@dataclass(frozen=True)
class Parent:
    """What a comparison shares with each of its jobs, as their config's ``parent``."""

    selection: Selection
    tracker: Tracker
    pseudonyms: Pseudonyms


class Job(Config):
    """What a config's ``@job`` offers. Each part is made when it is first asked for.

    Example:
        dataset: {_target_: uqmed.datasets.TrainingSet, data: $@job.cases("val"), reader: "@reader"}
    """

    def __init__(self, parser: ConfigParser, configs: Path) -> None:
        self.parent: Parent | None = parser.get().pop("parent", None)
        super().__init__(parser, configs)
        self.root = Path(self.settings.bundle_root).absolute()
        make_importable(self.root)
        self.portable = portable_config(self)  # before a stage or a comparison changes it
        self.notes: list[str] = []
        self.problems: dict[str, str] = {}
        self.closing_lines: list[str] = []

    @property
    def learns(self) -> bool:
        return "train" in self.stages or "fit" in self.stages

    def checkpoint(self, stage: str) -> Path | None:
        """The file that ``Resume`` keeps for a stage with these settings, data and first weights."""
        if not self._has_data:
            return None
        start = digest(self.models.current.network) if self.models.current else None
        data = [self.get(f"{section}::dataset").checksum for section in ("train", "validate")]
        return self.unfinished.checkpoint(f"{stage}-{self.recipe(stage, more=(start, data))}")

    @cached_property
    def unfinished(self) -> Unfinished:
        places = self.settings.dataset_dir, self.settings.ckpt_dir, *filter(None, [self.settings.prediction_dir])
        return Unfinished(self.output_dir, self.recipe("train", "fit", more=places))

    @cached_property
    def output_dir(self) -> Path:
        if not self.settings.output_dir:
            raise InputError("Give the folder for the results with --output_dir.")
        folder = Path(self.settings.output_dir).expanduser().absolute()
        if any(path.is_file() for path in (folder, *folder.parents)):
            raise InputError(f"--output_dir {folder} is a file, or lies in one. Choose a folder.")
        return folder

    @cached_property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self.settings, field.name) for field in fields(Limits)})

    @cached_property
    def pseudonyms(self) -> Pseudonyms:
        if self.parent:
            return self.parent.pseudonyms
        return Pseudonyms(self.output_dir / "pseudonyms.json", names_in_use(self.output_dir))

    @cached_property
    def tracker(self) -> Tracker:
        return self.parent.tracker if self.parent else self.new_tracker("+".join(self.stages))

    def new_tracker(self, purpose: str) -> Tracker:
        options = self._values("tracking_uri", "experiment", "share_private")
        kind = Tracker if processes.is_first() else SilentTracker
        return kind(self.output_dir, run_name=self.run_name(purpose), **options)

    def run_name(self, purpose: str) -> str:
        return run_name(purpose, self.data_name, self.changed, self.configs.parent.name)

    @cached_property
    def is_discreet(self) -> bool:
        """Whether the run goes to a server that is to get nothing private."""
        return not self.settings.share_private and choose_store(self.output_dir, self.settings.tracking_uri).is_remote

    @property
    def data_name(self) -> str:
        """For MLflow and the model. Only once the data is listed is it known whether its name may be a patient's."""
        if self.is_discreet or not (self.parent or "selection" in vars(self)):
            return ""
        place = Path(self.settings.dataset_dir or self.settings.prediction_dir or "").expanduser().absolute()
        parts = [place.parent.name, place.stem] if place.is_file() else [place.name]
        return " ".join(map(self.scrub, parts)).removesuffix(" dataset")

    @cached_property
    def models(self) -> ModelStore:
        brought = "shipped" if self.stages[0] == "fit" and not self.trains else None
        places = self.settings.ckpt_dir or brought, self.root / "models", self.output_dir / "models"
        return ModelStore(self.stages, *places, self.settings.overwrite, self.unfinished, self.settings.tracking_uri)

    @cached_property
    def selection(self) -> Selection:
        if self.parent:
            return self.parent.selection
        if not (given := self.settings.dataset_dir or self.settings.prediction_dir):
            raise InputError("Give the folder of the data with --dataset_dir.")
        labelled = self.stages != ["infer"] and self._values("needs_labels").get("needs_labels", True)
        folder = Path(given).expanduser()
        predictions = self.settings.prediction_dir and Path(self.settings.prediction_dir).expanduser().absolute()
        if predictions and "predictions" not in self.config:
            raise InputError("This bundle runs a network. For stored outputs, use the bundle stored_predictions.")
        cohort = find_cases(
            folder,
            labelled=labelled,
            limits=self.limits,
            pseudonyms=self.pseudonyms,
            exclude=self.output_dir,
            prediction_dir=predictions or None,
            contrasts=self.settings.contrast or (),
            label_contrast=self.settings.label_contrast,
            **self._values("whole_nodules"),
        )
        self.pseudonyms.save()
        refuse_inputs_below(self.output_dir / "cases", cohort)
        return Selection(
            cohort,
            self.stages,
            split=self.settings.split,
            seed=self.settings.seed,
            saved=self.output_dir / "splits.json",
            model=self.models.current.manifest if self.models.current else Manifest(),
            limits=self.limits,
            needs_estimates=self._needs_estimates,
        )

    @property
    def _needs_estimates(self) -> bool:
        """Whether what the model was calibrated with before cannot be kept."""
        model = self.models.current
        if model is None or model.manifest.task is None or model.manifest.task.name != "segmentation":
            return False
        own = choose_structures(model.manifest.structures, self.config, RunSettings(), ["calibrate"], (), self.limits)
        if self.settings.lesions and not any(member.is_lesion for member in own.members):
            return True
        return bool(model.calibration and model.calibration.estimates and not has_estimates(model.calibration, own))

    @cached_property
    def structures(self) -> Structures:
        """Those of a segmentation."""
        cases = self.selection.cohort.cases if self._has_data else ()
        if self.stages != ["infer"] and self.config.get("task") != "regression":
            require_raters(cases, self.limits)
        stored = self.models.current.manifest.structures if self._has_model and self.models.current else None
        return choose_structures(stored, self.config, self.settings, self.stages, cases, self.limits)

    @property
    def _has_model(self) -> bool:
        return self._has_data or "models" in vars(self)

    def cases(self, role: str) -> Sequence[Case]:
        """Those of ``"train"``, ``"val"`` or ``"calibration"``, or with ``"test"`` those to evaluate or infer."""
        return self.selection.cases(role) if self._has_data else ()

    @property
    def training_cases(self) -> Sequence[Case]:
        return self.selection.training_cases() if self._has_data else ()

    @property
    def _has_data(self) -> bool:
        """MONAI's ``check_properties`` builds the data sets and engines of a config that names no data."""
        return bool(self.settings.dataset_dir or self.settings.prediction_dir)

    def take_stored_settings(self) -> None:
        manifest = self.models.current.manifest if self.models.current else Manifest()
        self.take_settings(
            ({"method": manifest.method.name} if manifest.method and "method" in self.config else {})
            | manifest.settings
        )
        self.require_calibrated_as_asked(self.calibrated_settings)
        if self.models.fetched and self.stages[0] in ("evaluate", "infer"):
            require_same_model(self.portable, self.models.fetched.folder, manifest.settings, self.models.origin)

    def ready_model(self) -> UncertaintyModel:
        """The config's model, with the weights and the calibration that the job has so far."""
        model, stored = self.get("model"), self.models.current
        assert stored is not None
        if model.manifest.method is None:
            model.restore(stored, self.models.place)
        comes_with_its_bundle = self.models.fetched or self.models.place == self.root / "models"
        is_checked = stored.manifest.wrapped and not (comes_with_its_bundle or "calibrate" in self.stages)
        if is_checked and stored.manifest.wrapped != self.wrapped:
            raise InputError(
                f"{self.models.origin} was calibrated with other weights or steps than those that {self.root} wraps. "
                "Give the bundle that made it, or run the stage all with this one."
            )
        return model

    @cached_property
    def wrapped(self) -> str:
        """A digest of what the bundle wraps, if anything."""
        if "window" not in self.config or not isinstance(window := self.get("window"), Wrapping):
            return ""
        steps = json.dumps(window.config_in_use()[1], sort_keys=True, default=repr)
        return digest_of(steps, read_manifest(self.root / "models").network)

    @property
    def facts(self) -> dict[str, str]:
        """What ran on what, for the report."""
        if not (data := self.settings.dataset_dir or self.settings.prediction_dir):
            return {}
        return {
            "Bundle": self.configs.parent.name,
            "Model": self.scrub(self.models.origin),
            "Data": self.scrub(f"{Path(data).absolute()} ({self.selection.cohort.layout})"),
            "Run": f"uqmed {__version__} on {self.settings.device}, {datetime.now():%Y-%m-%d %H:%M}",
        }

    @property
    def all_notes(self) -> list[str]:
        chosen = [*(self.selection.notes if self._has_data else ()), *self.notes]
        return [self.scrub(note) for note in (self.settings.note, " ".join(chosen)) if note]

    @property
    def settings_in_use(self) -> dict[str, Any]:
        """For MLflow. Those of calibration are the model's own, whatever the config says."""
        names = {*self.items_of(*self.stages), *RunSettings.model_fields.keys() - TrainingSettings.model_fields.keys()}
        found = {name: self.config[name] for name in (names | {"seed"}) - CALIBRATION_FIELDS.keys()}
        plain = {name: value for name, value in found.items() if is_plain(value) and not isinstance(value, list)}
        settled = {name: value for name, value in plain.items() if value not in (None, "auto")}
        return {name: self.scrub(value) if isinstance(value, str) else value for name, value in settled.items()}

    @property
    def calibrated_settings(self) -> dict[str, Any]:
        calibration = self.models.current.calibration if self.models.current else None
        return calibration.thresholds.settings if calibration and calibration.thresholds else {}

    def scrub(self, text: str) -> str:
        """Without whatever could name a patient of the data that has been listed so far."""
        return self.pseudonyms.scrub(text) if self.parent or "pseudonyms" in vars(self) else text

    @contextmanager
    def scrubbed_log(self) -> Iterator[None]:
        def scrub(record: logging.LogRecord) -> bool:
            record.msg, record.args = self.scrub(record.getMessage()), ()
            return True

        handlers = logging.getLogger().handlers
        for handler in handlers:
            handler.addFilter(scrub)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(scrub)
