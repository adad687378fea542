"""The simulated cohort as files."""

import csv
from pathlib import Path

import nibabel as nib
import numpy as np

from uqmed.demo.anatomy import simulate_head
from uqmed.demo.scanner import Scanner, add_ghosts
from uqmed.errors import InputError
from uqmed.files import whole_file

SCANNERS = (
    Scanner("simulated-site-a", gain=1000, gamma=0.97, noise=(0.006, 0.035)),
    Scanner("simulated-site-b", gain=600, gamma=1.03, noise=(0.012, 0.06)),
)
SPLIT_SHARES = {"train": 60, "val": 25, "calibration": 50, "test": 25}
FEWEST_IN_A_SPLIT = 2
USUAL_NEW_SCANS = 4
UNUSUAL_NOISE = 0.14


def write_cohort(folder: Path, *, patients: int = 160, seed: int = 0) -> None:
    """Simulate T1 and T2 brain slices from the ICBM152 templates. No scan is of a real patient.

    ``folder/labelled`` gets a pair for each patient and a ``dataset.csv``. ``folder/new`` gets six further T1 scans,
    of which the two with ``unusual`` in their names are unlike any other. The same seed gives the same files.
    """
    splits = _splits(patients)
    # Separate streams keep the new scans the same for any number of patients.
    labelled_rng, new_rng = np.random.default_rng(seed).spawn(2)
    _write_labelled(Path(folder) / "labelled", splits, labelled_rng)
    _write_new(Path(folder) / "new", new_rng)


def _splits(patients: int) -> list[str]:
    fewest = FEWEST_IN_A_SPLIT * len(SPLIT_SHARES)
    if patients < fewest:
        raise InputError(
            f"A cohort needs {FEWEST_IN_A_SPLIT} patients a split: ask for {fewest} or more, not {patients}."
        )
    counts = dict.fromkeys(SPLIT_SHARES, FEWEST_IN_A_SPLIT)
    for _ in range(patients - fewest):
        counts[min(counts, key=lambda split: counts[split] / SPLIT_SHARES[split])] += 1
    return [split for split, count in counts.items() for _ in range(count)]


def _write_labelled(folder: Path, splits: list[str], rng: np.random.Generator) -> None:
    rows = [["case_id", "patient_id", "image", "label", "split", "site"]]
    for index, split in enumerate(splits):
        name = f"simulated-{index + 1:03d}"
        image, label = f"t1/{name}.nii.gz", f"t2/{name}.nii.gz"
        scanner = SCANNERS[index % len(SCANNERS)]
        head, noise_level = simulate_head(rng), scanner.draw_noise_level(rng)
        _write_slice(folder / image, scanner.acquire(head.t1, noise_level, rng), head.affine)
        _write_slice(folder / label, scanner.acquire(head.t2, noise_level, rng), head.affine)
        rows.append([name, name, image, label, split, scanner.site])
    with whole_file(folder / "dataset.csv") as partial, partial.open("w", newline="") as table:
        csv.writer(table, lineterminator="\n").writerows(rows)


def _write_new(folder: Path, rng: np.random.Generator) -> None:
    for index in range(USUAL_NEW_SCANS):
        scanner, head = SCANNERS[index % len(SCANNERS)], simulate_head(rng)
        image = scanner.acquire(head.t1, scanner.draw_noise_level(rng), rng)
        _write_slice(folder / f"simulated-new-{index + 1}.nii.gz", image, head.affine)

    scanner, moving, noisy = SCANNERS[0], simulate_head(rng), simulate_head(rng)
    image = scanner.acquire(add_ghosts(moving.t1), scanner.draw_noise_level(rng), rng)
    _write_slice(folder / "simulated-unusual-ghosting.nii.gz", image, moving.affine)
    image = scanner.acquire(noisy.t1, UNUSUAL_NOISE, rng)
    _write_slice(folder / "simulated-unusual-noise.nii.gz", image, noisy.affine)


def _write_slice(path: Path, values: np.ndarray, affine: np.ndarray) -> None:
    image = nib.Nifti1Image(np.round(values[..., None]).astype(np.int16), affine)
    image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = "simulated from the ICBM152 templates"
    with whole_file(path) as partial:
        nib.save(image, partial)
