"""Measure the verdicts on stored masks, as they are and with simulated damage. No fit or calibration sees damage.

python scripts/measure_structures.py DATA openkbp
"""

import argparse
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from resplitting import Damaged, resplit, show
from scipy import ndimage
from train_shipped import run_measured

from uqmed.calibration.records import CaseRecord
from uqmed.calibration.state import Calibration
from uqmed.data import find_cases
from uqmed.engines.calibrator import record_of
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import dices, paired
from uqmed.model.observing import observe
from uqmed.structures.masks import Mask, whole
from uqmed.structures.names import FEW
from uqmed.structures.shapes import Space, describe
from uqmed.workflow.opening import open_job

# The table, and its patients for fitting and for calibration. The others are tested.
SETS = {"openkbp": ("predicted.csv", 17, 28), "acdc": ("predicted.csv", 11, 19), "hn_oar": ("dataset.csv", 10, 19)}
RESPLITS = 50
_MOVE_MM, _CUT_SHARE, _BAD = 15, 0.6, 0.7


def damage(masks: Sequence[Mask], space: Space, rng: np.random.Generator) -> Iterator[tuple[str, list[Mask]]]:
    def changed(by_place: dict[int, Mask]) -> list[Mask]:
        return [by_place.get(index, mask) for index, mask in enumerate(masks)]

    first, second = rng.choice([index for index, mask in enumerate(masks) if mask.count], 2, replace=False)
    mask = masks[first]
    yield "swapped", changed({first: masks[second], second: mask})
    yield "missing", changed({first: Mask.empty(3)})

    direction = rng.normal(size=3)
    steps = np.round(_MOVE_MM * direction / np.linalg.norm(direction) / space.spacing).astype(int)
    moved = Mask.of(mask.values, steps + [span.start for span in mask.box])
    moved = Mask.of(moved.within(whole(space.shape)))
    yield "moved by 15 mm", [moved if index == first else other - moved for index, other in enumerate(masks)]

    left = mask.values.copy()
    planes = np.moveaxis(left, rng.integers(3), 0)[:: rng.choice([1, -1])]
    planes[: planes.sum((1, 2)).cumsum().searchsorted(_CUT_SHARE * mask.count) + 1] = False
    yield "60% cut off", changed({first: Mask.of(left, mask.box)})


def mixed_up(case: Observation, other: Observation) -> Iterator[tuple[str, list[Mask]]]:
    """Another grid would be refused, so the other patient's masks are stretched to this one."""
    size, masks = case.prediction.size, other.prediction.masks
    stretch = np.divide(size, other.prediction.size)
    arrays = (ndimage.zoom(mask.within(whole(other.prediction.size)), stretch, order=0) for mask in masks)
    yield "another patient's", [Mask.of(values) for values in arrays]
    yield "mirrored", [Mask.of(mask.within(whole(size))[::-1].copy()) for mask in case.prediction.masks]


def damaged_versions(
    record: CaseRecord, case: Observation, other: Observation | None, rng: np.random.Generator
) -> list[Damaged]:
    assert record.examination and record.examination.units.truths
    units, was_good, versions = record.examination.units, record.examination.units.truths.dice >= _BAD, []
    image = case.image[0, 0].numpy() if case.has_image else None
    rounds = [damage(case.prediction.masks, units.space, rng) for _ in range(3 if len(was_good) <= FEW else 1)]
    for kind, masks in chain(*rounds, mixed_up(case, other) if other and case.has_image else ()):
        spoiled = np.flatnonzero(was_good & (dices(paired(masks, case.annotation)) < _BAD)).tolist()
        versions.append(Damaged(kind, replace(units, shapes=describe(masks, units.space, image)), spoiled))
    return versions


def timed_run(table: Path, patients: int, folder: Path) -> str:
    """From so many patients' masks to the report."""
    cases = pd.read_csv(table).dropna(axis=1, how="all")
    cases = cases[cases["patient_id"].isin(cases["patient_id"].unique()[:patients])]
    for column in cases.columns.intersection(["image", "label", "prediction"]):
        cases[column] = [str(table.parent.absolute() / path) for path in cases[column]]
    cases.to_csv(folder / "dataset.csv", index=False)
    (folder / "labels.json").write_bytes((table.parent / "labels.json").read_bytes())
    places = ["--dataset_dir", str(folder / "dataset.csv"), "--output_dir", str(folder / "run")]
    return run_measured([sys.executable, "-m", "uqmed", "run", "stored_predictions", "all", *places])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=SETS)
    options = parser.parse_args()
    name, fitting, calibration = SETS[options.name]
    table, rng = options.data / options.name / name, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        print(f"All stages on {fitting + calibration} patients:", timed_run(table, fitting + calibration, Path(folder)))
        job = open_job("stored_predictions", "infer", ckpt_dir=f"{folder}/run/models", device="cpu")
        model, reader, records, damaged = job.ready_model(), job.get("reader"), [], []
    # Nothing that these patients taught it may stay.
    model.calibration = Calibration()
    before: deque[Observation] = deque(maxlen=2)  # a patient has at most two cases
    for case in find_cases(table, labelled=True).cases:
        observation, signals = observe(model, sample := reader.sample(case, labelled=True))
        records.append(replace(record_of(model, sample, observation, signals, losses=True), site=None))
        damaged.append(damaged_versions(records[-1], observation, before[0] if len(before) == 2 else None, rng))
        before.append(observation)
    figures = resplit(model, records, calibration, fitting, damaged, RESPLITS)
    show(f"{RESPLITS} resplits, with {fitting} patients for fitting and {calibration} for calibration", {**figures})


if __name__ == "__main__":
    main()
