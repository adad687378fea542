"""The parts of a wrapped bundle, as uqmed's stages call them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import MetaTensor, to_affine_nd
from monai.inferers import Inferer, SimpleInferer
from monai.utils import convert_to_tensor
from torch import Tensor, nn

from uqmed.bundle_folders import make_importable
from uqmed.datasets.postprocessing import InTwoSteps
from uqmed.errors import InputError
from uqmed.inferers.blocks import blockwise
from uqmed.inferers.windows import run_on
from uqmed.workflow.config import needed_items
from uqmed.wrapping.loading import Loading
from uqmed.wrapping.postprocessing import (
    invert_geometry_alone,
    is_bare_argmax,
    makes_labels,
    steps_of,
    takes_bytes,
    up_to_saving,
    voxelwise_start,
)

NETWORK_IDS = ("network_def", "evaluator::network", "network")
# What the evaluator is given comes first, whatever the config calls it.
_IDS = {
    "preprocessing": ("dataset::transform", "preprocessing"),
    "inferer": ("evaluator::inferer", "inferer"),
    "postprocessing": ("evaluator::postprocessing", "postprocessing"),
}
_THEIRS = "wrapped_data"
_LOADED_ON_A_GPU = r"""map_location\s*=\s*(torch\.device\(['"]cuda[:\d]*['"]\)|['"]cuda[:\d]*['"])"""


def open_config(folder: Path, config: str, device: str = "cpu") -> ConfigParser:
    """Make a bundle's own Python packages importable, and read its config."""
    folder = folder.absolute()
    make_importable(folder)
    parser = ConfigParser()
    parser.read_config(folder / config)
    _free_of_its_machine(parser.get(), folder)
    parser.update({"bundle_root": str(folder), "device": torch.device(device)})
    return parser


def _free_of_its_machine(config: Any, folder: Path) -> None:
    """Some configs fix the first GPU, whichever device the run is on, or the place where ``models/`` once was."""
    for key, item in (
        config.items() if isinstance(config, dict) else enumerate(config) if isinstance(config, list) else ()
    ):
        if key in ("device", "sw_device") and "_target_" in config and "cuda" in str(item):
            config[key] = "@device"
        elif not isinstance(item, str):
            _free_of_its_machine(item, folder)
        elif item.startswith("$"):
            config[key] = re.sub(_LOADED_ON_A_GPU, "map_location='cpu'", item)
        elif Path(item).parent.name == "models" and (copy := folder / "models" / Path(item).name).is_file():
            config[key] = str(copy)


def first_item(parser: ConfigParser, ids: Sequence[str]) -> Any:
    return next((parser.get_parsed_content(item) for item in ids if item in parser), None)


def original_network(folder: str | Path, config: str) -> nn.Module:
    network = first_item(open_config(Path(folder), config), NETWORK_IDS)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"{config} declares no network under network_def or network. Name the right one with --config."
        )
    return network


class Original(Inferer):
    """A bundle's own preprocessing and postprocessing without their reading and writing, and its inferer.

    Args:
        spatial_dims: Those of the bundle's network.
        network: Run once more for the postprocessing, where uqmed's logits are not that network's own output.
    """

    def __init__(
        self, folder: str | Path, config: str, spatial_dims: int, device: str = "cpu", network: nn.Module | None = None
    ) -> None:
        # Transforms work at the file's size, which would fill a GPU.
        parser = open_config(Path(folder), config)
        parts = {name: first_item(parser, _IDS[name]) for name in ("preprocessing", "postprocessing")}
        parts["inferer"] = first_item(open_config(Path(folder), config, device), _IDS["inferer"])
        self._config = Path(folder).absolute() / config
        self.spatial_dims = spatial_dims
        self.network = network
        self.inferer = parts["inferer"] or SimpleInferer()
        before = [step for step in steps_of(parts["preprocessing"]) if not isinstance(step, transforms.Identityd)]
        rest = [step for step in before if not isinstance(step, transforms.LoadImaged | transforms.SaveImaged)]
        loaders = [step for step in before if isinstance(step, transforms.LoadImaged)]
        if not loaders or before[0] is not loaders[0]:
            raise InputError(
                "The bundle's preprocessing does not start with LoadImaged, so uqmed cannot tell how its network "
                "gets an image. Put LoadImaged first in the transform of the config's dataset."
            )
        self.loadings = [Loading(step, str(key), rest) for step in loaders for key in step.keys if key != "label"]
        self.keys = [loading.key for loading in self.loadings]
        whole = parts["preprocessing"]
        self.before = transforms.Compose(
            rest, lazy=getattr(whole, "lazy", False), overrides=getattr(whole, "overrides", None)
        )
        self.after, self._saved = up_to_saving(steps_of(parts["postprocessing"]), self.keys)
        invert_geometry_alone(self.after)
        for step in (*self.before.transforms, *self.after):
            if isinstance(step, transforms.MapTransform):
                step.allow_missing_keys = True  # some name the label too
        self._first = [] if network is not None else voxelwise_start(self.after)
        self._rest = self.after[len(self._first) :]
        self.postprocess = InTwoSteps(self._voxelwise, self._finish)

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._is_flat(inputs.shape[2:]):
            return self.inferer(inputs[..., 0], network)[..., None]
        return self.inferer(inputs, network)

    def config_in_use(self) -> tuple[Path, dict[str, Any]]:
        """The config's path, and its items without those of data and results, which may name patients."""
        config = ConfigParser.load_config_files(self._config)
        ids = [item.split("::") for item in (*NETWORK_IDS, *(item for some in _IDS.values() for item in some))]
        for name in ("dataset", "evaluator"):
            if isinstance(config.get(name), dict):
                config[name] = {key: item for key, item in config[name].items() if [name, key] in ids}
            else:
                config.pop(name, None)
        config |= dict.fromkeys(config.keys() & {"bundle_root", "dataset_dir", "output_dir"}, ".")
        return self._config, needed_items(config, (parts[0] for parts in ids))

    @property
    def takes_volumes(self) -> bool:
        return self.spatial_dims != 2 or hasattr(self.inferer, "spatial_dim")

    def _is_flat(self, shape: Sequence[int]) -> bool:
        return not self.takes_volumes and tuple(shape[2:]) == (1,)

    def preprocess(self, data: dict[str, MetaTensor]) -> dict[str, MetaTensor]:
        """``data`` is used up."""
        theirs, to_world = self._loaded(data.pop("image"))
        # Compose would hold the image as it was loaded through all its steps.
        for step in [self.before] if self.before.lazy is not False else self.before.transforms:
            theirs = transforms.apply_transform(step, theirs)
        if "image" in theirs and "image" not in self.keys:
            theirs["image"] = _with_geometry(theirs["image"], theirs.get(self.keys[0]))
        inputs = _as_volume(theirs["image" if "image" in theirs else self.keys[0]], to_world, torch.float32)
        inputs.meta[_THEIRS] = (theirs, to_world)
        return {"image": inputs}

    def _loaded(self, image: MetaTensor) -> tuple[Any, np.ndarray]:
        if len(self.keys) not in (1, len(image)):
            raise InputError(f"The bundle reads {', '.join(self.keys)}. Give them as the columns image_1, image_2, ….")
        loaded: dict[str, Any] = {}
        ways = {}
        for loading, part in zip(self.loadings, image.as_tensor().chunk(len(self.keys)), strict=True):
            entries, ways[loading.key] = loading(MetaTensor(part, meta=image.meta), is_2d=not self.takes_volumes)
            loaded |= entries
        return loaded, ways.get("image", ways[self.keys[0]])

    def _voxelwise(self, raw: Tensor) -> Tensor:
        return blockwise(self._of_block, raw) if self._first else raw

    def _of_block(self, raw: Tensor) -> Tensor:
        data: Any = {"pred": raw[0].clone()}  # a step may work in place
        for step in self._first:
            if is_bare_argmax(step):  # the same, up to twenty times as fast on a CPU
                data = {"pred": convert_to_tensor(data["pred"], track_meta=False).max(0, keepdim=True).indices.float()}
            else:
                data = transforms.apply_transform(step, data)
        values = convert_to_tensor(data["pred"], track_meta=False)[None]
        is_labels = makes_labels(self._first[-1]) and not any(self._first[-1].rounding)
        return values.byte() if is_labels and raw.shape[1] <= 256 and takes_bytes(self._rest) else values

    def _finish(self, raw: Tensor, inputs: MetaTensor) -> MetaTensor:
        """``raw`` is used up."""
        theirs, to_world = inputs.meta[_THEIRS]
        image = theirs["image" if "image" in theirs else self.keys[0]]
        if self.network is not None:
            device = next(self.network.parameters(), raw).device
            raw = self(inputs.as_tensor()[None].to(raw), run_on(device, self.network))
        # As in MONAI's engines, the output carries the input's geometry and its record of transforms.
        data: Any = {**theirs, "pred": MetaTensor(raw[0].reshape(-1, *image.shape[1:])).copy_meta_from(image)}
        # Empties the callers' reference, or a volume's logits would stay in memory through all the steps.
        raw.set_()  # type: ignore[call-overload]
        for step in self._rest:
            # These two keep the network's grid, and mostly leave one channel of many to be moved.
            if not isinstance(step, transforms.Activationsd | transforms.AsDiscreted):
                data = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in data.items()}
            data = transforms.apply_transform(step, data)
        result = data[self._saved]
        if not isinstance(result, MetaTensor):
            raise InputError("The bundle's postprocessing drops the prediction's geometry, so it cannot be placed.")
        return _as_volume(result if result.ndim >= image.ndim else result[None], to_world)


def _with_geometry(joined: Any, first: Any) -> Any:
    """Modalities that were joined as plain arrays lie where the first of them does. ``Trial`` checks that."""
    own = joined if isinstance(joined, MetaTensor) else MetaTensor(joined)
    is_placed = "original_affine" in own.meta or not np.array_equal(own.affine[:3, :3], np.eye(3))
    if is_placed or not isinstance(first, MetaTensor) or torch.equal(own.affine, first.affine):
        return joined
    if own.shape[1:] != first.shape[1:] or own.affine[:3, 3].any():
        raise InputError("The bundle crops or pads an image that has lost its geometry. Join with ConcatItemsd.")
    return MetaTensor(own.as_tensor()).copy_meta_from(first)


def _as_volume(image: Any, to_world: np.ndarray, dtype: torch.dtype | None = None) -> MetaTensor:
    if not isinstance(image, MetaTensor):
        raise InputError("The bundle's preprocessing drops the image's geometry, so results cannot be placed.")
    values = image.as_tensor().to("cpu", dtype)
    affine = to_world @ to_affine_nd(3, image.affine.cpu().numpy())
    return MetaTensor(values[..., None] if values.ndim == 3 else values, affine=torch.from_numpy(affine))
