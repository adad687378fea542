"""Working out what a bundle does."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml
from monai import transforms
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn

from uqmed.errors import InputError, choose
from uqmed.networks.outputs import one_output
from uqmed.structures.names import HIGHEST_VALUE, name_key
from uqmed.tasks import TASKS
from uqmed.wrapping.original import Original
from uqmed.wrapping.postprocessing import makes_labels

_Regions = Annotated[
    list[Annotated[list[Annotated[int, Field(ge=1, le=HIGHEST_VALUE)]], Field(min_length=1)]], Field(min_length=1)
]
_MAP_WORDS = {
    "segmentation": ("segmentation", "labels", "mask"),
    "regression": ("magnitude", "hounsfield", "regression", "synthe", "translat", "denois", "reconstruct"),
}
_INTENSITY_STEPS = tuple(
    f"{verb}Intensity" for verb in ("Scale", "Normalize", "Shift", "StdShift", "Threshold", "Clip")
)
_DICTIONARY_OPTIONS = ("keys", "allow_missing_keys", "_disabled_")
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


def check_evaluator(parser: ConfigParser) -> None:
    """uqmed runs the network in an engine of its own, which would silently lose what another one does to it."""
    evaluator = parser.get("evaluator")
    if not isinstance(evaluator, Mapping):
        return
    built = {item: name for item, name, _ in components(parser.get())}
    own = [built["evaluator"]] if built.get("evaluator", "SupervisedEvaluator") != "SupervisedEvaluator" else []
    own += ["a PostProcessing handler"] if "PostProcessing" in built.values() else []
    for option in ("prepare_batch", "iteration_update"):
        if evaluator.get(option) and built.get(f"evaluator::{option}") != "PrepareBatchDefault":
            own.append(f"its own {option}")
    if own:
        raise InputError(
            f"The bundle runs with {own[0]}, whose work uqmed cannot repeat. Give it a plain SupervisedEvaluator, "
            "and move that work into the preprocessing, the inferer or the postprocessing."
        )


def check_class_threshold(original: Original) -> None:
    """A classifier's postprocessing is not run, so it has to draw the line where uqmed does."""
    line = 0.0
    for step in original.after:
        if isinstance(step, transforms.Activationsd) and (any(step.sigmoid) or any(step.softmax)):
            line = 0.5
        if isinstance(step, transforms.AsDiscreted) and (other := set(step.threshold) - {None, line}):
            raise InputError(
                f"The classifier's postprocessing has the threshold {other.pop()}, while uqmed answers with a "
                f"probability above one half. Set it to {line:g} if those answers will do."
            )


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "configs" / "metadata.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def probe(network: nn.Module, metadata: Mapping[str, Any], roi_size: Any) -> Shapes:
    """Run the network on noise of the sizes that its weights, its metadata and its inferer suggest."""
    stated: Mapping[str, Any] = next(iter(metadata.get("network_data_format", {}).get("inputs", {}).values()), {})
    kernels = [weight for weight in network.state_dict().values() if weight.ndim in (4, 5)]
    dims = kernels[0].ndim - 2 if kernels else len(stated.get("spatial_shape", ()))
    taken = [kernel.shape[1] for kernel in kernels]
    # DiNTS declares its first layer after others.
    channels = dict.fromkeys([stated.get("num_channels"), *taken[:1], min(taken, default=None)])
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
        if (choose("task", given, TASKS).labels == "class") == shapes.gives_maps:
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
    return any(makes_labels(step) for step in original.after)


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


def find_structure_names(metadata: Mapping[str, Any], channels: int, structures: int) -> list[str] | None:
    """From ``channel_def``, which may leave the background out. Placeholders are no names."""
    for output in metadata.get("network_data_format", {}).get("outputs", {}).values():
        stated = [
            str(name).strip()
            for key, name in sorted(output.get("channel_def", {}).items(), key=lambda pair: pair[0].zfill(9))
        ]
        names = stated[len(stated) - structures :] if len(stated) in (channels, structures) else []
        keys = {
            name_key(name)
            for name in names
            if not re.fullmatch(r"(?i)((channel|class|label)[ _]?)?\d*|background", name)
        }
        if len(keys) == structures:
            return names
    return None


def find_regions(
    folder: Path, structures: int, given: str | None, written: list[int] | None, overlapping: bool
) -> tuple[list[list[int]], str]:
    """The label values of each structure, and where they come from.

    ``written`` holds the value that the postprocessing gives each structure alone, or 0 where it drops one.
    """
    regions, origin = _stated_regions(folder, structures, given, written, overlapping)
    if written and any(value and value not in region for value, region in zip(written, regions, strict=True)):
        hint = " If the first channel is the background, pass --activation softmax." * (overlapping and not written[0])
        raise InputError(
            f"The postprocessing writes the structures as {written!s:.80}, which does not fit the label values "
            f"{regions!s:.80}. Give those of each structure with --regions.{hint}"
        )
    return regions, origin


def _stated_regions(
    folder: Path, structures: int, given: str | None, written: list[int] | None, overlapping: bool
) -> tuple[list[list[int]], str]:
    if given is not None:
        try:
            regions = TypeAdapter(_Regions).validate_json(given)
        except ValidationError:
            raise InputError(f"--regions takes lists of label values, such as [[1,4],[4]], got {given!r}.") from None
        if len(regions) != structures:
            raise InputError(f"--regions has {len(regions)} lists, and the network has {structures} structures.")
        return regions, "--regions"
    names = [name for parser in _training_configs(folder) for _, name, _ in components(parser.get())]
    if structures == 3 and (any("BratsClasses" in name for name in names) or (overlapping and written == [1, 2, 4])):
        channels = transforms.ConvertToMultiChannelBasedOnBratsClasses()(torch.arange(5).view(-1, 1, 1))
        return [channel.flatten().nonzero()[:, 0].tolist() for channel in channels], "its BraTS transforms"
    if written and all(written) and len(set(written)) == structures:
        return [[value] for value in written], "its postprocessing; --regions changes that"
    return [[value] for value in range(1, structures + 1)], "the order of the channels; --regions changes that"


def find_label_scaling(folder: Path) -> list[dict[str, Any]]:
    """The intensity transforms that training applies to label images, as array transforms."""
    chains: dict[str, list[dict[str, Any]]] = {}
    for parser in _training_configs(folder):
        for item, name, arguments in list(components(parser.get())):
            if not name.startswith(_INTENSITY_STEPS) or "keys" not in arguments:
                continue
            values = {key: parser.get_parsed_content(f"{item}::{key}") for key in list(arguments) if key != "_target_"}
            if "label" in ensure_tuple(values["keys"]) and not values.get("_disabled_"):
                step = {key: value for key, value in values.items() if key not in _DICTIONARY_OPTIONS}
                chains.setdefault(item.rpartition("::")[0], []).append(step | {"_target_": name.removesuffix("d")})
    try:
        distinct = {json.dumps(chain, sort_keys=True) for chain in chains.values()}
    except TypeError:
        distinct = set()
    if chains and len(distinct) != 1:
        raise InputError(
            "The training config scales its labels in several ways, or by more than plain numbers. Leave one plain "
            "way in it, or remove it and give the labels in the network's own units."
        )
    return json.loads(distinct.pop()) if distinct else []


def _training_configs(folder: Path) -> Iterator[ConfigParser]:
    for path in sorted((folder / "configs").glob("train.*")):
        if path.suffix in (".json", ".yaml", ".yml"):
            try:
                config = ConfigParser.load_config_file(path)
            except (ValueError, yaml.YAMLError):
                raise InputError(f"{path} is damaged, and says what the labels mean. Repair or remove it.") from None
            yield ConfigParser(config)
