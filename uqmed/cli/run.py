"""``uqmed run``."""

import gc
import json
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from uqmed.bundle_folders import find_bundle
from uqmed.errors import InputError
from uqmed.tracking.fetching import is_model_uri

_FOLDERS = ("dataset_dir", "output_dir", "ckpt_dir", "prediction_dir")
_TEXTS = ("tracking_uri", "experiment", "note", "structures", "lesions", "dicom_title", "dicom_callers")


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
    if name in _FOLDERS and text and not (name == "ckpt_dir" and (text == "shipped" or is_model_uri(text))):
        # MONAI would evaluate a name that starts with $, @ or %.
        return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111  (pathlib raises on an unknown ~name)
    if text.startswith("%") or (name in _TEXTS[1:] and text.startswith(("$", "@"))):
        raise InputError(f"--{name} starts with {text[0]}, which MONAI would take for a reference. Reword it.")
    if name in _FOLDERS or name in _TEXTS:
        return text
    try:
        if re.fullmatch("[0-9]+", text):
            return int(text)  # to YAML, 010 is 8
        # Names stay as they were typed, though they be 007, 1.10 or no.
        value = yaml.load(text, yaml.BaseLoader if name == "class_names" else yaml.SafeLoader)
        json.dumps(value)  # which refuses what no config holds, such as a date or a list within itself
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        return text
    return value


@cache
def import_libraries() -> None:
    """They leave a million objects that live to the end. Searching those for garbage would add a quarter."""
    gc.disable()
    try:
        import_module("uqmed.workflow.opening")
        gc.freeze()
    finally:
        gc.enable()


def run(bundle: str, stage: str, overlays: Sequence[str] = (), /, **settings: Any) -> None:
    find_bundle(bundle)  # before the import, which takes seconds
    import_libraries()
    from uqmed.workflow.opening import open_workflow

    workflow = open_workflow(bundle, stage, overlays, **settings)
    workflow.run()
    workflow.finalize()
