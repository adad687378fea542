"""What a task has to say about predictions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal

import numpy as np
import torch
from torch import Tensor, nn

from uqmed import processes
from uqmed.calibration.scales import best_temperature
from uqmed.errors import InputError
from uqmed.inferers.base import Batches, Fitness, UncertaintyInferer
from uqmed.inferers.predictions import Prediction
from uqmed.metrics.failures import below_average
from uqmed.metrics.observation import Observation, P
from uqmed.metrics.statistics import MetricSet, Statistics
from uqmed.regrid import Regrid
from uqmed.structures import Annotation, Structures

# Logits, finely spaced around zero and reaching ±200.
MARGINS = np.sinh(np.linspace(-6, 6, 1201))


@dataclass(frozen=True)
class Bounds:
    """The bounds of a batch. ``None`` stands for one that calibration left out."""

    lower: Tensor | None = None
    upper: Tensor | None = None
    volumes: dict[str, Tensor] = field(default_factory=dict)  # in voxels


@dataclass(frozen=True)
class Needs:
    """A reduced prediction must serve bounds at ``thresholds`` after ``regrid``, and with a ``label`` the metrics."""

    thresholds: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    label: Any = None
    regrid: Regrid | None = None
    is_replaced: bool = False  # the output will be a postprocessing's, or a file's

    @property
    def everything(self) -> bool:
        """Whether metrics or a caller may read any of its maps."""
        return self.label is not None or self.regrid is None

    @property
    def plain(self) -> bool:
        """Whether the frozen network's own logits are read again."""
        return self.everything or not self.is_replaced


class Task(ABC, Generic[P]):
    """A task's scores, quality, losses and bounds. Engines, calibration and writers never ask which task it is."""

    name: ClassVar[str]
    predicts: ClassVar[type[Prediction]]
    default_methods: ClassVar[tuple[str, ...]]  # the first that applies to a network is taken
    labels: ClassVar[Literal["image", "mask", "class"]]
    also_exported: ClassVar[tuple[str, ...]] = ()  # what a graph gives beside the output, its uncertainty and bounds
    quality_name: ClassVar[str]
    quality_range: ClassVar[tuple[float, float]]
    failure_level: float | None  # a quality below this is a failure, unless the user sets another
    headline: ClassVar[tuple[str, ...]]  # the metrics that are shown first
    # The scores that are reported as failure detectors: 1 where a high score means a failure, else −1.
    detectors: ClassVar[dict[str, int]]
    # For each kind of bound: the thresholds to try, in the order of falling loss, and the loss in words.
    grids: ClassVar[dict[str, np.ndarray]]
    loss_words: ClassVar[dict[str, str]]

    structures: Structures | None = None  # a segmentation's, once its network is known

    def __init__(self, **options: Any) -> None:
        self.options = options  # stored with the model, to build the same task again

    def check_method(self, inferer: UncertaintyInferer) -> None:
        if not issubclass(inferer.returns, self.predicts):
            raise InputError(
                f"The method {inferer.name!r} does not serve {self.name}. Use {self.default_methods[0]!r}."
            )

    def check_failure_threshold(self, given: float | None) -> None:
        """Refuse a level of the user's that the task's quality has no use for."""

    def adapted(self, network: nn.Module, example: Tensor) -> nn.Module:
        """The network as methods call it. One whose output does not suit the task is refused."""
        return network

    def as_label(self, label: Tensor | Annotation, prediction: Any, size: Sequence[int] | None) -> Tensor | Annotation:
        """A case's label as the later steps take it, given an inferer's prediction and any other grid's size."""
        return label

    def maps(self, prediction: P, bounds: Bounds, structures: Structures | None) -> dict[str, Tensor]:
        """Those that there are, as they are written. ``structures`` gives the label values."""
        maps = {"prediction": prediction.output, "uncertainty": prediction.uncertainty}
        maps |= {"lower": bounds.lower, "upper": bounds.upper, "probability": prediction.probability}  # type: ignore[dict-item]
        return {name: values for name, values in maps.items() if values is not None}

    def reduced(self, prediction: Any, needs: Needs = Needs()) -> P:
        """An inferer's prediction as all later steps take it, still on the network's grid."""
        return prediction

    def reduced_slabs(self, slabs: Iterator[Any], size: Sequence[int], needs: Needs) -> P:
        """The same from an inferer's ``slabs``, which make up a map of ``size``."""
        raise NotImplementedError

    @abstractmethod
    def likelihood(self, output: Tensor, label: Tensor) -> Tensor:
        """The mean negative log-likelihood of a batch of the network's raw output."""

    @abstractmethod
    def raw_quality(self, output: Tensor, label: Tensor) -> Tensor:
        """The quality of each case in a batch of the network's raw output."""

    def fitness(self, run: Callable[[Tensor], Tensor], batches: Batches) -> Fitness:
        """How well a function from images to raw outputs does, for methods that choose a setting by it."""
        raise NotImplementedError

    @abstractmethod
    def scale_statistics(self, observation: Observation[P]) -> Statistics: ...

    @abstractmethod
    def scales(self, sums: Statistics) -> dict[str, float]:
        """From added-up ``scale_statistics``. The entries ``scale`` and ``power`` go to the inferer."""

    @abstractmethod
    def scores(self, prediction: P, images: Tensor) -> dict[str, Tensor]:
        """Numbers for each case that need no label. The first is the case's uncertainty."""

    @abstractmethod
    def quality(self, observation: Observation[P]) -> float: ...

    def failed(self, quality: np.ndarray) -> np.ndarray:
        """The cases that a failure detector should find."""
        return below_average(quality)

    def truth(self, observation: Observation[P]) -> str:
        """The right answer, where the task has few and always giving the commonest is a rival."""
        return ""

    def lead(self, observation: Observation[P]) -> float:
        """By how much the quality exceeds that of the best linear map of the input, where that is a rival."""
        return np.nan

    def answers(self, observation: Observation[P], bounds: Bounds) -> dict[str, str | float]:
        """What the case's row says in place of maps."""
        return {}

    @abstractmethod
    def bound_names(self, prediction: P) -> dict[str, str]:
        """Each bound's name and kind."""

    def named(self, key: str) -> str:
        """``volume_liver`` for ``volume_1``."""
        return re.sub(
            r"\d+", lambda number: self.structures[int(number[0]) - 1].name if self.structures else number[0], key
        )

    def bound_words(self, name: str) -> str:
        """What completes "at most 10% …" for a bound."""
        return self.loss_words[name.partition("_")[0]]

    @abstractmethod
    def losses(self, observation: Observation[P]) -> dict[str, np.ndarray]:
        """The case's loss at each threshold of each bound that it bears on."""

    @abstractmethod
    def bounds(self, prediction: P, thresholds: Mapping[str, float]) -> Bounds: ...

    @abstractmethod
    def achieved(self, observation: Observation[P], bounds: Bounds) -> dict[str, float]:
        """The loss of each bound as it is written, named ``loss_<bound>``, and the bounds' sizes."""

    @abstractmethod
    def metrics(self, scales: Mapping[str, float]) -> MetricSet[P]: ...


def shared_fitness(qualities: Tensor, nll_by_temperature: np.ndarray) -> Fitness:
    """Of all processes' validation cases, so that they choose alike."""
    of_cases, sums = zip(*processes.gathered((qualities.cpu(), nll_by_temperature)), strict=True)
    return Fitness(float(torch.cat(of_cases).mean()), best_temperature(np.sum(sums, axis=0))[1])


def count_above(values: Tensor, grid: np.ndarray) -> np.ndarray:
    """How many of the values exceed each point of a rising grid."""
    places = torch.bucketize(values.float(), torch.as_tensor(grid, dtype=torch.float32, device=values.device))
    return len(values) - torch.bincount(places, minlength=len(grid) + 1).cumsum(0)[:-1].cpu().numpy()
