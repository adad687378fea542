"""Which DICOM objects a result becomes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor

from uqmed.categorical import suffixes
from uqmed.inferers import CategoricalPrediction
from uqmed.io.scan import Scan
from uqmed.model import Result

_RESEARCH = "research only"


def write_dicom(folder: Path, result: Result, name: str, grid: Scan, placed: Callable[[Tensor], np.ndarray]) -> None:
    """Masks become Segmentations, a synthetic MR image a derived series, and all else Parametric Maps."""
    from uqmed.io.dicom_out.access import as_private_as  # highdicom takes a second to import

    assert grid.dicom is not None
    with as_private_as(grid.dicom, folder):
        _write_objects(folder, result, name, grid, placed)


def _write_objects(folder: Path, result: Result, name: str, grid: Scan, placed: Callable[[Tensor], np.ndarray]) -> None:
    from uqmed.io import dicom_out

    def write_channels(write: Callable[..., Path], stem: str, ending: str, maps: Tensor, description: str) -> None:
        for suffix, channel in zip(suffixes(maps.shape[1]), maps.split(1, dim=1), strict=True):
            write(folder / f"{stem}{suffix}{ending}", placed(channel), grid, f"{description}{suffix}, {_RESEARCH}")

    write_channels(dicom_out.write_parametric_map, "uncertainty", ".dcm", result.uncertainty, f"{name} uncertainty")
    if isinstance(prediction := result.distribution, CategoricalPrediction):
        segments = [name + suffix.replace("_", " ") for suffix in suffixes(prediction.masks.shape[1])]
        kinds = {"prediction": "predicted", "lower": "inner mask", "upper": "outer mask"}
        for (stem, kind), masks in zip(kinds.items(), (prediction.masks, result.lower, result.upper), strict=True):
            if masks is not None:
                description = f"{name} {kind}, {_RESEARCH}"
                dicom_out.write_segmentation(folder / f"{stem}.dcm", placed(masks), segments, grid, description)
    elif grid.dicom and grid.dicom.modality == "MR":
        write_channels(dicom_out.write_synthetic_mr, "prediction", "", result.prediction, f"Synthetic {name}")
    else:
        write_channels(dicom_out.write_parametric_map, "prediction", ".dcm", result.prediction, f"Synthetic {name}")
