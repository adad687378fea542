"""From a case's files to tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import consensus
from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, input_error_in
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan
from uqmed.transforms.preprocessing import NO_SPACING
from uqmed.transforms.regrid import Grid, Regrid

# A picture is taken as an axial slice the way a radiologist sees it: rows run to the back, columns to the left.
_PICTURE_AFFINE = np.array([[0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=float)


class CaseReader:
    """Reads a case, preprocesses its image, and keeps the way back to the image's own grid.

    Args:
        preprocessing: A MONAI transform of ``{"image": MetaTensor}``, shaped (channel, i, j, k); a picture has one
            slice. Labels and results follow the affine, so any transform will do that keeps it true.
        labels: Whether labels are an ``"image"`` to be predicted or a ``"mask"`` from each rater.
        classes: Of a mask, with the background.
        label_preprocessing: Puts a label image into the prediction's units.
        largest_side: Refuse images with a longer side, as a network for patches must.
    """

    def __init__(
        self,
        preprocessing: Callable[[dict[str, Any]], Any],
        *,
        labels: Literal["image", "mask"],
        classes: int = 2,
        label_preprocessing: Callable[[Tensor], Tensor] | None = None,
        largest_side: int | None = None,
        limits: Limits = Limits(),
    ) -> None:
        self.preprocessing = preprocessing
        self.labels = labels
        self.classes = classes
        self.label_preprocessing = label_preprocessing
        self.largest_side = largest_side
        self.limits = limits

    def sample(self, case: Case, *, labelled: bool) -> Sample:
        loaded = self._load(case, labelled)
        scan = loaded.image
        inputs = self._preprocess(scan)
        label, raters = self._reference(loaded)
        return Sample(
            case_id=case.case_id,
            patient_id=case.patient_id,
            content=content_hash(scan),
            inputs=inputs.as_tensor()[None],
            image=torch.from_numpy(scan.array)[None],
            label=label,
            raters=raters,
            covered=None if loaded.covered is None else torch.from_numpy(loaded.covered)[None, None],
            restore=_Restore(Regrid(_grid_of(inputs), _own_grid(scan)), scan.is_picture),
            site=case.site,
            group=case.group,
            scan=scan,
            grid=loaded.grid,
        )

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        """The image and its label on the network's grid, and the image's hash."""
        loaded = self._load(case, labelled=True)
        inputs = self._preprocess(loaded.image)
        regrid = Regrid(_own_grid(loaded.image), _grid_of(inputs))
        image, reference = inputs.as_tensor(), self._reference(loaded)[0]
        assert reference is not None
        label = regrid(reference[..., None] if loaded.image.is_picture else reference, 0)[0]
        if loaded.covered is not None:
            # Otherwise the network would learn that tissue beyond the label's field of view turns black.
            covered = regrid(torch.from_numpy(loaded.covered)[None, None].to(torch.uint8), 0)[0].bool()
            image = torch.where(covered, image, image.min())
        return image, label, content_hash(loaded.image)

    def _load(self, case: Case, labelled: bool) -> LoadedCase:
        loaded = load_case(case, labels=self.labels if labelled else None, classes=self.classes, limits=self.limits)
        if self.largest_side is not None and max(loaded.image.shape) > self.largest_side:
            raise InputError(
                f"The image has the size {size_text(loaded.image.shape)}, but this model takes patches around an object. "
                "Give the object's position in the columns x_mm, y_mm and z_mm of a dataset.csv."
            )
        if loaded.image.array.min() == loaded.image.array.max():
            raise InputError("The image is blank: all its values are equal. Check the export.")
        return loaded

    def _preprocess(self, scan: Scan) -> MetaTensor:
        # A copy, since some transforms work in place.
        values = torch.tensor(scan.array[..., None] if scan.is_picture else scan.array)
        image = MetaTensor(values, affine=torch.from_numpy(_own_grid(scan).affine))
        image.meta[NO_SPACING] = scan.is_picture
        try:
            result = self.preprocessing({"image": image})["image"]
        except RuntimeError as error:
            raise input_error_in(error) or error from None
        if not isinstance(result, MetaTensor) or result.ndim != 4:
            raise InputError("The preprocessing must keep the image a MetaTensor of shape (channel, i, j, k).")
        return result

    def _reference(self, loaded: LoadedCase) -> tuple[Tensor | None, Tensor | None]:
        """The label, and the raters' own where there are several."""
        if loaded.label is None:
            return None, None
        label = torch.from_numpy(loaded.label)
        if self.labels == "mask":
            return (consensus(label)[None], label[None]) if len(label) > 1 else (label[None], None)
        if self.label_preprocessing is not None:
            label = MetaTensor(self.label_preprocessing(label)).as_tensor()
        return label[None], None


@dataclass(frozen=True)
class _Restore:
    regrid: Regrid
    to_picture: bool

    def __call__(self, maps: Tensor, fill: float | None = None) -> Tensor:
        if tuple(maps.shape[2:]) != tuple(self.regrid.source.shape):
            raise InputError(
                f"The network turned an image of {size_text(self.regrid.source.shape)} into a map of "
                f"{size_text(maps.shape[2:])}, which has no place on the input's grid. Pad to a size that it keeps."
            )
        moved = self.regrid(maps, fill)
        return moved[..., 0] if self.to_picture else moved


def _own_grid(scan: Scan) -> Grid:
    return Grid((*scan.shape, 1), _PICTURE_AFFINE) if scan.is_picture else Grid(scan.shape, scan.affine)


def _grid_of(image: MetaTensor) -> Grid:
    return Grid(image.shape[1:], image.affine.numpy())
