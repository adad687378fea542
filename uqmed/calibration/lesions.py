"""Which candidates are lesions, how many lesions are missed, and which candidates to keep."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import model_validator
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from uqmed.calibration.guarantees import conformal_threshold
from uqmed.calibration.records import patient_means
from uqmed.calibration.units import Candidates
from uqmed.stored import Array, Record, require_shapes

OVERLAP = 0.1  # of a candidate that makes it true, and of a lesion that makes it found
_TIE = 1e-4


class LesionModel(Record):
    """A logistic regression of whether a candidate is true."""

    names: list[str]
    slopes: Array
    intercept: float

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_shapes(self, slopes=(len(self.names),))
        return self

    @classmethod
    def fit(cls, cases: Sequence[Candidates]) -> Self:
        names = [name for name in cases[0].features if all(name in case.features for case in cases)]
        cases = [case for case in cases if case.is_true is not None]
        table = np.vstack([np.empty((0, len(names))), *(_table(case, names) for case in cases)])
        is_true = np.concatenate([np.empty(0, bool), *(case.is_true for case in cases)])
        if len(set(is_true)) < 2:
            return cls(
                names=names, slopes=np.zeros(len(names)), intercept=logit((is_true.sum() + 1) / (len(is_true) + 2))
            )
        centre, spread = table.mean(0), table.std(0).clip(1e-3)
        fitted = LogisticRegression().fit((table - centre) / spread, is_true)
        slopes = fitted.coef_[0] / spread
        return cls(names=names, slopes=slopes, intercept=fitted.intercept_[0] - centre @ slopes)

    def __call__(self, candidates: Candidates) -> np.ndarray:
        return (_table(candidates, self.names) @ self.slopes + self.intercept).clip(-50, 50)


class LesionRule(Record):
    """What the calibration patients set for one structure, beside the bound on missed lesions."""

    keep_from: float | None  # a candidate's logit; None where too few patients had candidates
    never_proposed: float | None  # the mean share of a patient's lesions that no candidate covers
    patients: int  # with lesions

    @classmethod
    def fit(cls, cases: Sequence[tuple[Candidates, np.ndarray, int]], rate: float) -> Self:
        """Each case has its candidates' logits and its patient. At most ``rate`` of candidates are false and kept."""
        scores = np.concatenate([[], *(np.where(case.is_true, -np.inf, logits) for case, logits, _ in cases)])  # type: ignore[arg-type]
        owners = np.concatenate([[], *(np.full(len(logits), patient) for _, logits, patient in cases)])
        threshold = max(conformal_threshold(scores, owners, rate) + _TIE, 0) if len(scores) else np.inf
        levels = [(found_at(case, logits), patient) for case, logits, patient in cases]
        lost = np.array([(np.isinf(each).mean(), patient) for each, patient in levels if len(each)]).reshape(-1, 2)
        return cls(
            keep_from=threshold if np.isfinite(threshold) else None,
            never_proposed=patient_means(*lost.T).mean() if len(lost) else None,
            patients=len(set(lost[:, 1])),
        )


def found_at(candidates: Candidates, logits: np.ndarray) -> np.ndarray:
    """For each true lesion, the highest logit down to which candidates have to be shown to find it, or −∞."""
    assert candidates.covers is not None
    order = np.argsort(-logits)
    needed = (candidates.covers[order].cumsum(0) < OVERLAP - 1e-9).sum(0)
    return np.append(logits[order], -np.inf)[needed]


def _table(candidates: Candidates, names: Sequence[str]) -> np.ndarray:
    return np.column_stack([candidates.features[name] for name in names])
