"""Random changes to a batch, for test-time augmentation.

Each draws from a generator on the CPU and treats all cases alike, so a result depends on neither batch nor device.
Affine maps and blur act along the first two axes.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from monai.networks.layers import gaussian_1d, separable_filtering
from torch import Generator, Tensor
from torch.nn import functional as F

# Gives the changed batch, and what brings an output for it back to the place of the batch's own.
Perturbation = Callable[[Tensor, Generator], tuple[Tensor, Callable[[Tensor], Tensor]]]

_NOISE = 0.02  # of each channel's range
_ROTATION, _ZOOM, _SHIFT = math.radians(10), 0.1, 0.05
_BLUR, _CONTRAST, _COLOUR = 0.8, 0.1, 0.05


def noise(images: Tensor, generator: Generator) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    low, high = _extremes(images)
    draws = torch.randn(images.shape[1:], generator=generator, device="cpu")
    return images + _NOISE * (high - low) * draws.to(images), _in_place


def affine(images: Tensor, generator: Generator) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    turn, stretch, *shift = _uniform(4, generator).tolist()
    zoom, aspect = 1 + _ZOOM * stretch, images.shape[2] / images.shape[3]
    cos, sin = zoom * math.cos(_ROTATION * turn), zoom * math.sin(_ROTATION * turn)
    # Coordinates run from −1 to 1 along both axes, so an output of another size goes back by the same map.
    rows = [[cos, -sin * aspect, 2 * _SHIFT * shift[0]], [sin / aspect, cos, 2 * _SHIFT * shift[1]], [0, 0, 1]]
    matrix = torch.tensor(rows, device="cpu")
    return _warped(matrix, images), partial(_warped, matrix.inverse())


def corruption(images: Tensor, generator: Generator) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Gaussian blur, a change of contrast, and a gain for each channel."""
    blur, contrast = _uniform(2, generator).tolist()
    kernel = gaussian_1d(images.new_tensor(0.1 + _BLUR * (blur + 1) / 2), approx="sampled", normalize=True)
    images = _by_plane(lambda planes: separable_filtering(planes, [kernel, kernel], mode="replicate"), images)
    images = torch.lerp(images.mean(tuple(range(2, images.ndim)), keepdim=True), images, 1 + _CONTRAST * contrast)
    gains = 1 + _COLOUR * _uniform(images.shape[1], generator).view(-1, *[1] * (images.ndim - 2))
    return torch.lerp(_extremes(images)[0], images, gains.to(images)), _in_place


def _in_place(output: Tensor) -> Tensor:
    return output


def _uniform(count: int, generator: Generator) -> Tensor:
    return 2 * torch.rand(count, generator=generator, device="cpu") - 1


def _extremes(images: Tensor) -> tuple[Tensor, Tensor]:
    axes = tuple(range(2, images.ndim))
    return images.amin(axes, keepdim=True), images.amax(axes, keepdim=True)


def _warped(matrix: Tensor, images: Tensor) -> Tensor:
    def warp(planes: Tensor) -> Tensor:
        grid = F.affine_grid(matrix[:2].to(planes).expand(len(planes), 2, 3), list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, padding_mode="border", align_corners=False)

    return _by_plane(warp, images)


def _by_plane(change: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """A volume's slices pass for channels."""
    if images.ndim == 4:
        return change(images)
    return change(images.movedim(-1, 2).flatten(1, 2)).unflatten(1, (images.shape[1], -1)).movedim(2, -1)
