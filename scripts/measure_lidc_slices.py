"""Score the shipped LIDC model slice by slice, as the literature on the patch set does. Its cases are whole nodules.

A slice's expected Dice is the model's regression on that slice's own scores, fitted on the slices of `val`.

python scripts/measure_lidc_slices.py DATA/lidc
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from resplitting import RESPLITS, show
from sklearn.metrics import roc_auc_score

from uqmed.calibration.quality import QualityModel
from uqmed.data import Case, assign_splits, find_cases
from uqmed.inferers import CategoricalPrediction
from uqmed.inferers.crops import stacked
from uqmed.metrics.categorical import true_classes
from uqmed.model.observing import observe
from uqmed.progress import tracked
from uqmed.tasks import OneObject
from uqmed.workflow import Job
from uqmed.workflow.opening import open_job

_NO_SCORES = ["patient", "dice", "predicted", "true", "is_end"]


def slices_of(job: Job, cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    model, reader, task = job.ready_model(), job.get("reader"), OneObject(by_shape=True, in_stack=True)
    for case in tracked(cases, "Predicting"):
        seen = observe(model, reader.sample(case, labelled=True))[0]
        logits, masks, truths = stacked(seen.prediction.logits), seen.prediction.labels > 0, true_classes(seen) > 0
        for place in range(count := masks.shape[-1]):
            own, mask, truth, image = (maps[..., [place]] for maps in (logits, masks, truths, seen.image))
            plain, sizes = torch.where(mask, 1.0, -1.0), (int(mask.sum()), int(truth.sum()))
            alone = CategoricalPrediction(logits=own, plain_logits=plain, exclusive=False, features=torch.zeros(1, 1))
            scores = task.scores(task.reduced(alone), image)
            dice = 2 * int((mask & truth).sum()) / sum(sizes) if any(sizes) else 1.0
            known = zip(_NO_SCORES, (case.patient_id, dice, *sizes, place in (0, count - 1)), strict=True)
            yield dict(known) | {name: float(values) for name, values in scores.items()}


def scores_in(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {name: table[name].to_numpy() for name in table.columns.drop(_NO_SCORES)}


def figures(table: pd.DataFrame) -> dict[str, float]:
    dice, is_poor = table["dice"], table["dice"] < table["dice"].mean()
    beyond = table[table["is_end"] & (table["true"] == 0)]
    senses = {"mean_entropy": 1, "size": -1, "soft_dice": -1, "expected_quality": -1}
    return {
        "Dice": dice.mean(),
        "Dice without the slices whose masks are both empty": dice[table["predicted"] + table["true"] > 0].mean(),
        "IoU": (dice / (2 - dice)).mean(),
        "end slices without a consensus that have a mask": (beyond["predicted"] > 0).mean(),
        **{f"AUROC of {name}": roc_auc_score(is_poor, sense * table[name]) for name, sense in senses.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ckpt_dir", default="shipped")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args()
    job = open_job("lidc_nodule_vvl", "infer", ckpt_dir=options.ckpt_dir, device="cpu")
    found = find_cases(options.data, labelled=True, whole_nodules=True)
    cohort = assign_splits(found, purpose="train", seed=0, saved=None)
    table = pd.DataFrame(slices_of(job, cohort.select("val")))
    quality, expected = QualityModel.fit(
        scores_in(table), table["dice"].to_numpy(), table["patient"].to_numpy(), (0, 1)
    )
    if options.split == "test":
        show("val, each patient left out of the regression", {**figures(table.assign(expected_quality=expected))})
        table = pd.DataFrame(slices_of(job, cohort.select("test")))
        expected = quality.expect(scores_in(table)).numpy()
    table["expected_quality"] = expected
    rows, rng = list(table.groupby("patient").indices.values()), np.random.default_rng(0)
    draws = (np.concatenate([rows[one] for one in rng.integers(len(rows), size=len(rows))]) for _ in range(RESPLITS))
    ranges = pd.DataFrame([figures(table.iloc[draw]) for draw in draws]).quantile([0.025, 0.975])
    shown = {name: "{:.3f} ({:.3f} to {:.3f})".format(value, *ranges[name]) for name, value in figures(table).items()}
    show(f"{options.split}: {len(table):,} slices of {len(rows)} patients", {**shown})


if __name__ == "__main__":
    main()
