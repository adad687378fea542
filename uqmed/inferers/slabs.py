"""A volume's maps in thin slabs along its first axis, so that each can be reduced before the next exists."""

from collections.abc import Callable, Iterator, Sequence

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.inferers import SlidingWindowInferer
from monai.utils import ensure_tuple_rep, fall_back_tuple
from torch import Tensor
from torch.nn import functional as F

from uqmed.structures.masks import Box, intersection, relative, sides

Several = Callable[[Tensor], Sequence[Tensor]]

ROWS = 4  # of each slab but the last


def in_slabs(maps: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Views of whole maps."""
    return zip(*(each.split(ROWS, dim=2) for each in maps), strict=True)


class Joined:
    """Puts slabs together. The map takes memory only as it is filled."""

    def __init__(self, rows: int) -> None:
        self.map: Tensor | None = None
        self._rows, self._filled = rows, 0

    def add(self, slab: Tensor) -> None:
        if self.map is None:
            self.map = slab.new_empty(*slab.shape[:2], self._rows, *slab.shape[3:])
        self.map[:, :, self._filled : self._filled + slab.shape[2]] = slab
        self._filled += slab.shape[2]


def sliding_slabs(window: SlidingWindowInferer, image: Tensor, predictor: Several) -> Iterator[Sequence[Tensor]]:
    """The bits that ``window`` gives for a batch of one. A slab comes as soon as no further window reaches it."""
    size, is_large = image.shape[2:], image.shape[2:].numel() > (window.cpu_thresh or torch.inf)
    device, windows_device = window.device or ("cpu" if is_large else image.device), window.sw_device or image.device
    roi = fall_back_tuple(window.roi_size, size)
    lacking = [max(side - length, 0) for side, length in zip(roi, size, strict=True)]
    if any(lacking):
        ends = [end for count in reversed(lacking) for end in (count // 2, count - count // 2)]
        image = F.pad(image, ends, window.padding_mode, window.cval)
    overlaps = zip(roi, image.shape[2:], ensure_tuple_rep(window.overlap, len(size)), strict=True)
    steps = [side if side == length else max(int(side * (1 - overlap)), 1) for side, length, overlap in overlaps]
    boxes = dense_patch_slices(image.shape[2:], roi, steps)
    weights = compute_importance_map(roi, window.mode, window.sigma_scale, windows_device, image.dtype)[None, None]

    inside = tuple(slice(count // 2, count // 2 + length) for count, length in zip(lacking, size, strict=True))
    starts = range(inside[0].start, inside[0].stop, ROWS)
    waiting = {start: (slice(start, min(start + ROWS, inside[0].stop)), *inside[1:]) for start in starts}
    sums: dict[int, list[Tensor]] = {}

    def add(totals: Sequence[Tensor], slab: Box, parts: Sequence[Tensor], box: Box) -> None:
        if common := intersection(box, slab):
            for total, part in zip(totals, parts, strict=True):
                total[:, :, *relative(common, slab)] += part[:, :, *relative(common, box)]

    def blank(like: Tensor, slab: Box) -> Tensor:
        """In the image's precision, as MONAI's sums are."""
        return like.new_zeros(*like.shape[:2], *sides(slab), dtype=image.dtype, device=device)

    for first in range(0, len(boxes), window.sw_batch_size):
        batch, later = boxes[first : first + window.sw_batch_size], boxes[first + window.sw_batch_size :][:1]
        outputs = predictor(torch.cat([image[:, :, *box] for box in batch]).to(windows_device))
        for index, box in enumerate(batch):
            parts = [(maps[index : index + 1] * weights).to(device, maps.dtype) for maps in outputs]
            for start, slab in waiting.items():
                if start < box[0].stop:
                    sums[start] = sums.get(start) or [blank(part, slab) for part in parts]
                    add(sums[start], slab, parts, box)
        for start in [start for start, slab in waiting.items() if not later or slab[0].stop <= later[0][0].start]:
            weight, each = blank(weights, slab := waiting.pop(start)), weights.to(device)
            for box in boxes:
                add([weight], slab, [each], box)
            yield [total.div_(weight) for total in sums.pop(start)]
