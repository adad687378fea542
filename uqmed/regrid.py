"""Moving maps between two grids that an affine each places in the world."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from uqmed.structures import Box

_TOLERANCE = 1e-3  # voxels
_SLAB_VOXELS = 2**22  # at a time, so that the steps between the axes take little memory


@dataclass(frozen=True, eq=False)
class Grid:
    """A picture's ``shape`` has two sides, and its affine places it as a volume of one slice."""

    shape: Sequence[int]
    affine: np.ndarray

    @classmethod
    def of(cls, image: MetaTensor) -> Self:
        return cls(image.shape[1:], image.affine.numpy())

    def cut(self, box: Box) -> "Grid":
        shift = np.eye(4)
        shift[: len(box), 3] = [span.start for span in box]
        return Grid([span.stop - span.start for span in box], self.affine @ shift)


class Regrid:
    """Resamples (batch, channel, ...) maps from ``source`` to ``target``.

    Flips, swaps, crops and pads change no bit. Otherwise numbers are interpolated linearly, and averaged where the
    target is coarser, while integers take their nearest neighbour. MONAI's ``Invertd`` is not used, since it needs
    the record of each transform and passes over a tensor that has lost it.
    """

    def __init__(self, source: Grid, target: Grid) -> None:
        self.source, self.target = source, target
        self._from, self._to = (*source.shape, 1)[:3], (*target.shape, 1)[:3]
        self._to_source = np.linalg.solve(source.affine, target.affine)
        self._axes = np.abs(self._to_source[:3, :3]).argmax(0)
        across = np.abs(self._to_source[:3, :3]) * np.array(self._to)
        across[self._axes, range(3)] = 0
        self._is_aligned = len(set(self._axes)) == 3 and across.max() < _TOLERANCE

    def __call__(self, maps: Tensor, fill: float | None = None) -> Tensor:
        """Beyond the source's field of view stands ``fill``, or else the nearest value."""
        volumes = maps.reshape(*maps.shape[:2], *self._from)
        moved = self._aligned(volumes, fill) if self._is_aligned else self._turned(volumes, fill)
        return moved.view(*maps.shape[:2], *self.target.shape)

    def inverse(self) -> "Regrid":
        return Regrid(self.target, self.source)

    @property
    def support(self) -> int:
        """The most voxels along an axis of the source that are blended into one of the target."""
        return int(np.ceil(2 * max(np.abs(self._to_source[:3, :3]).sum(1).max(), 1)))

    def covering(self, box: Box) -> Box:
        """The target's voxels over a box of the source's, and at least one."""
        edges = [(span.start - 0.5, span.stop - 0.5) for span in (*box, slice(0, 1))[:3]]
        corners = apply_affine(np.linalg.inv(self._to_source), list(product(*edges)))
        starts = np.floor(corners.min(0)).clip(0, np.subtract(self._to, 1))
        stops = np.ceil(corners.max(0) + 1).clip(starts + 1, self._to)
        return tuple(map(slice, map(int, starts), map(int, stops)))[: len(self.target.shape)]

    def _aligned(self, maps: Tensor, fill: float | None) -> Tensor:
        maps = maps.permute(0, 1, *(self._axes + 2))
        if not all(axis.is_unchanged for axis in self._moves):
            maps = self._in_slabs(maps)
        for place, axis in enumerate(self._moves, start=2):
            if fill is not None and len(axis.outside):
                maps.index_fill_(place, axis.outside.to(maps.device), fill)
        return maps.contiguous()

    @cached_property
    def _moves(self) -> list["_Axis"]:
        return [
            _Axis(self._from[source], self._to[axis], *self._to_source[source, [axis, 3]])
            for axis, source in enumerate(self._axes)
        ]

    def _in_slabs(self, maps: Tensor) -> Tensor:
        first, second, third = self._moves
        result = maps.new_empty(*maps.shape[:2], *self._to)
        plane = max(maps[:, :, 0].numel(), result[:, :, 0].numel())
        rows = max(int(_SLAB_VOXELS / plane / max(abs(first.step), 1)), 1)
        for start in range(0, self._to[0], rows):
            slab = slice(start, start + rows)
            result[:, :, slab] = third.move(second.move(first.move(maps, 2, slab), 3), 4)
        return result

    def _turned(self, maps: Tensor, fill: float | None) -> Tensor:
        def moved(volume: np.ndarray, order: int, mode: str, output: np.ndarray | None = None) -> np.ndarray:
            return ndimage.affine_transform(volume, self._to_source, 0, self._to, output, order=order, mode=mode)

        result = maps.new_empty(*maps.shape[:2], *self._to, device="cpu")
        for volume, output in zip(maps.flatten(0, 1).cpu().numpy(), result.flatten(0, 1).numpy(), strict=True):
            moved(volume, int(maps.is_floating_point()), "nearest", output)
        if fill is not None:
            outside = moved(np.ones(self._from, np.uint8), 0, "grid-constant") == 0
            result.masked_fill_(torch.from_numpy(outside), fill)
        return result.to(maps.device)


class _Axis:
    """Where the ``count`` voxels of one of the target's axes lie among the ``length`` of the source's."""

    def __init__(self, length: int, count: int, step: float, start: float) -> None:
        self.length, self.step = length, step
        places = start + step * np.arange(count)
        self.inside = places.clip(0, length - 1)
        self.outside = torch.from_numpy(np.flatnonzero(np.abs(places - self.inside) > 0.5 + _TOLERANCE))
        self.on_lattice = np.abs(places - places.round()).max() < _TOLERANCE and (abs(step) < 1.5 or count == 1)
        self.is_unchanged = self.on_lattice and np.array_equal(places.round(), np.arange(length))

    def move(self, maps: Tensor, axis: int, part: slice = slice(None)) -> Tensor:
        inside = self.inside[part]
        if self.on_lattice or not maps.is_floating_point():
            return _picked(maps, axis, inside.round().astype(np.int64))
        reach = max(abs(self.step), 1)
        near = np.arange(max(int(inside.min() - reach), 0), min(int(inside.max() + reach) + 1, self.length))
        weights = (1 - np.abs(near[:, None] - inside) / reach).clip(min=0)
        read = maps.narrow(axis, int(near[0]), len(near)).movedim(axis, -1)
        return (read @ torch.from_numpy(weights / weights.sum(0)).to(maps)).movedim(-1, axis)


def _picked(maps: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """A crop or a flip is far quicker than picking by index."""
    steps = np.diff(indices)
    if (steps == 1).all():
        return maps.narrow(axis, int(indices[0]), len(indices))
    if (steps == -1).all():
        return maps.narrow(axis, int(indices[-1]), len(indices)).flip(axis)
    return maps.index_select(axis, torch.from_numpy(indices).to(maps.device))
