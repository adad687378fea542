"""``cohort.csv``: a row for each structure's mean, in all patients and in each group, and for each difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from uqmed.cohort.means import FEWEST_LABELLED, Group, estimate
from uqmed.cohort.volumes import Volumes
from uqmed.errors import InputError, counted
from uqmed.files import whole_file
from uqmed.results.earlier import EARLIER, move
from uqmed.results.table import cell
from uqmed.structures.rows import Row

COHORT_FILE = "cohort.csv"
_FORMAT_VERSION = 1
_MOST_GROUPS = 20
_MANY_LABELLED = 60
_UNLIKE = 0.01  # the chance of a false note on any structure of a group
_MORE_OFTEN_VOID = 0.1
_ESTIMATES = ("mean", "lower", "upper", "labels_mean", "labels_lower", "labels_upper")


@dataclass(frozen=True)
class _Group(Group):
    name: str
    notes: list[str]


def cohort_table(volumes: Volumes) -> pd.DataFrame:
    """A patient's value is the mean over their cases in the group."""
    names = sorted(set(volumes.units["group"]) - {""})
    if len(names) > _MOST_GROUPS:
        raise InputError(
            f"--by gives {len(names):,} groups, and takes at most {_MOST_GROUPS}. Name a column of categories, "
            "with --table if it is not in cases.csv."
        )
    rows, structures = [], volumes.units.groupby("structure", sort=False)
    shared = {"unit": volumes.unit, "model": volumes.model, "format_version": _FORMAT_VERSION}
    left_out = [f"Left out, as they could not be processed: {counted(volumes.failed, 'case')}."] * bool(volumes.failed)
    ungrouped = [f"In no group: {counted(volumes.ungrouped, 'case')}."] * bool(volumes.ungrouped)
    for structure, units in structures:
        people, level = pd.Index(units["person"].unique()), _UNLIKE / structures.ngroups
        groups = [_group(name, units[units["group"] == name], people, level, left_out + ungrouped) for name in names]
        whole = _group("", units, people, level, left_out)
        for first, *second in ([whole], *([group] for group in groups), *combinations(groups, 2)):
            rows.append({"structure": structure} | _row(first, *second) | shared)
    return pd.DataFrame(rows)


def write_cohort_table(table: pd.DataFrame, folder: Path) -> Path:
    """An earlier one that differs is kept."""
    text = table.astype(object).where(table.notna(), None).map(cell).to_csv(index=False).encode()
    with whole_file(path := folder / COHORT_FILE) as partial:
        partial.write_bytes(text)
        if path.exists() and path.read_bytes() != text:
            move(path, folder / EARLIER / COHORT_FILE)
    return path


def _group(name: str, units: pd.DataFrame, people: pd.Index, level: float, notes: list[str]) -> _Group:
    true, predicted = units.groupby("person")[["true_volume", "volume"]].mean().reindex(people).to_numpy().T
    group = _Group(true, predicted, name, [])
    group.notes.extend([*_doubts(group, units, level), *notes])
    return group


def _doubts(group: _Group, units: pd.DataFrame, level: float) -> Iterator[str]:
    where = f" in {group.name}" if group.name else ""
    own, others = group.predicted[group.is_labelled], group.predicted[group.is_unlabelled]
    if len(own) < FEWEST_LABELLED:
        yield f"An estimate needs {FEWEST_LABELLED} labelled patients{where}, and had {len(own)}."
        return
    if len(others) and (p_value := stats.ks_2samp(own, others, method="asymp").pvalue) < level:
        yield (
            f"The labelled patients{where} have other predicted volumes than the rest (p = {p_value:.1g}), so they "
            "are no random sample, and the interval may not hold."
        )
    void = (units["guarantee"] == "void").groupby(units["is_labelled"]).mean()
    if void.get(False, 0) > void[True] + _MORE_OFTEN_VOID:
        yield (
            f"No guarantee applies to {void[False]:.0%} of the unlabelled cases{where}. If they are from another "
            "source than the labelled ones, the interval does not hold."
        )
    if len(own) < _MANY_LABELLED:
        yield f"With under {_MANY_LABELLED} labelled patients, rare gross failures can make the interval too narrow."
    if (units["presence"] == "not_found").any():
        yield "A case without the structure counts with a volume of 0."
    if (units["truncated"] == 1).any():
        yield "Where the structure reaches the edge of the image, only the part within counts."


def _row(first: _Group, second: _Group | None = None) -> Row:
    groups = [first, second] if second else [first]
    row: Row = {"group": first.name, "minus": second.name if second else "", **dict.fromkeys(_ESTIMATES, np.nan)}
    if all(group.is_labelled.sum() >= FEWEST_LABELLED for group in groups):
        both = estimate(*groups), estimate(*groups, labels_alone=True)
        numbers = [number for one in both for number in (one.value, *one.interval)]
        row.update(zip(_ESTIMATES, numbers if second else np.maximum(numbers, 0).tolist(), strict=True))
    predicted = [pd.Series(group.predicted).mean() for group in groups]
    return row | {
        "predicted_mean": predicted[0] - sum(predicted[1:]),
        "labelled_patients": int(np.any([group.is_labelled for group in groups], axis=0).sum()),
        "unlabelled_patients": int(np.any([group.is_unlabelled for group in groups], axis=0).sum()),
        "note": " ".join(dict.fromkeys(note for group in groups for note in group.notes)),
    }
