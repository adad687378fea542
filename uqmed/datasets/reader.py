"""From a case's files to tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import consensus
from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.datasets.postprocessing import Postprocessing, Regions
from uqmed.datasets.sample import Sample, own_grid
from uqmed.errors import InputError, UnscorableError, first_cause, input_error_in
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan
from uqmed.regrid import Grid, Regrid
from uqmed.transforms.corruptions import Corruption
from uqmed.transforms.preprocessing import IS_PICTURE, NO_SPACING


class CaseReader:
    """Reads a case, preprocesses its image, and notes the grid that this puts it on.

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
        inputs, (label, raters) = self.preprocessed(loaded.image), self._reference(loaded)
        return Sample.of(
            case,
            loaded,
            content=content_hash(loaded.image),
            inputs=inputs.as_tensor()[None],
            label=label,
            raters=raters,
            network_grid=Grid.of(inputs),
            postprocessing=self.postprocessing and Postprocessing(self.postprocessing, inputs, self.regions),
        )

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        """The image and its label on the network's grid, and the image's hash."""
        sample = self.sample(case, labelled=True)
        assert sample.label is not None and sample.network_grid is not None
        regrid, image = Regrid(sample.own_grid, sample.network_grid), sample.inputs[0]
        if sample.covered is not None:
            # Otherwise the network would learn that tissue beyond the label's field of view turns black.
            image = torch.where(regrid(sample.covered.byte(), 0)[0].bool(), image, image.min())
        return image, regrid(sample.label, 0)[0], sample.content

    def _load(self, case: Case, labelled: bool) -> LoadedCase:
        return load_case(case, labels=self.labels if labelled else None, classes=self.classes, limits=self.limits)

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
