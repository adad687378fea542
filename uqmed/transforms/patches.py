"""Patches of the size that a network takes."""

from collections.abc import Mapping, Sequence

from monai.transforms import RandomizableTransform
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
