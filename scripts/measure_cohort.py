"""How often the intervals of `uqmed cohort` hold the true mean, and how wide they are beside those of labels alone.

python scripts/measure_cohort.py DATA

ACDC's 40 patients with a stored prediction stand for a population, from which cohorts are drawn with replacement.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from uqmed.cli.run import run
from uqmed.cohort.means import Group, estimate

DRAWS, UNLABELLED, LABELLED = 2000, 1000, (15, 30, 60)
_FAILURES = 0.03

# Draws so many patients: their true and their predicted volumes, as (patient, group) with NaN outside a group.
Population = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


def simulated(
    rng: np.random.Generator, count: int, *, error: float, failures: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Volumes vary by 30% around a mean of 1. Predictions are 7% too small, and a failure keeps 0 to 60%."""
    true = np.exp(rng.normal(-0.045, 0.3, (count, 1)))
    predicted = true * 0.93 * np.exp(rng.normal(0, error, true.shape))
    return true, np.where(rng.random(true.shape) < failures, true * rng.uniform(0, 0.6, true.shape), predicted)


def resampled(
    true: np.ndarray, predicted: np.ndarray, rng: np.random.Generator, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """In proportion within each group, so that none is left without labels."""
    strata = np.isnan(true[:, 0])
    pools = [np.flatnonzero(strata == each) for each in np.unique(strata)]
    chosen = np.concatenate([rng.choice(pool, round(count * len(pool) / len(true))) for pool in pools])
    return true[chosen], predicted[chosen]


def measure(population: Population, truth: float, labelled: int) -> str:
    rng, found = np.random.default_rng(0), []
    for _ in range(DRAWS):
        (true, own), others = population(rng, labelled), population(rng, UNLABELLED)[1]
        true, predicted = np.vstack([true, others * np.nan]).T, np.vstack([own, others]).T
        groups = list(map(Group, true, predicted))
        found.append([estimate(*groups).interval, estimate(*groups, labels_alone=True).interval])
    lower, upper = np.transpose(found)
    covers, width = ((lower <= truth) & (truth <= upper)).mean(1), upper - lower
    return f"{covers[0]:.1%} ({covers[1]:.1%}), {np.median(width[0] / width[1]):.2f}"


def acdc(data: Path) -> dict[str, tuple[Population, float]]:
    with tempfile.TemporaryDirectory() as folder:
        places = {"dataset_dir": str(table := data / "acdc" / "predicted.csv"), "output_dir": folder}
        run("stored_predictions", "fit", **places)
        run("stored_predictions", "evaluate", **places, split="all")
        units = pd.read_csv(Path(folder) / "structures.csv")
    units = units.merge(pd.read_csv(table)[["case_id", "phase", "diagnosis"]])
    units = units.assign(all="all", kind=units["diagnosis"].isin(["DCM", "MINF"]))
    populations: dict[str, tuple[Population, float]] = {}
    for words, by in (("mean", "all"), ("diastole − systole", "phase"), ("others − DCM and infarction", "kind")):
        for structure, own in units.groupby("structure", sort=False):
            true, predicted = (
                own.pivot_table(column, "patient_id", by).to_numpy() for column in ("true_volume", "volume")
            )
            means = np.nanmean(true, axis=0)
            populations[f"acdc, {structure}, {words}"] = partial(resampled, true, predicted), means[0] - means[1:].sum()
    return populations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    populations = acdc(parser.parse_args().data) | {
        "simulated, errors of 8%": (partial(simulated, error=0.08), 1.0),
        "simulated, errors of 25%": (partial(simulated, error=0.25), 1.0),
        f"simulated, errors of 8% and {_FAILURES:.0%} failures": (
            partial(simulated, error=0.08, failures=_FAILURES),
            1.0,
        ),
    }
    print(f"Coverage (that of labels alone), and the median width as a share of theirs, in {DRAWS:,} cohorts")
    print(f"| Labelled patients, beside {UNLABELLED:,} others | {' | '.join(map(str, LABELLED))} |")
    for name, (population, truth) in populations.items():
        print(f"| {name} | {' | '.join(measure(population, truth, count) for count in LABELLED)} |", flush=True)


if __name__ == "__main__":
    main()
