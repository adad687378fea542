"""A table with a row for each case."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from uqmed.data.case import SPLITS, Case
from uqmed.data.cells import decimal_marks, millimetres, path_in, split_named
from uqmed.data.class_cells import classes_in, labels_are_classes, stands_for_a_gap
from uqmed.data.classes import with_class_list
from uqmed.data.names import ids_from_paths, numbered
from uqmed.data.naming import find_naming
from uqmed.data.search import Search
from uqmed.data.table import POSITION, Row, Table, missing_column, near_miss, read_table
from uqmed.errors import InputError, listed
from uqmed.io.formats import is_plain
from uqmed.io.masks import mask_files
from uqmed.io.scan import DicomSeries, Source

NAME = "dataset.csv"


def find(search: Search) -> list[Case] | None:
    path = _table_path(search)
    if path is None:
        return None
    table = read_table(path, search.limits)
    search.problems += table.problems
    _check_columns(table, search)
    _check_splits(table, search)
    marks = decimal_marks(row.cells.get(column, "") for row in table.rows for column in POSITION)
    has_classes = labels_are_classes(table)
    if has_classes and search.labelled and len(table.family("label")) > 1:
        search.problems.append(
            f"{table.path} has classes in several label columns. Give one column, with | between a case's labels."
        )
    cases = [_case(row, table, marks, search, has_classes=has_classes) for row in table.rows]
    cases = _with_groups_by_patient(_with_ids(cases, table, search))
    if has_classes:
        return with_class_list(cases, search)
    # A table may point into an nnU-Net data set, whose own file names the labels.
    above = (
        [label.parent.parent for label in (*cases[0].labels[:1], *cases[0].images[:1]) if isinstance(label, Path)]
        if cases
        else []
    )
    naming = find_naming([path.parent, *(folder for folder in above if _is_nnunets(folder, search))], search)
    return [replace(case, naming=naming) for case in cases]


def _is_nnunets(folder: Path, search: Search) -> bool:
    return any(one.name in ("imagesTr", "labelsTr", "imagesTs") for one in search.subfolders(folder))


def _table_path(search: Search) -> Path | None:
    if search.folder.suffix.lower() in (".csv", ".tsv") and search.folder.is_file():
        return search.folder
    tables = [path for path in search.files(search.folder) if path.name.lower() == NAME]
    return tables[-1] if tables else None


def _check_columns(table: Table, search: Search) -> None:
    if search.labelled and not table.family("label"):
        search.problems.append(missing_column(table.path, "label", table.other_columns))
    if 0 < sum(column in table.columns for column in POSITION) < len(POSITION):
        search.problems.append(f"{table.path} has only some of the columns x_mm, y_mm and z_mm. Give all three.")
    # Passing over one of these two would put a patient in two splits, or test patients in training.
    for column in ("patient_id", "split"):
        guess = near_miss(column, table.other_columns, cutoff=0.8)
        if search.labelled and guess and column not in table.columns:
            search.problems.append(
                f"{table.path} has a column {guess!r} and no '{column}'. Rename it to '{column}' if that is meant, "
                "and otherwise to something less alike."
            )
    if table.other_columns:
        search.notes.append(f"These columns are not used: {listed(table.other_columns, most=10)}.")


def _check_splits(table: Table, search: Search) -> None:
    unknown = defaultdict(list)
    for row in table.rows:
        if (cell := row.cells.get("split")) and not split_named(cell):
            unknown[cell].append(row.line)
    search.problems += [
        f"The split {cell!r} on line {listed(lines)} of {table.path.name} is unknown. Use {listed(SPLITS)}."
        for cell, lines in unknown.items()
    ]


def _case(row: Row, table: Table, marks: set[str], search: Search, *, has_classes: bool) -> Case:
    """The row's case, with blanks for ids that the row does not give."""
    faults: list[str] = []

    def sources(columns: list[str], *, needed: bool) -> tuple[Source, ...]:
        found = []
        for column in columns:
            path = path_in(table.path.parent, row.cells.get(column, ""))
            try:
                found.append(_source(row, column, path, search))
            except InputError as error:
                found.append(path)
                if needed:
                    faults.append(str(error))
        return tuple(found)

    def filled(columns: list[str]) -> list[str]:
        return [column for column in columns if row.cells.get(column)]

    predictions = sources(filled(table.family("prediction")), needed=True)
    paths = [path_in(table.path.parent, row.cells[column]) for column in filled(table.family("prediction"))]
    if predictions and not row.cells.get("prediction"):
        faults.append(
            "Only folds are named. Give the deployed output, such as their ensemble's, in the column prediction."
        )
    has_image = bool(filled(table.family("image"))) or not predictions
    images = sources(table.family("image") or ["prediction"], needed=True) if has_image else (paths[0],)
    label_columns = filled(table.family("label"))
    labels = () if has_classes else sources(label_columns, needed=search.labelled)
    classes = classes_in(row.cells[label_columns[0]]) if has_classes and label_columns else None
    if search.labelled and table.family("label") and not (labels or classes):
        hint = " (with none, for an image that has none of several labels)" if has_classes else ""
        faults.append(f"The label cell is empty. Fill it in{hint}, or remove the row.")
    if search.labelled and (gaps := [name for name in classes or () if stands_for_a_gap(name)]):
        faults.append(f"The label {gaps[0]!r} stands for a missing value. Give the class, or remove the row.")
    position = None
    if filled(list(POSITION)):
        try:
            x, y, z = (millimetres(row.cells.get(column, ""), marks) for column in POSITION)
            position = x, y, z
        except InputError as error:
            faults.append(str(error))
    return Case(
        case_id=row.cells.get("case_id", ""),
        patient_id=row.cells.get("patient_id", ""),
        person=row.cells.get("patient_id") or None,
        images=images,
        labels=labels,
        split=split_named(row.cells.get("split", "")),
        site=row.cells.get("site") or None,
        group=row.cells.get("group") or None,
        prediction=paths[0] if paths else None,
        folds=tuple(paths[1:]),
        has_image=has_image,
        is_first_label_reference=len(label_columns) > 1 and label_columns[0] == "label",
        position=position,
        classes=classes,
        problem=f"Line {row.line} of {table.path.name}: {' '.join(faults)}" if faults else None,
    )


def _source(row: Row, column: str, path: Path, search: Search) -> Source:
    if not row.cells.get(column):
        raise InputError(f"The {column} cell is empty. Fill it in, or remove the row.")
    is_masks = not column.startswith("image") and os.path.isdir(path) and bool(mask_files(path))  # noqa: PTH112
    if not (is_plain(path) or is_masks) or search.is_private(path):
        search.pseudonyms.hide(path, f"the {column} of line {row.line}")
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        name = f"file {path}" if is_plain(path) else "file or folder"
        raise InputError(f"The {column} {name} does not exist. Paths are absolute, or relative to the table.")
    if is_masks or (path.is_file() and (is_plain(path) or not column.startswith("image"))):
        return path
    found = search.images(path)
    series = [source for source in found.sources if isinstance(source, DicomSeries)]
    names = [search.pseudonyms.series(source) for source in series]
    if found.broken:
        broken, reason = found.broken[0]
        number = sum(file < broken for file in search.files(broken.parent)) + 1
        search.pseudonyms.hide(broken, f"its file {number} (by name)")
        raise InputError(f"The {column} cannot be read: {search.pseudonyms.scrub(reason)}")
    if len(series) > 1:
        raise InputError(f"The {column} folder holds several series ({listed(names)}). Give each its own folder.")
    if not series:
        raise InputError(f"The {column} is neither an image file nor a DICOM series. Correct its path.")
    return series[0]


def _with_ids(cases: list[Case], table: Table, search: Search) -> list[Case]:
    firsts = [case.images[0] for case in cases]
    files = [
        source
        for source, case in zip(firsts, cases, strict=True)
        if isinstance(source, Path) and (is_plain(source) or not case.has_image)
    ]
    by_path: Mapping[Any, str] = ids_from_paths(files) if all(case.case_id for case in cases) else search.ids(files)
    scans = [
        search.pseudonyms.series(source) if isinstance(source, DicomSeries) else by_path.get(source, f"line-{row.line}")
        for source, row in zip(firsts, table.rows, strict=True)
    ]
    nodules = [index for index, case in enumerate(cases) if case.position and not case.case_id]
    made = dict(enumerate(scans)) | dict(zip(nodules, numbered([scans[i] for i in nodules], "_nodule-"), strict=True))

    named, without_patient = [], []
    patient_of_scan: dict[str, str] = {}
    for index, (case, source) in enumerate(zip(cases, firsts, strict=True)):
        case_id, patient_id = case.case_id or made[index], case.patient_id
        if not patient_id and isinstance(source, DicomSeries):
            patient_id = search.pseudonyms.patient(source)
        if not patient_id:
            patient_id = patient_of_scan.setdefault(scans[index], case_id)
            without_patient += [] if case.problem else [table.rows[index].line]
        named.append(replace(case, case_id=case_id, patient_id=patient_id))

    if without_patient and "patient_id" not in table.columns:
        search.notes.append(
            "The table has no patient_id, so each image counts as a patient. Add it if a patient has several."
        )
    elif without_patient and search.labelled:
        search.problems.append(
            f"The patient_id on line {listed(without_patient)} of {table.path.name} is empty. "
            "Fill it in: splits are by patient."
        )
    return named


def _with_groups_by_patient(cases: list[Case]) -> list[Case]:
    """Two patients' ``nodule 1`` are two objects."""
    patients = defaultdict(set)
    for case in cases:
        patients[case.group].add(case.patient_id)
    return [
        replace(case, group=f"{case.patient_id}_{case.group}") if case.group and len(patients[case.group]) > 1 else case
        for case in cases
    ]
