"""Copies of an audited case's inputs, as the inbox may be emptied before anyone has labelled it."""

import os
import shutil
from collections.abc import Sequence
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
from uqmed.structures import Structures

AUDIT_FOLDER = "audit"


def keep_inputs(case: Case, case_folder: Path, structures: Structures | None) -> dict[str, Any]:
    """Gives the case's cells for a ``dataset.csv``: ``files`` relative to its folder, and the others."""
    images = case.images if case.has_image else ()
    sources = {"image" if len(images) == 1 else f"image_{place}": one for place, one in enumerate(images, start=1)}
    sources |= {f"prediction_{place}" if place else "prediction": one for place, one in enumerate(case.predictions)}
    originals = DicomSeries(tuple(map(first_file, sources.values())), "", "", "")
    naming = case.prediction_naming or case.naming
    known = [*filter(None, [structures, naming])]
    with as_private_as(originals, folder := case_folder / AUDIT_FOLDER), writing(folder):
        copies = {column: _copy(source, folder / column, known) for column, source in sources.items()}
    cells: dict[str, Any] = {"site": case.site, "group": case.group} | dict(
        zip(POSITION, case.position or (), strict=False)
    )
    labels = {
        one.name: one.values[0] if len(one.values) == 1 else one.values for one in (naming.members if naming else ())
    }
    return {
        "files": {column: path.relative_to(case_folder).as_posix() for column, path in copies.items()},
        "cells": {name: value for name, value in cells.items() if value is not None},
        "labels": labels | ({"ignore": naming.ignore} if naming and naming.ignore else {}),
    }


def _copy(source: Source, target: Path, known: Sequence[Structures]) -> Path:
    """Under names that say nothing of the patient, as the case's record lists them."""
    if isinstance(source, Path) and is_plain(source) and source.is_file():
        return _copy_file(source, target)
    target.mkdir()
    if isinstance(source, Path) and (masks := mask_files(source)):
        for number, mask in enumerate(masks, start=1):
            is_known = any(names.knows(stem(mask)) for names in known)
            _copy_file(mask, target / (stem(mask) if is_known else f"other_{number}"))
        return target
    for number, file in enumerate(source_files(source) if isinstance(source, Path | DicomSeries) else (), start=1):
        shutil.copyfile(file, target / f"{number:04d}.dcm")
    return target / "0001.dcm" if isinstance(source, Path) and source.is_file() else target


def _copy_file(source: Path, target: Path) -> Path:
    """With the files that belong to it. A header is told the new name of its data."""
    beside = label_map_beside(source) if is_array_file(source) else None
    files = [*source_files(source), *filter(None, [beside])]
    copies = {file: target.with_name(target.name + file.name.removeprefix(stem(file))) for file in files}
    is_named_by_header = source.suffix.lower() in (".mhd", ".nhdr")
    if is_named_by_header and len(files) > 2:  # a file for each slice, which the header may name by a pattern
        copies |= {file: target.with_name(file.name) for file in files[1:]}
    for file, copy in copies.items():
        shutil.copyfile(file, copy)
    if is_named_by_header:
        header = source.read_bytes()
        for file in copies.keys() - {source}:
            header = header.replace(os.fsencode(file.name), os.fsencode(copies[file].name))
        copies[source].write_bytes(header)
    return copies[source]
