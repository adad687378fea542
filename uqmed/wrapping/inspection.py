"""Working out what a bundle does."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml
from monai import transforms
from monai.bundle import ConfigParser
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn

from uqmed.errors import InputError, choose
from uqmed.networks.outputs import one_output
from uqmed.tasks import TASKS
from uqmed.wrapping.original import Original

_Regions = Annotated[
    list[Annotated[list[Annotated[int, Field(ge=1, le=255)]], Field(min_length=1)]], Field(min_length=1)
]
_MAP_WORDS = {
    "segmentation": ("segmentation", "labels", "mask"),
    "regression": ("magnitude", "hounsfield", "regression", "synthe", "translat", "denois", "reconstruct"),
}
_CLASS_WORDS = {"classification": ("class", "labels", "probabilit", "logits")}


@dataclass(frozen=True)
class Shapes:
    example: Tensor
    output: Tensor
    is_own_output: bool  # nothing had to be picked from it or undone

    @property
    def spatial_dims(self) -> int:
        return self.example.ndim - 2

    @property
    def channels(self) -> int:
        return self.output.shape[1] if self.output.ndim > 1 else 1

    @property
    def gives_maps(self) -> bool:
        return self.output.shape[2:].numel() > 1


def components(config: Any, item: str = "") -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The id, class name and arguments of everything that a config builds."""
    if isinstance(config, Mapping) and "_target_" in config:
        yield item, str(config["_target_"]).rpartition(".")[2], config
    children = config.items() if isinstance(config, Mapping) else enumerate(config) if isinstance(config, list) else ()
    for key, child in children:
        yield from components(child, f"{item}::{key}" if item else str(key))


def find_checkpoint(parser: ConfigParser, folder: Path) -> tuple[Path | None, list[str]]:
    """The file that the config loads, else the usual one, and the keys that the weights may stand under."""
    parser["bundle_root"] = str(folder)
    for item, name, arguments in components(parser.get()):
        if name == "CheckpointLoader":
            path = Path(parser.get_parsed_content(f"{item}::load_path"))
            # The path may be one of the machine that the bundle was made on.
            for candidate in (folder / path, folder / "models" / path.name):
                if candidate.is_file():
                    return candidate, list(arguments.get("load_dict", ()))
    files = sorted(path for pattern in ("*.pt", "*.pth") for path in (folder / "models").glob(pattern))
    usual = folder / "models" / "model.pt"
    return usual if usual in files else files[0] if len(files) == 1 else None, []


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "configs" / "metadata.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def probe(network: nn.Module, metadata: Mapping[str, Any], roi_size: Any) -> Shapes:
    """Run the network on noise of the sizes that its weights, its metadata and its inferer suggest."""
    stated: Mapping[str, Any] = next(iter(metadata.get("network_data_format", {}).get("inputs", {}).values()), {})
    kernels = [weight for weight in network.state_dict().values() if weight.ndim in (4, 5)]
    dims = kernels[0].ndim - 2 if kernels else len(stated.get("spatial_shape", ()))
    channels = [stated.get("num_channels"), *(kernel.shape[1] for kernel in kernels[:1])]
    sizes = [[32] * dims, [64] * dims, roi_size, stated.get("spatial_shape"), [96] * dims]
    problem = "Its first layer is no 2D or 3D convolution, and the metadata states no input."
    for size in (size for size in sizes if isinstance(size, list | tuple) and dims):
        for count in (count for count in channels if count and all(isinstance(n, int) and n > 0 for n in size)):
            example = torch.rand(1, count, *size)
            try:
                single = one_output(network.eval(), example, None, logits=True)
                with torch.no_grad():
                    return Shapes(example, single(example), single is network)
            except InputError as error:
                problem = str(error)
    raise InputError(f"The network's input could not be worked out. {problem} State it in configs/metadata.json.")


def find_task(original: Original, metadata: Mapping[str, Any], shapes: Shapes, given: str | None) -> tuple[str, str]:
    """The task, and what shows it."""
    output = f"The network gives {tuple(shapes.output.shape[1:])} for an image"
    if shapes.gives_maps and shapes.output.ndim != shapes.example.ndim:
        raise InputError(f"{output}, as a detector does. uqmed wraps networks that segment, classify or make images.")
    if given:
        if choose("task", given, TASKS).gives_maps != shapes.gives_maps:
            raise InputError(f"{output}, which does not suit {given}. Choose another --task.")
        return given, "--task"
    categorical = "segmentation" if shapes.gives_maps else "classification"
    if is_discretised(original):
        return categorical, "its postprocessing makes labels"
    if any(isinstance(step, transforms.Activationsd) for step in original.after):
        return categorical, "its postprocessing makes probabilities"
    tasks = _MAP_WORDS if shapes.gives_maps else _CLASS_WORDS
    outputs = metadata.get("network_data_format", {}).get("outputs", {})
    for text in (" ".join(str(output.get("format")) for output in outputs.values()), str(metadata.get("task"))):
        for task, words in tasks.items():
            if any(word in text.lower() for word in words):
                return task, "its metadata says so"
    raise InputError(f"The bundle's task could not be worked out. Pass --task {' or --task '.join(tasks)}.")


def is_discretised(original: Original) -> bool:
    return any(isinstance(step, transforms.AsDiscreted) for step in original.after)


def find_activation(original: Original, shapes: Shapes) -> str:
    argmax = [any(step.argmax) for step in original.after if isinstance(step, transforms.AsDiscreted)]
    for step in original.after:
        if isinstance(step, transforms.Activationsd) and not any(argmax) and (any(step.sigmoid) or any(step.softmax)):
            return "sigmoid" if any(step.sigmoid) else "softmax"
    return "sigmoid" if shapes.channels == 1 or (argmax and not any(argmax)) else "softmax"


def find_class_names(metadata: Mapping[str, Any], classes: int) -> tuple[list[str], str]:
    """The names, and where they come from."""
    for output in metadata.get("network_data_format", {}).get("outputs", {}).values():
        stated = output.get("channel_def", {})
        names = [re.sub("[|;]", ",", str(stated.get(str(index), ""))).strip() for index in range(classes)]
        if all(names) and len(set(names)) == classes:
            return names, "its metadata"
    return [str(index) for index in range(classes)], "the order of the outputs; --class_names changes that in a run"


def find_regions(folder: Path, structures: int, given: str | None) -> tuple[list[list[int]], str]:
    """The label values of each structure, and where they come from."""
    if given is not None:
        try:
            regions = TypeAdapter(_Regions).validate_json(given)
        except ValidationError:
            raise InputError(f"--regions takes lists of label values, such as [[1,4],[4]], got {given!r}.") from None
        if len(regions) != structures:
            raise InputError(f"--regions has {len(regions)} lists, and the network has {structures} structures.")
        return regions, "--regions"
    if structures == 3 and any("BratsClasses" in name for _, name, _ in _training_components(folder)):
        channels = transforms.ConvertToMultiChannelBasedOnBratsClasses()(torch.arange(5).view(-1, 1, 1))
        return [channel.flatten().nonzero()[:, 0].tolist() for channel in channels], "its BraTS transform"
    return [[value] for value in range(1, structures + 1)], "the order of the channels; --regions changes that"


def find_label_scaling(folder: Path) -> list[dict[str, Any]]:
    """The plain intensity transforms that training applies to label images, as array transforms."""
    found = []
    for _, name, arguments in _training_components(folder):
        keys, rest = arguments.get("keys"), {key: value for key, value in arguments.items() if key != "keys"}
        is_plain = not any(mark in json.dumps(rest) for mark in ('"@', '"$', '"%'))
        step = rest | {"_target_": name.removesuffix("d")}
        if name.startswith(("ScaleIntensity", "NormalizeIntensity")) and "label" in (keys or "") and is_plain:
            found += [] if step in found else [step]
    return found


def _training_components(folder: Path) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    for path in sorted((folder / "configs").glob("train.*")):
        with suppress(ValueError, yaml.YAMLError):
            yield from components(ConfigParser.load_config_file(path))
