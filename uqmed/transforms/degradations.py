"""Degradations that a restoration network learns to undo. Lengths are in voxels, so patches and images fare alike."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from monai.utils import convert_to_dst_type, convert_to_tensor
from torch import Tensor
from torch.nn import functional as F

from uqmed.errors import InputError
from uqmed.transforms.seeded import SeededTransform, long_axes


class Degradation(SeededTransform):
    """Turns a clean image, shaped (channel, ...), into a network's input ``image`` and its ``label``, on one grid.

    Args:
        source: The key of the clean image.
        spatial_dims: How many axes are degraded, not counting those of one voxel. With 2, all slices of a volume
            are degraded alike and apart.
    """

    undone_by: str
    factor = 1  # how much coarser the degraded image is before it is enlarged again
    adds_mask: ClassVar[bool] = False

    def __init__(self, *, source: str = "image", spatial_dims: int = 3, seed: int = 0) -> None:
        super().__init__(seed)
        self.source = source
        self.spatial_dims = spatial_dims

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        given = data[self.source]
        clean, axes = convert_to_tensor(given, dtype=torch.float32, track_meta=False), self.axes(given)
        for axis in axes:
            if clean.shape[axis] < self.factor:
                raise InputError(
                    f"A side of {clean.shape[axis]} voxels cannot be reduced {self.factor} times. "
                    "Use larger images, or --spatial_dims 2 for thin volumes."
                )
            clean = clean.narrow(axis, 0, clean.shape[axis] // self.factor * self.factor)
        made = {"image": self.degrade(clean, axes), "label": clean}
        return {**data, **{key: convert_to_dst_type(part, given, dtype=part.dtype)[0] for key, part in made.items()}}

    def axes(self, image: Any) -> list[int]:
        """Counted with the channels as axis 0."""
        return [axis + 1 for axis in long_axes(image)[: self.spatial_dims]]

    def degrade(self, clean: Tensor, axes: list[int]) -> Tensor:
        raise NotImplementedError


class LowResolutiond(Degradation):
    """Reduces bicubically with smoothing, and enlarges again. Voxels beyond a multiple of ``factor`` are cut off."""

    def __init__(self, factor: int = 4, **options: Any) -> None:
        if factor < 2:
            raise InputError(f"Super-resolution needs a factor of 2 or more, got {factor}.")
        super().__init__(**options)
        self.factor = factor
        self.undone_by = f"{factor}× super-resolution"

    def degrade(self, clean: Tensor, axes: list[int]) -> Tensor:
        return resized(resized(clean, axes, 1 / self.factor), axes, self.factor)


class MotionBlurd(Degradation):
    """Averages along a straight path in a random direction, centred on each voxel.

    Args:
        length: The longest path. Each one is from a third of this to all of it.
    """

    undone_by = "motion deblurring"

    def __init__(self, length: float = 15.0, **options: Any) -> None:
        if length <= 0:
            raise InputError(f"Motion blur needs a length above 0, got {length}.")
        super().__init__(**options)
        self.length = length

    def kernel(self, dims: int) -> np.ndarray:
        """Draw a path."""
        reach = math.floor(self.length / 2) + 1
        path = _direction(self.R, dims) * self.R.uniform(1 / 3, 1) * self.length
        points = reach + np.linspace(-0.5, 0.5, 16 * reach)[:, None] * path
        kernel = np.zeros([2 * reach + 1] * dims)
        for corner in itertools.product((0, 1), repeat=dims):
            voxels = points.astype(int) + corner
            np.add.at(kernel, tuple(voxels.T), (1 - np.abs(points - voxels)).prod(1))
        return kernel / kernel.sum()

    def degrade(self, clean: Tensor, axes: list[int]) -> Tensor:
        kernel = self.kernel(len(axes))
        margins = [(len(kernel) // 2 * (axis in axes),) * 2 for axis in range(clean.ndim)]
        padded = torch.from_numpy(np.pad(clean.cpu().numpy(), margins, mode="symmetric")).to(clean.device)
        # A path touches few of its kernel's voxels, so a convolution would mostly add zeros.
        blurred = torch.zeros_like(clean)
        for offsets in np.argwhere(kernel).tolist():
            shifted = padded
            for axis, offset in zip(axes, offsets, strict=True):
                shifted = shifted.narrow(axis, offset, clean.shape[axis])
            blurred.add_(shifted, alpha=kernel[*offsets])
        return blurred


class Holesd(Degradation):
    """Sets random brush strokes to 0, and adds a last channel that is 1 in them.

    Args:
        width: That of the widest stroke. Each is from a third of this to all of it, and up to twice this long.
        share: About how much of the image they cover.
    """

    undone_by = "inpainting"
    adds_mask = True

    def __init__(self, width: float = 12.0, share: float = 0.15, **options: Any) -> None:
        if width < 2 or not 0 < share < 1:
            raise InputError(f"Holes need a width of 2 or more and a share between 0 and 1, got {width} and {share}.")
        super().__init__(**options)
        self.width = width
        self.share = share

    def degrade(self, clean: Tensor, axes: list[int]) -> Tensor:
        holes = np.zeros([clean.shape[axis] for axis in axes], dtype=bool)
        missing = self.share * holes.size
        while missing > 0:
            missing -= self._stroke(holes)
        shape = [side if axis in axes else 1 for axis, side in enumerate(clean.shape)]
        return with_holes(clean, torch.from_numpy(holes).reshape(shape).to(clean.device).expand_as(clean[:1]))

    def _stroke(self, holes: np.ndarray) -> int:
        """Paint one, and count the voxels that it adds."""
        centre = self.R.randint(holes.shape)
        radius, half = self.R.uniform(1 / 3, 1) * self.width / 2, self.R.uniform() * self.width
        direction = _direction(self.R, holes.ndim)
        reach = np.ceil(np.abs(direction) * half + radius).astype(int)
        box = tuple(map(slice, np.maximum(centre - reach, 0), np.minimum(centre + reach + 1, holes.shape)))
        offsets = np.moveaxis(np.mgrid[box], 0, -1) - centre
        nearest = (offsets @ direction).clip(-half, half)[..., None] * direction
        added = (np.square(offsets - nearest).sum(-1) <= radius**2) & ~holes[box]
        holes[box] |= added
        return int(added.sum())


def with_holes(image: Tensor, holes: Tensor) -> Tensor:
    return torch.cat([image.masked_fill(holes, 0), holes.to(image.dtype)])


def resized(image: Tensor, axes: Sequence[int], zoom: float) -> Tensor:
    """Bicubic, as Pillow has it, along any axes. The field of view stays as it is."""
    for axis in axes:
        rows = image.movedim(axis, -1)
        flat = rows.reshape(1, 1, -1, rows.shape[-1])
        flat = F.interpolate(flat, (flat.shape[2], round(flat.shape[3] * zoom)), mode="bicubic", antialias=True)
        image = flat.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return image.contiguous()


def _direction(random: np.random.RandomState, dims: int) -> np.ndarray:
    direction = random.standard_normal(dims)
    return direction / np.linalg.norm(direction)
