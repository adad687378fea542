"""The shift benchmark: seven kinds of corruption after Hendrycks and Dietterich (ICLR 2019), at five severities."""

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import fft, special
from torch import Tensor
from torch.nn import functional as F

from uqmed.errors import InputError
from uqmed.transforms.seeded import SeededTransform, like, size_in_voxels, squeezed

_ZOOMS = 12
_KNOTS = 8  # of the elastic field, along the longest side
_MOST_CLASSES = 32
_SURROUNDINGS = 0.1  # the deviation of a Gaussian, as a share of the longest side


class NotApplicable(InputError):
    """The corruption has no meaning for this kind of image."""


class Corruption(SeededTransform):
    """Corrupts the ``image`` of a dictionary, shaped (channel, ...) in 2D or 3D, and keeps it within its range.

    Intensities are shares of the image's own range, and lengths are shares of its longest side. Three channels in 2D
    are colour and share a range. Any others are modalities with a range each.

    Args:
        severity: From 1 to 5.
    """

    strengths: ClassVar[tuple[float, float, float, float, float]]

    def __init__(self, severity: int, seed: int = 0) -> None:
        if severity not in range(1, 6):
            raise InputError(f"Unknown severity {severity!r}. Choose from: 1, 2, 3, 4, 5.")
        super().__init__(seed)
        self.severity = int(severity)
        self.strength = self.strengths[self.severity - 1]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data["image"]
        values = squeezed(image).float()
        axes = tuple(range(0 if _is_colour(values) else 1, values.ndim))
        low, high = values.amin(axes, keepdim=True), values.amax(axes, keepdim=True)
        unit = (values - low) / torch.where(high > low, high - low, 1)
        changed = self.corrupt(unit.cpu(), size_in_voxels(image)).to(values).clamp(0, 1)
        return {**data, "image": like(torch.lerp(low, high, changed), image)}

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        """Of an image in 0..1, whose longest side has ``size`` voxels along each axis."""
        raise NotImplementedError


class GaussianNoised(Corruption):
    """Adds white noise. The strength is its standard deviation."""

    strengths = (0.04, 0.08, 0.12, 0.18, 0.26)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        generator = torch.Generator().manual_seed(self.R.randint(2**31))
        return image + self.strength * torch.randn(image.shape, generator=generator)


class DefocusBlurd(Corruption):
    """Averages over a disc, or a ball in 3D. The strength is its radius."""

    strengths = (0.01, 0.015, 0.022, 0.032, 0.045)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        # The disc's own transfer function is true for radii below a voxel too.
        x = np.maximum(self.strength * _wave_numbers(image, size), 1e-3)
        return _filtered(image, 2 * special.j1(x) / x if len(size) == 2 else 3 * (np.sin(x) - x * np.cos(x)) / x**3)


class ZoomBlurd(Corruption):
    """Averages over zooms about the centre. The strength is the largest zoom divided by the smallest.

    The zooms lie on both sides of 1, so that outlines stay where the label has them.
    """

    strengths = (1.08, 1.14, 1.2, 1.28, 1.38)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        total = torch.zeros_like(image)
        for zoom in self.strength ** np.linspace(-0.5, 0.5, _ZOOMS):
            zoomed = image
            for axis, side in enumerate(image.shape[1:], start=1):
                places = ((torch.arange(side) - (side - 1) / 2) / zoom + (side - 1) / 2).clamp(0, side - 1)
                before = places.long().clamp_max(side - 2)
                share = (places - before).reshape(-1, *[1] * (image.ndim - axis - 1))
                zoomed = zoomed.index_select(axis, before).lerp_(zoomed.index_select(axis, before + 1), share)
            total += zoomed
        return total / _ZOOMS


class Brightnessd(Corruption):
    """Adds the strength to every value, so that the brightest parts burn out."""

    strengths = (0.1, 0.2, 0.3, 0.4, 0.5)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        return image + self.strength


class Contrastd(Corruption):
    """Multiplies each value's distance from the mean of its surroundings by the strength, as haze does.

    Around the whole image's mean it would be a linear map, which any scaling of the image undoes.
    """

    strengths = (0.6, 0.4, 0.3, 0.2, 0.1)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        surroundings = _filtered(image, np.exp(-0.5 * (_SURROUNDINGS * _wave_numbers(image, size)) ** 2))
        return torch.lerp(surroundings, image, self.strength)


class Saturationd(Corruption):
    """Multiplies each pixel's distance from its grey by the strength. Only colour pictures have a saturation."""

    strengths = (1.4, 1.9, 2.6, 3.6, 5.0)

    def corrupt(self, image: Tensor, size: np.ndarray) -> Tensor:
        if len(image) == 1 or bool((image == image[:1]).all()):
            raise NotApplicable("Saturation does not apply to a grey image.")
        if not _is_colour(image):
            raise NotApplicable(f"Saturation does not apply to {len(image)} modalities, only to colour pictures.")
        return torch.lerp(image.mean(0, keepdim=True), image, self.strength)


class Elasticd(Corruption):
    """Deforms by a smooth random field. The strength is the root mean square shift along each axis.

    A ``label`` of the image's size moves along: masks to the nearest neighbour, images linearly. It counts as masks if
    its type is an integer or it holds at most 32 different whole numbers. A boolean ``covered`` says where a label
    image has data, and stays true where all that was blended was covered.
    """

    strengths = (0.005, 0.009, 0.014, 0.02, 0.028)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image, result = data["image"], dict(data)
        grid = self._grid(squeezed(image).shape[1:], size_in_voxels(image))
        for key in ("image", "label", "covered"):
            if tuple(getattr(data.get(key), "shape", ()))[1:] != tuple(image.shape[1:]):
                continue
            values = squeezed(data[key])
            is_mask = key == "label" and _is_mask(values)
            mode = "nearest" if is_mask else "bilinear"
            moved = F.grid_sample(values.float()[None], grid.to(values.device), mode, "border", align_corners=True)[0]
            if key == "covered":
                moved = moved > 1 - 1e-4
            result[key] = like(moved.to(values.dtype) if is_mask else moved, data[key])
        return result

    def _grid(self, shape: torch.Size, size: np.ndarray) -> Tensor:
        # Gaussian bumps on knots that are placed by the image's size give one field at any resolution.
        knots = torch.arange(-1, _KNOTS + 2)
        field = torch.from_numpy(self.R.standard_normal((len(shape), *[len(knots)] * len(shape)))).float()
        for side, length in zip(shape, size, strict=True):
            bumps = (-(((torch.arange(side) + 0.5) * _KNOTS / length - knots[:, None]) ** 2) / 1.5).exp()
            field = field.movedim(1, -1) @ bumps
        field *= self.strength / field.square().mean().sqrt()
        still = torch.meshgrid([torch.linspace(-1, 1, side) for side in shape], indexing="ij")
        places = [still[axis] + field[axis] * 2 * size[axis] / (side - 1) for axis, side in enumerate(shape)]
        return torch.stack(places[::-1], -1)[None]


CORRUPTIONS: dict[str, type[Corruption]] = {
    "gaussian_noise": GaussianNoised,
    "defocus_blur": DefocusBlurd,
    "zoom_blur": ZoomBlurd,
    "brightness": Brightnessd,
    "contrast": Contrastd,
    "saturation": Saturationd,
    "elastic": Elasticd,
}


def _wave_numbers(image: Tensor, size: np.ndarray) -> np.ndarray:
    """Of each of the image's cosines, in radians along its longest side."""
    waves = [np.pi * np.arange(side) / side * length for side, length in zip(image.shape[1:], size, strict=True)]
    return np.sqrt(sum(wave**2 for wave in np.ix_(*waves)))


def _filtered(image: Tensor, transfer: np.ndarray) -> Tensor:
    """Cosines mirror the borders."""
    axes = range(1, image.ndim)
    return torch.from_numpy(fft.idctn(fft.dctn(image.numpy(), axes=axes) * transfer.astype(np.float32), axes=axes))


def _is_colour(image: Tensor) -> bool:
    return image.ndim == 3 and len(image) == 3


def _is_mask(label: Tensor) -> bool:
    if not label.is_floating_point():
        return True
    return torch.equal(label, label.round()) and len(label.unique()) <= _MOST_CLASSES
