"""The cost of stored masks on a simulated whole-body CT, with 105 structures and with 5 of the same total volume.

python scripts/benchmark_body.py WORK [--calibrate]
"""

import json
import shutil
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from benchmarking import Cost, cost_of, options, say_hardware, seconds

SIZE, SPACING = (512, 512, 300), (0.8, 0.8, 2.0)
LATTICES = {105: (5, 3, 7), 5: (1, 1, 5)}
_TRUNK = np.array([0.72, 0.5, 0.94])  # the share of each side that holds the structures
_PATIENTS = 40


def body(count: int, size: tuple[int, ...], seed: int, error: float) -> np.ndarray:
    """Ellipsoids on a lattice. With the same seed, an ``error`` moves and scales each a little."""
    anatomy, errors = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    labels, cell = np.zeros(size, np.uint8, order="F"), _TRUNK * size / LATTICES[count]
    for value, place in enumerate(product(*map(range, LATTICES[count])), start=1):
        wobble = anatomy.normal(0, 0.015, (2, 3)) + errors.normal(0, error, (2, 3)) * (count / 105) ** (1 / 3)
        centre, radii = (1 - _TRUNK) * size / 2 + (np.add(place, 0.5) + wobble[0]) * cell, (0.44 + wobble[1]) * cell
        box = tuple(
            slice(max(int(c - r), 0), min(int(c + r) + 2, n)) for c, r, n in zip(centre, radii, size, strict=True)
        )
        labels[box][sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.ogrid[box], centre, radii, strict=True)) < 1] = (
            value
        )
    return labels


def write_bodies(folder: Path, count: int, patients: range, coarseness: int, *, labelled: bool) -> Path:
    """A folder that is complete is kept."""
    if (folder / "dataset.csv").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    size, affine = tuple(side // coarseness for side in SIZE), np.diag([*np.multiply(SPACING, coarseness), 1])
    rows = []
    for seed in patients:
        label, noise = body(count, size, seed, 0), np.random.default_rng(seed).integers(-20, 20, size[::-1], np.int16).T
        noise += np.append(-1000, np.arange(count) % 7 * 30).astype(np.int16)[label]
        volumes = {"image": noise, "prediction": body(count, size, seed, 0.015)} | (
            {"label": label} if labelled else {}
        )
        rows.append({name: f"{name}_{seed}.nii.gz" for name in volumes})
        for name, volume in volumes.items():
            nibabel.Nifti1Image(volume, affine).to_filename(folder / rows[-1][name])
    (folder / "labels.json").write_text(json.dumps({f"organ_{value}": value for value in range(1, count + 1)}))
    pd.DataFrame(rows).to_csv(folder / "dataset.csv", index=False)
    return folder


def uqmed(stage: str, data: Path, output: Path, *settings: object) -> Cost:
    return cost_of(
        ["-m", "uqmed", "run", "stored_predictions", stage, "--dataset_dir", data, "--output_dir", output, *settings]
    )


def copy_with_nibabel(data: Path, target: Path) -> None:
    for path in data.glob("*.nii.gz"):
        image = nibabel.Nifti1Image.from_filename(path)
        nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine).to_filename(target / "copy.nii.gz")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("work", type=Path, help="a folder for the volumes and models, which later runs use again")
    parser.add_argument("--calibrate", action="store_true", help=f"also on {_PATIENTS} such patients, which take 4 GB")
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    say_hardware(arguments.device, f"Simulated bodies of {'×'.join(map(str, SIZE))}.")
    for count in LATTICES:
        model, output = work / f"model_{count}", work / "output"
        if not (
            model / "models/calibration.json"
        ).exists():  # on a coarser grid, which leaves the cost of infer as it is
            coarse = write_bodies(work / f"coarse_{count}", count, range(_PATIENTS), 4, labelled=True)
            for stage in ("fit", "calibrate"):
                uqmed(stage, coarse, model)
        data = write_bodies(work / f"new_{count}", count, range(100, 101), 1, labelled=False)
        shutil.rmtree(output, ignore_errors=True)
        cost = uqmed("infer", data, output, "--ckpt_dir", model / "models")
        written = sum(path.stat().st_size for path in (output / "cases").rglob("*.*")) / 1e6
        plain = seconds(lambda data=data, output=output: copy_with_nibabel(data, output), arguments.device)  # type: ignore[misc]
        print(f"infer, {count} structures: {cost}, {written:.0f} MB; {cost.cpu / plain:.1f} × nibabel's {plain:.1f} s")
    if arguments.calibrate:
        data, output = write_bodies(work / "full_105", 105, range(_PATIENTS), 1, labelled=True), work / "calibrated"
        shutil.rmtree(output, ignore_errors=True)
        for stage in ("fit", "calibrate"):
            print(f"{stage}, {_PATIENTS} patients with 105 structures: {uqmed(stage, data, output)}", flush=True)


if __name__ == "__main__":
    main()
