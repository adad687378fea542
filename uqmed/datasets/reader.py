"""From a case's files to tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import consensus
from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.datasets.regions import Regions, as_labels
from uqmed.datasets.sample import Deployer, Sample
from uqmed.errors import InputError, UnscorableError, first_cause, input_error_in
from uqmed.inferers.predictions import Resampler
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan
from uqmed.transforms.corruptions import Corruption
from uqmed.transforms.preprocessing import IS_PICTURE, NO_SPACING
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
        regions: For each class or label but the background, the values that stand for it in a mask.
        overlapping: Whether those are independent labels, not exclusive classes.
        postprocessing: From the network's raw output and its input to the map that is to be the prediction.
        label_preprocessing: Puts a label image into the prediction's units.
        largest_side: Refuse images with a longer side, as a network for patches must.
    """

    def __init__(
        self,
        preprocessing: Callable[[dict[str, Any]], Any],
        *,
        labels: Literal["image", "mask"],
        classes: int = 2,
        regions: Sequence[Sequence[int]] | None = None,
        overlapping: bool = False,
        postprocessing: Callable[[Tensor, MetaTensor], MetaTensor] | None = None,
        label_preprocessing: Callable[[Tensor], Tensor] | None = None,
        largest_side: int | None = None,
        limits: Limits = Limits(),
    ) -> None:
        self.preprocessing = preprocessing
        self.labels = labels
        self.regions = None if regions is None else Regions(regions, overlapping)
        self.classes = classes if self.regions is None else self.regions.highest + 1
        self.postprocessing = postprocessing
        self.label_preprocessing = label_preprocessing
        self.largest_side = largest_side
        self.limits = limits

    def sample(self, case: Case, *, labelled: bool) -> Sample:
        return self.sample_of(case, self._load(case, labelled))

    def corrupted(self, case: Case, corruption: Corruption) -> Sample:
        """The labelled case, corrupted before any preprocessing, and alike whatever was read before it."""
        loaded = self._load(case, labelled=True)
        sample = self.sample_of(case, corrupt(loaded, corruption.for_case(case.case_id)))
        # The clean image's hash, so that a case which the model has seen is still recognised.
        return replace(sample, content=content_hash(loaded.image))

    def sample_of(self, case: Case, loaded: LoadedCase) -> Sample:
        scan = loaded.image
        inputs, deploy, doubts = self._inputs(case, loaded)
        label, raters = self._reference(loaded)
        return Sample(
            case_id=case.case_id,
            patient_id=case.patient_id,
            person=case.person,
            doubts=loaded.grid.doubts + doubts,
            content=content_hash(scan),
            inputs=inputs.as_tensor()[None],
            image=torch.from_numpy(scan.array)[None],
            label=label,
            raters=raters,
            covered=None if loaded.covered is None else torch.from_numpy(loaded.covered)[None, None],
            restore=way_back(inputs, scan),
            deploy=deploy,
            site=case.site,
            group=case.group,
            scan=scan,
            grid=loaded.grid,
        )

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        """The image and its label on the network's grid, and the image's hash."""
        loaded = self._load(case, labelled=True)
        inputs = self._inputs(case, loaded)[0]
        regrid = Regrid(own_grid(loaded.image), grid_of(inputs))
        image, reference = inputs.as_tensor(), self._reference(loaded)[0]
        assert reference is not None
        label = regrid(reference[..., None] if loaded.image.is_picture else reference, 0)[0]
        if loaded.covered is not None:
            # Otherwise the network would learn that tissue beyond the label's field of view turns black.
            covered = regrid(torch.from_numpy(loaded.covered)[None, None].to(torch.uint8), 0)[0].bool()
            image = torch.where(covered, image, image.min())
        return image, label, content_hash(loaded.image)

    def _load(self, case: Case, labelled: bool) -> LoadedCase:
        return load_case(case, labels=self.labels if labelled else None, classes=self.classes, limits=self.limits)

    def _inputs(self, case: Case, loaded: LoadedCase) -> tuple[MetaTensor, Deployer | None, tuple[str, ...]]:
        """With the doubts about any file that is read for them."""
        inputs = self.preprocessed(loaded.image)
        return inputs, None if self.postprocessing is None else partial(self._deployed, inputs, loaded.image), ()

    def _deployed(self, inputs: MetaTensor, scan: Scan, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        assert self.postprocessing is not None
        result = self.postprocessing(raw, inputs)
        restore = way_back(result, scan)
        if self.regions is None:
            return restore(result.as_tensor()[None].float()), None
        return self.regions.deployed(restore(as_labels(result.as_tensor()[None]), 0))

    def preprocessed(self, scan: Scan) -> MetaTensor:
        if self.largest_side is not None and max(scan.shape) > self.largest_side:
            raise InputError(
                f"The image has the size {size_text(scan.shape)}, but this model takes patches. "
                "Give the object's position in the columns x_mm, y_mm and z_mm of a dataset.csv."
            )
        if scan.array.min() == scan.array.max():
            raise UnscorableError("The image is blank: all its values are equal. Check the export.")
        # A copy, since some transforms work in place.
        values = torch.tensor(scan.array[..., None] if scan.is_picture else scan.array)
        image = MetaTensor(values, affine=torch.from_numpy(own_grid(scan).affine))
        image.meta.update({IS_PICTURE: scan.is_picture, NO_SPACING: scan.is_picture or not scan.has_spacing})
        try:
            result = self.preprocessing({"image": image})["image"]
        except RuntimeError as error:
            raise input_error_in(error) or InputError(f"The preprocessing failed: {first_cause(error)}") from error
        if not isinstance(result, MetaTensor) or result.ndim != 4:
            raise InputError("The preprocessing must keep the image a MetaTensor of shape (channel, i, j, k).")
        return result

    def _reference(self, loaded: LoadedCase) -> tuple[Tensor | None, Tensor | None]:
        """The label, and the raters' own where there are several."""
        if loaded.label is None:
            return None, None
        label = torch.from_numpy(loaded.label)
        if self.regions is not None:
            return self.regions.reference(consensus(label)[None] if len(label) > 1 else label[None]), None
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


def way_back(image: MetaTensor, scan: Scan) -> Resampler:
    """From a preprocessed image's grid to that of its scan."""
    return _Restore(Regrid(grid_of(image), own_grid(scan)), scan.is_picture)


def corrupt(loaded: LoadedCase, corruption: Corruption) -> LoadedCase:
    scan = loaded.image
    result = corruption(
        {
            "image": MetaTensor(torch.from_numpy(scan.array), affine=torch.tensor(scan.affine)),
            "label": loaded.label,
            "covered": None if loaded.covered is None else loaded.covered[None],
        }
    )
    image = replace(scan, array=result["image"].as_tensor().numpy())
    covered = None if loaded.covered is None else result["covered"][0]
    grid = image if loaded.grid is scan else loaded.grid
    return replace(loaded, image=image, label=result["label"], covered=covered, grid=grid)


def own_grid(scan: Scan) -> Grid:
    return Grid((*scan.shape, 1), _PICTURE_AFFINE) if scan.is_picture else Grid(scan.shape, scan.affine)


def grid_of(image: MetaTensor) -> Grid:
    return Grid(image.shape[1:], image.affine.numpy())
