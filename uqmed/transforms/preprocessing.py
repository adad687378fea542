"""Preprocessing that makes images from any file alike."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import convert_to_tensor

from uqmed.errors import InputError
from uqmed.regrid import Grid, Regrid

# Set in an image's metadata where its affine only gives the axes' directions.
NO_SPACING = "no_spacing"
IS_PICTURE = "is_picture"
_MOST_SORTED = 2**21


class _ImageTransform(MapTransform):
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.apply(data[key]) for key in self.key_iterator(data)}}

    def apply(self, image: MetaTensor) -> MetaTensor:
        raise NotImplementedError


class MatchChannelsd(_ImageTransform):
    """Repeat grey as colour, and take colour whose channels are equal as grey. Any other number is refused."""

    def __init__(self, keys: KeysCollection, channels: int) -> None:
        super().__init__(keys)
        self.channels = channels

    def apply(self, image: MetaTensor) -> MetaTensor:
        found = len(image)
        if found == self.channels:
            return image
        if (found, self.channels) == (1, 3):
            return _like(image, image.as_tensor().repeat(3, 1, 1, 1))
        if (found, self.channels) == (3, 1) and bool((image.as_tensor() == image.as_tensor()[:1]).all()):
            return _like(image, image.as_tensor()[:1])
        raise InputError(
            f"The image has {found} channels or modalities, and the network takes {self.channels}. "
            f"Check the file, or train with --in_channels {found}."
        )


class ScaleSlicesd(_ImageTransform):
    """Scale each slice to run from −1 to 1, so that a slice gives one result alone and in a stack."""

    def apply(self, image: MetaTensor) -> MetaTensor:
        values = image.as_tensor()
        low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
        return _like(image, 2 * (values - low) / torch.where(high > low, high - low, 1) - 1)


class ScaleTissue(Transform):
    """Scale each channel of an MR image so that air is 0 and the median of the tissue is ``median``.

    A scale from the brightest voxels would depend on fat, fluid and vessels, which another contrast cannot tell.

    Example:
        >>> scaled = ScaleTissue(median=0.5)(t1)
    """

    def __init__(self, median: float) -> None:
        self.median = median

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        values = convert_to_tensor(image, dtype=torch.float32, track_meta=False)
        air, tissue = torch.tensor([_air_and_tissue(one) for one in values]).T.reshape(2, -1, *[1] * (image.ndim - 1))
        return (values - air).mul_(self.median / tissue)


class ScaleTissued(_ImageTransform):
    """``ScaleTissue`` for dictionaries."""

    def __init__(self, keys: KeysCollection, median: float) -> None:
        super().__init__(keys)
        self.scale = ScaleTissue(median)

    def apply(self, image: MetaTensor) -> MetaTensor:
        return _like(image, self.scale(image))


def _air_and_tissue(channel: torch.Tensor) -> tuple[float, float]:
    """The value of air, and how far the tissue's median lies above it."""
    step = math.ceil((channel.numel() / _MOST_SORTED) ** (1 / channel.ndim))
    values = np.sort(channel[(slice(None, None, step),) * channel.ndim].cpu().numpy(), axis=None).astype(float)
    air = values[len(values) // 200]
    values = (values - air).clip(0)
    # Half of all signal lies below this value. Air adds little to that, however much of it there is.
    signal = values.cumsum()
    typical = values[signal.searchsorted(signal[-1] / 2)]
    return float(air), float(np.median(values[values > typical / 3])) if typical else 1.0


class SliceLastd(_ImageTransform):
    """Where an image is one slice, make that its last axis, along which a 2D network takes slices."""

    def apply(self, image: MetaTensor) -> MetaTensor:
        order = sorted(range(3), key=lambda axis: image.shape[axis + 1] == 1)
        moved = _like(image, image.as_tensor().permute(0, *(axis + 1 for axis in order)))
        moved.affine = image.affine[:, [*order, 3]]
        return moved


class Respaced(_ImageTransform):
    """Resample to a voxel size, with smoothing where that is coarser. The field of view stays as it is.

    Args:
        pixdim: Millimetres along the first axes. Further axes, and pictures, keep their size, as does an image
            whose spacing is within 5% of this.
    """

    def __init__(self, keys: KeysCollection, pixdim: Sequence[float] | None) -> None:
        super().__init__(keys)
        self.pixdim = pixdim

    def apply(self, image: MetaTensor) -> MetaTensor:
        if self.pixdim is None or image.meta.get(NO_SPACING):
            return image
        old = Grid.of(image)
        zoom = np.ones(3)
        zoom[: len(self.pixdim)] = np.linalg.norm(old.affine[:3, : len(self.pixdim)], axis=0) / self.pixdim
        if np.abs(zoom - 1).max() <= 0.05:
            return image
        shape = np.maximum(np.round(zoom * old.shape), 1).astype(int)
        if shape.prod(dtype=float) > max(64 * np.prod(old.shape), 2**24):
            raise InputError(
                f"The voxels are {zoom.max():.0f} times larger than the model's. Check the file's spacing."
            )
        steps = np.diag([*(old.shape / shape), 1])
        steps[:3, 3] = (steps.diagonal()[:3] - 1) / 2
        new = Grid(shape.tolist(), old.affine @ steps)
        moved = _like(image, Regrid(old, new)(image.as_tensor()[None])[0])
        moved.affine = torch.from_numpy(new.affine)
        return moved


def _like(image: MetaTensor, values: torch.Tensor) -> MetaTensor:
    return MetaTensor(values, meta=dict(image.meta), applied_operations=image.applied_operations)
