"""What every method returns. Metrics, calibration, writers and the report see nothing else of a method."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from uqmed import categorical
from uqmed.inferers.blocks import blockwise, owned
from uqmed.regrid import Regrid


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(Mapping[str, Any]):
    """A batch of predictive distributions. It is a mapping of its fields, so that MONAI can decollate it."""

    features: Tensor  # (batch, n): pooled activations of the frozen network

    def __getitem__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))

    def case(self, index: int) -> Self:
        """One case of an inferer's batch, as a batch of one."""
        cut: dict[str, Any] = {name: part[index : index + 1] for name, part in self.items() if torch.is_tensor(part)}
        return replace(self, **cut)

    def beside_its_maps(self) -> Self:
        """With each case's numbers on the device of the maps, which a window inferer may have put anywhere."""
        device = self.raw.device
        moved: dict[str, Any] = {name: part.to(device) for name, part in self.items() if torch.is_tensor(part)}
        return replace(self, **moved)

    @classmethod
    def join(cls, batches: list[Self]) -> Self:
        first = batches[0]
        names = [name for name, part in first.items() if torch.is_tensor(part) and len(batches) > 1]
        joined: dict[str, Any] = {name: torch.cat([batch[name] for batch in batches]) for name in names}
        return replace(first, **joined)

    @property
    @abstractmethod
    def output(self) -> Tensor:
        """What the user deploys."""

    @property
    @abstractmethod
    def uncertainty(self) -> Tensor: ...

    @abstractmethod
    def scaled(self, scale: float, power: float = 1.0) -> Self:
        """Less confident for a scale above 1; a deviation is first raised to ``power``. ``output`` stays as it is."""

    @property
    def raw(self) -> Tensor:
        """Of an inferer's prediction: what a network's own postprocessing takes."""
        return self.output

    @property
    def probability(self) -> Tensor | None:
        return None

    def class_names(self, members: Tensor | None = None) -> list[list[str]] | None:
        """The classes that each case has among ``members``, by default its answer. Only a classifier has names."""
        return None

    @property
    def spatial_dims(self) -> int:
        """A volume of one slice counts as 2D. A classifier's answer has no extent."""
        return sum(side > 1 for side in self.size)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.output.shape[2:])

    @property
    def total(self) -> float:
        """What flips and turns keep, and resampling or a postprocessing changes."""
        return float(categorical.totals(self.output).sum())

    def pruned(self, *, labelled: bool, postprocessed: bool) -> Self:
        """A copy with only what ``resampled`` needs: no maps for metrics without a label, nor for a replaced output."""
        raise NotImplementedError

    def resampled(self, regrid: Regrid, output: Tensor | None = None, labels: Tensor | None = None) -> Self:
        """On another grid, on the CPU. ``output`` and its ``labels`` lie there already, and replace the network's."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousPrediction(Prediction):
    """A generalised Gaussian for each voxel, centred on the frozen network's output."""

    mean: Tensor
    std: Tensor
    beta: Tensor | None  # the shape, which only metrics read: 1 is Laplace, 2 is Gauss

    @property
    def output(self) -> Tensor:
        return self.mean

    @property
    def uncertainty(self) -> Tensor:
        return self.std

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        return self if scale == power == 1 else replace(self, std=blockwise(lambda std: std**power * scale, self.std))

    def pruned(self, *, labelled: bool, postprocessed: bool) -> Self:
        if labelled:
            return self
        std = owned(self.std)
        return replace(self, mean=std if postprocessed else owned(self.mean), std=std, beta=None)

    def resampled(self, regrid: Regrid, output: Tensor | None = None, labels: Tensor | None = None) -> Self:
        mean = regrid(self.mean.cpu()) if output is None else output
        beta = None if self.beta is None else regrid(self.beta.cpu())
        return replace(self, mean=mean, std=regrid(self.std.cpu()), beta=beta)


@dataclass(frozen=True, eq=False, kw_only=True)
class Categorical(Prediction):
    """Class probabilities, whose uncertainty is their entropy."""

    exclusive: bool  # softmax, else sigmoid
    use_mean: bool = False  # the answer follows the method's logits, not the frozen network's
    mutual_information: Tensor | None = None  # between the weights and the label
    logit_variance: Tensor | None = None  # in its place, where there are no samples
    agreement: Tensor | None = None  # (batch,): mean pairwise Dice of the weight samples
    agreements: Tensor | None = None  # (batch, structure): the same of each

    @property
    def epistemic(self) -> Tensor:
        """The part of the entropy that comes from the weights; the rest is aleatoric."""
        if self.mutual_information is not None:
            return torch.minimum(self.mutual_information, self.uncertainty)
        if self.logit_variance is None:
            return torch.zeros_like(self.uncertainty)
        # A label's entropy is close to a Gaussian bump in its logit, whose expectation has a closed form.
        return self.uncertainty * (1 - torch.rsqrt(1 + self.logit_variance / (4 * math.log(2))))


@dataclass(frozen=True, eq=False, kw_only=True)
class CategoricalPrediction(Categorical):
    """All logits, as an inferer gives them. A task reduces them at once, to a segmentation or to an answer."""

    logits: Tensor  # of the predictive distribution
    plain_logits: Tensor  # the frozen network's own; for a stored label map, that map in bytes

    @property
    def raw(self) -> Tensor:
        return self.logits if self.use_mean else self.plain_logits

    @property
    def output(self) -> Tensor:
        if not self.raw.is_floating_point():
            return self.raw
        return self.raw.argmax(1, keepdim=True) if self.exclusive else (self.raw > 0).byte()

    @property
    def uncertainty(self) -> Tensor:
        return categorical.entropy(self.logits, self.exclusive)

    @property
    def probability(self) -> Tensor:
        return categorical.probabilities(self.logits, self.exclusive)

    def scaled(self, scale: float, power: float = 1.0) -> Self:
        return self if scale == 1 else replace(self, logits=self.logits / scale)
