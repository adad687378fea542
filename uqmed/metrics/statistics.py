"""Sums that add up over voxels, cases and patients, so that memory does not grow with the voxels seen."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from uqmed.inferers.blocks import blocks
from uqmed.metrics.observation import Observation, P

Statistics = dict[str, np.ndarray]
Curve = dict[str, list[float]]

RESAMPLES = 200


class MetricSet(ABC, Generic[P]):
    """The metrics of one kind of prediction."""

    @abstractmethod
    def measure(self, observation: Observation[P]) -> Statistics: ...

    def brief(self, observation: Observation[P]) -> Statistics:
        """The fewest sums from which ``summarise`` gives the headline figures."""
        return self.measure(observation)

    @abstractmethod
    def summarise(self, sums: Statistics) -> dict[str, float]:
        """The metrics of whatever ``sums`` cover: one case, one patient or all."""

    @abstractmethod
    def curves(self, sums: Statistics) -> dict[str, Curve]: ...


class PatientSums:
    """Statistics by patient, which give pooled metrics, patients' means, and intervals from resampling patients."""

    def __init__(self, metric_set: MetricSet) -> None:
        self.metric_set = metric_set
        self.patients: dict[str, Statistics] = {}

    def add(self, patient_id: str, statistics: Statistics) -> None:
        self.patients[patient_id] = total([self.patients.get(patient_id, {}), statistics])

    def pooled(self) -> Statistics:
        return total(self.patients.values())

    def patient_means(self) -> dict[str, float]:
        values = _by_name(self.metric_set.summarise(sums) for sums in self.patients.values())
        return {name: float(np.mean(each)) for name, each in values.items()}

    def intervals(self) -> dict[str, tuple[float, float]]:
        pooled = self.pooled()
        stacks = {
            name: np.stack([sums.get(name, 0 * like) for sums in self.patients.values()])
            for name, like in pooled.items()
        }
        return percentile_intervals(
            self.metric_set.summarise({name: np.tensordot(counts, stack, 1) for name, stack in stacks.items()})
            for counts in resampled_counts(len(self.patients))
        )


def total(parts: Iterable[Statistics]) -> Statistics:
    sums: Statistics = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums[name] + value if name in sums else value
    return sums


def resampled_counts(patients: int) -> Iterator[np.ndarray]:
    """How often each patient is drawn, for each bootstrap resample. One patient gives none."""
    if patients > 1:
        yield from np.random.default_rng(0).multinomial(patients, np.full(patients, 1 / patients), RESAMPLES)


def percentile_intervals(resamples: Iterable[Mapping[str, float]]) -> dict[str, tuple[float, float]]:
    """The central 95% of each metric's values."""
    ends = {name: np.quantile(values, [0.025, 0.975]) for name, values in _by_name(resamples).items()}
    return {name: (float(low), float(high)) for name, (low, high) in ends.items()}


def _by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return values


def counted(values: Tensor | float) -> np.ndarray:
    """(sum, count), for ``means``."""
    values = torch.as_tensor(values)
    return np.array([float(values.sum(dtype=torch.float64)), values.numel()])


def mean_in(region: Tensor, function: Callable[..., Tensor], *maps: Tensor) -> float:
    """The mean of ``function(*maps)`` over a region."""
    sums = (function(*parts).where(inside, 0).sum(dtype=torch.float64) for inside, *parts in blocks(region, *maps))
    return float(sum(sums) / region.count_nonzero())


def means(sums: Statistics) -> dict[str, float]:
    """The mean of each statistic that ``counted`` made. A mean of nothing is left out."""
    return {name: float(pair[0] / pair[1]) for name, pair in sums.items() if pair.shape == (2,) and pair[1] > 0}


def calibration_errors(sums: Statistics) -> dict[str, float]:
    """The ECE of each table ``…by_confidence``, whose rows are the count, the confidence and the number right."""
    tables = {name: table for name, table in sums.items() if name.endswith("by_confidence") and table[0].sum() > 0}
    return {
        name.replace("by_confidence", "ece"): float(np.abs(confidence - right).sum() / count.sum())
        for name, (count, confidence, right) in tables.items()
    }


def reliability_curves(sums: Statistics, name: str) -> dict[str, Curve]:
    """From such a table, and from those of the plain and the tempered logits."""
    curves = {}
    for variant in ("", "plain_", "tempered_"):
        if (table := sums.get(variant + name)) is not None:
            count, confidence, right = table[:, table[0] > 0]
            curves[variant + "reliability"] = {"x": (confidence / count).tolist(), "y": (right / count).tolist()}
    return curves


def binned(bins: Tensor, length: int, *values: Tensor) -> np.ndarray:
    """For each bin, the count and then the sum of each of ``values``."""
    rows = [torch.bincount(bins, weights, length) for weights in (None, *(value.double() for value in values))]
    return torch.stack([row.double() for row in rows]).cpu().numpy()


def co_moments(x: Tensor, y: Tensor) -> np.ndarray:
    x, y = x.double(), y.double()
    return np.array([len(x), *torch.stack([x.sum(), y.sum(), x @ x, y @ y, x @ y]).tolist()])


def correlation(moments: np.ndarray) -> float | None:
    """Pearson's, from ``co_moments``. A constant has none."""
    count, x, y, xx, yy, xy = moments
    spread_x, spread_y = count * xx - x * x, count * yy - y * y
    if spread_x <= 1e-9 * count * xx or spread_y <= 1e-9 * count * yy:
        return None
    return float((count * xy - x * y) / np.sqrt(spread_x * spread_y))


def merge_bins(table: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Add up the columns of a ``binned`` table that share a group, and drop empty groups."""
    merged = np.stack([np.bincount(groups, row) for row in table])
    return merged[:, merged[0] > 0]
