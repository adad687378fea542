"""Maps on the input's own grid."""

import hashlib
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from ignite.engine import Engine
from torch import Tensor

from uqmed import io
from uqmed.datasets.cases import LARGE, is_large
from uqmed.files import WriteError, whole_file
from uqmed.handlers.backlog import deferred
from uqmed.handlers.base import CaseHandler, Summary
from uqmed.handlers.dicom import write_dicom
from uqmed.io.scan import Scan
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment

_MAPS = ("prediction", "uncertainty", "lower", "upper", "probability", "label")
_DEVICE_NAMES = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?"


def folder_name(case_id: str) -> str:
    """The id itself where any system takes it as one folder's name; else a readable part of it and a hash."""
    readable = re.sub(r"[^\w .,()+=#@-]", "_", case_id).strip(". ")
    if readable == case_id and 0 < len(case_id.encode()) <= 200 and not re.fullmatch(_DEVICE_NAMES, case_id):
        return case_id
    return f"{readable.replace('.', '_')[:40]}-{hashlib.sha256(ascii(case_id).encode()).hexdigest()[:8]}"


class MapWriter(CaseHandler):
    """Writes ``output_dir/cases/<case_id>/prediction``, ``uncertainty``, ``lower``, ``upper`` and what else there is.

    Args:
        dicom: Whether DICOM input also gives DICOM objects, in the case's folder ``dicom``.
        name: What the prediction shows, for DICOM's descriptions: ``"T2"``, ``"Nodule"``.
    """

    def __init__(
        self, model: UncertaintyModel, output_dir: str | Path, *, dicom: bool = True, name: str = "Prediction"
    ) -> None:
        super().__init__(model)
        self.cases = Path(output_dir) / "cases"
        self.dicom = dicom
        self.name = name
        self._engine: Engine | None = None

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self._engine = engine

    def reset(self) -> None:
        """Claim the folder. Old maps are removed from it, so it must not be one that holds the user's own files."""
        mark = self.cases.with_name(".cases_are_results")
        if not mark.exists() and self.cases.exists() and any(self.cases.iterdir()):
            raise WriteError(f"{self.cases} holds files that uqmed did not write. Choose another output_dir.")
        with whole_file(mark) as path:
            path.touch()

    def add(self, case: Assessment) -> None:
        folder = self.cases / folder_name(case.sample.case_id)
        _clear(folder)
        result = case.result
        scan = case.sample.scan or Scan(np.broadcast_to(0, (1, *result.prediction.shape[2:])), np.eye(4))
        grid = case.sample.grid or scan

        def placed(maps: Tensor) -> np.ndarray:
            values = maps.reshape(-1, *scan.shape)
            return io.paste((values.float() if values.is_floating_point() else values).cpu().numpy(), scan, grid)

        def write(maps: dict[str, Tensor | None]) -> None:
            for name, values in maps.items():
                if values is not None:
                    io.write_map(folder / name, placed(values), grid)

        # Not deferred: a source that DICOM objects cannot refer to must make an error row before metrics count it.
        if self.dicom and grid.dicom:
            write_dicom(folder / "dicom", result, self.name, grid, placed)
        maps = result.maps | {"label": case.observation.label}
        is_heavy = is_large(case.sample) or result.distribution.raw.numel() > LARGE  # too much to hold beside the next
        deferred(None if is_heavy else self._engine, case.row, partial(write, maps))
        case.row["folder"] = f"cases/{folder.name}"

    def finish(self, summary: Summary, metrics: dict[str, float]) -> None:
        # Maps from an earlier run, or half of this one's, would pass for results.
        for row in summary.rows:
            if row["status"] != "ok":
                _clear(self.cases / folder_name(row["case_id"]))


def _clear(folder: Path) -> None:
    """Remove what a writer has put there, and nothing of the user's."""
    for path in folder.glob("*"):
        if re.fullmatch(rf"({'|'.join(_MAPS)})\.(nii\.gz|png|tiff)|\.partial-.*", path.name):
            path.unlink()
    shutil.rmtree(folder / "dicom", ignore_errors=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
