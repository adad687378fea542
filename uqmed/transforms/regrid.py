"""Moving maps between two grids that an affine each places in the world."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_TOLERANCE = 1e-3  # voxels
_SLAB_VOXELS = 2**22  # at a time, so that the steps between the axes take little memory


@dataclass(frozen=True, eq=False)
class Grid:
    shape: Sequence[int]
    affine: np.ndarray


class Regrid:
    """Resamples (batch, channel, i, j, k) maps from ``source`` to ``target``.

    Flips, swaps, crops and pads change no bit. Otherwise numbers are interpolated linearly, and averaged where the
    target is coarser, while integers take their nearest neighbour. MONAI's ``Invertd`` is not used, since it needs
    the record of each transform and passes over a tensor that has lost it.
    """

    def __init__(self, source: Grid, target: Grid) -> None:
        self.source, self.target = source, target
        self._to_source = np.linalg.solve(source.affine, target.affine)
        self._axes = np.abs(self._to_source[:3, :3]).argmax(0)
        across = np.abs(self._to_source[:3, :3]) * np.array(target.shape)
        across[self._axes, range(3)] = 0
        self._is_aligned = len(set(self._axes)) == 3 and across.max() < _TOLERANCE

    def __call__(self, maps: Tensor, fill: float | None = None) -> Tensor:
        """Beyond the source's field of view stands ``fill``, or else the nearest value."""
        if not self._is_aligned:
            return self._turned(maps, fill)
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
            _Axis(self.source.shape[source], self.target.shape[axis], *self._to_source[source, [axis, 3]])
            for axis, source in enumerate(self._axes)
        ]

    def _in_slabs(self, maps: Tensor) -> Tensor:
        first, second, third = self._moves
        result = maps.new_empty(*maps.shape[:2], *self.target.shape)
        plane = max(maps[:, :, 0].numel(), result[:, :, 0].numel())
        rows = max(int(_SLAB_VOXELS / plane / max(abs(first.step), 1)), 1)
        for start in range(0, self.target.shape[0], rows):
            slab = slice(start, start + rows)
            result[:, :, slab] = third.move(second.move(first.move(maps, 2, slab), 3), 4)
        return result

    def _turned(self, maps: Tensor, fill: float | None) -> Tensor:
        def moved(volume: np.ndarray, order: int, mode: str, output: np.ndarray | None = None) -> np.ndarray:
            shape = tuple(self.target.shape)
            return ndimage.affine_transform(volume, self._to_source, 0, shape, output, order=order, mode=mode)

        result = maps.new_empty(*maps.shape[:2], *self.target.shape, device="cpu")
        for volume, output in zip(maps.flatten(0, 1).cpu().numpy(), result.flatten(0, 1).numpy(), strict=True):
            moved(volume, int(maps.is_floating_point()), "nearest", output)
        if fill is not None:
            outside = moved(np.ones(self.source.shape, np.uint8), 0, "grid-constant") == 0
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
