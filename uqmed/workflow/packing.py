"""A job's model with its bundle, cut down to what calibrating and predicting need, so that it can be handed on."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from monai.bundle import ConfigParser

from uqmed.errors import InputError
from uqmed.model.folder import CALIBRATION_FILE, MANIFEST_FILE, NETWORK_FILE, UNCERTAINTY_FILE, ModelFolder
from uqmed.workflow.config import Config, needed_items
from uqmed.workflow.settings import RunSettings

_RUNNING = ("initialize", "run", "finalize")
_READ_BY_NAME = ("network_settings", "method_settings", "methods", "needs_labels")
# All other settings of a run say where its files are or how its machine is used.
_OF_THE_IMAGES = ("contrast", "label_contrast", "max_voxels", "max_pixels")
_OF_THE_MODEL = (NETWORK_FILE, UNCERTAINTY_FILE, CALIBRATION_FILE, MANIFEST_FILE)
_ABSOLUTE_PATH = r"""(?<!\+ )['"]((?:/|[A-Za-z]:[/\\])[^'"]+)"""  # in quotes, and not added to another
_ALWAYS = ("LICENSE*", "docs/data_license.txt", "configs/metadata.json", "configs/logging.conf")


@runtime_checkable
class Wrapping(Protocol):
    """A model's window that runs the parts of another bundle."""

    def config_in_use(self) -> tuple[Path, dict[str, Any]]:
        """The path of that bundle's config, and those of its items that are run."""


def portable_config(config: Config) -> dict[str, Any]:
    """With its overlays and options, but nothing of training, of places or of the user's notes."""
    items = config.config
    stored = (*items.get("network_settings", ()), *items.get("method_settings", ()))
    wanted = needed_items(items, [*config.items_of("infer"), *_RUNNING, *_READ_BY_NAME, *_OF_THE_IMAGES, *stored])
    left_out = RunSettings.model_fields.keys() - _OF_THE_IMAGES | {"job"}
    return {name: item for name, item in wanted.items() if name not in left_out}


def objects_in(config: Mapping[str, Any]) -> list[str]:
    """The items that no file can hold, as a program has passed its own objects for them."""
    found: list[str] = []
    for name, item in config.items():
        json.dumps(item, default=lambda _, name=name: found.append(name))  # type: ignore[misc]
    return sorted(set(found))


def paths_in(config: Mapping[str, Any], window: object) -> list[str]:
    """The items that name a place on this machine."""
    items = [*config.items(), *(window.config_in_use()[1].items() if isinstance(window, Wrapping) else ())]
    return [name for name, item in items if any(map(os.path.exists, re.findall(_ABSOLUTE_PATH, repr(item))))]


def pack(folder: Path, model: ModelFolder, config: Mapping[str, Any], root: Path, window: object) -> None:
    """Make ``folder`` a bundle that ships ``model``. ``root`` is the bundle that ``config`` came from."""
    _copy(root, folder, [*_named_files(root, config), *(path for name in _ALWAYS for path in root.glob(name))])
    running = {"dataset_dir": None} | {name: config[name] for name in _RUNNING if name in config}
    _export({"stages": ["infer"], **running, **config}, folder / "configs" / "inference.yaml")
    _export({"stages": ["calibrate", "evaluate"], **running}, folder / "configs" / "train.yaml")
    if isinstance(window, Wrapping):
        path, items = window.config_in_use()
        theirs = path.parent.parent
        _copy(root, folder, [*_named_files(theirs, items), *theirs.glob("LICENSE*"), *theirs.glob("models/**/*")])
        _export(items, folder / path.relative_to(root))
    model.write(folder / "models")
    (folder / "models" / ".lock").unlink(missing_ok=True)


def without_people(model: ModelFolder) -> ModelFolder:
    """Whoever knows a patient's id could tell from the marks that the model has probably seen that patient."""
    return replace(model, manifest=model.manifest.model_copy(update={"fitted_people": []}))


def require_same_model(config: Mapping[str, Any], packed: Path, stored: Iterable[str], uri: str) -> None:
    """Another preprocessing or network would run without a word, and its thresholds would promise nothing."""
    theirs = needed_items(
        ConfigParser.load_config_file(packed / "configs" / "inference.yaml"), ["model", "preprocessing"]
    )
    for name in sorted(theirs.keys() - set(stored)):
        if json.dumps(theirs[name], sort_keys=True) != json.dumps(config.get(name), sort_keys=True, default=repr):
            raise InputError(
                f"{uri} was calibrated with another {name} than this bundle's. It holds its own bundle: get it with "
                f"`mlflow artifacts download -u {uri} -d FOLDER`, and give the folder that it prints as the bundle."
            )


def _named_files(root: Path, config: Mapping[str, Any]) -> Iterator[Path]:
    """The Python packages in use, and the files that are named. Data and results may lie in a bundle's folder too."""
    text, entries = repr(config), {path.name.removesuffix(".py"): path for path in root.iterdir()}
    modules = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] in entries}
    files = {name: Path(getattr(module, "__file__", None) or "") for name, module in modules.items()}
    imported = {name: file for name, file in files.items() if file.is_relative_to(root) and file.is_file()}
    with_code = " ".join([text, *(file.read_text(errors="replace") for file in imported.values())])
    packages = {name.partition(".")[0] for name in imported} | set(re.findall(r"(\w+)\.\w", text))
    for name, entry in entries.items():
        inside = (path for part in ([entry], entry.rglob("*")) for path in part if path.name not in _OF_THE_MODEL)
        if name in packages:
            yield from (path for path in inside if path.suffix == ".py" or _is_named(path, with_code))
        elif name in ("configs", "models") or f"{name}/" in text or entry.is_file():
            yield from (path for path in inside if _is_named(path, text))


def _is_named(path: Path, text: str) -> bool:
    return bool(path.suffix and path.name in text and re.search(rf"(?<![\w.-]){re.escape(path.name)}(?![\w.-])", text))


def _copy(root: Path, folder: Path, paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        (target := folder / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def _export(config: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    ConfigParser.export_config_file(config, path, fmt=path.suffix[1:], sort_keys=False)
