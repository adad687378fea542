"""Measure what is accepted of real scans with a simulated wrong header or a mild change, and the checks of images.

python scripts/measure_orientation.py DATA
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from nibabel.orientations import apply_orientation, io_orientation
from resplitting import show
from scipy import ndimage

from uqmed.calibration.modalities import Modalities, agreement
from uqmed.calibration.orientation import Orientation, layouts, turns
from uqmed.calibration.shift import BATCH_LEVEL, PATIENTS_TO_FLAG
from uqmed.data import Case, assign_splits, find_cases, load_case
from uqmed.data.structures import spread
from uqmed.io.scan import Scan
from uqmed.model.assessment import assess
from uqmed.workflow.opening import open_job

SETS = ("ixi", "openkbp", "acdc", "hippocampus", "medmnist/chest_sample.npz", "isic")
MOST_CASES, RESPLITS = 200, 50
CHANGES: dict[str, Callable[[Scan], Scan]] = {
    "as it is": lambda scan: scan,
    "flipped left to right": lambda scan: replace(scan, affine=np.diag([-1, 1, 1, 1]) @ scan.affine),
    "flipped front to back": lambda scan: replace(scan, affine=np.diag([1, -1, 1, 1]) @ scan.affine),
    "LPS taken for RAS": lambda scan: replace(scan, affine=np.diag([-1, -1, 1, 1]) @ scan.affine),
    "two axes exchanged": lambda scan: replace(scan, affine=scan.affine[[1, 0, 2, 3]]),
    "a gamma of 0.7": lambda scan: replace(scan, array=scan.array**0.7),
    "a blur of 0.6 voxels": lambda scan: replace(scan, array=ndimage.gaussian_filter(scan.array, 0.6, axes=(1, 2))),
}


def layout_of(case: Case) -> torch.Tensor:
    scan = load_case(case, labels=None).image
    values = scan.array[0] if scan.is_picture else apply_orientation(scan.array[0], io_orientation(scan.affine))
    return layouts(torch.from_numpy(values.copy())[None, None])


def check_alone(folder: Path) -> dict[str, object]:
    """Learnt from the fewest patients with which a model accepts anything, with one case of each patient."""
    cases = {case.patient_id: case for case in find_cases(folder, labelled=False).cases}
    found = torch.cat([layout_of(case) for case in spread(list(cases.values()), MOST_CASES)])
    rng, shares = np.random.default_rng(0), defaultdict[str, list[float]](list)
    for _ in range(RESPLITS):
        known, new = found[rng.permutation(len(found))].tensor_split([PATIENTS_TO_FLAG])
        usual = Orientation.fit(list(known.numpy()), np.arange(len(known)))
        versions = {"as they are": new} | {f"axis {axis - 1} flipped": new.flip(axis) for axis in range(2, new.ndim)}
        every = turns(new.ndim - 2)
        versions["any turn"] = torch.cat([every[rng.integers(len(every))].of(one) for one in new.split(1)])
        for name, version in versions.items():
            shares[name].append(float(usual.is_turned(version).double().mean()) if usual else 0)
    return {name: float(np.mean(values)) for name, values in shares.items()}


def modalities_alone(images: torch.Tensor) -> dict[str, object]:
    """Likewise, for each patient's modalities. All but the first are then replaced or moved."""
    first, others = images[:, :1], images[:, 1:]
    versions = {"as they are": others, "another patient's": others.roll(1, 0), "moved by 2 voxels": others.roll(2, 3)}
    found = {name: agreement(torch.cat([first, version], dim=1)) for name, version in versions.items()}
    rng, shares = np.random.default_rng(0), defaultdict[str, list[float]](list)
    for _ in range(RESPLITS):
        known, new = np.split(rng.permutation(len(images)), [PATIENTS_TO_FLAG])
        usual = Modalities.fit(list(found["as they are"][known].numpy()), known)
        for name, values in found.items():
            shares[name].append(float(usual.is_mismatched(values[new]).any(1).double().mean()) if usual else 0)
    return {name: float(np.mean(values)) for name, values in shares.items()}


def t1_and_t2(folder: Path) -> torch.Tensor:
    loaded = (load_case(case, labels="image") for case in spread(find_cases(folder, labelled=True).cases, MOST_CASES))
    return torch.tensor(np.array([[one.image.array[0], one.label[0]] for one in loaded if one.label is not None]))


def shipped_model(folder: Path) -> dict[str, object]:
    """Each scan is decided by itself, without the help of the batch's test."""
    job = open_job("mri_t1_t2_bayescap", "infer", ckpt_dir="shipped", device="cpu")
    model, reader = job.ready_model(), job.get("reader")
    test = assign_splits(find_cases(folder, labelled=True), purpose="train", seed=0, saved=None).select("test")
    shift = model.calibration.thresholds.shift if model.calibration.thresholds else None
    assert shift is not None
    cases, figures = [(case, load_case(case, labels="image")) for case in test], dict[str, object]()
    for name, change in CHANGES.items():
        changed = ((case, replace(own, image=(scan := change(own.image)), grid=scan)) for case, own in cases)
        rows = pd.DataFrame([assess(model, reader.sample_of(*one)).row for one in changed])
        accepted, failed = rows["decision"] == "accept", rows["failed"] == 1
        scores, expected = rows[["shift_distance", "expected_quality"]].to_numpy().T
        batch = shift.test_batch(scores, expected, np.arange(len(rows)))
        figures[name] = (
            f"of {len(rows)}: {failed.sum()} fail, {accepted.sum()} accepted, {(accepted & failed).sum()} both, "
            f"{rows['reason'].str.contains('orientation').sum()} called turned; "
            f"as a batch {'void' if batch.p_value <= BATCH_LEVEL else 'valid'}"
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder that holds {', '.join(SETS)} and upenn_gbm")
    data = parser.parse_args().data
    show("The shipped T1 to T2 model, on IXI's test split", shipped_model(data / "ixi"))
    for name in SETS:
        show(f"Shares of {name} that are objected to", check_alone(data / name))
    show("Shares of ixi whose T2 is objected to, beside its T1", modalities_alone(t1_and_t2(data / "ixi")))
    volumes = t1_and_t2(data / "upenn_gbm")
    pairs = np.array([[float(agreement(torch.stack([a[0], b[1]])[None])) for b in volumes] for a in volumes])
    own, other = pairs.diagonal(), pairs[~np.eye(len(pairs), dtype=bool)]
    ranges = {"a patient's own": own, "another's": other}
    show("The agreement in upenn_gbm", {name: f"{one.min():.2f} to {one.max():.2f}" for name, one in ranges.items()})


if __name__ == "__main__":
    main()
