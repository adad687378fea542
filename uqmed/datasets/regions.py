"""Between the values in a label file and a network's channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqmed.categorical import to_label_map
from uqmed.data.wording import listed
from uqmed.errors import InputError


class Regions:
    """For each structure, the label values that belong to it. BraTS has ``[[1, 4], [1, 2, 4], [4]]``."""

    def __init__(self, values: Sequence[Sequence[int]], overlapping: bool) -> None:
        self.values = values
        self.overlapping = overlapping
        self._known = sorted({value for region in values for value in region})
        self.highest = self._known[-1]

    def reference(self, label_map: Tensor) -> Tensor:
        """A (1, 1, ...) map from a file, as the network's labels: a mask for each, or classes counted from 1."""
        masks = self._masks(label_map, "The label")
        return masks.to(torch.uint8) if self.overlapping else to_label_map(masks)

    def deployed(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """A postprocessed prediction as it is written, and its structures' masks."""
        structures = len(self.values)
        if output.shape[1] == 1:
            return output, output > 0 if structures == 1 else self._masks(output, "The postprocessed prediction")
        if output.shape[1] not in (structures, structures + 1):
            raise InputError(f"The postprocessing gives {output.shape[1]} channels for {structures} structures.")
        masks = output[:, -structures:] > 0
        return output if self.overlapping else to_label_map(masks), masks

    def _masks(self, label_map: Tensor, what: str) -> Tensor:
        if unknown := sorted(set(label_map.flatten().bincount().nonzero()[:, 0].tolist()) - {0, *self._known}):
            raise InputError(
                f"{what} holds the value {listed(unknown)}, for which the network has no class: it knows "
                f"{listed(self._known, most=12)}. Say which values each class has with --regions."
            )
        return torch.cat([torch.isin(label_map, label_map.new_tensor(region)) for region in self.values], dim=1)


def as_labels(postprocessed: Tensor) -> Tensor:
    labels = postprocessed.to(torch.uint8)
    if (labels != postprocessed).any():
        raise InputError(
            "The bundle's postprocessing gives values that are no labels from 0 to 255. "
            "End it with AsDiscreted, and wrap it again."
        )
    return labels
