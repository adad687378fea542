"""Measure wrapping and stored predictions, on what train_hippocampus.py made.

python scripts/measure_wrapping.py hippocampus
"""

import argparse
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from monai.bundle import ConfigWorkflow
from resplitting import RESPLITS, resplit, run_cases, show
from scipy import ndimage, stats
from sklearn.metrics import roc_auc_score
from train_shipped import run_measured

from uqmed.calibration.estimates import expected_quality
from uqmed.calibration.records import signals_of
from uqmed.data import assign_splits, find_cases
from uqmed.metrics import regions
from uqmed.metrics.categorical import true_classes
from uqmed.workflow.opening import open_job

UQMED = [sys.executable, "-m", "uqmed"]


def original_predictions(folder: Path) -> None:
    """Run the bundle with MONAI alone, and add its label maps to the tables as stored predictions."""
    for name in ("labelled", "remaining"):
        table, bundle = pd.read_csv(folder / name / "dataset.csv"), folder / "bundle"
        places = {
            "bundle_root": str(bundle),
            "output_dir": str(folder / "original"),
            "dataset::data": table[["image"]].to_dict("records"),
        }
        workflow = ConfigWorkflow(str(bundle / "configs/inference.json"), workflow_type="infer", **places)
        workflow.initialize()
        workflow.run()
        table["prediction"] = [
            str(folder / "original" / (Path(image).name.split(".")[0] + ".nii.gz")) for image in table["image"]
        ]
        table.to_csv(folder / name / "dataset.csv", index=False)


def measure(folder: Path, bundle: str, run: Path) -> None:
    job = open_job(bundle, "infer", ckpt_dir=str(run / "models"), device="cpu")
    model = job.ready_model()
    estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
    assert estimates and thresholds
    labelled = assign_splits(
        find_cases(folder / "labelled", labelled=True), purpose="fit", seed=0, saved=run / "splits.json"
    )
    remaining = find_cases(folder / "remaining", labelled=True).cases
    records, ratios, voxels, differing = [], [], [], 0
    for case, (record, found) in zip(remaining, run_cases(job, remaining), strict=True):
        output, truth = (maps[0, 0].numpy() for maps in (found.prediction.output, true_classes(found)))
        differing += int((np.asarray(nibabel.load(str(case.prediction)).dataobj) != output).sum())  # type: ignore[attr-defined]
        achieved = model.task.achieved(found, model.task.bounds(found.prediction, thresholds.for_site(None)))
        ratios += [value for name, value in achieved.items() if name.startswith("outer_ratio")]
        near = regions.near((found.prediction.output > 0) | (true_classes(found) > 0))[0, 0].numpy()
        to_outline = sum(ndimage.distance_transform_edt(output == value) for value in np.unique(output))
        voxels.append(np.stack([output != truth, found.prediction.uncertainty[0, 0].numpy(), -to_outline])[:, near])
        records.append(record)
    wrong, entropy, closeness = np.concatenate(voxels, axis=1)
    dice = [record.quality for record in records]
    expected = expected_quality(estimates, signals_of(records), [r.examination for r in records if r.examination])
    show(
        f"{Path(bundle).name} with {model.inferer.name}, on {len({r.patient_id for r in records})} remaining patients",
        {
            "voxels that differ from the original's": differing,
            "mean Dice": float(np.mean(dice)),
            "outer mask ÷ true volume, median": float(np.median(ratios)),
            "rank correlation with Dice: expected quality": float(stats.spearmanr(expected, dice)[0]),
            "rank correlation with Dice: mean entropy": float(
                stats.spearmanr(signals_of(records).uncertainty, dice)[0]
            ),
            "AUROC for wrong voxels near the object: entropy": float(roc_auc_score(wrong, entropy)),
            "the same: distance to the outline": float(roc_auc_score(wrong, closeness)),
        },
    )
    records += [record for record, _ in run_cases(job, labelled.select("calibration"))]
    show(
        f"{RESPLITS} resplits of the calibration and remaining patients",
        {**resplit(model, records, thresholds.patients)},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    original_predictions(folder)
    started = time.monotonic()
    print("wrap:", run_measured([*UQMED, "wrap", str(folder / "bundle"), str(folder / "wrapped")]))
    for bundle in (str(folder / "wrapped"), "stored_predictions"):
        run = folder / f"run_{Path(bundle).name}"
        places = ["--dataset_dir", str(folder / "labelled"), "--output_dir", str(run)]
        print("all stages:", run_measured([*UQMED, "run", bundle, "all", *places]))
        if bundle != "stored_predictions":
            print(f"From wrap to the report: {time.monotonic() - started:.0f} s")
        measure(folder, bundle, run)


if __name__ == "__main__":
    main()
