"""Cases whose prediction comes from a file."""

from pathlib import Path
from typing import Any, Literal

import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed import categorical, io
from uqmed.data import Case, LoadedCase
from uqmed.datasets.reader import CaseReader, grid_of, own_grid
from uqmed.datasets.sample import Deployer
from uqmed.errors import InputError
from uqmed.io.doubts import doubts_about
from uqmed.io.outputs import read_output_scan
from uqmed.io.scan import Scan
from uqmed.transforms.regrid import Regrid

# The logit of a hard label, and the lowest that a stored probability gives.
_CERTAIN = 20.0
_SUM_TOLERANCE = 0.02  # half precision, or 8 bits


class StoredReader(CaseReader):
    """Adds each case's stored prediction to the network's input, as channels for ``StoredOutput`` to pass on.

    Args:
        predictions: Whether the files hold an ``"image"``, a map of ``"labels"``, or class ``"probabilities"``.
    """

    def __init__(self, *, predictions: Literal["image", "labels", "probabilities"], **arguments: Any) -> None:
        super().__init__(labels="image" if predictions == "image" else "mask", **arguments)
        self.predictions = predictions

    def _inputs(self, case: Case, loaded: LoadedCase) -> tuple[MetaTensor, Deployer, tuple[str, ...]]:
        if case.prediction is None:
            raise InputError(
                "The case has no stored prediction. Name its file in the column prediction of dataset.csv."
            )
        scan, image = loaded.image, self.preprocessed(loaded.image)
        stored = self._read(case.prediction, loaded.grid)
        raw = torch.from_numpy(io.paste(self._raw(case.prediction, stored).numpy(), loaded.grid, scan))[None]
        moved = Regrid(own_grid(scan), grid_of(image))(raw[..., None] if scan.is_picture else raw)
        inputs = MetaTensor(torch.cat([image.as_tensor(), moved[0]]), affine=image.affine)
        # Taken from the file, since the blending of windows would change its last bits.
        masks = None if self.predictions == "image" else categorical.masks(raw, exclusive=True)
        output = raw if masks is None else categorical.to_label_map(masks)
        return inputs, lambda _: (output, masks), doubts_about("prediction", stored)

    def _read(self, path: Path, like: Scan) -> Scan:
        if self.predictions == "labels":
            return io.read_mask_scan(path, like, self.classes, self.limits)
        return read_output_scan(path, like, self.limits)

    def _raw(self, path: Path, stored: Scan) -> Tensor:
        """The image, or the logits of each class."""
        values = torch.from_numpy(stored.array)
        if self.predictions == "labels":
            return torch.cat([torch.where(values == value, 0, -_CERTAIN) for value in range(self.classes)])
        if self.predictions == "image":
            return values
        if len(values) == self.classes - 1:
            values = torch.cat([1 - values.sum(0, keepdim=True), values])
        if len(values) != self.classes:
            raise InputError(
                f"{path} has {len(values)} channels. Save one probability for each of {self.classes} classes."
            )
        if not (values.min() > -_SUM_TOLERANCE and (values.sum(0) - 1).abs().max() < _SUM_TOLERANCE):
            raise InputError(f"{path} holds no probabilities from 0 to 1 that add up to 1. Save those, or label maps.")
        return values.clamp_min(0).log().clamp_min(-_CERTAIN)
