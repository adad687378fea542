"""A structure's logit, kept only in a box around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed.categorical import HARD_LOGIT
from uqmed.inferers.blocks import Span, owned
from uqmed.regrid import Box, Regrid

# The logit outside a crop, and where the network never looked. No threshold reaches it.
ABSENT = -1000.0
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

    def at(self, mask: Tensor) -> Tensor:
        """One case's values in a mask of ``size``, in no order."""
        inside = self.values[0, 0][mask[self.box]]
        return F.pad(inside, (0, int(mask.count_nonzero()) - len(inside)), value=float(self.outside))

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
        box = regrid.covering(self.box)
        values = Regrid(regrid.source.cut(self.box), regrid.target.cut(box))(self.values, float(self.outside))
        return replace(self, values=values, box=box, size=regrid.target.shape)


def stacked(crops: Sequence[Crop]) -> Tensor:
    """The whole maps, as channels."""
    first = crops[0]
    if all(crop.values.shape[2:] == tuple(crop.size) for crop in crops):
        return first.values if len(crops) == 1 else torch.cat([crop.values for crop in crops], dim=1)
    maps = first.values.new_empty(len(first.values), len(crops), *first.size)
    for channel, crop in zip(maps.split(1, dim=1), crops, strict=True):
        channel.fill_(crop.outside)[:, :, *crop.box] = crop.values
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
    crops = []
    for own, also in zip(logits[:, int(exclusive) :].split(1, dim=1), needed, strict=True):
        # Negated, so that NaN stays in the crop and is refused.
        box = tuple(slice(0, side) for side in size) if floor is None else _around(~(own < floor), margin, also)
        values = own[:, :, *box] - logits[:, :1][:, :, *box] if exclusive else owned(own[:, :, *box])
        crops.append(Crop(values, box, size, outside))
    return crops


def crop_labels(label_map: Tensor, margin: int, needed: Sequence[Box | None]) -> list[Crop]:
    """The same of a label map's ``hard_logits``."""
    crops, outside = [], torch.tensor(-HARD_LOGIT, device="cpu")
    for value, also in enumerate(needed, start=1):
        box = _around(label_map == value, margin, also)
        labels = label_map[:, :, *box]
        values = HARD_LOGIT * ((labels == value).float() - (labels == 0).float())
        crops.append(Crop(values, box, label_map.shape[2:], outside))
    return crops


def is_small(logits: Tensor) -> bool:
    """Whether crops are the whole map. A graph's shapes cannot depend on its input."""
    return logits[0].numel() <= _SMALL or torch.compiler.is_exporting()


def bounding_box(mask: Tensor) -> Box | None:
    """Of all cases and channels. An empty mask has none."""
    axes = range(mask.ndim)
    places = [mask.view(torch.uint8).amax([other for other in axes if other != axis]).nonzero() for axis in axes[2:]]
    return tuple(slice(int(found[0]), int(found[-1]) + 1) for found in places) if len(places[0]) else None


def _around(mask: Tensor, margin: int, also: Box | None) -> Box:
    """An absent structure gets one voxel, so that no crop is empty."""
    boxes = [box for box in (bounding_box(mask), also) if box] or [(slice(0, 1),) * (mask.ndim - 2)]
    return tuple(
        slice(max(min(span.start for span in spans) - margin, 0), min(max(span.stop for span in spans) + margin, side))
        for side, *spans in zip(mask.shape[2:], *boxes, strict=True)
    )
