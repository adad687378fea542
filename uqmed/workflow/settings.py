"""Checking a bundle's settings, which MONAI passes on as they were typed."""

import logging
import os
import re
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import torch
from monai.bundle import ConfigParser
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from uqmed.calibration.guarantees import Form
from uqmed.errors import InputError

logger = logging.getLogger(__name__)

Stage = Literal["train", "fit", "calibrate", "evaluate", "infer"]
STAGES = get_args(Stage)

Seed = Annotated[int, Field(ge=0, lt=2**32)]  # as NumPy takes them
_Share = Annotated[float, Field(gt=0, lt=1)]
_TEXTS = ("dataset_dir", "output_dir", "ckpt_dir", "tracking_uri", "experiment", "note")
# Any other setting has the type of its default.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("max_epochs", "fit_epochs", "batch_size", "val_interval", "patch_size"), PositiveInt),
    **dict.fromkeys(("max_voxels", "max_pixels", "max_table_bytes"), PositiveInt),
    **dict.fromkeys(("steps_per_epoch", "width", "samples"), PositiveInt),
    **dict.fromkeys(("stem_kernel", "stem_stride", "max_training_cases"), PositiveInt),
    **dict.fromkeys(("patience", "fit_views"), PositiveInt | None),
    **dict.fromkeys(("amp", "per_site"), bool | None),
    "flips_and_turns": Annotated[float, Field(ge=0, le=1)],
    "degradation": Literal["super_resolution", "motion_blur", "inpainting", "pairs"] | None,
    "learning_rate": PositiveFloat,
    "fit_learning_rate": PositiveFloat | None,
    **dict.fromkeys(("alpha", "delta", "share", "escape_rate", "failure_rate"), _Share | None),
    "seed": Seed,
    "num_workers": NonNegativeInt,
    "compare": dict[str, Any],
    "stages": Annotated[list[Stage], Field(min_length=1)],
    "split": Literal["all", "train", "val", "calibration", "test"] | None,
    "fit_split": Literal["train", "val"],
    "form": Form | None,
    "task": Literal["auto", "regression", "segmentation"],
    "predictions": Literal["auto", "image", "labels", "probabilities"],
    "in_channels": PositiveInt | Literal["auto"],
    "spatial_dims": Annotated[int, Field(ge=2, le=3)] | Literal["auto"],
    "classes": Annotated[int, Field(ge=2, le=256)] | Literal["auto"],
    "class_names": list[Annotated[str, Field(coerce_numbers_to_str=True)]] | Literal["auto"],
    **dict.fromkeys(("multi_label", "eight_bit"), bool | Literal["auto"]),
    "image_side": Annotated[int, Field(ge=17)] | Literal["auto"],  # below it, batch norm would see a single pixel
    "pixdim": Literal["auto"] | Annotated[list[PositiveFloat], Field(min_length=2, max_length=3)] | None,
    "roi_size": PositiveInt | None,
    "failure_threshold": float | None,
    "final_identity_weight": float | None,
    "sigma": PositiveFloat | None,
    "layers": str | list[str],
}
_LONGEST_NAME = 255  # bytes
_MONAI_KEYS = ("_meta_", "save_execute_config")


def read_defaults(path: Path) -> dict[str, Any]:
    return ConfigParser.load_config_file(path) if path.is_file() else {}


def check_names(config: dict[str, Any], own: dict[str, Any], others: dict[str, Any]) -> None:
    """Refuse a key that neither the bundle has nor anything refers to. ``others`` are those of its other stages."""
    used = set(re.findall(r"[@%](\w+)", repr(config)))
    for name in sorted(config.keys() - own.keys() - used - set(_MONAI_KEYS)):
        if name in others:
            logger.warning("--%s has no effect on this stage.", name)
            continue
        close = get_close_matches(name, [*own, *others], n=1)
        cure = f"Did you mean --{close[0]}?" if close else "The settings stand at the top of the bundle's config."
        raise InputError(f"Unknown setting --{name}. {cure}")


def checked_values(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The settings in their right types: ``false`` is no text, and ``1e-3`` is a number."""
    values = {}
    for name in config.keys() & defaults.keys():
        value, default = config[name], defaults[name]
        if is_expression(value) or (isinstance(value, dict) and (isinstance(default, dict) or "_target_" in value)):
            continue
        if name.endswith(("_dir", "_root")) and any(
            len(os.fsencode(p)) > _LONGEST_NAME for p in Path(str(value)).parts
        ):
            raise InputError(f"--{name} holds a name that is too long for a file. Check the path.")
        if name in _TEXTS:
            values[name] = _text(name, value)
        elif name in _TYPES or (isinstance(default, bool | int | float | str) and not is_expression(default)):
            values[name] = _converted(name, value, _TYPES.get(name, type(default)))
    if "method" in values and "methods" in config and values["method"] not in config["methods"]:
        raise InputError(f"Unknown method {values['method']!r}. Choose from: {', '.join(config['methods'])}.")
    return values


def is_expression(value: Any) -> bool:
    """Whether MONAI would evaluate it or look it up."""
    return isinstance(value, str) and value.startswith(("$", "@", "%"))


def is_plain(value: Any) -> bool:
    """Whether MONAI would take it as it is, and build or run nothing."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not (isinstance(value, dict) or is_expression(value))


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise InputError(f"--{name} needs a value.")
        adapter = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(None if value in ("null", "none", "None") else value)
    except ValidationError as error:
        demand = error.errors()[0]["msg"].removeprefix("Input ")
        raise InputError(f"--{name} {demand}, got {value!r:.80}.") from None


def _text(name: str, value: Any) -> str | None:
    if value is None or isinstance(value, str | Path):
        return None if value is None else str(value)
    if not isinstance(value, bool) and any(
        re.fullmatch(rf"(--\w+=)?{re.escape(str(value))}", word) for word in sys.argv
    ):
        return str(value)
    raise InputError(f"--{name} was read as {value!r}, which is no text. For a folder, write ./ before its name.")


def chosen_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", name):
        raise InputError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:0, cuda:1, …")
    if name != "cpu" and (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {name} was asked for, but PyTorch finds {torch.cuda.device_count()} GPUs. "
            "Use --device cpu, or install a build of PyTorch for CUDA."
        )
    return name
