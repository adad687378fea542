"""What every method returns. Metrics, calibration, writers and the report see nothing else of a method."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from uqmed import categorical

# The logit of a structure in voxels that the network never saw. No threshold reaches it.
ABSENT = -1000.0


class Resampler(Protocol):
    def __call__(self, maps: Tensor, fill: float | None = None) -> Tensor: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Mapping[str, Any]):
    """A batch of predictive distributions. It is a mapping of its fields, so that MONAI can decollate it."""

    features: Tensor  # (batch, n): pooled activations of the frozen network

    def __getitem__(self, name: str) -> Any:
        return {field.name: getattr(self, field.name) for field in fields(self)}[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def case(self, index: int) -> Self:
        """One case, as a batch of one."""
        cut: dict[str, Any] = {name: part[index : index + 1] for name, part in self.items() if torch.is_tensor(part)}
        return replace(self, **cut)

    @classmethod
    def join(cls, batches: list[Self]) -> Self:
        first = batches[0]
        if len(batches) == 1:
            return first
        names = [name for name, part in first.items() if torch.is_tensor(part)]
        joined: dict[str, Any] = {name: torch.cat([batch[name] for batch in batches]) for name in names}
        return replace(first, **joined)

    @property
    @abstractmethod
    def output(self) -> Tensor:
        """What the user deploys."""

    @property
    @abstractmethod
    def uncertainty(self) -> Tensor: ...

    @property
    @abstractmethod
    def raw(self) -> Tensor:
        """What a network's own postprocessing takes."""

    @abstractmethod
    def deployed_as(self, output: Tensor, masks: Tensor | None) -> Self:
        """With the result of that postprocessing as ``output``. It comes after any resampling."""

    @abstractmethod
    def scaled(self, scale: float, power: float = 1.0) -> Self:
        """Less confident for a scale above 1; a deviation is first raised to ``power``. ``output`` stays as it is."""

    @abstractmethod
    def resampled(self, resample: Resampler) -> Self: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousPrediction(Prediction):
    """A generalised Gaussian for each voxel, centred on the frozen network's output."""

    mean: Tensor
    std: Tensor
    beta: Tensor  # the shape: 1 is Laplace, 2 is Gauss

    @property
    def output(self) -> Tensor:
        return self.mean

    @property
    def uncertainty(self) -> Tensor:
        return self.std

    @property
    def raw(self) -> Tensor:
        return self.mean

    def deployed_as(self, output: Tensor, masks: Tensor | None) -> Self:
        return replace(self, mean=output)

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        return replace(self, std=self.std**power * scale)

    def resampled(self, resample: Resampler) -> Self:
        return replace(self, mean=resample(self.mean), std=resample(self.std), beta=resample(self.beta))


@dataclass(frozen=True, eq=False, kw_only=True)
class CategoricalPrediction(Prediction):
    """Class probabilities for each voxel, beside the frozen network's own logits."""

    logits: Tensor  # of the predictive distribution
    plain_logits: Tensor
    exclusive: bool  # softmax, else sigmoid
    use_mean: bool = False  # the masks follow ``logits``, not ``plain_logits``
    mutual_information: Tensor | None = None  # between the weights and the label
    logit_variance: Tensor | None = None  # in its place, where there are no samples
    agreement: Tensor | None = None  # (batch,): mean pairwise Dice of the weight samples
    # What the user's own postprocessing made of the logits, as it is written and as the structures' masks.
    deployed: Tensor | None = None
    deployed_masks: Tensor | None = None

    @cached_property
    def masks(self) -> Tensor:
        return categorical.masks(self.raw, self.exclusive) if self.deployed_masks is None else self.deployed_masks

    @property
    def raw(self) -> Tensor:
        return self.logits if self.use_mean else self.plain_logits

    def deployed_as(self, output: Tensor, masks: Tensor | None) -> Self:
        return replace(self, deployed=output, deployed_masks=masks)

    @cached_property
    def structure_logits(self) -> Tensor:
        return categorical.structure_logits(self.logits, self.exclusive)

    @cached_property
    def structure_probability(self) -> Tensor:
        return self.structure_logits.sigmoid()

    @cached_property
    def entropy(self) -> Tensor:
        if self.exclusive and self.logits.shape[1] > 2:
            return categorical.entropy(self.logits, exclusive=True)
        return categorical.entropy(self.structure_logits, exclusive=False)

    @property
    def probability(self) -> Tensor:
        return categorical.probabilities(self.logits, self.exclusive)

    @property
    def epistemic(self) -> Tensor:
        """The part of the entropy that comes from the weights; the rest is aleatoric."""
        if self.mutual_information is not None:
            return torch.minimum(self.mutual_information, self.entropy)
        if self.logit_variance is None:
            return torch.zeros_like(self.entropy)
        # A label's entropy is close to a Gaussian bump in its logit, whose expectation has a closed form.
        return self.entropy * (1 - torch.rsqrt(1 + self.logit_variance / (4 * math.log(2))))

    @property
    def output(self) -> Tensor:
        if self.deployed is not None:
            return self.deployed
        return categorical.to_label_map(self.masks) if self.exclusive else self.masks.to(torch.uint8)

    @property
    def uncertainty(self) -> Tensor:
        return self.entropy

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        return replace(self, logits=self.logits / scale)

    def resampled(self, resample: Resampler) -> Self:
        def logits(values: Tensor) -> Tensor:
            if not self.exclusive:
                return resample(values, ABSENT)
            return torch.cat([resample(values[:, :1], 0.0), resample(values[:, 1:], ABSENT)], dim=1)

        spreads: dict[str, Any] = {
            name: resample(self[name], 0.0)
            for name in ("mutual_information", "logit_variance")
            if self[name] is not None
        }
        if self.deployed_masks is not None:
            spreads["deployed_masks"] = resample(self.deployed_masks.to(torch.uint8), 0).bool()
        return replace(self, logits=logits(self.logits), plain_logits=logits(self.plain_logits), **spreads)
