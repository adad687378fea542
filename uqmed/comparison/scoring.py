"""One row of a comparison: a model's metrics on the cases of one condition."""

import math
import re
import time
from dataclasses import replace
from statistics import fmean

import torch

from uqmed.datasets.sample import Sample
from uqmed.engines.predictions import predict_together
from uqmed.metrics.statistics import Statistics, total
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row, assess
from uqmed.summary import summarise

_SCORES = {"uncertainty": 1, "unscaled_uncertainty": 1}
# What a comparison shows of ``summarise``, beside the task's own metrics.
_SHOWN = re.compile(
    r"failure_(?!aurc).*|loss_.*|set_size|foreground_width|triage_accepted_share|shift_flagged(_mahalanobis)?"
)


class Scores:
    """Names with ``unscaled_`` are of the method as it was fitted, without calibration's scale or temperature."""

    def __init__(self, model: UncertaintyModel) -> None:
        self.model = model
        self._metrics = model.task.metrics({})
        self._rows: list[Row] = []
        self._unscaled: Statistics = {}
        self._seconds = 0.0

    @torch.no_grad()
    def add(self, batch: list[Sample]) -> None:
        started, inferer = time.perf_counter(), self.model.inferer
        predictions = predict_together(self.model, batch)
        predictions[0].features.cpu()  # waits for a GPU
        self._seconds += time.perf_counter() - started
        for sample, prediction in zip(batch, predictions, strict=True):
            case = assess(self.model, sample, prediction)
            unscaled = case.observation.prediction.scaled(inferer.scale ** (-1 / inferer.power), 1 / inferer.power)
            self._unscaled = total(
                [self._unscaled, self._metrics.brief(replace(case.observation, prediction=unscaled))]
            )
            sums, uncertainty = self._metrics.brief(case.observation), float(unscaled.uncertainty.mean())
            # A settled row skips the test of the batch, which would hide how methods differ in their decisions.
            self._rows.append(case.row | {"_sums": sums, "_settled": True, "unscaled_uncertainty": uncertainty})

    def summary(self, usual_quality: float | None) -> dict[str, float]:
        """As Abboud et al. have it, a case has failed below ``usual_quality``, the model's mean on clean cases."""
        metrics = summarise(
            self.model, self._rows, bootstrap=False, scores=_SCORES, usual_quality=usual_quality
        ).metrics
        unscaled = self._metrics.summarise(self._unscaled)
        found = {"cases": metrics["cases"], "quality": fmean(row["quality"] for row in self._rows)}
        for name in (name for name in metrics if name in unscaled or _SHOWN.fullmatch(name)):
            found[name.replace("failure_unscaled_", "unscaled_failure_")] = metrics[name]
        found |= {f"unscaled_{name}": value for name, value in unscaled.items()}
        found["predict_seconds"] = self._seconds / len(self._rows)
        return {name: value for name, value in found.items() if math.isfinite(value)}
