"""The scaling of an image that is to be restored."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from uqmed.errors import InputError


@dataclass(frozen=True)
class Units:
    """From an image's own units to 0..1. Colour channels share a scale, and modalities have one each."""

    low: Tensor
    span: Tensor

    @classmethod
    def of(cls, image: Tensor, holes: Tensor | None) -> Self:
        known = image.flatten(1) if holes is None else image[:, ~holes]
        if not known.numel():
            raise InputError("The mask covers the whole image. It has to be 1 in the holes and 0 elsewhere.")
        is_colour = image.ndim == 3 and len(image) == 3
        low, high = (known.reshape(1, -1) if is_colour else known).aminmax(dim=1)
        if (high - low <= 1e-5 * high.abs()).all():  # interpolation leaves a blank image nearly so
            cure = "Check the export." if holes is None else "Check that the mask is 1 in the holes and 0 elsewhere."
            raise InputError(f"The image is blank: all its known values are equal. {cure}")
        shape = (-1, *[1] * (image.ndim - 1))
        return cls(low.view(shape), torch.where(high > low, high - low, 1).view(shape))

    def apply(self, maps: Tensor) -> Tensor:
        return (maps - self.low) / self.span

    def undo(self, maps: Tensor) -> Tensor:
        return maps * self.span.to(maps) + self.low.to(maps)

    def undo_all(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        """A result's maps, by name. A deviation has no offset."""
        return {
            name: each * self.span.to(each) if name == "uncertainty" else self.undo(each) for name, each in maps.items()
        }
