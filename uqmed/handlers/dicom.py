"""Which DICOM objects a result becomes."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from uqmed.categorical import suffixes
from uqmed.files import writing
from uqmed.inferers import SegmentationPrediction
from uqmed.inferers.crops import stacked
from uqmed.io.scan import Scan
from uqmed.model import Result
from uqmed.structures import Mask, Structures
from uqmed.structures.rows import STRUCTURES, Row
from uqmed.tasks.mask_bounds import MaskBounds

_RESEARCH = "research only"
_MASKS = {"prediction": "predicted", "lower": "inner mask", "upper": "outer mask"}
_STRUCTURE_SET = "rtstruct"


def write_dicom(
    folder: Path,
    maps: Mapping[str, Tensor],
    result: Result,
    name: str,
    grid: Scan,
    placed: Callable[[Tensor], np.ndarray],
    *,
    rtstruct: bool,
) -> None:
    """Masks become Segmentations, a synthetic MR image a derived series, and all else Parametric Maps."""
    from uqmed.io import dicom_out  # highdicom takes a second to import
    from uqmed.io.dicom_out.access import as_private_as

    def write_channels(write: Callable[..., Path], stem: str, ending: str, description: str) -> None:
        for suffix, channel in zip(suffixes(maps[stem].shape[1]), maps[stem].split(1, dim=1), strict=True):
            write(folder / f"{stem}{suffix}{ending}", placed(channel), grid, f"{description}{suffix}, {_RESEARCH}")

    prediction, bounds, structures = result.distribution, result.bounds, result.task.structures
    assert grid.dicom is not None
    with as_private_as(grid.dicom, folder):
        write_channels(dicom_out.write_parametric_map, "uncertainty", ".dcm", f"{name} uncertainty")
        if isinstance(prediction, SegmentationPrediction) and isinstance(bounds, MaskBounds) and structures:
            names = [*_segment_names(structures, name).values()]
            for stem, crops in zip(_MASKS, (prediction.inside, bounds.inner, bounds.outer), strict=True):
                if crops is None:
                    continue
                is_cut = prediction.size != grid.shape
                masks = [Mask.of(placed(stacked([crop]))[0]) if is_cut else crop.mask for crop in crops]
                description = f"{name} {_MASKS[stem]}, {_RESEARCH}"
                dicom_out.write_segmentation(folder / f"{stem}.dcm", masks, names, grid, description)
                if rtstruct and stem == "prediction":
                    dicom_out.write_structure_set(folder / f"{_STRUCTURE_SET}.dcm", masks, names, grid, description)
        elif grid.dicom.modality == "MR":
            write_channels(dicom_out.write_synthetic_mr, "prediction", "", f"Synthetic {name}")
        else:
            write_channels(dicom_out.write_parametric_map, "prediction", ".dcm", f"Synthetic {name}")


def write_decisions(row: Row, structures: Structures, name: str, folder: Path, target: Path) -> None:
    """Segments say ``review`` until their batch has been tested, so only accepted ones have to change."""
    names = _segment_names(structures, name)
    if not (
        accepted := {
            names[unit["structure"]]: "accept" for unit in row.get(STRUCTURES, ()) if unit["decision"] == "accept"
        }
    ):
        return
    from uqmed.io.dicom_out import with_decisions

    with writing(target):
        target.parent.mkdir(0o700, parents=True, exist_ok=True)
        target.mkdir(exist_ok=True)
        for path in filter(Path.exists, (folder / f"{stem}.dcm" for stem in (*_MASKS, _STRUCTURE_SET))):
            (target / path.name).write_bytes(with_decisions(path, accepted))
            shutil.copymode(path, target / path.name)


def _segment_names(structures: Structures, name: str) -> dict[str, str]:
    if structures.is_named:
        return {own: own for own in structures.names}
    return {own: name if len(structures) == 1 else f"{name} {own}" for own in structures.names}
