"""What calibration keeps of a case's structures. A unit is one structure in one case."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uqmed.structures.shapes import Space


@dataclass(frozen=True, eq=False)
class Truths:
    """What a reference adds, for each structure, with NaN where there is nothing to measure."""

    is_annotated: np.ndarray
    dice: np.ndarray
    voxels: np.ndarray
    shapes: np.ndarray
    distances: np.ndarray  # (structure, 4), as in ``Distances``


@dataclass(frozen=True, eq=False)
class Candidates:
    """The possible lesions of one structure."""

    features: dict[str, np.ndarray]
    voxels: np.ndarray
    places: np.ndarray  # (candidate, axis): the index of each one's centre
    is_predicted: np.ndarray  # else only its probabilities propose it
    # With a reference:
    is_true: np.ndarray | None = None
    covers: np.ndarray | None = None  # (candidate, lesion): the share of each true lesion that it covers
    true_voxels: np.ndarray | None = None
    true_places: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Units:
    shapes: np.ndarray  # (structure, column), as ``describe`` gives them
    evidence: dict[str, np.ndarray]  # from probabilities, samples and folds
    space: Space
    is_metric: bool  # in millimetres and the patient's directions, else in hundredths of a picture's side
    lesions: dict[int, Candidates] = field(default_factory=dict)
    truths: Truths | None = None
    unlisted: Sequence[int] = ()  # as in ``Observation``

    @property
    def is_found(self) -> np.ndarray:
        return ~np.isnan(self.shapes[:, 0])


@dataclass(frozen=True, eq=False)
class Verdicts:
    """What a ``StructureModel`` says of each structure. The numbers are NaN unless it is found and plausible."""

    objections: list[str]
    is_missing: np.ndarray
    logit: np.ndarray  # of the expected Dice
    logit_scale: np.ndarray
    margin_scales: np.ndarray  # (structure, 2): inward and outward
    lesion_logits: dict[int, np.ndarray]  # of each candidate's chance to be a lesion
