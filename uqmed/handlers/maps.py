"""Maps on the input's own grid."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from uqmed import io
from uqmed.datasets.cases import LARGE, is_large
from uqmed.files import WriteError, whole_file
from uqmed.handlers.backlog import deferred
from uqmed.handlers.dicom import write_decisions, write_dicom
from uqmed.handlers.recorder import Writer
from uqmed.inferers import SegmentationPrediction
from uqmed.inferers.crops import stacked
from uqmed.io.scan import Scan
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row
from uqmed.results.ids import folder_name
from uqmed.structures import Annotation
from uqmed.tasks.written import as_written, names_in


class MapWriter(Writer):
    """Writes ``output_dir/cases/<case_id>/prediction``, ``uncertainty``, ``lower``, ``upper`` and what else there is.

    Args:
        dicom: Whether DICOM input also gives DICOM objects, in the case's folder ``dicom``.
        rtstruct: Whether those include an RTSTRUCT.
        probability: Whether many structures get their probabilities too, as a file for each.
        name: What the prediction shows, for DICOM's descriptions: ``"T2"``, ``"Nodule"``.
    """

    def __init__(
        self,
        model: UncertaintyModel,
        output_dir: str | Path,
        *,
        dicom: bool = True,
        rtstruct: bool = False,
        probability: bool = False,
        name: str = "Prediction",
    ) -> None:
        super().__init__(model, output_dir)
        self.cases = self.output_dir / "cases"
        self.dicom, self.rtstruct, self.probability = dicom, rtstruct, probability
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
        result, label, units = case.result, case.sample.label, case.sample.units
        prediction, structures = result.distribution, result.written_structures or self.model.task.structures
        maps = result.maps
        if isinstance(prediction, SegmentationPrediction) and structures and label is not None:
            truths = label.masks if isinstance(label, Annotation) else case.observation.annotation.masks
            label = as_written(truths, structures, prediction)
        maps |= {"label": label} if isinstance(label, Tensor) else {}
        # Figures keep a reader's scaling, so that cases in any units can be pooled.
        maps = maps if units is None else units.undo_all(maps)
        scan = case.sample.scan or Scan.blank(prediction.size, np.eye(4))
        grid = case.sample.grid or scan

        def placed(channels: Tensor) -> np.ndarray:
            values = (channels.float() if channels.is_floating_point() else channels).cpu().numpy()
            return io.paste(values.reshape(-1, *scan.shape), scan, grid)

        def write() -> None:
            for name, values in maps.items():
                io.write_map(folder / name, placed(values), grid, names_in(name, structures, prediction))
            if self.probability and "probability" not in maps and isinstance(prediction, SegmentationPrediction):
                for name, crop in zip(structures.names if structures else (), prediction.log_odds, strict=True):
                    io.write_map(
                        folder / "probability" / folder_name(name), placed(stacked([crop.map(torch.sigmoid)])), grid
                    )

        # Not deferred: a source that DICOM objects cannot refer to must make an error row before metrics count it.
        if self.dicom and grid.dicom:
            write_dicom(folder / "dicom", maps, result, self.name, grid, placed, rtstruct=self.rtstruct)
        # Large maps are too much to hold beside the next case.
        is_heavy = is_large(case.sample) or max(values.numel() for values in maps.values()) > LARGE
        deferred(None if is_heavy else self._engine, case.row, write)

    def conclude(self, row: Row, folder: Path, target: Path) -> None:
        if self.model.task.structures and (folder / "dicom").exists():
            write_decisions(row, self.model.task.structures, self.name, folder / "dicom", target / "dicom")
