"""Which cases may set thresholds, and how many patients they count as."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from uqmed.calibration.records import CaseRecord
from uqmed.calibration.slices import runs_of_slices
from uqmed.data.predictions import COPIED_REFERENCES, are_all_copies, doubt_about_copies
from uqmed.errors import InputError, counted
from uqmed.model.folder import Manifest, person_mark


class ScoredCase(NamedTuple):
    record: CaseRecord
    hashes: set[str]
    person: str | None
    sketch: str
    bounds: dict[str, str]  # the kind of each that such a case has


def joined_by_image(cases: Sequence[ScoredCase], say: Callable[[str], None]) -> list[ScoredCase]:
    """A row for each reader of one scan would pass for several patients, and make the guarantees too bold."""
    patients, owners = DisjointSet(case.record.patient_id for case in cases), dict[str, str]()
    for case in cases:
        for name in case.hashes:
            patients.merge(owners.setdefault(name, case.record.patient_id), case.record.patient_id)
    if patients.n_subsets < len(patients):
        say(f"{len(patients)} patients count as {patients.n_subsets}, since some have the very same image.")
    joined = {patient: min(subset) for subset in patients.subsets() for patient in subset}
    return [case._replace(record=replace(case.record, patient_id=joined[case.record.patient_id])) for case in cases]


def require_no_slices(cases: Sequence[ScoredCase]) -> None:
    if runs_of_slices([case.sketch for case in cases if case.sketch]) is not None:
        raise InputError(
            "The calibration images name no patient, and many resemble the one before, as slices of one patient "
            "do. Counted as patients they would make the guarantees too bold. Give each its patient_id."
        )


def judge_stored_masks(cases: Sequence[ScoredCase]) -> list[str]:
    """Refuses copies of the references, and gives any doubt that some are."""
    dices = np.array([case.record.quality for case in cases])
    if are_all_copies(int(np.sum(dices == 1)), int(np.isfinite(dices).sum())):
        raise InputError(COPIED_REFERENCES)
    is_drawn = [bool(case.record.examination and case.record.examination.units.is_found.any()) for case in cases]
    return doubt_about_copies(int(np.sum(dices[is_drawn] == 1)), len(cases))


def unseen(cases: Sequence[ScoredCase], manifest: Manifest, say: Callable[[str], None]) -> list[ScoredCase]:
    """A patient whom the model was fitted on would make the thresholds too tight."""
    images, people = set(manifest.fitted_on), set(manifest.fitted_people)
    by_image = {case.record.patient_id for case in cases if case.hashes & images}
    by_name = {case.record.patient_id for case in cases if case.person and person_mark(case.person) in people}
    for patients, how in ((by_image, "their images"), (by_name - by_image, "patients with their ids")):
        if count := sum(case.record.patient_id in patients for case in cases):
            left_out = f"{counted(count, 'case')} of {counted(len(patients), 'patient')}"
            say(f"Left out of calibration, as the model was fitted on {how}: {left_out}.")
    seen = by_image | by_name
    if kept := [case for case in cases if case.record.patient_id not in seen]:
        return kept
    raise InputError(
        "The model was fitted on every calibration patient, so they can give no guarantee. Calibrate on patients "
        "that it has not seen." + " If other people have the same ids, give them new ones." * (seen != by_image)
    )
