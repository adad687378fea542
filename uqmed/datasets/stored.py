"""Cases whose prediction comes from a file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from uqmed import io
from uqmed.categorical import HARD_LOGIT
from uqmed.data import Case, LoadedCase
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.io.doubts import doubts_about
from uqmed.io.outputs import read_output_scan
from uqmed.io.scan import Scan
from uqmed.regrid import Regrid

_SUM_TOLERANCE = 0.02  # half precision, or 8 bits


class StoredReader(CaseReader):
    """Adds each case's stored prediction to the network's input, as channels for ``StoredOutput`` to pass on.

    Args:
        predictions: Whether the files hold an ``"image"``, a map of ``"labels"``, or class ``"probabilities"``.
    """

    def __init__(self, *, predictions: Literal["image", "labels", "probabilities"], **arguments: Any) -> None:
        super().__init__(labels="image" if predictions == "image" else "mask", **arguments)
        self.predictions = predictions

    def sample_of(self, case: Case, loaded: LoadedCase) -> Sample:
        if case.prediction is None:
            raise InputError(
                "The case has no stored prediction. Name its file in the column prediction of dataset.csv."
            )
        sample, stored = super().sample_of(case, loaded), self._read(case.prediction, loaded.grid)
        assert sample.network_grid is not None
        raw = torch.from_numpy(io.paste(self._raw(case.prediction, stored).numpy(), loaded.grid, loaded.image))[None]
        inputs = torch.cat([sample.inputs, Regrid(sample.own_grid, sample.network_grid)(raw)], dim=1)
        # Taken from the file, since the blending of windows would change its last bits.
        output = raw.max(1, keepdim=True).indices.byte() if self.predictions == "probabilities" else raw
        return replace(sample, inputs=inputs, stored=output, doubts=sample.doubts + doubts_about("prediction", stored))

    def _read(self, path: Path, like: Scan) -> Scan:
        if self.predictions == "labels":
            return io.read_mask_scan(path, like, self.classes, self.limits)
        return read_output_scan(path, like, self.limits)

    def _raw(self, path: Path, stored: Scan) -> Tensor:
        """The image, the label map, or the logits of each class."""
        values = torch.from_numpy(stored.array)
        if self.predictions != "probabilities":
            return values
        if len(values) == self.classes - 1:
            values = torch.cat([1 - values.sum(0, keepdim=True), values])
        if len(values) != self.classes:
            raise InputError(
                f"{path} has {len(values)} channels. Save one probability for each of {self.classes} classes."
            )
        if not (values.min() > -_SUM_TOLERANCE and (values.sum(0) - 1).abs().max() < _SUM_TOLERANCE):
            raise InputError(f"{path} holds no probabilities from 0 to 1 that add up to 1. Save those, or label maps.")
        return values.clamp_min(0).log().clamp_min(-HARD_LOGIT)
