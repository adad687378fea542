"""One row of a comparison: a model's metrics on the cases of one condition."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from uqmed.calibration.shift import is_shifted
from uqmed.datasets.sample import Sample
from uqmed.engines.predictions import predict_together
from uqmed.inferers import Prediction
from uqmed.metrics import failures
from uqmed.metrics.statistics import Statistics, total
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row, assess


class Tally:
    """Names with ``unscaled_`` are of the method as it was fitted, without calibration's scale or temperature."""

    def __init__(self, model: UncertaintyModel) -> None:
        self.model = model
        self._metrics = model.task.metrics({})
        self._sums: dict[str, Statistics] = {"": {}, "unscaled_": {}}
        self._rows: list[Row] = []
        self._seconds = 0.0

    @torch.no_grad()
    def add(self, batch: list[Sample]) -> None:
        started = time.perf_counter()
        predictions = predict_together(self.model, batch)
        predictions[0].features.cpu()  # waits for a GPU
        self._seconds += time.perf_counter() - started
        for sample, prediction in zip(batch, predictions, strict=True):
            self._add_case(sample, prediction)

    def _add_case(self, sample: Sample, prediction: Prediction) -> None:
        case, inferer = assess(self.model, sample, prediction), self.model.inferer
        unscaled = case.observation.prediction.scaled(inferer.scale ** (-1 / inferer.power), 1 / inferer.power)
        for prefix, observation in (
            ("", case.observation),
            ("unscaled_", replace(case.observation, prediction=unscaled)),
        ):
            self._sums[prefix] = total([self._sums[prefix], self._metrics.brief(observation)])
        self._rows.append(case.row | {"unscaled_uncertainty": float(unscaled.uncertainty.mean())})

    def summary(self, usual_quality: float | None) -> dict[str, float]:
        """As Abboud et al. have it, a case has failed below ``usual_quality``, the model's mean on clean cases."""
        table = pd.DataFrame(self._rows).dropna(axis=1, how="all")
        quality = table["quality"].to_numpy(float)
        failed = self.model.task.failed(quality) if usual_quality is None else quality < usual_quality
        found = {"cases": len(table), "quality": quality.mean(), **self._metrics.summarise(self._sums[""])}
        found |= {f"unscaled_{name}": value for name, value in self._metrics.summarise(self._sums["unscaled_"]).items()}
        found["failure_base_rate"] = failed.mean()
        for prefix, column, sign in (
            ("failure_uncertainty_", "uncertainty", 1),
            ("unscaled_failure_uncertainty_", "unscaled_uncertainty", 1),
            ("failure_expected_quality_", "expected_quality", -1),
        ):
            if column in table:
                detection = failures.detection(sign * table[column].to_numpy(float), failed)
                found |= {prefix + name: value for name, value in detection.items()}
        shares = table.filter(regex="^(loss_|set_size|foreground_width)").assign(
            triage_accepted_share=table["decision"] == "accept"
        )
        if "shift_p" in table:
            shares["shift_flagged"] = is_shifted(table["shift_p"].to_numpy()).numpy()
            shares["shift_flagged_mahalanobis"] = is_shifted(table["shift_p_mahalanobis"].to_numpy()).numpy()
        found |= shares.astype(float).groupby(table["patient_id"]).mean().mean().to_dict()
        found["predict_seconds"] = self._seconds / len(table)
        return {name: float(value) for name, value in found.items() if np.isfinite(value)}
