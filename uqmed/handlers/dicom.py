"""Which DICOM objects a result becomes."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from uqmed.categorical import suffixes
from uqmed.io.scan import Scan

_RESEARCH = "research only"
_MASKS = {"prediction": "predicted", "lower": "inner mask", "upper": "outer mask"}


def write_dicom(
    folder: Path,
    maps: Mapping[str, Tensor],
    masks: Tensor | None,
    name: str,
    grid: Scan,
    placed: Callable[[Tensor], np.ndarray],
) -> None:
    """Masks become Segmentations, a synthetic MR image a derived series, and all else Parametric Maps."""
    from uqmed.io import dicom_out  # highdicom takes a second to import
    from uqmed.io.dicom_out.access import as_private_as

    def write_channels(write: Callable[..., Path], stem: str, ending: str, description: str) -> None:
        for suffix, channel in zip(suffixes(maps[stem].shape[1]), maps[stem].split(1, dim=1), strict=True):
            write(folder / f"{stem}{suffix}{ending}", placed(channel), grid, f"{description}{suffix}, {_RESEARCH}")

    assert grid.dicom is not None
    with as_private_as(grid.dicom, folder):
        write_channels(dicom_out.write_parametric_map, "uncertainty", ".dcm", f"{name} uncertainty")
        if masks is not None:
            segments = [name + suffix.replace("_", " ") for suffix in suffixes(masks.shape[1])]
            for stem in filter(maps.__contains__, _MASKS):
                values, description = (
                    masks if stem == "prediction" else maps[stem],
                    f"{name} {_MASKS[stem]}, {_RESEARCH}",
                )
                dicom_out.write_segmentation(folder / f"{stem}.dcm", placed(values), segments, grid, description)
        elif grid.dicom.modality == "MR":
            write_channels(dicom_out.write_synthetic_mr, "prediction", "", f"Synthetic {name}")
        else:
            write_channels(dicom_out.write_parametric_map, "prediction", ".dcm", f"Synthetic {name}")
