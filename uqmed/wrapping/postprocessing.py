"""A bundle's postprocessing as its authors meant it, up to what it saves."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from monai import transforms

# They turn logits into probabilities, or move or convert them, and so decide nothing.
_NEUTRAL = (
    *(transforms.Activationsd, transforms.Invertd, transforms.Identityd, transforms.DeleteItemsd),
    *(transforms.EnsureTyped, transforms.ToTensord, transforms.ToDeviced),
)


class _Geometry(transforms.Compose):
    """The invertible steps of a preprocessing, less those on intensities."""

    def __init__(self, preprocessing: Any) -> None:
        invertible = [step for step in steps_of(preprocessing) if isinstance(step, transforms.InvertibleTransform)]
        self._moves = [step for step in invertible if not _comes_from(step, "monai.transforms.intensity")]
        super().__init__(self._moves or [transforms.Identityd("image")])  # Invertd refuses an empty one

    def inverse(self, data: Any) -> Any:
        return super().inverse(data) if self._moves else data


def steps_of(transform: Any) -> list[Any]:
    if transform is None:
        return []
    return list(transform.flatten().transforms) if isinstance(transform, transforms.Compose) else [transform]


def up_to_saving(steps: Sequence[Any], inputs: Sequence[str]) -> tuple[list[Any], str]:
    """The steps that make the saved prediction, and its key."""
    saved = [
        (str(key), place)
        for place, step in enumerate(steps)
        if isinstance(step, transforms.SaveImaged)
        for key in step.keys
        if key not in (*inputs, "image", "label")
    ]
    key, end = max(saved, key=lambda entry: (entry[0] == "pred", entry[1]), default=("pred", len(steps)))
    return [step for step in steps[:end] if not isinstance(step, transforms.SaveImaged)], key


def invert_geometry_alone(steps: Sequence[Any]) -> None:
    """Since MONAI 1.6, ``Invertd`` would give probabilities and labels the mean and deviation of the image."""
    cuts = [place for place, step in enumerate(steps) if makes_labels(step)]
    for place, step in enumerate(steps):
        if isinstance(step, transforms.Invertd):
            step.transform = _Geometry(step.transform)
            if cuts and place > cuts[-1]:  # halfway between the labels 0 and 2 lies no structure 1
                step.nearest_interp = (True,) * len(step.keys)


def makes_labels(step: Any) -> bool:
    if not isinstance(step, transforms.AsDiscreted):
        return False
    return any(step.argmax) or any(option is not None for option in (*step.threshold, *step.rounding))


def voxelwise_start(steps: Sequence[Any]) -> list[Any]:
    """The first steps, as far as they take each voxel of the prediction by itself."""

    def is_voxelwise(step: Any) -> bool:
        if type(step) not in (transforms.Activationsd, transforms.AsDiscreted, transforms.EnsureTyped):
            return False
        options = getattr(step.converter, "kwargs", {})
        return {*step.keys} <= {"pred", "label"} and not any(getattr(step, "other", ())) and not options.get("dim")

    return list(takewhile(is_voxelwise, steps))


def is_bare_argmax(step: Any) -> bool:
    if type(step) is not transforms.AsDiscreted or step.keys != ("pred",) or step.converter.kwargs:
        return False
    return bool(step.argmax[0]) and step.to_onehot == step.threshold == step.rounding == (None,)


def takes_bytes(steps: Sequence[Any]) -> bool:
    """Whether labels come out of them alike as bytes and as floats, since they only move them."""
    moves = ("monai.transforms.spatial", "monai.transforms.croppad")
    return all(
        type(step) in (transforms.Invertd, transforms.DeleteItemsd) or type(step).__module__.startswith(moves)
        for step in steps
    )


def decides_nothing(steps: Sequence[Any]) -> bool:
    return all(isinstance(step, _NEUTRAL) for step in steps)


def keeps_label_values(steps: Sequence[Any]) -> bool:
    """Whether class k is sure to come out as the value k."""
    return all(
        isinstance(step, _NEUTRAL) or type(step).__module__.startswith("monai.transforms.post") for step in steps
    )


def _comes_from(step: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(step).__mro__)
