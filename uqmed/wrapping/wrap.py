"""``uqmed wrap``."""

import json
import re
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import torch
import yaml
from monai.inferers import SimpleInferer
from torch import nn

from uqmed import __version__
from uqmed.bundle_folders import BUNDLES
from uqmed.categorical import is_exclusive
from uqmed.errors import InputError, choose, counted, first_cause, input_error_in, listed
from uqmed.files import whole_folder
from uqmed.inferers import METHODS
from uqmed.model.folder import Manifest, ModelFolder, load_weights, read_weights
from uqmed.workflow.names import escaped
from uqmed.wrapping import inspection
from uqmed.wrapping.original import NETWORK_IDS, Original, open_config, original_network
from uqmed.wrapping.postprocessing import decides_nothing
from uqmed.wrapping.trial import Trial

_COPY = "original"
_MODEL_FOR = BUNDLES / "stored_predictions"
# Those that the templates declare.
_METHODS = {
    "segmentation": ("vvl", "last_layer", "error_cap"),
    "classification": ("vvl", "last_layer", "plain"),
    "regression": ("bayescap",),
}
# One pass of the network, however large it is.
_PREFERRED = ("last_layer", "error_cap", "bayescap", "plain")


@dataclass(frozen=True)
class Choices:
    """What the user says in place of what is found."""

    task: str | None = None
    activation: str | None = None
    method: str | None = None
    regions: str | None = None
    config: Path | None = None
    weights: Path | None = None


def wrap(source: Path, folder: Path, choices: Choices) -> list[str]:
    """Make a bundle in ``folder`` around the one in ``source``, and say what was found."""
    source = source.expanduser().absolute()
    config = _inference_config(source, choices.config)
    with whole_folder(folder, outside=source) as partial:
        try:
            _copy_code(source, partial / _COPY, config)
            _copy_further_files(source, partial / _COPY, f"configs/{config.name}", choices.weights)
            found, lines = _inspect(source, partial, f"configs/{config.name}", choices)
        except (RuntimeError, ValueError, KeyError, ImportError, yaml.YAMLError) as error:
            cause = first_cause(error)
            raise input_error_in(error) or InputError(
                f"{config} cannot be built here. {type(cause).__name__}: {cause!s:.300}\n"
                "Check that the bundle runs by itself, with the packages that it needs."
            ) from None
        _write_bundle(partial, found | {"name": source.name, "findings": lines}, inspection.read_metadata(source))
    return [
        f"Made {folder} from {source}, which is unchanged.",
        *lines,
        f"Next: uqmed run {folder} all --dataset_dir LABELLED --output_dir RUN",
    ]


def _inference_config(source: Path, given: Path | None) -> Path:
    names = [given, source / given, source / "configs" / given] if given else []
    names = names or [source / "configs" / f"inference.{ending}" for ending in ("json", "yaml", "yml")]
    if found := [path for path in names if path.is_file()]:
        return found[0].absolute()
    raise InputError(
        f"{source} is no MONAI bundle: there is no {given or 'configs/inference.json or configs/inference.yaml'}. "
        "Give the bundle's top folder, and any other config with --config."
    )


def _copy_code(source: Path, target: Path, config: Path) -> None:
    """Configs, Python code and licences. The copy is what gets imported, so not even a cache is left in the source."""
    code = [
        path
        for path in source.rglob("*.py")
        if not any(part.startswith(".") for part in path.relative_to(source).parts)
    ]
    texts = [*(source / "configs").rglob("*"), *source.glob("LICENSE*"), *source.glob("docs/*.txt")]
    for path in (path for path in (*code, *texts) if path.is_file()):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))
    (target / "configs").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(config, target / "configs" / config.name)


def _copy_further_files(source: Path, target: Path, config: str, given: Path | None) -> None:
    """What a config may read from ``models/`` to build its parts, such as DiNTS's architecture, but no weights."""
    weights = (inspection.find_checkpoint(open_config(target, config), source)[0], given and given.absolute())
    is_scripted = _is_scripted(target / config)  # a TorchScript file is the network's code too
    for path in (path for path in (source / "models").rglob("*") if path.is_file()):
        if is_scripted or not (path in weights or path.suffix == ".ts"):
            (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / path.relative_to(source))


def _is_scripted(config: Path) -> bool:
    return "jit.load" in config.read_text(encoding="utf-8")


def _inspect(source: Path, folder: Path, config: str, choices: Choices) -> tuple[dict[str, Any], list[str]]:
    copy = folder / _COPY
    network = original_network(copy, config)
    weights = _take_weights(network, source, folder, config, choices.weights)
    inspection.check_evaluator(open_config(copy, config))
    original, metadata = Original(copy, config, 3), inspection.read_metadata(source)
    roi_size = getattr(original.inferer, "roi_size", None)
    shapes = inspection.probe(network, metadata, roi_size)
    channels = shapes.channels
    task, why = inspection.find_task(original, metadata, shapes, choices.task)
    methods = [name for name in _METHODS[task] if METHODS[name].applies_to(network)]
    method = choices.method or next(name for name in _PREFERRED if name in methods)
    choose("method", method, dict.fromkeys(methods))
    declared = next(item for name in NETWORK_IDS if (item := open_config(copy, config).get(name)) is not None)
    found: dict[str, Any] = {
        "config": config,
        "task": task,
        "method": method,
        "methods": methods,
        "network_def": declared if _stands_alone(declared) else None,
        "shapes": shapes,
        "roi_size": roi_size,
        "slice_axis": getattr(original.inferer, "spatial_dim", 2),
    }
    lines = [
        f"Network: {type(network).__name__}, {shapes.spatial_dims}D, "
        f"{counted(shapes.example.shape[1], 'channel')} in and {channels} out, with {weights}.",
        f"Preprocessing: {_names(original.before.transforms)}. Inferer: {type(original.inferer).__name__}.",
        f"Task: {task} ({why}). Method: {method}.",
    ]
    original.spatial_dims = shapes.spatial_dims
    if original.takes_volumes:
        for loading in original.loadings:
            loading.check_slice_order()
    trial = Trial(original, shapes)
    if not shapes.gives_maps:
        classes, findings = _inspect_classes(original, metadata, shapes, choices.activation)
        return found | classes, lines + findings
    if task == "segmentation":
        activation = choices.activation or inspection.find_activation(original, shapes)
        structures, deploys = channels - is_exclusive(activation, channels), not decides_nothing(original.after)
        written = trial.label_values(structures) if deploys else None
        regions, origin = inspection.find_regions(source, structures, choices.regions, written, activation == "sigmoid")
        names = inspection.find_structure_names(metadata, channels, structures)
        found |= {
            "activation": activation,
            "regions": regions,
            "deploys": deploys,
            "structure_names": names and escaped(names),
        }
        lines.append(f"Classes: {activation}, with the label values {regions!s:.80} (from {origin}).")
        lines.append(
            f"Structures: {listed(names, most=10)} (from its metadata)."
            if names
            else "Structures: unnamed. A labels.json beside the data names them."
        )
    else:
        scaling = inspection.find_label_scaling(source)
        found |= {"label_scaling": scaling, "deploys": bool(original.after)}
        if original.after:
            trial.check_image()
        steps = ", ".join(step["_target_"] for step in scaling)
        lines.append(
            f"Labels: scaled by {steps}, as in training." if steps else "Labels: must be in the output's units."
        )
    if found["deploys"]:
        lines.append(f"Postprocessing: {_names(original.after)}. Its result is the prediction.")
    elif original.after:
        lines.append(
            f"Postprocessing: {_names(original.after)} makes no labels, so the prediction is the likeliest one."
        )
    return found, lines


def _inspect_classes(
    original: Original, metadata: dict[str, Any], shapes: inspection.Shapes, activation: str | None
) -> tuple[dict[str, Any], list[str]]:
    if type(original.inferer) is not SimpleInferer:
        raise InputError(
            f"The classifier runs through a {type(original.inferer).__name__}. uqmed wraps those that see a whole "
            "image at once, with a SimpleInferer."
        )
    activation = activation or inspection.find_activation(original, shapes)
    inspection.check_class_threshold(original)
    multi_label = not is_exclusive(activation, shapes.channels) and shapes.channels > 1
    names, origin = inspection.find_class_names(metadata, max(shapes.channels, 2))
    lines = [f"Classes: {activation}, named {listed(names, most=10)} (from {origin})."]
    if original.after:
        answer = "every label with a probability above 0.5" if multi_label else "the likeliest class"
        lines.append(f"Postprocessing: {_names(original.after)} is not used. The answer is {answer}.")
    return {"activation": activation, "class_names": escaped(names), "multi_label": multi_label}, lines


def _take_weights(network: nn.Module, source: Path, folder: Path, config: str, given: Path | None) -> str:
    path, keys = inspection.find_checkpoint(open_config(folder / _COPY, config), source)
    is_scripted = _is_scripted(folder / _COPY / config) and not given
    if not is_scripted:
        if (path := given or path) is None:
            raise InputError(
                f"{source} has no weights: there is no models/model.pt. Download them, or pass --weights FILE."
            )
        load_weights(network, read_weights(path, *keys), path)
    ModelFolder(network.state_dict(), Manifest()).write(folder / "models")
    return f"the weights in {path.name}" if path and not is_scripted else "the weights in its TorchScript file"


def _stands_alone(item: Any) -> bool:
    """Whether a config item names only MONAI's classes and refers to no other."""
    plain = all(
        "." not in str(arguments["_target_"]).removeprefix("monai.networks.nets.")
        for *_, arguments in inspection.components(item)
    )
    return isinstance(item, dict) and plain and not re.search(r'"[@$%]', json.dumps(item))


def _names(steps: Any) -> str:
    return ", ".join(type(step).__name__ for step in steps) or "none"


def _write_bundle(folder: Path, found: dict[str, Any], metadata: dict[str, Any]) -> None:
    # The templates make YAML and Markdown, so values are quoted as JSON, not escaped as HTML.
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("uqmed.wrapping"), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["json"] = json.dumps
    for name in ("configs/train.yaml", "configs/inference.yaml", "docs/README.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        text = templates.get_template(Path(name).name + ".jinja").render(found)
        (folder / name).write_text(text, encoding="utf-8")
    for name in ("evaluate.yaml", "multi_gpu_train.yaml", "logging.conf"):
        shutil.copyfile(_MODEL_FOR / "configs" / name, folder / "configs" / name)
    licence = next((folder / _COPY).glob("LICENSE*"), _MODEL_FOR / "LICENSE")
    shutil.copyfile(licence, folder / "LICENSE")
    (folder / "configs" / "metadata.json").write_text(json.dumps(_metadata(found, metadata), indent=2) + "\n")


def _metadata(found: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    ours = inspection.read_metadata(_MODEL_FOR)
    tensors = {}
    for group, name, tensor in (
        ("inputs", "image", found["shapes"].example),
        ("outputs", "pred", torch.atleast_2d(found["shapes"].output)),
    ):
        shape = {"num_channels": tensor.shape[1], "spatial_shape": list(tensor.shape[2:])}
        names = {"channel_def": {str(index): f"channel {index}" for index in range(tensor.shape[1])}}
        stated = theirs.get("network_data_format", {}).get(group, {}).get(name, {})
        tensors[group] = {name: ours["network_data_format"][group][name] | names | stated | shape}
    ours |= {key: theirs[key] for key in ("authors", "copyright", "data_source", "references") if key in theirs}
    return ours | {
        "name": f"{theirs.get('name', found['name'])}, with uncertainty",
        "task": theirs.get("task", found["task"]),
        "description": f"The bundle {found['name']} with uncertainty, guaranteed bounds and triage from uqmed",
        "monai_version": version("monai"),
        "required_packages_version": {**theirs.get("required_packages_version", {}), "uqmed": __version__},
        "network_data_format": tensors,
    }
