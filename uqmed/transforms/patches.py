"""Patches of the size that a network takes."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.transforms import MapTransform, RandomizableTransform
from monai.utils import fall_back_tuple
from torch import Tensor
from torch.nn import functional as F


class Patchd(RandomizableTransform):
    """Cut ``image`` and ``label`` to one patch that shows what is labelled.

    A method that is fitted on a few patients needs the object in view. MONAI's crops by label are always random.

    Args:
        roi_size: The patch's size. ``None`` keeps the whole image.
        random: Whether the patch lies anywhere around a labelled voxel, or is centred on the middle one.
        pad: Whether a smaller image is padded to the size.
    """

    def __init__(self, roi_size: int | Sequence[int] | None, *, random: bool = True, pad: bool = True) -> None:
        super().__init__()
        self.roi_size = roi_size
        self.random = random
        self.pad = pad

    def __call__(self, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        image, label = data["image"], data["label"]
        if self.roi_size is None:
            return {"image": image, "label": label}
        shape = image.shape[1:]
        size = fall_back_tuple(self.roi_size, shape)
        # Of several channels the first may be the background.
        marked = (label[-1] > 0 if label.min() == -1 else label[-1] != 0).nonzero()
        anchor = [side // 2 for side in shape]
        if len(marked):
            anchor = marked[self.R.randint(len(marked)) if self.random else len(marked) // 2].tolist()
        region, padding = [slice(None)], list[int]()
        for place, side, wanted in zip(anchor, shape, size, strict=True):
            start = place - (self.R.randint(wanted) if self.random else wanted // 2)
            start = max(min(start, side - wanted), 0)
            region.append(slice(start, start + wanted))
            missing = max(wanted - side, 0) if self.pad else 0
            padding[:0] = [missing // 2, missing - missing // 2]  # as MONAI's sliding windows pad
        return {"image": F.pad(image[tuple(region)], padding), "label": F.pad(label[tuple(region)], padding)}


class WithNeighboursd(MapTransform):
    """Give each slice the one before it and the one after it as further channels.

    At the end of a stack the one neighbour stands twice, and a single slice is its own neighbour.

    Example:
        >>> data = WithNeighboursd(keys="image")({"image": torch.zeros(1, 64, 64, 9)})
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        found = dict(data)
        for key in self.key_iterator(data):
            last = data[key].shape[-1] - 1
            order = [min(1, last), *range(last + 1), max(last - 1, 0)]
            found[key] = torch.cat([data[key], data[key][..., order[:-2]], data[key][..., order[2:]]])
        return found


class OffCentred(RandomizableTransform):
    """With the chance ``prob``, move a 2D patch's object well away from the centre, and empty its label.

    Patch sets show no slice beyond their object's ends. From these a network learns what the centre then looks like.

    Example:
        >>> data = OffCentred(prob=0.1)({"image": image, "label": label})
    """

    def __call__(self, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.randomize(None)
        if not self._do_transform:
            return dict(data)
        height, width = data["image"].shape[1:]
        reach = min(height, width) // 3
        angle, distance = self.R.uniform(0, 2 * math.pi), self.R.uniform(0.6, 1) * reach
        top, left = (reach + round(distance * part) for part in (math.sin(angle), math.cos(angle)))
        image, label = (
            F.pad(data[key], [reach] * 4, mode="reflect")[:, top : top + height, left : left + width]
            for key in ("image", "label")
        )
        near = (slice(side // 2 - side // 10, side // 2 + side // 10 + 1) for side in (height, width))
        return dict(data) if label[:, *near].any() else {"image": image, "label": torch.zeros_like(label)}
