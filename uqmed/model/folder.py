"""A model folder."""

import hashlib
import io
import logging
import math
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from inspect import signature
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock
from pydantic import ConfigDict, JsonValue, PositiveInt, TypeAdapter, model_validator
from torch import Tensor, nn

from uqmed import __version__
from uqmed.calibration.state import Calibration
from uqmed.errors import InputError
from uqmed.files import file_digest, whole_file
from uqmed.inferers import METHODS
from uqmed.io.scan import Limits
from uqmed.stored import Record, StoredFile
from uqmed.structures import Structures
from uqmed.tasks import TASKS

logger = logging.getLogger(__name__)

NETWORK_FILE, UNCERTAINTY_FILE = "model.pt", "uncertainty.pt"
CALIBRATION_FILE, MANIFEST_FILE = "calibration.json", "uqmed.json"
_STATE_KEYS = ("model", "state_dict", "network", "net", "model_state_dict", "network_weights")

State = Mapping[str, Tensor]


class Part(Record):
    """A task or a method, as it is built again."""

    name: str
    options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)

    def checked(self, kinds: Mapping[str, type], path: Path) -> Self:
        """With options that its class takes, in the types that it declares."""
        if self.name not in kinds:
            return self
        takes, options = signature(kinds[self.name], eval_str=True).parameters, dict(self.options)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
            return self
        for name, value in self.options.items():
            try:
                kind = TypeAdapter(takes[name].annotation, config=ConfigDict(arbitrary_types_allowed=True))
                options[name] = kind.validate_python(value)
                if isinstance(options[name], int):
                    torch.tensor(options[name])  # which refuses one that it cannot compute with
            except (KeyError, ValueError, RuntimeError):
                raise InputError(
                    f"{path} gives {self.name} the option {name!r} as {value!r:.40}, which it does not take. "
                    "Restore the file from a copy."
                ) from None
        return self.model_copy(update={"options": options})


class Manifest(StoredFile):
    newest_version = 2
    format_version: int = 2
    uqmed_version: str = __version__
    task: Part | None = None
    method: Part | None = None
    structures: Structures | None = None  # of a segmentation; those of format 1 are numbered
    output: str | int | None = None  # which of the network's outputs is meant
    bundle: str = ""  # the name of the one that made the model
    wrapped: str = ""  # a digest of the wrapped bundle's weights and steps, as they were at calibration
    roi_size: int | list[int] | None = None  # of the sliding windows that ``attach`` was given
    has_own_window: bool = False  # ``attach`` was given an inferer, which is code and cannot be stored
    input_shape: list[PositiveInt] = []  # noqa: RUF012 (of one input that the network takes)
    network: str = ""  # a digest of the weights that the method was fitted to
    settings: dict[str, JsonValue] = {}  # noqa: RUF012 (those of a bundle that the weights depend on)
    # Hashes of images, which tell whether a set of patients is new to the model.
    fitted_on: list[str] = []  # noqa: RUF012
    calibrated_on: list[str] = []  # noqa: RUF012
    fitted_people: list[str] = []  # noqa: RUF012 (``person_mark`` of each, which knows a second visit too)

    def with_fitted(self, hashes: Iterable[str], people: Iterable[str | None]) -> Self:
        marks = {*self.fitted_people, *map(person_mark, filter(None, people))}
        return self.model_copy(update={"fitted_on": sorted({*self.fitted_on, *hashes}), "fitted_people": sorted(marks)})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method is not None and not (self.input_shape and math.prod(self.input_shape) <= Limits.max_voxels):
            raise ValueError("input_shape is not that of an image")
        if self.roi_size is not None and self.input_shape and not self.has_own_window:
            dims = len(self.input_shape) - 1
            sides = self.roi_size if isinstance(self.roi_size, list) else [self.roi_size] * dims
            if len(sides) != dims or math.prod(max(side, 1) for side in sides) > Limits.max_voxels:
                raise ValueError("roi_size is not that of a window on the input")
        return self


def person_mark(person: str) -> str:
    """Twenty bits tell a cohort's patients apart, and are too few to work a hospital's patient numbers back out."""
    return hashlib.sha256(ascii(person).encode()).hexdigest()[:5]


@dataclass(frozen=True)
class ModelFolder:
    """What a folder holds. One that a user made may hold no more than ``model.pt``."""

    network: State
    manifest: Manifest
    uncertainty: State | None = None
    calibration: Calibration | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        if not (folder / NETWORK_FILE).is_file():
            raise InputError(
                f"{folder} holds no {NETWORK_FILE}. Give a folder with trained weights, or run train first."
            )
        network = read_weights(folder / NETWORK_FILE)
        if manifest.method is None:
            return cls(network, manifest)
        if manifest.network != digest(network):
            raise InputError(
                f"{folder / NETWORK_FILE} is not the network that {UNCERTAINTY_FILE} was fitted to. "
                f"Restore it, or put it in a folder of its own and run fit."
            )
        uncertainty = read_weights(folder / UNCERTAINTY_FILE)
        path = folder / CALIBRATION_FILE
        calibration = Calibration.read(path) if path.exists() else None
        if calibration and calibration.weights != digest(network, uncertainty):
            raise InputError(
                f"{path} belongs to other weights than those beside it. Delete it and run calibrate again."
            )
        return cls(network, manifest, uncertainty, calibration)

    @property
    def digest(self) -> str:
        return digest(self.network, self.uncertainty or {})

    def write(self, folder: Path) -> None:
        """No file is replaced before all are written, so a full disk or a kill leaves the earlier model whole."""
        manifest = self.manifest.model_copy(update={"network": digest(self.network), "uqmed_version": __version__})
        contents = {MANIFEST_FILE: manifest.model_dump_json().encode(), NETWORK_FILE: _serialised(self.network)}
        if self.uncertainty is not None:
            contents[UNCERTAINTY_FILE] = _serialised(self.uncertainty)
        if self.calibration is not None:
            calibration = self.calibration.model_copy(update={"weights": self.digest})
            contents[CALIBRATION_FILE] = calibration.model_dump_json().encode()
        _keep_earlier(folder, contents.get(CALIBRATION_FILE))
        with ExitStack() as files:
            for name, content in contents.items():
                files.enter_context(whole_file(folder / name)).write_bytes(content)
            with FileLock(folder / ".lock"):
                files.close()
                for name in {UNCERTAINTY_FILE, CALIBRATION_FILE} - contents.keys():
                    (folder / name).unlink(missing_ok=True)


def keep_foreign_weights(folder: Path) -> None:
    """A user's own checkpoint has the same name as ours, and may hold an optimiser's state too."""
    if not (path := folder / NETWORK_FILE).is_file():
        return
    with suppress(InputError):
        if read_manifest(folder).network == digest(read_weights(path)):
            return
    with whole_file(kept := _earlier_folder(path) / NETWORK_FILE) as partial:
        shutil.copy2(path, partial)
    logger.warning("uqmed did not write %s, so it is kept as %s.", path, kept)


def _earlier_folder(path: Path) -> Path:
    return path.parent / "earlier" / f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d}-{file_digest(path)[:8]}"


def _keep_earlier(folder: Path, successor: bytes | None) -> None:
    """A calibration took labelled patients that may be gone, so it is kept, with its weights, as a model folder."""
    if not (path := folder / CALIBRATION_FILE).exists() or path.read_bytes() == successor:
        return
    kept = _earlier_folder(path)
    for name in (NETWORK_FILE, UNCERTAINTY_FILE, MANIFEST_FILE, CALIBRATION_FILE):
        if (folder / name).exists():
            with whole_file(kept / name) as partial:
                shutil.copy2(folder / name, partial)
    logger.info("The earlier calibration is kept in %s.", kept)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    manifest = Manifest.read(path) if path.exists() else Manifest()
    if manifest.bundle or not (manifest.task and manifest.method):  # a bundle builds its parts from its config
        return manifest
    parts = {"task": manifest.task.checked(TASKS, path), "method": manifest.method.checked(METHODS, path)}
    return manifest.model_copy(update=parts)


def read_weights(path: Path, *keys: str) -> State:
    """A state dict, also from under a key such as ``model`` or ``state_dict``. Nothing is unpickled."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Restore it from a copy.") from None
    except Exception:  # torch raises half a dozen kinds for a damaged file
        raise InputError(
            f"{path} is damaged, or holds objects that would have to be unpickled. "
            "Save the weights alone, with torch.save(network.state_dict(), path)."
        ) from None
    inner = [content.get(key) for key in (*keys, *_STATE_KEYS)] if isinstance(content, Mapping) else []
    for state in (content, *inner):
        if isinstance(state, Mapping) and all(isinstance(value, Tensor) for value in state.values()):
            return state
    raise InputError(f"{path} holds no state dict. Save the weights with torch.save(network.state_dict(), path).")


def load_weights(network: nn.Module, state: State, source: Path) -> None:
    expected = network.state_dict()
    if not expected.keys() & state.keys():
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}  # saved from DataParallel
    problems = [f"the file lacks {name}" for name in expected if name not in state]
    problems += [f"the network has no {name}" for name in state if name not in expected]
    problems += [
        f"{name} has the shape {tuple(state[name].shape)} in the file and {tuple(tensor.shape)} in the network"
        for name, tensor in expected.items()
        if name in state and state[name].shape != tensor.shape
    ]
    if problems:
        raise InputError(
            f"The weights in {source} do not fit the network: {problems[0]} ({len(problems)} differences in all). "
            "Use the network, and the config, that they were trained with."
        )
    network.load_state_dict(state)


def digest(*states: State) -> str:
    """The same for equal tensors, on any device and in any version of torch."""
    summary = hashlib.sha256()
    for state in states:
        for name in sorted(state):
            summary.update(name.encode())
            summary.update(state[name].detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return summary.hexdigest()[:32]


def _serialised(state: State) -> bytes:
    on_cpu: dict[int, Tensor] = {}  # keeps a tensor that has two names stored once
    buffer = io.BytesIO()
    torch.save(
        {
            name: on_cpu.setdefault(hash((t.data_ptr(), t.shape, t.stride())), t.detach().cpu())
            for name, t in state.items()
        },
        buffer,
    )
    return buffer.getvalue()
