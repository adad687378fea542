"""From a folder to its cases."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from uqmed.data.case import Case, Cohort
from uqmed.data.layouts import LAYOUTS
from uqmed.data.names import storable
from uqmed.data.predictions import with_predictions
from uqmed.data.pseudonyms import Pseudonyms
from uqmed.data.search import Search
from uqmed.data.splits import patients_in_two_splits, with_blank_splits_filled
from uqmed.errors import InputError
from uqmed.io.scan import DicomSeries, Limits, whole_source

_PROBLEMS_SHOWN = 5


def find_cases(
    folder: Path,
    *,
    labelled: bool,
    limits: Limits = Limits(),
    pseudonyms: Pseudonyms | None = None,
    exclude: Path | None = None,
    **choices: Any,
) -> Cohort:
    """List the cases in ``folder`` without reading their voxels. The output folder ``exclude`` is not searched.

    ``choices`` are further fields of ``Search``.
    A fault of one case is kept in its ``problem``. A fault of the data set as a whole raises ``InputError``.
    """
    exclude = exclude and exclude.resolve()
    search = Search(folder.absolute(), labelled, limits, pseudonyms or Pseudonyms(), exclude, **choices)
    try:
        cohort = survey(search)
    finally:  # an error's message names folders too
        search.pseudonyms.hide_folders_up_to(search.folder)
    if search.problems:
        lines = search.problems[:_PROBLEMS_SHOWN]
        if more := len(search.problems) - len(lines):
            lines.append(f"There are {more:,} more problems, which `uqmed check` lists.")
        raise InputError("\n".join(lines))
    return cohort


def survey(search: Search) -> Cohort:
    """The cases in the first layout that fits. Faults that leave the cases readable go to ``search.problems``."""
    if not os.path.exists(search.folder):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        raise InputError(f"{search.folder} does not exist. Give the folder that holds the data.")
    for layout in LAYOUTS:
        if (cases := layout.find(search)) is not None:
            break
    else:
        raise InputError(
            f"{search.folder} holds no labelled data set. Add a dataset.csv with the columns image and label, or give "
            "a Decathlon, nnU-Net or TotalSegmentator folder, or IXI, ISIC, LIDC or MedMNIST as downloaded, or a "
            "folder of pictures for each class."
        )
    cases = [_with_person(_with_storable_ids(case)) for case in cases]
    if not cases and not search.problems:
        reasons = "".join(f" {note}" for note in search.notes if note.startswith("Left out"))
        search.problems.append(
            f"{search.folder} holds no cases (layout: {layout.NAME}).{reasons} Check that it is the right folder."
        )
    search.problems += [
        f"The case_id {name!r} stands {uses} times. Remove the repeats, or give each case its own case_id."
        for name, uses in Counter(case.case_id for case in cases).items()
        if uses > 1
    ]
    search.problems += patients_in_two_splits(cases)
    cohort = Cohort(with_blank_splits_filled(cases), layout.NAME, tuple(search.skipped), tuple(search.notes))
    return with_predictions(cohort, search.prediction_dir, search) if search.prediction_dir and cases else cohort


def _with_person(case: Case) -> Case:
    """A pseudonym means nothing in another run, and a file's name need not be a patient's."""
    if case.person:
        return case
    if isinstance(series := whole_source(case.images[0]), DicomSeries):
        return replace(case, person=series.patient_id.strip() or None)
    return case if case.patient_id == case.case_id else replace(case, person=case.patient_id)


def _with_storable_ids(case: Case) -> Case:
    if (case.case_id + case.patient_id).isascii():
        return case
    group = case.group and storable(case.group)
    return replace(case, case_id=storable(case.case_id), patient_id=storable(case.patient_id), group=group)
