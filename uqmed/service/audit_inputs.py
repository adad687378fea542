"""Copies of an audited case's inputs, as the inbox may be emptied before anyone has labelled it."""

import shutil
from pathlib import Path
from typing import Any

from uqmed.data import Case
from uqmed.data.table import POSITION
from uqmed.files import writing
from uqmed.io import DicomSeries, source_files
from uqmed.io.dicom_out.access import as_private_as
from uqmed.io.formats import is_plain, stem
from uqmed.io.masks import mask_files
from uqmed.io.nnunet import label_map_beside
from uqmed.io.outputs import is_array_file
from uqmed.io.scan import Source, first_file

AUDIT_FOLDER = "audit"


def keep_inputs(case: Case, case_folder: Path) -> dict[str, Any]:
    """Gives the case's cells for a ``dataset.csv``: ``files`` relative to its folder, and the others."""
    images = case.images if case.has_image else ()
    sources = {"image" if len(images) == 1 else f"image_{place}": one for place, one in enumerate(images, start=1)}
    sources |= {f"prediction_{place}" if place else "prediction": one for place, one in enumerate(case.predictions)}
    originals = DicomSeries(tuple(map(first_file, sources.values())), "", "", "")
    with as_private_as(originals, folder := case_folder / AUDIT_FOLDER), writing(folder):
        copies = {column: _copy(source, folder / column) for column, source in sources.items()}
    cells: dict[str, Any] = {"site": case.site, "group": case.group} | dict(
        zip(POSITION, case.position or (), strict=False)
    )
    naming = case.prediction_naming or case.naming
    labels = {
        one.name: one.values[0] if len(one.values) == 1 else one.values for one in (naming.members if naming else ())
    }
    return {
        "files": {column: path.relative_to(case_folder).as_posix() for column, path in copies.items()},
        "cells": {name: value for name, value in cells.items() if value is not None},
        "labels": labels | ({"ignore": naming.ignore} if naming and naming.ignore else {}),
    }


def _copy(source: Source, target: Path) -> Path:
    """Under names that say nothing of the patient, but for masks, and for data files that a header names."""
    if isinstance(source, Path) and is_plain(source) and source.is_file():
        beside = label_map_beside(source) if is_array_file(source) else None
        files = [*source_files(source), *filter(None, [beside])]
        is_named_by_header = source.suffix.lower() in (".mhd", ".nhdr")
        for file in files:
            ending = file.name.removeprefix(stem(file))
            keeps_name = is_named_by_header and file != source
            shutil.copyfile(file, target.with_name(file.name if keeps_name else target.name + ending))
        return target.with_name(target.name + source.name.removeprefix(stem(source)))
    masks = mask_files(source) if isinstance(source, Path) else []
    files = [file for mask in masks for file in source_files(mask)]
    names = {file: file.name for file in files}
    if not masks:
        files = source_files(source) if isinstance(source, Path | DicomSeries) else []
        names = {file: f"{number:04d}.dcm" for number, file in enumerate(files, start=1)}
    target.mkdir()
    for file, name in names.items():
        shutil.copyfile(file, target / name)
    return target / "0001.dcm" if isinstance(source, Path) and source.is_file() else target
