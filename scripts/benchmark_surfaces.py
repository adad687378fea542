"""Dice, surface Dice and HD95 of 21 real structures on whole CT grids, against MONAI's metrics.

python scripts/benchmark_surfaces.py DATA/hn_oar
"""

import warnings
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import torch
from benchmarking import options, say_hardware, seconds
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice

from uqmed.structures.masks import masks_by_value
from uqmed.structures.surfaces import compare_surfaces
from uqmed.tasks.units import SURFACE_TOLERANCE

Figures = dict[int, list[float]]


def ours(maps: list[np.ndarray], spacing: np.ndarray, found: Figures) -> None:
    masks, truths = map(masks_by_value, maps)
    for value in masks.keys() & truths.keys():
        distances = compare_surfaces(masks[value], truths[value], maps[0].shape, spacing, SURFACE_TOLERANCE)
        found[value] = [masks[value].dice(truths[value]), distances.surface_dice, distances.hd95]


def monais(maps: list[np.ndarray], spacing: np.ndarray, found: Figures) -> None:
    """One structure at a time, as all their channels would not fit in memory."""
    for value in found:
        mask, truth = (torch.from_numpy(each == value)[None, None] for each in maps)
        figures = (
            compute_dice(mask, truth),
            compute_surface_dice(mask, truth, [SURFACE_TOLERANCE], True, spacing=spacing.tolist()),
            compute_hausdorff_distance(mask, truth, True, percentile=95, spacing=spacing.tolist()),
        )
        found[value] = [float(figure) for figure in figures]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", type=int, default=2)
    arguments = parser.parse_args()
    say_hardware(arguments.device, f"The first {arguments.cases} cases of {arguments.data.name}.")
    warnings.simplefilter("ignore", FutureWarning)
    for row in pd.read_csv(arguments.data / "dataset.csv")[: arguments.cases].to_dict("records"):
        files = [nibabel.Nifti1Image.from_filename(arguments.data / row[key]) for key in ("prediction", "label")]
        maps, spacing = [np.asarray(file.dataobj) for file in files], np.array(files[0].header.get_zooms(), float)
        found: Figures = {}
        own = seconds(partial(ours, maps, spacing, found), arguments.device)
        theirs = seconds(partial(monais, maps, spacing, expected := dict(found)), arguments.device)
        difference = np.abs(np.subtract([*found.values()], [*expected.values()])).max()
        print(f"{own:.2f} s against {theirs:.1f} s, {theirs / own:.0f} times as fast; they differ by {difference:.1g}")


if __name__ == "__main__":
    main()
