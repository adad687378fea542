"""A structure's logit, kept only in a box around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from uqmed.categorical import HARD_LOGIT
from uqmed.inferers.blocks import Span, owned
from uqmed.regrid import Regrid
from uqmed.structures.masks import Box, Mask, hull, intersection, padded, relative, sides, whole

# The logit outside a crop, and where the network never looked. No threshold reaches it.
ABSENT = -1000.0
NOTHING = torch.tensor(False, device="cpu")  # outside a mask
_NUMPY_TYPES = {torch.bool: bool, torch.uint8: np.uint8, torch.float32: np.float32}
_SMALL = 2**20  # logits; to look for boxes in fewer costs more than it saves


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


def crop_logits(logits: Tensor, exclusive: bool, depth: float, margin: int, needed: Sequence[Box | None]) -> list[Crop]:
    """Each structure's logit, which under a softmax is taken against the background's.

    That difference is linear in the logits, so resampling it gives what resampling all logits would.

    Args:
        depth: A crop holds every voxel whose logit lies less than this below the likeliest class's, or below 0.
        margin: Further voxels on each side, for interpolation.
        needed: For each structure, a box to hold whatever its logits are.
    """
    size, outside = logits.shape[2:], torch.tensor(ABSENT, device="cpu")
    floor = None if is_small(logits) else logits.amax(1, keepdim=True).sub_(depth) if exclusive else -depth
    channels, crops = logits[:, int(exclusive) :].split(1, dim=1), []
    # Negated, so that NaN stays in the crop and is refused.
    boxes = [
        whole(size) if floor is None else _around((own < floor).logical_not_(), margin, also)
        for own, also in zip(channels, needed, strict=True)
    ]
    floor = None  # frees a whole map
    for own, box in zip(channels, boxes, strict=True):
        values = own[:, :, *box] - logits[:, :1][:, :, *box] if exclusive else owned(own[:, :, *box])
        crops.append(Crop(values, box, size, outside))
    return crops


def crop_labels(label_map: Tensor, margin: int, needed: Sequence[Box | None]) -> list[Crop]:
    """The same of a label map's ``hard_logits``. A lone structure's is whole, as it is not sure anywhere."""
    crops, outside = [], torch.tensor(-HARD_LOGIT, device="cpu")
    for value, also in enumerate(needed, start=1):
        box = _around(label_map == value, margin, also) if len(needed) > 1 else whole(label_map.shape[2:])
        labels = label_map[:, :, *box]
        values = HARD_LOGIT * ((labels == value).float() - (labels == 0).float())
        crops.append(Crop(values, box, label_map.shape[2:], outside))
    return crops


def is_small(logits: Tensor) -> bool:
    """Whether crops are the whole map. A graph's shapes cannot depend on its input."""
    return logits[0].numel() <= _SMALL or torch.compiler.is_exporting()


def _bounding_box(mask: Tensor) -> Box | None:
    """Of all cases and channels. An empty mask has none."""
    axes = range(mask.ndim)
    places = [mask.view(torch.uint8).amax([other for other in axes if other != axis]).nonzero() for axis in axes[2:]]
    return tuple(slice(int(found[0]), int(found[-1]) + 1) for found in places) if len(places[0]) else None


def _around(mask: Tensor, margin: int, also: Box | None) -> Box:
    """An absent structure gets one voxel, so that no crop is empty."""
    boxes = [box for box in (_bounding_box(mask), also) if box] or [(slice(0, 1),) * (mask.ndim - 2)]
    return padded(hull(*boxes), margin, mask.shape[2:])
