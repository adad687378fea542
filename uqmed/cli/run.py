"""``uqmed run``."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from uqmed.bundle_folders import find_bundle
from uqmed.errors import InputError

if TYPE_CHECKING:
    from monai.bundle import ConfigWorkflow

_FOLDERS = ("dataset_dir", "output_dir", "ckpt_dir")
_TEXTS = ("tracking_uri", "experiment", "note")


def parse_settings(words: Sequence[str]) -> dict[str, Any]:
    """From ``--name value`` or ``--name=value``. A name with no value is true. Folders stay as they were typed."""
    texts: dict[str, str | None] = {}
    name = None
    for word in words:
        if option := re.fullmatch(r"--([^=]+)(?:=(.*))?", word, re.DOTALL):
            name = option[1].replace("-", "_")
            texts[name] = option[2]
        elif name is not None and texts[name] is None:
            texts[name] = word
        else:
            raise InputError(
                f"{word!r} belongs to no option. Write settings as --name value, and quote paths with spaces."
            )
    return {name: True if text is None else _value(name, text) for name, text in texts.items()}


def _value(name: str, text: str) -> Any:
    if name in _FOLDERS and text and (name, text) != ("ckpt_dir", "shipped"):
        # MONAI would evaluate a name that starts with $, @ or %.
        return str(Path(text).expanduser().absolute())
    if name in _FOLDERS or name in _TEXTS:
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def open_workflow(bundle: str, stage: str, overlays: Sequence[str] = (), **settings: Any) -> "ConfigWorkflow":
    """The bundle's workflow for a stage, with its settings checked."""
    configs = find_bundle(bundle) / "configs"
    files = [configs / ("inference.yaml" if stage == "infer" else "train.yaml")]
    for overlay in overlays:
        found = [path for path in (Path(overlay), configs / overlay, configs / f"{overlay}.yaml") if path.is_file()]
        if not found:
            raise InputError(f"The overlay {overlay!r} is no file, and is not in {configs}.")
        files.append(found[0])

    from monai.bundle import ConfigWorkflow  # only now, as it takes seconds

    kind = "infer" if stage == "infer" else "train"
    try:
        workflow = ConfigWorkflow([str(file) for file in files], run_id=stage, workflow_type=kind, **settings)
    except (KeyError, IndexError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The config cannot be read, or a setting names no item in it: {error}") from None
    workflow.initialize()
    return workflow


def run(bundle: str, stage: str, overlays: Sequence[str] = (), **settings: Any) -> None:
    workflow = open_workflow(bundle, stage, overlays, **settings)
    workflow.run()
    workflow.finalize()
