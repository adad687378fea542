"""The few numbers that calibration keeps of each case."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

if TYPE_CHECKING:
    from uqmed.calibration.examination import Examination


@dataclass(frozen=True)
class Signals:
    """What a batch shows without labels. Every array has one row for each case."""

    scores: dict[str, np.ndarray]  # the first is the case's uncertainty
    features: np.ndarray
    appearance: np.ndarray
    layouts: tuple[np.ndarray, ...] = ()  # of the images, which a picture and a volume have in different shapes
    agreements: tuple[np.ndarray, ...] = ()  # of their channels

    @property
    def uncertainty(self) -> np.ndarray:
        return next(iter(self.scores.values()))

    @classmethod
    def join(cls, batches: Sequence["Signals"]) -> "Signals":
        return cls(
            {name: np.concatenate([batch.scores[name] for batch in batches]) for name in batches[0].scores},
            np.concatenate([batch.features for batch in batches]),
            np.concatenate([batch.appearance for batch in batches]),
            tuple(layout for batch in batches for layout in batch.layouts),
            tuple(found for batch in batches for found in batch.agreements),
        )


@dataclass(frozen=True)
class CaseRecord:
    patient_id: str
    signals: Signals | None  # None where the model could not score the case, which then counts as the worst
    spatial_dims: int = 2
    site: str | None = None
    quality: float = np.nan
    losses: dict[str, np.ndarray] = field(default_factory=dict)  # of each bound, at each of its thresholds
    truth: str = ""  # a classifier's right answer
    lead: float = np.nan  # of a predicted image over the best linear map of the input
    is_networks_own: bool = False  # no window, resampling or postprocessing lay between the network and the result
    examination: "Examination | None" = None  # of a segmentation's structures


def signals_of(records: Sequence[CaseRecord]) -> Signals:
    return Signals.join([record.signals for record in records if record.signals])


def patient_numbers(records: Sequence[CaseRecord]) -> np.ndarray:
    """For each case its patient as 0, 1, 2, …, so that no id is stored."""
    return np.unique([record.patient_id for record in records], return_inverse=True)[1]


def patient_means(values: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """The mean over each patient's cases, along the first axis."""
    _, index, counts = np.unique(patients, return_inverse=True, return_counts=True)
    has_case = sparse.csc_array((np.ones(len(index)), index, np.arange(len(index) + 1)), (len(counts), len(index)))
    sums = has_case @ values.reshape(len(index), math.prod(values.shape[1:]))
    return (sums / counts[:, None]).reshape(len(counts), *values.shape[1:])


def case_weights(patients: np.ndarray) -> np.ndarray:
    """Weights under which every patient counts once."""
    _, index, counts = np.unique(patients, return_inverse=True, return_counts=True)
    return 1 / counts[index]


def require_numbered(patients: list[int]) -> int:
    """The number of cases, whose patients must be 0, 1, 2, …, as the highest number is taken for their count."""
    if not patients or set(patients) != set(range(len(set(patients)))):
        raise ValueError("patients must be numbered 0, 1, 2, …")
    return len(patients)


def doubles(values: Tensor | np.ndarray | float) -> Tensor:
    """Triage computes with PyTorch on the CPU, so that an exported graph runs the very same code."""
    return (values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))).to("cpu", torch.float64)


def patient_losses(records: Sequence[CaseRecord]) -> dict[str, np.ndarray]:
    """For each bound, the (patient, threshold) losses. Patients are exchangeable; their slices are not."""
    by_bound = defaultdict(list)
    for record in records:
        for name in record.losses:
            by_bound[name].append(record)
    return {
        name: patient_means(np.stack([record.losses[name] for record in having]), patient_numbers(having))
        for name, having in by_bound.items()
    }
