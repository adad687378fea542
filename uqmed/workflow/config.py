"""A bundle's two configs as one, with its settings checked and completed."""

import os
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from monai.bundle import ConfigParser

from uqmed import __version__
from uqmed.calibration import Guarantee, TriageRule
from uqmed.engines.fitting import TrainingSettings
from uqmed.errors import InputError, choose, first_cause, input_error_in
from uqmed.files import digest_of
from uqmed.inferers import METHODS, UncertaintyInferer
from uqmed.memory import is_out_of_memory
from uqmed.workflow.settings import (
    CALIBRATION_FIELDS,
    FIELDS,
    STAGES,
    MethodSettings,
    RunSettings,
    chosen_device,
    converted,
    is_plain,
)

_RUNNING = ("job", "_meta_", "save_execute_config", "imports", "finalize")
_FITTING = ("max_epochs", "fit_epochs", "learning_rate", "fit_learning_rate", "weight_decay")
_MODEL = ("model", "reader", "method", "structures", "lesions", *MethodSettings.model_fields)
# What each stage builds or reads. With all that these refer to, they decide its result.
_ITEMS = {
    "train": ("train", "validate", "seed"),
    "fit": ("fit", "validate", *_MODEL, *_FITTING, *TrainingSettings.model_fields),
    "calibrate": (*_MODEL, *CALIBRATION_FIELDS),
    "evaluate": ("evaluator", *_MODEL),
    "infer": ("evaluator", *_MODEL),
}
_NO_EFFECT = ("job", "stages", "device", "num_workers", "cache_gb", "memory_gb", "bundle_root", "overwrite")


class Fitting(NamedTuple):
    epochs: int
    learning_rate: float
    weight_decay: float


class Config:
    """Builds each item when it is first asked for, so that a stage sees what the one before it has settled.

    ``inference.yaml`` declares the model, and ``train.yaml`` how it is made. Each takes from the other what it lacks.
    """

    def __init__(self, parser: ConfigParser, configs: Path) -> None:
        self.parser = parser
        self.configs = configs
        training, inference = (_read(configs / f"{name}.yaml") for name in ("train", "inference"))
        if training.get("network_def", inference.get("network_def")) != inference.get("network_def"):
            raise InputError(f"train.yaml and inference.yaml in {configs} differ in network_def. Make them alike.")
        infers = "infer" in str(parser.get("stages"))
        self._declared = training | inference if infers else inference | training
        self.trains = "train" in training.get("stages", ())
        self._complete(dict(self.config))
        self.changed = {name: item for name, item in self.config.items() if item != self._declared.get(name)}
        self.triage.after(None)  # which refuses two rules at once
        if infers and set(self.settings.stages) != {"infer"}:
            raise InputError("The stage infer takes data without labels. Run it by itself.")
        if "train" in self.settings.stages and not self.trains:
            raise InputError("This bundle brings its predictions and trains no network. Start with the stage fit.")
        self.stages = [stage for stage in STAGES if stage in self.settings.stages]
        if self.settings.ckpt_dir and self.stages[0] == "train":  # that brings the network
            self.stages = self.stages[1:] or self.stages

    def _complete(self, given: dict[str, Any]) -> None:
        config = self._declared | given
        known = {*self._declared, *_references(config), *RunSettings.model_fields, *CALIBRATION_FIELDS, *_RUNNING}
        takes = {name for method in config.get("methods", ()) for name in _options(choose("method", method, METHODS))}
        known |= takes & MethodSettings.model_fields.keys()
        for name in sorted(given.keys() - known):
            close = get_close_matches(name, known, n=1)
            cure = f"Did you mean --{close[0]}?" if close else "The manual and the bundle's train.yaml list them."
            raise InputError(f"Unknown setting --{name}. {cure}")
        open_names = (known & FIELDS.keys()) - CALIBRATION_FIELDS.keys() - MethodSettings.model_fields.keys()
        self._declared = {
            name: FIELDS[name].default for name in open_names if not FIELDS[name].is_required()
        } | self._declared
        config = self._declared | {name: self._typed(name, value) for name, value in config.items()}
        if "inferers" in config:
            choose("method", config["method"], config["inferers"])
        if "methods" in config:
            choose("method", config["method"], dict.fromkeys(config["methods"]))
        self.parser.update(config | ({"bundle_root": str(self.configs.parent)} if config["bundle_root"] == "." else {}))
        self.set(device=chosen_device(str(self.get("device"))))

    def _typed(self, name: str, value: Any) -> Any:
        """An edited copy may give a setting of its own one of our names, so its default stands as it is."""
        default = self._declared.get(name)
        is_own = name not in RunSettings.model_fields and name not in CALIBRATION_FIELDS
        return (
            value if is_own and value == default and type(value) is type(default) else converted(name, value, default)
        )

    @property
    def config(self) -> dict[str, Any]:
        return self.parser.get()

    def get(self, item: str) -> Any:
        """MONAI wraps whatever an item raises, and would print some hundred lines."""
        try:
            return self.parser.get_parsed_content(item)
        except Exception as error:
            cause = first_cause(error)
            if os.environ.get("UQMED_DEBUG") or is_out_of_memory(cause):
                raise
            message = f"The config's {item} cannot be built. {type(cause).__name__}: {cause!s:.300}"
            raise input_error_in(error) or InputError(f"{message}\nUQMED_DEBUG=1 shows where.") from None

    def build_anew(self, item: str) -> Any:
        """Another instance of an item that has a ``_target_``."""
        self.get(item)
        return self.parser.ref_resolver.get_item(item).instantiate()  # type: ignore[union-attr]

    def set(self, **values: Any) -> None:
        """Change settings. Whatever was built from the config is built anew."""
        self.parser.update(values)
        self.settings = RunSettings.model_construct(**self._values(*RunSettings.model_fields))

    def _values(self, *names: str) -> dict[str, Any]:
        """Those that the config has. Only expressions go through MONAI, which would parse all items again."""
        found = {name: self.config[name] for name in names if name in self.config}
        return {
            name: value if is_plain(value) or name == "compare" else self.get(name) for name, value in found.items()
        }

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee(**self._values(*Guarantee.model_fields))

    @property
    def triage(self) -> TriageRule:
        return TriageRule(**self._values(*TriageRule.model_fields))

    def method(self, **options: Any) -> UncertaintyInferer:
        """The inferer that the setting ``method`` names, with those of the settings and ``options`` that it takes."""
        kind = METHODS[self.config["method"]]
        given, names = self._values(*MethodSettings.model_fields) | options, _options(kind)
        return kind(**{names[name]: value for name, value in given.items() if name in names and value is not None})

    @property
    def fitting(self) -> Fitting:
        """A method that trains a network from new weights takes the settings of train."""
        inferer, given = self.get("inferer"), self._values(*_FITTING)
        if inferer.from_scratch:
            return Fitting(given["max_epochs"], given["learning_rate"], given.get("weight_decay", 0))
        epochs = min(given["max_epochs"], given.get("fit_epochs", given["max_epochs"]))
        return Fitting(epochs, given.get("fit_learning_rate") or inferer.learning_rate, 0)

    @property
    def network_settings(self) -> dict[str, Any]:
        return self._values(*self.config["network_settings"])

    @property
    def _method_names(self) -> list[str]:
        return ["method", *MethodSettings.model_fields, *self.config.get("method_settings", ())]

    @property
    def method_settings(self) -> dict[str, Any]:
        return self._values(*self._method_names)

    def take_settings(self, stored: Mapping[str, Any]) -> None:
        """Weights work only with the settings that they were made with, so users need not repeat those."""
        names = [*self.config["network_settings"], *([] if "fit" in self.stages else self._method_names)]
        taken = {name: stored[name] for name in names if name in stored}
        for name, value in taken.items():
            # A model folder is data, and must not become code through the config.
            if not is_plain(value):
                raise InputError(f"The setting {name} in the model's uqmed.json is no plain value. Restore the folder.")
            if (own := self.config.get(name)) not in (value, self._declared.get(name)):
                raise InputError(f"The model was made with --{name} {value}, not {own}. Leave the setting out.")
        self.set(**{name: self._typed(name, value) for name, value in taken.items()})
        if self.config.get("pixdim") == "auto" and "train" not in self.stages:
            self.set(pixdim=None)
        if self.config.get("levels") == "auto" and (taken or "train" not in self.stages):
            self.set(levels=None)

    def require_calibrated_as_asked(self, own: Mapping[str, Any]) -> None:
        """Only ``calibrate`` changes what a model promises, so a job that only runs it must not seem to."""
        for name, given in self._values(*CALIBRATION_FIELDS).items() if self.stages[0] in STAGES[3:] else ():
            if given not in (None, self._declared.get(name), own.get(name)):
                raise InputError(
                    f"--{name} {given} takes effect only in the stage calibrate, and the model has {own.get(name)}. "
                    "Calibrate again with it, or leave it out."
                )

    def items_of(self, *stages: str) -> dict[str, Any]:
        """All that these stages go by, as it is written."""
        return needed_items(self.config, (name for stage in stages for name in _ITEMS[stage]))

    def recipe(self, *stages: str, more: object = None) -> str:
        """A digest that differs wherever the config could change these stages' results."""
        items = sorted((name, item) for name, item in self.items_of(*stages).items() if name not in _NO_EFFECT)
        wrapped = [path.read_bytes() for path in sorted(self.configs.parent.glob("original/configs/*.*"))]
        return digest_of(__version__, items, wrapped, more)[:12]


def needed_items(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The items with these names and all that they refer to, in the config's order. An import serves all items."""
    items: dict[str, Any] = {}
    waiting = {*names, *(name for name, item in config.items() if re.search(r"'\$(import|from) ", repr(item)))}
    while waiting := (waiting & config.keys()) - items.keys() - {"job"}:
        items |= {name: config[name] for name in waiting}
        waiting = _references(items)
    return {name: item for name, item in config.items() if name in items}


def _read(path: Path) -> dict[str, Any]:
    return ConfigParser.load_config_file(path) if path.is_file() else {}


def _references(config: Mapping[str, Any]) -> set[str]:
    return set(re.findall(r"[@%](\w+)", repr(config)))


def _options(method: type[UncertaintyInferer]) -> dict[str, str]:
    """Each setting that a method takes, and its argument. A bundle's own ``seed`` is that of training."""
    return {"sample_seed" if name == "seed" else name: name for name in signature(method).parameters}
