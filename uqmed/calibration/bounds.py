"""The threshold of each bound."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field, NonNegativeInt

from uqmed.calibration.guarantees import Guarantee
from uqmed.calibration.records import CaseRecord, patient_losses
from uqmed.errors import listed
from uqmed.stored import LARGEST, Record

_ALPHAS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_CLASSES = ("set", "labels")  # the bounds that put one class into a set
_SHARED = "_shared"


class Bound(Record):
    threshold: float = Field(ge=-LARGEST, le=LARGEST)
    patients: NonNegativeInt
    left_out_loss: float | None  # the mean loss of calibration patients, each left out in turn
    by_alpha: list[tuple[float, float]] = []  # noqa: RUF012 (the thresholds of other alphas, for the coverage plot)
    is_shared: bool = False  # among the rare structures, for which it holds on average


def fit_bounds(
    records: Sequence[CaseRecord], grids: Mapping[str, np.ndarray], guarantee: Guarantee, rare: Collection[str] = ()
) -> tuple[dict[str, Bound], dict[str, int]]:
    """Also gives the number of patients of each bound that has none. The ``rare`` bounds of a kind share one."""
    groups = {name: name.partition("_")[0] + _SHARED if name in rare else name for name in grids}
    losses, fitted = patient_losses([_grouped(record, groups) for record in records] if rare else records), {}
    for group, grid in {groups[name]: grid for name, grid in grids.items()}.items():
        own = losses.get(group, np.empty((0, len(grid))))
        if len(own) >= guarantee.patients_needed and (index := guarantee.first_safe(own)) is not None:
            safe = {alpha: guarantee.model_copy(update={"alpha": alpha}).first_safe(own) for alpha in _ALPHAS}
            fitted[group] = Bound(
                threshold=grid[index],
                patients=len(own),
                left_out_loss=guarantee.left_out_loss(own),
                by_alpha=[(alpha, grid[place]) for alpha, place in safe.items() if place is not None],
                is_shared=group.endswith(_SHARED),
            )
    seen = {name for record in records if record.signals for name in record.losses}
    bounds = {name: fitted[group] for name, group in groups.items() if group in fitted and name in seen}
    lacking = {name: len(losses.get(groups[name], ())) * (name in seen) for name in grids if name not in bounds}
    always = {name: count for name, count in lacking.items() if name.partition("_")[0] in _CLASSES and "_" in name}
    bounds |= {name: Bound(threshold=LARGEST, patients=count, left_out_loss=None) for name, count in always.items()}
    return {name: bounds[name] for name in grids if name in bounds}, lacking


def warnings_about(lacking: Mapping[str, int], guarantee: Guarantee, names: Sequence[str], where: str) -> list[str]:
    """One for each kind of bound and cause. ``names`` are the structures'."""
    needed, groups = guarantee.patients_needed, defaultdict(list)
    for name, count in lacking.items():
        kind, _, number = name.partition("_")
        groups[kind if names else name, count < needed].append(
            (names[int(number) - 1] if names and number else "", count)
        )
    warnings = []
    for (name, has_too_few), members in groups.items():
        count = max(count for _, count in members)
        cause = (
            f"at alpha {guarantee.alpha:g} it needs at least {needed} calibration patients (about "
            f"{2 * needed + 2} to be tight), and there are {'at most ' * (len(members) > 1)}{count}."
            if has_too_few
            else f"on these {count} calibration patients, no threshold keeps the loss to alpha "
            f"{guarantee.alpha:g}. Raise alpha or add patients."
        )
        which = f" of {listed(structure for structure, _ in members)}" if members[0][0] else ""
        fate = "always holds its class" if name.partition("_")[0] in _CLASSES and "_" in name else "is left out"
        warnings.append(f"The bound '{name}'{which}{where} {fate}: {cause}")
    return warnings


def _grouped(record: CaseRecord, groups: Mapping[str, str]) -> CaseRecord:
    members = defaultdict(list)
    for name, losses in record.losses.items():
        members[groups.get(name, name)].append(losses)
    return replace(record, losses={group: np.mean(each, axis=0) for group, each in members.items()})
