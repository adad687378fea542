"""From logits to a crop for each structure, slab by slab."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uqmed.categorical import HARD_LOGIT
from uqmed.inferers.blocks import owned
from uqmed.inferers.crops import ABSENT, OUTSIDE, Crop
from uqmed.inferers.slabs import ROWS, in_slabs
from uqmed.memory import HUGE, return_free_memory
from uqmed.structures.masks import Box, bounding_box, hull, padded, relative, sides, whole

_SMALL = 2**20  # logits; to look for boxes in fewer costs more than it saves


@dataclass(frozen=True)
class Extent:
    """What a crop holds. Beyond it a structure's probability is 0.

    Args:
        depths: For each map of logits: every voxel that lies less than this below the likeliest class, or below 0.
        margin: Further voxels on each side.
        needed: For each structure, a box to hold whatever its logits are.
    """

    depths: Sequence[float]
    margin: int
    needed: Sequence[Box | None]


class Cropper:
    """Keeps each structure's logit, which under a softmax is taken against the background's.

    That difference is linear in the logits, so resampling it gives what resampling all logits would. A slab waits
    until those within the margin have come, and then only a box of it is kept for each case and structure.
    """

    def __init__(self, size: Sequence[int], exclusive: bool, extent: Extent) -> None:
        self.size, self.exclusive, self.extent = size, exclusive, extent
        self._neighbours = -(-extent.margin // ROWS)
        self._waiting: deque[Sequence[Tensor]] = deque()
        self._spans: list[np.ndarray] = []
        self._pieces: list[list[tuple[int, Box, list[Tensor]]]] = [[] for _ in extent.needed]

    def add(self, *maps: Tensor) -> None:
        """The next rows of maps of logits that share their boxes."""
        for slab in in_slabs(maps):
            self._like, self._count = slab[0].new_empty(len(slab[0]), 1, 0), len(slab)
            self._spans.append(self._spans_in(slab))
            self._waiting.append(slab)
            if len(self._waiting) > self._neighbours:
                self._cut()

    def crops(self) -> list[Sequence[Crop]]:
        """For each map, those of all structures."""
        while self._waiting:
            self._cut()
        return [*zip(*map(self._joined, self._pieces), strict=True)]

    def _spans_in(self, slab: Sequence[Tensor]) -> np.ndarray:
        """For each case, structure and axis: the start and minus the stop of its box, which are infinite for none."""
        # Negated, so that NaN stays in the crop and is refused.
        is_far = [self._peak(maps) < -depth for maps, depth in zip(slab, self.extent.depths, strict=False)]
        near, first = ~torch.stack(is_far).all(0).cpu().numpy(), len(self._spans) * ROWS
        spans = np.full((*near.shape[:2], len(self.size), 2), np.inf)
        for case, index in np.ndindex(near.shape[:2]):
            found, needed = bounding_box(near[case, index][None]), self.extent.needed[index]
            if needed and needed[0].start < first + ROWS and needed[0].stop > first:
                found = hull(found or needed, needed)
            if found:
                spans[case, index] = [(span.start, -span.stop) for span in found]
        return spans

    def _peak(self, logits: Tensor) -> Tensor:
        """Over the slab's rows: how near each structure comes to the likeliest class."""
        if not self.exclusive:
            return logits.amax(2)
        rows = (row[:, 1:] - row.amax(1, keepdim=True) for row in logits.unbind(2))
        peak = next(rows)
        for row in rows:
            torch.maximum(peak, row, out=peak)
        return peak

    def _cut(self) -> None:
        place = len(self._spans) - len(self._waiting)
        slab, first = self._waiting.popleft(), place * ROWS
        spans = np.min(self._spans[max(place - self._neighbours, 0) : place + self._neighbours + 1], axis=0)
        for case, index in np.argwhere(np.isfinite(spans[:, :, 0, 0])).tolist():
            found = tuple(slice(int(start), -int(stop)) for start, stop in spans[case, index])
            plane = padded(found, self.extent.margin, self.size)[1:]
            parts = [maps[case][:, :, *plane] for maps in slab]
            values = [part[index + 1] - part[0] if self.exclusive else part[index].clone() for part in parts]
            self._pieces[index].append((case, (slice(first, first + slab[0].shape[2]), *plane), values))

    def _joined(self, pieces: list[tuple[int, Box, list[Tensor]]]) -> list[Crop]:
        """An absent structure gets one voxel, so that no crop is empty. The pieces are used up."""
        box = hull(*(box for _, box, _ in pieces)) if pieces else whole([1] * len(self.size))
        crops = []
        for _ in range(self._count):
            values = self._like.new_full((len(self._like), 1, *sides(box)), ABSENT)
            for case, own, parts in pieces:
                values[case, 0][relative(own, box)] = parts.pop(0)
            crops.append(Crop(values, box, self.size, OUTSIDE))
            if values.numel() > HUGE:
                return_free_memory()
        return crops


def whole_logits(logits: Tensor, exclusive: bool) -> list[Crop]:
    size, channels = logits.shape[2:], logits[:, int(exclusive) :].split(1, dim=1)
    return [Crop(own - logits[:, :1] if exclusive else owned(own), whole(size), size, OUTSIDE) for own in channels]


def is_small(logits: int) -> bool:
    """Whether crops are the whole map. A graph's shapes cannot depend on its input."""
    return torch.compiler.is_exporting() or logits <= _SMALL


def crop_labels(label_map: Tensor, margin: int, needed: Sequence[Box | None]) -> list[Crop]:
    """The crops of a label map's ``hard_logits``. A lone structure's is whole, as it is not sure anywhere."""
    crops, outside, size = [], torch.tensor(-HARD_LOGIT, device="cpu"), label_map.shape[2:]
    for value, also in enumerate(needed, start=1):
        box = whole(size)
        if len(needed) > 1:
            boxes = [*filter(None, (bounding_box((label_map == value).any(0)[0].cpu().numpy()), also))]
            box = padded(hull(*boxes or [whole([1] * len(size))]), margin, size)
        labels = label_map[:, :, *box]
        crops.append(Crop(HARD_LOGIT * ((labels == value).float() - (labels == 0).float()), box, size, outside))
    return crops
