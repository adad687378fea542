"""Maps on the input's own grid."""

from pathlib import Path

import numpy as np
from torch import Tensor

from uqmed import io
from uqmed.datasets.cases import LARGE, is_large
from uqmed.files import WriteError, whole_file
from uqmed.handlers.backlog import deferred
from uqmed.handlers.dicom import write_dicom
from uqmed.handlers.recorder import Writer
from uqmed.io.scan import Scan
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment


class MapWriter(Writer):
    """Writes ``output_dir/cases/<case_id>/prediction``, ``uncertainty``, ``lower``, ``upper`` and what else there is.

    Args:
        dicom: Whether DICOM input also gives DICOM objects, in the case's folder ``dicom``.
        name: What the prediction shows, for DICOM's descriptions: ``"T2"``, ``"Nodule"``.
    """

    def __init__(
        self, model: UncertaintyModel, output_dir: str | Path, *, dicom: bool = True, name: str = "Prediction"
    ) -> None:
        super().__init__(model, output_dir)
        self.cases = self.output_dir / "cases"
        self.dicom = dicom
        self.name = name

    def reset(self) -> None:
        """Claim the folder, so that results are never mixed with the user's own data."""
        mark = self.cases.with_name(".cases_are_results")
        if not mark.exists() and self.cases.exists() and any(self.cases.iterdir()):
            raise WriteError(f"{self.cases} holds files that uqmed did not write. Choose another output_dir.")
        with whole_file(mark) as path:
            path.touch()

    def add(self, case: Assessment) -> None:
        folder = self.recorder.results.workspace(case.sample.case_id)
        result, label, units = case.result, case.observation.label, case.sample.units
        maps = result.maps | ({} if label is None else {"label": label})
        # Figures keep a reader's scaling, so that cases in any units can be pooled.
        maps = maps if units is None else units.undo_all(maps)
        scan = case.sample.scan or Scan(np.broadcast_to(0, (1, *result.prediction.shape[2:])), np.eye(4))
        grid = case.sample.grid or scan

        def placed(channels: Tensor) -> np.ndarray:
            values = channels.reshape(-1, *scan.shape)
            return io.paste((values.float() if values.is_floating_point() else values).cpu().numpy(), scan, grid)

        def write() -> None:
            for name, values in maps.items():
                io.write_map(folder / name, placed(values), grid)

        # Not deferred: a source that DICOM objects cannot refer to must make an error row before metrics count it.
        if self.dicom and grid.dicom:
            write_dicom(folder / "dicom", maps, result.distribution.masks, self.name, grid, placed)
        # Large maps are too much to hold beside the next case.
        is_heavy = is_large(case.sample) or max(values.numel() for values in maps.values()) > LARGE
        deferred(None if is_heavy else self._engine, case.row, write)
