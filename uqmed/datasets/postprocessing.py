"""A user's own postprocessing, and the label values that it and the label files have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import to_label_map
from uqmed.errors import InputError, listed
from uqmed.inferers.blocks import blockwise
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
            return output, (output > 0).view(torch.uint8) if structures == 1 else self._of_label_map(output)
        if output.shape[1] not in (structures, structures + 1):
            raise InputError(f"The postprocessing gives {output.shape[1]} channels for {structures} structures.")
        masks = output[:, -structures:] > 0
        return (output, masks.view(torch.uint8)) if self.overlapping else (to_label_map(masks),) * 2

    def _of_label_map(self, label_map: Tensor) -> Tensor:
        found = label_map.flatten().bincount().nonzero()[:, 0].tolist()
        if unknown := sorted({*found} - {0, *self._known}):
            raise InputError(
                f"The postprocessed prediction holds the value {listed(unknown)}, for which the network has no class: "
                f"it knows {listed(self._known, most=12)}. Say which values each class has with --regions."
            )
        values = torch.arange(found[-1] + 1, device="cpu")[None, None]
        table = torch.cat([torch.isin(values, values.new_tensor(region)) for region in self.values], dim=1)
        table = (table.byte() if self.overlapping else to_label_map(table))[0]
        return blockwise(lambda block: table[:, block[:, 0].long()].transpose(0, 1), label_map)


@dataclass(frozen=True, eq=False)
class InTwoSteps:
    """A postprocessing whose first step takes each voxel by itself, and so can run on slabs of the raw output."""

    voxelwise: Callable[[Tensor], Tensor]
    rest: Callable[[Tensor, MetaTensor], MetaTensor]

    def __call__(self, raw: Tensor, inputs: MetaTensor) -> MetaTensor:
        return self.rest(self.voxelwise(raw), inputs)


@dataclass(frozen=True, eq=False)
class Postprocessing:
    """The step from a network's raw output to what the user deploys, with the preprocessed image that it takes."""

    transform: Callable[[Tensor, MetaTensor], MetaTensor]
    inputs: MetaTensor
    regions: Regions | None

    def begin(self, raw: Tensor) -> Tensor:
        """What ``finish`` takes, of the raw output or of a slab of it. It may be a view of ``raw``."""
        return self.transform.voxelwise(raw) if isinstance(self.transform, InTwoSteps) else raw

    def finish(self, begun: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        """The result on ``grid`` and on the CPU, and for a segmentation the same as the network's labels."""
        result = (self.transform.rest if isinstance(self.transform, InTwoSteps) else self.transform)(begun, self.inputs)
        regrid, values = Regrid(Grid.of(result), grid), result.as_tensor()[None].cpu()
        if self.regions is None:
            return regrid(values.float()), None
        labels = values.to(torch.uint8 if float(values.max()) < 256 else torch.int32)
        if (labels != values).any() or labels.min() < 0:
            raise InputError(
                "The bundle's postprocessing gives values that are no labels. "
                "End it with AsDiscreted, and wrap it again."
            )
        return self.regions.deployed(regrid(labels, 0))
