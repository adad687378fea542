"""Reading a label file of any format as a mask for each of a model's structures."""

import unicodedata
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uqmed.io.doubts import logged
from uqmed.io.formats import Format, format_by_name, format_of, stem
from uqmed.io.images import read_stored
from uqmed.io.label_files import LabelFile, LabelImage, MaskFolder
from uqmed.io.labels import picture_labels
from uqmed.io.nifti import read_label_names
from uqmed.io.pictures import read_picture
from uqmed.io.refusals import check_affine, describe, reading
from uqmed.io.scan import DicomSeries, Limits, NoduleSlice, Scan, Source
from uqmed.io.tree import list_tree
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import union
from uqmed.structures.matching import match


class Drawn(NamedTuple):
    masks: list[Mask | None]  # None where a file with names lacks the structure, or lists it undrawn
    ignored: Mask | None
    structures: Structures  # with the file's own values
    doubts: tuple[str, ...]
    unlisted: list[int]  # the structures that the file, or the list of its labels, has no entry for


def read_masks(file: LabelFile, like: Scan, wanted: Structures, naming: Structures | None = None) -> Drawn:
    """On ``like``'s grid. ``naming`` says what the values of a plain label map mean, and gives aliases."""
    found = match(describe(file.source), file.segments, wanted, naming)
    places = sorted({place for own in (*found.segments, found.ignored) for place in own or ()})
    with reading(file.source):
        drawn = dict(zip(places, file.draw(places, like), strict=True))
    empty = Mask.empty(len(like.shape))
    masks = [None if own is None else union([empty, *map(drawn.__getitem__, own)]) for own in found.segments]
    masks = [mask if mask and (mask.count or not file.is_named) else None for mask in masks]
    ignored = drawn[found.ignored[0]] if found.ignored else None
    doubts = logged(file.source, replace(like, doubts=file.doubts)).doubts
    unlisted = [index for index, own in enumerate(found.segments) if own is None]
    return Drawn(masks, ignored, wanted.named_by(naming).valued_as(found.values), doubts, unlisted)


def open_labels(source: Source, limits: Limits = Limits()) -> LabelFile:
    with reading(source):
        if isinstance(source, Path) and (files := mask_files(source)):
            names = {path: unicodedata.normalize("NFC", stem(path)) for path in files}
            return MaskFolder(source, names, partial(open_labels, limits=limits))
        kind = format_of(source) if isinstance(source, Path | DicomSeries) else None
        if isinstance(source, Path | DicomSeries) and kind is Format.DICOM:
            from uqmed.io.dicom.grouping import structure_file

            if path := structure_file(source):
                from uqmed.io.dicom.structures import open_structures

                return open_structures(path, limits)
        if not isinstance(source, Path) or kind is Format.DICOM:
            return LabelImage.of(source, read_stored(source, limits))
        if kind is Format.PICTURE:
            return LabelImage.of(source, Scan(picture_labels(source, read_picture(source, limits))[None], np.eye(4)))
        if kind is Format.NIFTI:
            return LabelImage.of(source, read_stored(source, limits), read_label_names(source))
        return _open_itk(source, limits)


def open_raters(source: Source, limits: Limits) -> list[LabelFile]:
    """Only LIDC's XML holds several."""
    if not isinstance(source, NoduleSlice):
        return [open_labels(source, limits)]
    with reading(source):
        scan = read_stored(source, limits)
    return [LabelImage.of(source, replace(scan, array=rater[None])) for rater in scan.array]


def mask_files(folder: Path) -> list[Path]:
    """Those of a folder that holds one for each structure. A picture among volumes is a preview."""
    if not folder.is_dir() or (tree := list_tree(folder, enter=lambda below: False)).dicom_files:
        return []
    files = sorted(source for source in tree.sources if isinstance(source, Path))
    return [path for path in files if format_by_name(path) is not Format.PICTURE] or files


def _open_itk(path: Path, limits: Limits) -> LabelImage:
    from uqmed.io.itk import read_itk, slicer_segments

    scan, fields = read_itk(path, limits)
    check_affine(path, scan.affine)
    if path.name.lower().endswith(".seg.nrrd") or any(key.startswith("Segment0_") for key in fields):
        return LabelImage.of_slicer(path, scan, slicer_segments(fields, len(scan.array)))
    return LabelImage.of(path, scan)
