"""What ``summarise`` finds. Writers only show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from uqmed.calibration.shift import BatchShift
from uqmed.calibration.triage import Triage
from uqmed.metrics.statistics import Curve
from uqmed.structures import Structures
from uqmed.structures.rows import Row

Interval = tuple[float, float]


@dataclass(frozen=True)
class Promise:
    """One guarantee beside what was observed, where there are labels."""

    bound: str  # "interval", "outer", "inner_2", "volume", …
    sentence: str
    calibration_patients: int
    left_out: float | None = None  # the mean loss of the calibration patients, each left out in turn
    observed: float | None = None  # on this run's patients, in the sentence's own terms
    observed_words: str = ""  # what ``observed`` is a share of, such as "mean loss over 55 patients"
    interval: Interval | None = None
    broken: bool = False  # the whole interval lies on the wrong side of the promise


@dataclass(frozen=True)
class Skill:
    """The expected Dice beside the estimate without any feature, which is each structure's usual Dice."""

    where: str
    units: int
    error: float  # root mean square
    usual_error: float
    auroc: float | None  # for a Dice below the failure level
    usual_auroc: float | None
    adds_something: bool


@dataclass(frozen=True)
class Findings:
    """The results of one run over some cases."""

    stage: str  # "evaluate" or "infer"
    facts: Mapping[str, str]  # what ran on what: bundle, model, method, data, device, date
    quality_name: str  # "Dice", "PSNR" or "accuracy"
    rows: Sequence[Row]  # those of cases.csv
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    promises: Sequence[Promise] = ()
    triage: Triage | None = None
    origin: str = ""  # whom the promises were calibrated on
    batch_shift: BatchShift | None = None
    structures: Structures | None = None
    by_structure: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    skill: Skill | None = None
    lesion_notes: Sequence[str] = ()
    # The rest needs labels.
    headline: Sequence[str] = ()  # the names of the few metrics to show first
    metrics: Mapping[str, float] = field(default_factory=dict)
    intervals: Mapping[str, Interval] = field(default_factory=dict)  # 95%, from resampling patients
    sites: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    curves: Mapping[str, Curve] = field(default_factory=dict)

    @cached_property
    def covered(self) -> int:
        """The number of cases that the promises apply to."""
        return sum(row.get("guarantee") == "valid" for row in self.rows)

    @property
    def all_metrics(self) -> dict[str, float]:
        """With each of several structures' own, as in ``dice_liver``."""
        several = self.by_structure if len(self.by_structure) > 1 else {}
        return {
            **self.metrics,
            **{f"{key}_{name}": value for name, own in several.items() for key, value in own.items()},
        }

    @property
    def exceptions(self) -> str:
        if not (void := sum(row.get("guarantee") == "void" for row in self.rows)):
            return ""
        which = f"{void:,} of these cases" if self.covered else "these cases"
        return f"No guarantee applies to {which}. Their rows say why."

    @cached_property
    def class_names(self) -> list[str]:
        """A classifier's, in the order of its outputs. A model that gives maps has none."""
        columns = next((row for row in self.rows if "predicted_class" in row), {})
        return [column.removeprefix("probability_") for column in columns if column.startswith("probability_")]
