"""Train the MRI bundle on 1 mm volumes of UPENN-GBM, leaving each patient out in turn.

python scripts/measure_full_size.py DATA/upenn_gbm OUT [--simulated]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from uqmed.datasets import CaseSet
from uqmed.engines import Calibrator
from uqmed.metrics.observation import Observation
from uqmed.model.observing import observe
from uqmed.tasks import Regression
from uqmed.workflow.opening import open_job
from uqmed.workflow.stages import run_stages

# Small batches, for a CPU. With so few patients, the one that fits the deviation's scale is trained on too.
SETTINGS: dict[str, object] = {"fit_epochs": 3, "batch_size": 2, "val_interval": 10, "fit_views": None}
SETTINGS |= {"train::dataset::data": '$[case for case in @job.selection.cohort.cases if case.split != "test"]'}
FIGURES = ("psnr", "linear_psnr", "correlation", "z2")


def read(path: Path | str) -> np.ndarray:
    return nib.Nifti1Image.from_filename(path).get_fdata(dtype=np.float32)


def as_from_another_site(source: Path, target: Path, rng: np.random.Generator) -> Path:
    """Simulates a scalp twice as bright as the brain, a bias field of about 10%, noise, and any gain."""
    values = read(source)
    brain = values > 0
    tissue, outside = np.median(values[brain]), ndimage.distance_transform_cdt(~brain, "taxicab")

    def field(knots: int) -> np.ndarray:
        coarse = torch.from_numpy(rng.standard_normal((1, 1, knots, knots, knots), np.float32))
        return torch.nn.functional.interpolate(coarse, values.shape, mode="trilinear")[0, 0].numpy()

    values += ((outside > 8) & (outside <= 14)) * 2 * tissue * np.exp(0.3 * field(24))
    real, imaginary = 0.02 * tissue * rng.standard_normal((2, *values.shape), np.float32)
    values = np.hypot(values * np.exp(0.1 * field(3)) + real, imaginary) * np.float32(10 ** rng.uniform(-1, 1))
    nib.save(nib.Nifti1Image(values, nib.Nifti1Image.from_filename(source).affine), target)
    return target


def left_out(table: pd.DataFrame, patient: int, folder: Path, epochs: int) -> Observation:
    folder.mkdir(parents=True, exist_ok=True)
    splits = np.roll(["test", "val", "calibration", *["train"] * (len(table) - 3)], patient)
    table.assign(split=splits).to_csv(folder / "dataset.csv", index=False)
    places = {"dataset_dir": str(folder / "dataset.csv"), "output_dir": str(folder / "run"), "overwrite": True}
    job = open_job("mri_t1_t2_bayescap", "all", stages=["train", "fit"], max_epochs=epochs, **SETTINGS, **places)
    with job.tracker:
        run_stages(job)
    model, reader = job.ready_model(), job.get("reader")
    Calibrator(model).estimate(CaseSet(job.cases("val"), reader))
    return observe(model, reader.sample(job.selection.cohort.select("test")[0], labelled=True))[0]


def in_the_brain(case: Observation, t1: Path) -> dict[str, float]:
    brain, tumour = (torch.from_numpy(read(path) > 0)[None, None] for path in (t1, str(t1).replace("_T1", "_segm")))
    metrics = Regression(data_range=1.0).metrics({})
    found = metrics.summarise(metrics.measure(replace(case, covered=brain)))
    figures = {name: found[f"foreground_{name}"] for name in FIGURES}
    for name, maps in (("std", case.prediction.std), ("error", (case.prediction.mean - case.reference).abs())):
        figures[f"{name} in the tumour ÷ elsewhere"] = float(maps[tumour].mean() / maps[brain & ~tumour].mean())
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--simulated", action="store_true", help="add a scalp, bias fields, noise and gains")
    parser.add_argument("--max_epochs", type=int, default=40, help="of 200 batches each")
    options = parser.parse_args()
    data, output, rng = options.data.absolute(), options.output.absolute(), np.random.default_rng(0)
    output.mkdir(parents=True, exist_ok=True)
    table, files = pd.read_csv(data / "dataset.csv"), ["image", "label"]
    table[files] = table[files].map(lambda name: data / name)
    given = table.copy()
    if options.simulated:
        given[files] = table[files].map(lambda path: as_from_another_site(path, output / path.stem, rng))
    rows = {}
    for patient, (name, t1) in enumerate(zip(table["patient_id"], table["image"], strict=True)):
        rows[name] = in_the_brain(left_out(given, patient, output / name, options.max_epochs), t1)
        print(name, ", ".join(f"{figure} {value:.3f}" for figure, value in rows[name].items()), flush=True)
    print(pd.DataFrame(rows).T.mean().to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
