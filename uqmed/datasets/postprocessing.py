"""A user's own postprocessing, and the label values that it and the label files have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import to_label_map
from uqmed.errors import InputError, listed
from uqmed.regrid import Grid, Regrid


class Regions:
    """For each structure, the label values that belong to it. BraTS has ``[[1, 4], [1, 2, 4], [4]]``."""

    def __init__(self, values: Sequence[Sequence[int]], overlapping: bool) -> None:
        self.values = values
        self.overlapping = overlapping
        self._known = sorted({value for region in values for value in region})

    def deployed(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """A postprocessed prediction as it is written, and as the network's labels."""
        structures = len(self.values)
        if output.shape[1] == 1:
            masks = output > 0 if structures == 1 else self._masks(output, "The postprocessed prediction")
            return output, self._labels(masks)
        if output.shape[1] not in (structures, structures + 1):
            raise InputError(f"The postprocessing gives {output.shape[1]} channels for {structures} structures.")
        labels = self._labels(output[:, -structures:] > 0)
        return output if self.overlapping else labels, labels

    def _labels(self, masks: Tensor) -> Tensor:
        return masks.to(torch.uint8) if self.overlapping else to_label_map(masks)

    def _masks(self, label_map: Tensor, what: str) -> Tensor:
        if unknown := sorted(set(label_map.flatten().bincount().nonzero()[:, 0].tolist()) - {0, *self._known}):
            raise InputError(
                f"{what} holds the value {listed(unknown)}, for which the network has no class: it knows "
                f"{listed(self._known, most=12)}. Say which values each class has with --regions."
            )
        return torch.cat([torch.isin(label_map, label_map.new_tensor(region)) for region in self.values], dim=1)


@dataclass(frozen=True, eq=False)
class Postprocessing:
    """The step from a network's raw output to what the user deploys, with the preprocessed image that it takes."""

    transform: Callable[[Tensor, MetaTensor], MetaTensor]
    inputs: MetaTensor
    regions: Regions | None

    def apply(self, raw: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        """The result on ``grid`` and on the CPU, and for a segmentation the same as the network's labels."""
        result = self.transform(raw, self.inputs)
        regrid, values = Regrid(Grid.of(result), grid), result.as_tensor()[None].cpu()
        if self.regions is None:
            return regrid(values.float()), None
        if (
            (labels := values.to(torch.uint8 if values.max() < 256 else torch.int32)) != values
        ).any() or labels.min() < 0:
            raise InputError(
                "The bundle's postprocessing gives values that are no labels. "
                "End it with AsDiscreted, and wrap it again."
            )
        return self.regions.deployed(regrid(labels, 0))
