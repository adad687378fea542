"""Cases whose prediction comes from a file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from uqmed import io
from uqmed.categorical import HARD_LOGIT
from uqmed.data import Case, LoadedCase, case_hash
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.inferers.as_stored import StoredOutputs
from uqmed.io.doubts import doubts_about
from uqmed.io.outputs import StoredSegmentation, read_output_scan, read_stored_masks, read_stored_probabilities
from uqmed.io.scan import Limits, Scan
from uqmed.regrid import Regrid
from uqmed.structures import Structures
from uqmed.structures.masks import Mask, label_map, whole
from uqmed.structures.shapes import Space


class StoredReader(CaseReader):
    """Reads each case's stored prediction beside its image.

    Args:
        predictions: Whether the files hold an ``"image"``, a map of ``"labels"``, or class ``"probabilities"``.
        has_cap: Whether a cap reads them, as channels of the network's input for ``StoredOutput`` to pass on.
        in_channels: Of the image. With 0 the model reads none, and any image is only shown.
    """

    def __init__(
        self,
        *,
        predictions: Literal["image", "labels", "probabilities"],
        has_cap: bool = True,
        in_channels: int = 1,
        **arguments: Any,
    ) -> None:
        super().__init__(labels="image" if predictions == "image" else "mask", **arguments)
        self.predictions = predictions
        self.has_cap = has_cap
        self.in_channels = in_channels
        self.needs_image = has_cap or bool(in_channels)

    def sample_of(self, case: Case, loaded: LoadedCase) -> Sample:
        if case.prediction is None:
            raise InputError(
                "The case has no stored prediction. Name its file in the column prediction of dataset.csv, "
                "or their folder with --prediction_dir."
            )
        if self.predictions == "image":
            return self.with_image(case, loaded, read_output_scan(case.prediction, loaded.grid, self.limits))
        read = read_stored_masks if self.predictions == "labels" else read_stored_probabilities
        return self.with_segmentation(case, loaded, read(case.prediction, *self._how(case, loaded)))

    def _how(self, case: Case, loaded: LoadedCase) -> tuple[Scan, Structures, Structures | None, Limits]:
        return loaded.grid, self.structures, case.prediction_naming or case.naming, self.limits

    def with_image(self, case: Case, loaded: LoadedCase, stored: Scan) -> Sample:
        raw = torch.from_numpy(io.paste(stored.array, loaded.grid, loaded.image))[None]
        # Taken from the file, since the blending of windows would change its last bits.
        sample = replace(self._for_cap(case, loaded, raw), stored=raw)
        return replace(sample, doubts=sample.doubts + doubts_about("prediction", stored))

    def with_segmentation(self, case: Case, loaded: LoadedCase, stored: StoredSegmentation) -> Sample:
        grid, scan = loaded.grid, loaded.image
        folds = [read_stored_masks(path, *self._how(case, loaded)) for path in case.folds]
        if scan.shape != grid.shape and stored.logits and not self.has_cap:
            raise InputError("Stored probabilities cannot be cut around a position. Leave out x_mm, y_mm and z_mm.")

        def cut(masks: list[Mask]) -> list[Mask]:
            if scan.shape == grid.shape:
                return masks
            return [Mask.of(io.paste(mask.within(whole(grid.shape))[None], grid, scan)[0]) for mask in masks]

        if self.has_cap:
            raw = io.paste(self._for_network(case.prediction, stored, grid), grid, scan)
            sample = self._for_cap(case, loaded, torch.from_numpy(raw)[None])
        else:
            sample = self._as_it_is(case, loaded)
        outputs = StoredOutputs(
            masks=cut(stored.masks),
            space=Space.of(scan.shape, sample.affines[0]),
            judged=self.structures.judged,
            logits=stored.logits,
            exclusive=not stored.structures.has_regions,
            folds=[cut(fold.masks) for fold in folds],
            label_map=stored.label_map if scan.shape == grid.shape else None,
            image=scan.array if sample.has_image else None,
            unlisted=stored.unlisted,
        )
        doubts = doubts_about("prediction", stored) + tuple(one for fold in folds for one in doubts_about("fold", fold))
        # Without an image, a case is known by its prediction's file. Those of empty ones are alike.
        has_content = scan.array.min() < scan.array.max() if case.has_image else any(one.count for one in stored.masks)
        sample = replace(sample, is_recognisable=bool(has_content), doubts=sample.doubts + doubts)
        return replace(sample, outputs=outputs, structures=stored.structures)

    def _as_it_is(self, case: Case, loaded: LoadedCase) -> Sample:
        if self.in_channels and len(loaded.image.array) != self.in_channels:
            raise InputError(
                f"The image has {len(loaded.image.array)} channels, and the model reads {self.in_channels}."
            )
        fields = {"content": case_hash(case, loaded.image), "label": loaded.annotation, "inputs": torch.empty(1, 0)}
        sample = Sample.of(case, loaded, **fields)
        return replace(sample, inputs=sample.image, has_image=bool(self.in_channels))

    def _for_cap(self, case: Case, loaded: LoadedCase, raw: Tensor) -> Sample:
        sample = super().sample_of(case, loaded)
        assert sample.network_grid is not None
        return replace(
            sample, inputs=torch.cat([sample.inputs, Regrid(sample.own_grid, sample.network_grid)(raw)], dim=1)
        )

    def _for_network(self, path: Path | None, stored: StoredSegmentation, grid: Scan) -> np.ndarray:
        """The label map, or the logits of each class."""
        labels = np.ascontiguousarray(label_map(stored.masks, range(1, len(stored.masks) + 1), grid.shape))
        if stored.structures.has_regions or np.count_nonzero(labels) != sum(mask.count for mask in stored.masks):
            raise InputError(f"The structures in {path} overlap, which error_cap cannot take. Leave out --method.")
        if stored.read_whole is None:
            return labels[None]
        values = stored.read_whole()
        values = (
            values if len(values) > len(stored.masks) else np.concatenate([1 - values.sum(0, keepdims=True), values])
        )
        return np.log(values.clip(np.exp(-HARD_LOGIT), dtype=np.float32))
