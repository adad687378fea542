"""What every method returns. Metrics, calibration, writers and the report see nothing else of a method."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from uqmed import categorical
from uqmed.inferers.blocks import blockwise, spans

# The logit of a structure in voxels that the network never saw. No threshold reaches it.
ABSENT = -1000.0


class Resampler(Protocol):
    def __call__(self, maps: Tensor, fill: float | None = None) -> Tensor: ...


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

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], Self]]:
        """Parts that are quick to work on, with their indices. A small prediction is its own, and keeps its maps."""
        for span in spans(self.raw):
            yield span, self._block(span)

    def _block(self, span: tuple[slice, ...]) -> Self:
        if not span:
            return self
        cut: dict[str, Any] = {name: part[span] for name, part in self.items() if getattr(part, "ndim", 0) > 2}
        return replace(self, **cut)

    def blockwise(self, function: Callable[[Self], Tensor]) -> Tensor:
        """``function(self)``, for a function that takes each voxel by itself."""
        parts = map(self._block, spans(self.raw))
        return blockwise(lambda _: function(next(parts)), self.raw)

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
    def compact_(self, *, labelled: bool, deployed: bool) -> None:
        """Give the same maps and metrics from less memory, once the case's scores have been taken.

        Like ``resample_``, it replaces one field after the other, so that a volume is never held twice. Both are
        for a fresh ``dataclasses.replace`` of a prediction, from which nothing has been derived.

        Args:
            labelled: Without a label there are no metrics, so what only they read is dropped.
            deployed: Whether ``deployed_as`` will give the output, so that any map can stand in for it until then.
        """

    def resample_(self, resample: Resampler) -> Self:
        waiting = [name for name, part in self.items() if getattr(part, "ndim", 0) > 2]
        while waiting:
            same = [name for name in waiting if self[name] is self[waiting[0]]]
            self._set(**dict.fromkeys(same, self._moved(same[0], resample)))
            waiting = [name for name in waiting if name not in same]
        return self

    def _moved(self, name: str, resample: Resampler) -> Tensor:
        return resample(self[name])

    def _set(self, **parts: Any) -> None:
        vars(self).update(parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousPrediction(Prediction):
    """A generalised Gaussian for each voxel, centred on the frozen network's output."""

    mean: Tensor
    std: Tensor
    beta: Tensor  # the shape: 1 is Laplace, 2 is Gauss; NaN once it has been dropped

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
        return self if scale == power == 1 else replace(self, std=blockwise(lambda std: std**power * scale, self.std))

    def compact_(self, *, labelled: bool, deployed: bool) -> None:
        if not labelled:
            self._set(beta=self.beta.new_full((len(self.beta),), math.nan))
            self._set(std=_own(self.std))
        self._set(mean=self.std if deployed else self.mean if labelled else _own(self.mean))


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
        if self.deployed_masks is not None:
            return self.deployed_masks
        return blockwise(lambda logits: categorical.masks(logits, self.exclusive), self.raw)

    def _block(self, span: tuple[slice, ...]) -> Self:
        block = super()._block(span)
        vars(block)["masks"] = self.masks[span]  # not found again for each use of each block
        return block

    @property
    def raw(self) -> Tensor:
        return self.logits if self.use_mean else self.plain_logits

    def deployed_as(self, output: Tensor, masks: Tensor | None) -> Self:
        return replace(self, deployed=output, deployed_masks=self.deployed_masks if masks is None else masks)

    @cached_property
    def structure_logits(self) -> Tensor:
        return _structure_logits(self.logits, self.exclusive)

    @cached_property
    def structure_probability(self) -> Tensor:
        return self.blockwise(lambda part: part.structure_logits.sigmoid())

    @cached_property
    def entropy(self) -> Tensor:
        if self.exclusive and self.logits.shape[1] > 2:
            return self.blockwise(lambda part: categorical.entropy(part.logits, exclusive=True))
        return self.blockwise(lambda part: categorical.entropy(part.structure_logits, exclusive=False))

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
        return self if scale == 1 else replace(self, logits=self.logits / scale)

    def compact_(self, *, labelled: bool, deployed: bool) -> None:
        """Two exclusive classes become one label, whose logit is their difference."""
        reads_plain = labelled or not (deployed or self.use_mean)
        if not labelled:
            self._set(mutual_information=None, logit_variance=None)
        if deployed:
            self._set(deployed_masks=self.masks)  # for a postprocessing that names none
            del vars(self)["masks"]
        if self.exclusive and self.logits.shape[1] == 2:
            self._set(exclusive=False, logits=_structure_logits(self.logits, exclusive=True))
            if reads_plain:
                self._set(plain_logits=_structure_logits(self.plain_logits, exclusive=True))
        if not reads_plain:
            self._set(plain_logits=self.logits)

    def _moved(self, name: str, resample: Resampler) -> Tensor:
        """Voxels that the network never saw are certain background."""
        maps = self[name]
        if maps.dtype == torch.bool:
            return resample(maps.to(torch.uint8), 0).bool()
        if name not in ("logits", "plain_logits"):
            return resample(maps, 0)
        if not self.exclusive:
            return resample(maps, ABSENT)
        moved = resample(maps, math.nan)
        moved[:, :1].nan_to_num_(0.0)
        moved[:, 1:].nan_to_num_(ABSENT)
        return moved


def _structure_logits(logits: Tensor, exclusive: bool) -> Tensor:
    return blockwise(lambda block: categorical.structure_logits(block, exclusive), logits) if exclusive else logits


def _own(maps: Tensor) -> Tensor:
    """A copy of maps that would keep a larger stack of channels in memory."""
    return maps.clone() if maps.untyped_storage().nbytes() > maps.nbytes else maps
