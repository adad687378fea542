"""A structure's logit, kept only in a box around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from uqmed.inferers.blocks import Span
from uqmed.regrid import Regrid
from uqmed.structures.masks import Box, Mask, intersection, relative, sides

# The logit outside a crop, and where the network never looked. No threshold reaches it.
ABSENT = -1000.0
OUTSIDE = torch.tensor(ABSENT, device="cpu")
NOTHING = torch.tensor(False, device="cpu")  # outside a mask
_NUMPY_TYPES = {torch.bool: bool, torch.uint8: np.uint8, torch.float32: np.float32}


@dataclass(frozen=True, eq=False)
class Crop:
    """A map of ``size`` that has the (batch, 1, ...) ``values`` in ``box``, and one value ``outside`` it."""

    values: Tensor
    box: Box
    size: Sequence[int]
    outside: Tensor

    def map(self, function: Callable[..., Tensor], *arguments: float) -> Self:
        """With a function applied that takes each voxel by itself."""
        return replace(self, values=function(self.values, *arguments), outside=function(self.outside, *arguments))

    def divided(self, temperature: float) -> Self:
        """Of logits. What lies beyond a crop's reach stays beyond every threshold."""
        return replace(self, values=self.values.where(self.values <= ABSENT, self.values / temperature))

    def within(self, box: Box) -> Tensor:
        """The map in another box. Do not change the result, which may be a view."""
        if box == self.box:
            return self.values
        if (common := intersection(box, self.box)) == box:
            return self.values[:, :, *relative(box, self.box)]
        values = self.values.new_empty(len(self.values), 1, *sides(box)).fill_(self.outside)
        if common:
            values[:, :, *relative(common, box)] = self.values[:, :, *relative(common, self.box)]
        return values

    def in_box(self, box: Box) -> Self:
        return replace(self, values=self.within(box), box=box)

    def at(self, mask: Mask) -> Tensor:
        """One case's values in a mask."""
        return self.within(mask.box)[0, 0][torch.from_numpy(np.ascontiguousarray(mask.values)).to(self.values.device)]

    @classmethod
    def of(cls, mask: Mask, size: Sequence[int]) -> Self:
        box = mask.box if mask.count else (slice(0, 1),) * len(size)  # no crop is empty
        return cls(torch.from_numpy(np.ascontiguousarray(mask.within(box)))[None, None], box, size, NOTHING)

    @property
    def mask(self) -> Mask:
        """Of one case's Booleans."""
        return Mask.of(self.values[0, 0].cpu().numpy(), self.box)

    def block(self, span: Span) -> Self:
        """A view of the part in one of the map's ``spans``."""
        if not span:
            return self
        first, last, _ = span[2].indices(self.size[0])
        rows = self.box[0]
        start, stop = (min(max(end, first), last) for end in (rows.start, rows.stop))
        values = self.values[:, :, max(start - rows.start, 0) :][:, :, : stop - start]
        box = (slice(start - first, stop - first), *self.box[1:])
        return replace(self, values=values, box=box, size=(last - first, *self.size[1:]))

    def resampled(self, regrid: Regrid) -> Self:
        """On the CPU, as maps at a file's size would fill a GPU."""
        box = regrid.covering(self.box)
        values = Regrid(regrid.source.cut(self.box), regrid.target.cut(box))(self.values.cpu(), float(self.outside))
        return replace(self, values=values, box=box, size=regrid.target.shape)


def stacked(crops: Sequence[Crop]) -> Tensor:
    """The whole maps, as channels."""
    first = crops[0]
    if all(crop.values.shape[2:] == tuple(crop.size) for crop in crops):
        return first.values if len(crops) == 1 else torch.cat([crop.values for crop in crops], dim=1)
    shape = (len(first.values), len(crops), *first.size)
    # NumPy's zeros take no memory until they are written.
    is_lazy = first.values.is_cpu and first.values.dtype in _NUMPY_TYPES and not torch.compiler.is_exporting()
    maps = (
        torch.from_numpy(np.zeros(shape, _NUMPY_TYPES[first.values.dtype]))
        if is_lazy
        else first.values.new_empty(shape)
    )
    for channel, crop in zip(maps.split(1, dim=1), crops, strict=True):
        (channel if is_lazy and not crop.outside else channel.fill_(crop.outside))[:, :, *crop.box] = crop.values
    return maps
