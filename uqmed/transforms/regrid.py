"""Moving maps between two grids that an affine each places in the world."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_TOLERANCE = 1e-3  # voxels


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
        for axis, source_axis in enumerate(self._axes):
            step, start = self._to_source[source_axis, [axis, 3]]
            places = torch.from_numpy(start + step * np.arange(self.target.shape[axis]))
            maps = _along(maps, axis + 2, places, abs(step), fill)
        return maps.contiguous()

    def _turned(self, maps: Tensor, fill: float | None) -> Tensor:
        def moved(volume: np.ndarray, order: int, mode: str) -> np.ndarray:
            shape = tuple(self.target.shape)
            return ndimage.affine_transform(volume, self._to_source, output_shape=shape, order=order, mode=mode)

        volumes = [
            moved(volume, int(maps.is_floating_point()), "nearest") for volume in maps.flatten(0, 1).cpu().numpy()
        ]
        result = torch.from_numpy(np.stack(volumes)).unflatten(0, maps.shape[:2])
        if fill is not None:
            result[:, :, torch.from_numpy(moved(np.ones(self.source.shape, np.uint8), 0, "grid-constant") == 0)] = fill
        return result.to(maps.device)


def _along(maps: Tensor, axis: int, places: Tensor, step: float, fill: float | None) -> Tensor:
    length = maps.shape[axis]
    on_lattice = bool((places - places.round()).abs().max() < _TOLERANCE) and (step < 1.5 or len(places) == 1)
    if on_lattice and torch.equal(places.round().long(), torch.arange(length)):
        return maps
    inside = places.clamp(0, length - 1)
    if on_lattice or not maps.is_floating_point():
        moved = maps.index_select(axis, inside.round().long().to(maps.device))
    else:
        weights = (1 - (torch.arange(length)[:, None] - inside).abs() / max(step, 1)).clamp_min(0)
        moved = (maps.movedim(axis, -1) @ (weights / weights.sum(0)).to(maps)).movedim(-1, axis)
    if fill is not None:
        outside = ((places - inside).abs() > 0.5 + _TOLERANCE).nonzero()[:, 0]
        moved.index_fill_(axis, outside.to(maps.device), fill)
    return moved
