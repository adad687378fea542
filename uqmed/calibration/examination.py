"""One case's structures with their verdicts: the bounds that follow, and the losses that calibrate those."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from uqmed.calibration.lesions import found_at
from uqmed.calibration.structure_model import dice_logit
from uqmed.calibration.units import Units, Verdicts
from uqmed.categorical import suffixes
from uqmed.structures import Structures


@dataclass(frozen=True, eq=False)
class Examination:
    structures: Structures
    units: Units
    verdicts: Verdicts | None = None
    objection: str = ""  # why a calibrated model has no verdicts

    @cached_property
    def suffixes(self) -> list[str]:
        return suffixes(len(self.structures))

    @cached_property
    def is_unit(self) -> np.ndarray:
        """Whether each structure gets a decision: it is judged, and was found or expected."""
        is_judged = np.array([member.is_judged for member in self.structures.members])
        return is_judged & (self.units.is_found | (self.verdicts.is_missing if self.verdicts else False))

    @cached_property
    def expected(self) -> np.ndarray:
        """Each one's Dice, which is taken as 0 where it is missing or implausible."""
        return np.nan_to_num(expit(self.verdicts.logit)) if self.verdicts else np.zeros(len(self.structures))

    @property
    def mean_expected(self) -> float:
        return float(self.expected[self.is_unit].sum() / max(self.is_unit.sum(), 1))

    @property
    def bound_names(self) -> dict[str, str]:
        names = {kind + self.suffixes[index]: kind for kind in ("dice", "margin") for index in self.structures.judged}
        return (
            names | {"missed" + self.suffixes[index]: "missed" for index in self.units.lesions} if self.verdicts else {}
        )

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """For each bound, the least threshold at which it holds for each of its units in this case."""
        truths, verdicts, scores = self.units.truths, self.verdicts, dict[str, np.ndarray]()
        if truths is None or verdicts is None:
            return {}
        dice = np.where(truths.dice >= 0.99, -np.inf, (verdicts.logit - dice_logit(truths.dice)) / verdicts.logit_scale)
        margin = (truths.distances[:, 2:] / verdicts.margin_scales).max(1)
        for index in np.flatnonzero(~np.isnan(verdicts.logit + truths.dice)).tolist():
            scores["dice" + self.suffixes[index]] = dice[[index]]
            if not np.isnan(margin[index]):  # else there is no true outline
                scores["margin" + self.suffixes[index]] = margin[[index]]
        for index, logits in verdicts.lesion_logits.items():
            if (covers := self.units.lesions[index].covers) is not None and covers.shape[1]:
                scores["missed" + self.suffixes[index]] = -found_at(self.units.lesions[index], logits)
        return scores

    def losses(self, grids: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: (each[:, None] > grids[name.partition("_")[0]]).mean(0) for name, each in self.scores.items()}

    def achieved(self, thresholds: Mapping[str, float]) -> dict[str, float]:
        found = {name: (each > thresholds[name]).mean() for name, each in self.scores.items() if name in thresholds}
        return {"loss_" + name: float(loss) for name, loss in found.items()}

    def dice_lower(self, index: int, thresholds: Mapping[str, float]) -> float:
        """NaN without a threshold."""
        if self.verdicts is None:
            return np.nan
        reach = thresholds.get("dice" + self.suffixes[index], np.nan) * self.verdicts.logit_scale[index]
        # A bound above the estimate would be as true, and only puzzle.
        lower = float(np.minimum(expit(self.verdicts.logit[index] - reach), self.expected[index]))
        return 0.0 if lower <= 0.01 else lower

    def margins(self, index: int, thresholds: Mapping[str, float]) -> np.ndarray:
        """Inward and outward, in the units of the case's space."""
        factor = thresholds.get("margin" + self.suffixes[index], np.nan)
        return factor * self.verdicts.margin_scales[index] if self.verdicts else np.full(2, np.nan)
