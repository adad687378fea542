"""What corruptions and degradations share: a seed, and images of any number of dimensions."""

import copy
import zlib
from typing import Any, Self

import numpy as np
from monai.data import MetaTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor
from torch import Tensor

from uqmed.errors import InputError


class SeededTransform(Randomizable, Transform):
    """A dictionary transform with a random state of its own, which draws anew on each call."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.set_random_state(seed)

    def for_case(self, case_id: str) -> Self:
        """A copy whose draws depend on the seed and the case alone, and so not on the order of cases."""
        twin = copy.copy(self)
        twin.set_random_state(zlib.crc32(f"{self.seed}/{case_id}".encode()))
        return twin


def long_axes(image: Any) -> list[int]:
    """The spatial axes that are longer than one voxel, so that a volume of one slice counts as 2D."""
    axes = [axis for axis, side in enumerate(image.shape[1:]) if side > 1]
    if image.ndim not in (3, 4) or len(axes) < 2:
        raise InputError(f"Expected a 2D or 3D image with its channels first, got the shape {tuple(image.shape)}.")
    return axes


def squeezed(image: Any) -> Tensor:
    """A plain tensor of the channels and the long axes."""
    sides = [image.shape[axis + 1] for axis in long_axes(image)]
    return convert_to_tensor(image, track_meta=False).reshape(len(image), *sides)


def like(values: Tensor, image: Any) -> Any:
    """``values`` in their own number type, with the kind of array, the metadata and the shape of ``image``."""
    return convert_to_dst_type(values.reshape(-1, *image.shape[1:]), image, dtype=values.dtype)[0]


def size_in_voxels(image: Any) -> np.ndarray:
    """The image's longest side, counted in the voxels of each long axis."""
    axes = long_axes(image)
    spacing = np.ones(len(axes))
    if isinstance(image, MetaTensor):
        spacing = np.linalg.norm(image.affine.cpu().numpy()[:-1, axes], axis=0)
    return (np.take(image.shape[1:], axes) * spacing).max() / spacing
