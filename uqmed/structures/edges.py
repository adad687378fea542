"""Whether an outline runs along the image's edges, whatever their contrast."""

from itertools import product

import numpy as np

from uqmed.structures.masks import Mask

_REACH = 2.0  # from a point to its neighbours, in the spacing's unit


def alignment(mask: Mask, image: np.ndarray, points: np.ndarray, spacing: dict[int, float]) -> float:
    """1 where the image's gradient is at right angles to the outline at all (point, axis) ``points``, and 0 by chance.

    It is the squared cosine between the image's and the mask's gradients, as a mean that strong edges count more in.
    ``spacing`` is that of the axes along which they are taken.
    """
    if (dims := len(spacing)) < 2:
        return np.nan
    steps = np.array(list(product((-1, 0, 1), repeat=dims)))
    reach = np.array([max(round(_REACH / size), 1) for size in spacing.values()])
    sobel = steps * (2 - np.abs(steps)).prod(1, keepdims=True) / (reach * list(spacing.values()))
    offsets = np.zeros((len(steps), image.ndim), int)
    offsets[:, list(spacing)] = steps * reach
    around = (points[:, None] + offsets).clip(0, np.subtract(image.shape, 1))
    in_box = around - [span.start for span in mask.box]
    held = in_box.clip(0, np.subtract(mask.values.shape, 1))
    of_mask = (mask.values[*np.moveaxis(held, 2, 0)] & (held == in_box).all(2)) @ sobel
    values = image[*np.moveaxis(around, 2, 0)].astype(float)
    of_image = (values - values[:, :1]) @ sobel  # exactly 0 where it is even
    strength = np.linalg.norm(of_mask, axis=1) * np.linalg.norm(of_image, axis=1)
    if not (has_edge := strength > 0).any():
        return 0.0
    squared_cosine = ((of_mask * of_image).sum(1)[has_edge] ** 2 / strength[has_edge]).sum() / strength.sum()
    return float((dims * squared_cosine - 1) / (dims - 1))
