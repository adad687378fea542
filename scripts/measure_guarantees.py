"""Measure a bundle's bounds, warning of shift and triage, with its shipped weights.

python scripts/measure_guarantees.py DATA mri_t1_t2_bayescap
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from resplitting import RESPLITS, resplit, run_cases, show
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from train_shipped import DATA_SETS

from uqmed.calibration.records import CaseRecord, patient_losses, patient_means, signals_of
from uqmed.calibration.shift import is_shifted
from uqmed.data import assign_splits, find_cases
from uqmed.data.structures import spread
from uqmed.errors import InputError
from uqmed.inferers.crops import stacked
from uqmed.metrics import regions
from uqmed.metrics.categorical import true_classes
from uqmed.metrics.observation import Observation
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import assess, shift_of
from uqmed.progress import tracked
from uqmed.workflow import Job
from uqmed.workflow.opening import open_job

Run = Sequence[tuple[CaseRecord, Observation]]
RECALIBRATION_PATIENTS = 25
SETS = DATA_SETS | {"medmnist_vvl": "medmnist/dermamnist.npz"}
CASES_A_KIND = 60
OTHER_KINDS = (
    *("ixi", "lidc", "isic", "hippocampus"),
    *(f"medmnist/{name}.npz" for name in ("dermamnist", "breastmnist", "chest_sample")),
)


def against_constant_width(test: Run, model: UncertaintyModel, factor: float) -> dict[str, object]:
    errors, reaches = [], []
    for _, case in test:
        head = regions.foreground(case.image, case.image.shape[2:], 0.08)
        errors.append((case.reference - case.prediction.output)[head].abs().numpy())
        upper = model.task.bounds(case.prediction, {"interval": factor}).upper
        reaches.append((upper - case.prediction.output)[head].numpy())
    error, reach = np.concatenate(errors), np.concatenate(reaches)
    coverage = float((error <= reach).mean())
    return {
        "coverage in the head": coverage,
        "narrower than constant width by": float(1 - reach.mean() / np.quantile(error, coverage)),
    }


def against_dilation(test: Run, margin: float) -> dict[str, object]:
    """Dilating an empty prediction adds nothing, so there the dilation is given the image's centre to start from."""
    radii, patients, ours, theirs = np.arange(0, 40, 0.25), [], [], []
    for record, case in test:
        truth, mask = true_classes(case)[0, 0].numpy() > 0, case.prediction.labels[0, 0].numpy() > 0
        if truth.any():
            outer, start = mask | (stacked(case.prediction.log_odds)[0, 0].numpy() >= -margin), mask.copy()
            start[tuple(side // 2 for side in mask.shape)] |= not mask.any()
            distance = ndimage.distance_transform_edt(~start)
            inside, size = (
                np.sort(values).searchsorted(radii, "right") for values in (distance[truth], distance.ravel())
            )
            patients.append(record.patient_id)
            ours.append([1 - outer[truth].mean(), outer.sum() / truth.sum()])
            theirs.append([1 - inside / truth.sum(), size / truth.sum()])
    (loss, ratio), (losses, ratios) = np.transpose(ours), np.swapaxes(theirs, 0, 1)
    mean_loss = float(patient_means(loss, np.array(patients)).mean())
    equal = np.abs(patient_means(losses, np.array(patients)).mean(0) - mean_loss).argmin()
    return {
        "outer mask: mean loss": mean_loss,
        "outer mask ÷ true area, median": float(np.median(ratio)),
        f"dilation by {radii[equal]} pixels: mean loss": float(
            patient_means(losses[:, equal], np.array(patients)).mean()
        ),
        "dilation ÷ true area, median": float(np.median(ratios[:, equal])),
    }


def p_values(model: UncertaintyModel, records: Sequence[CaseRecord]) -> dict[str, np.ndarray]:
    columns, _ = shift_of(model.calibration, signals_of(records))
    return {name: values for name, values in columns.items() if name.startswith("shift_p")}


def other_kinds(job: Job, data: Path, own: str) -> dict[str, object]:
    """Each image is decided by itself, without the help of the batch's test."""
    model, reader, figures = job.ready_model(), job.get("reader"), dict[str, object]()
    for name in (name for name in OTHER_KINDS if name != own):
        cases, outcomes = spread(find_cases(data / name, labelled=False).cases, CASES_A_KIND), Counter[str]()
        for case in tracked(cases, name):
            try:
                outcomes[assess(model, reader.sample(case, labelled=False)).row["decision"]] += 1
            except InputError:
                outcomes["refused"] += 1
        figures[name] = f"{outcomes['accept']} of {len(cases)} accepted, {outcomes['refused']} refused"
    return figures


def other_scanner(job: Job, folder: Path, ordinary: Sequence[CaseRecord]) -> None:
    model = job.ready_model()
    other = [record for record, _ in run_cases(job, find_cases(folder, labelled=True).cases)]
    usual_p, other_p = (p_values(model, records) for records in (ordinary, other))
    figures: dict[str, object] = {}
    for name in usual_p:
        truth = [0] * len(ordinary) + [1] * len(other)
        figures[f"{name}: AUROC of the p-value"] = float(roc_auc_score(truth, -np.append(usual_p[name], other_p[name])))
        figures[f"{name}: flagged, other scanner / ordinary"] = " / ".join(
            f"{is_shifted(p[name]).numpy().mean():.3f}" for p in (other_p, usual_p)
        )
    assert model.calibration.thresholds
    place = model.task.grids["interval"].searchsorted(model.calibration.thresholds.bounds["interval"].threshold)
    figures["mean loss before recalibration"] = float(patient_losses(other)["interval"][:, place].mean())
    show("The other scanner", figures)
    show(
        f"After recalibrating on {RECALIBRATION_PATIENTS} of its patients",
        {**resplit(model, other, RECALIBRATION_PATIENTS)},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ixi, ixi_other_scanner, lidc and isic")
    parser.add_argument("bundle", choices=SETS)
    parser.add_argument("--ckpt_dir", default="shipped", help="medmnist_vvl ships no weights")
    options = parser.parse_args()
    job = open_job(options.bundle, "infer", ckpt_dir=options.ckpt_dir, device="cpu")
    model = job.ready_model()
    thresholds = model.calibration.thresholds
    assert thresholds is not None
    whole_nodules = "whole_nodules" in job.config and job.get("whole_nodules")
    found = find_cases(options.data / SETS[options.bundle], labelled=True, whole_nodules=whole_nodules)
    cohort = assign_splits(found, purpose="train", seed=0, saved=None)
    calibration = [record for record, _ in run_cases(job, cohort.select("calibration"))]
    test = list(run_cases(job, cohort.select("test")))
    records = [record for record, _ in test]
    show(
        f"{RESPLITS} resplits of the calibration and test patients",
        {**resplit(model, calibration + records, thresholds.patients)},
    )
    if "interval" in thresholds.bounds:
        show("The test split", against_constant_width(test, model, thresholds.bounds["interval"].threshold))
        other_scanner(job, options.data / "ixi_other_scanner", records)
    elif "outer" in thresholds.bounds:
        show("The test split", against_dilation(test, thresholds.bounds["outer"].threshold))
    show("Images of other kinds", other_kinds(job, options.data, SETS[options.bundle]))


if __name__ == "__main__":
    main()
