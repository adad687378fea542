"""A bundle's config, with its settings checked and completed."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from monai.bundle import ConfigWorkflow

from uqmed import __version__
from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.state import Thresholds
from uqmed.errors import InputError
from uqmed.workflow import settings
from uqmed.workflow.failures import stopped_with_a_message

logger = logging.getLogger(__name__)

# What train.yaml and inference.yaml both declare, and must declare alike.
_SHARED_ITEMS = ("network_def", "preprocessing", "window", "task", "methods", "reader")
_NO_EFFECT = ("job", "device", "num_workers", "cache_gb")


def short_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:12]


class Config:
    """Builds each item when it is first asked for, so that a stage sees what the one before it has settled."""

    def __init__(self, workflow: ConfigWorkflow) -> None:
        self.workflow = workflow
        self.configs = workflow.config_root_path.absolute()

    @property
    def config(self) -> dict[str, Any]:
        return self.workflow.parser.get()

    def get(self, item: str) -> Any:
        return self.workflow.parser.get_parsed_content(item)

    def build_anew(self, item: str) -> Any:
        """Another instance of an item that has a ``_target_``."""
        self.get(item)
        return self.workflow.parser.ref_resolver.get_item(item).instantiate()  # type: ignore[union-attr]

    def set(self, **values: Any) -> None:
        """Change settings. Whatever was built from the config is built anew."""
        self.workflow.parser.update(values)

    def values(self, listed_in: str) -> dict[str, Any]:
        return {name: self.get(name) for name in self.get(listed_in)}

    def check(self) -> None:
        """For ``initialize``: refuse a misspelt setting or a bad value before any work is done."""
        with stopped_with_a_message():
            training, inference = (
                settings.read_defaults(self.configs / f"{name}.yaml") for name in ("train", "inference")
            )
            self._trains = "train" in training.get("stages", ())
            infers = "evaluator" in self.config
            self._defaults, others = (inference, training) if infers else (training, inference)
            settings.check_names(self.config, self._defaults, others)
            # Lets an overlay such as evaluate.yaml run by itself.
            self.set(**{name: item for name, item in self._defaults.items() if name not in self.config})
            if self.workflow.run_id in (*settings.STAGES, "all"):
                if self.workflow.run_id != "all":
                    self.set(stages=[self.workflow.run_id])
                self.workflow.run_id = "run"
            self.set(**settings.checked_values(self.config, self._defaults))
            if wrong := [stage for stage in self.config["stages"] if (stage == "infer") != infers]:
                raise InputError(f"The stage {wrong[0]} is in configs/{'train' if infers else 'inference'}.yaml.")
            if "train" in self.config["stages"] and not self._trains:
                raise InputError("This bundle brings its predictions and trains no network. Start with the stage fit.")
            if self.config["bundle_root"] == ".":
                self.set(bundle_root=str(self.configs.parent))
            self.set(device=settings.chosen_device(str(self.get("device"))))
            if unlike := [
                name for name in _SHARED_ITEMS if name in others and others[name] != self._defaults.get(name)
            ]:
                logger.warning("train.yaml and inference.yaml differ in %s. Make them alike.", " and ".join(unlike))

    @cached_property
    def stages(self) -> list[str]:
        chosen = [stage for stage in settings.STAGES if stage in self.get("stages")]
        if self.get("ckpt_dir") and chosen[0] == "train" and len(chosen) > 1:
            logger.info("--ckpt_dir brings a network, so train is skipped.")
            return chosen[1:]
        return chosen

    @property
    def fingerprint(self) -> str:
        """Differs wherever the config could give a case another result."""
        elsewhere = (
            "dataset_dir",
            "output_dir",
            "ckpt_dir",
            "bundle_root",
            "tracking_uri",
            "experiment",
            "split",
            "note",
            "overwrite",
        )
        items = {name: item for name, item in self.config.items() if name not in elsewhere}
        wrapped = sorted(self.configs.parent.glob("original/configs/*.*"))
        return short_digest(__version__, items, [path.read_bytes() for path in wrapped])

    def recipe(self, *sections: str) -> str:
        """A digest of some sections and of all that they refer to, without what cannot change their result."""
        items: dict[str, Any] = {}
        waiting = {"seed", *sections}
        while waiting := (waiting & self.config.keys()) - items.keys() - set(_NO_EFFECT):
            items |= {name: self.config[name] for name in waiting}
            waiting = set(re.findall(r"[@%](\w+)", repr(items)))
        return short_digest(__version__, items)

    def take_settings(self, stored: Mapping[str, Any]) -> None:
        """Weights work only with the settings that they were made with, so users need not repeat those."""
        names = [*self.get("network_settings"), *([] if "fit" in self.stages else self.get("method_settings"))]
        taken = {name: stored[name] for name in names if name in stored}
        for name, value in taken.items():
            # A model folder is data, and must not become code through the config.
            if not settings.is_plain(value):
                raise InputError(f"The setting {name} in the model's uqmed.json is no plain value. Restore the folder.")
            if self.config[name] not in (value, self._defaults[name]):
                raise InputError(
                    f"The model was made with --{name} {value}, not {self.config[name]}. Leave the setting out."
                )
        self.set(**taken | settings.checked_values(taken, self._defaults))
        if self.config.get("pixdim") == "auto" and "train" not in self.stages:
            self.set(pixdim=None)

    def require_effect(self, thresholds: Thresholds | None) -> None:
        """Only ``calibrate`` changes what a model promises, so other stages must not seem to."""
        if {"calibrate", "train", "fit"} & set(self.stages):
            return
        own = thresholds.settings if thresholds else {}
        for name in (*Guarantee.model_fields, *TriageRule.model_fields):
            given = settings.checked_values({name: self.config.get(name)}, {name: None})[name]
            if given not in (None, self._defaults.get(name), own.get(name)):
                raise InputError(
                    f"--{name} {given} takes effect only in the stage calibrate, and the model has {own.get(name)}. "
                    "Calibrate again with it, or leave it out."
                )
