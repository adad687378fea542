"""From a case's files to tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed.categorical import IGNORED
from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.datasets.postprocessing import Postprocessing, Regions
from uqmed.datasets.sample import Sample, own_grid
from uqmed.errors import InputError, UnscorableError, first_cause, input_error_in
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan
from uqmed.regrid import Grid, Regrid
from uqmed.structures import Annotation, Mask, Structures
from uqmed.structures.masks import label_map, whole
from uqmed.transforms.corruptions import Corruption
from uqmed.transforms.preprocessing import IS_PICTURE, NO_SPACING


class CaseReader:
    """Reads a case, preprocesses its image, and notes the grid that this puts it on.

    Args:
        preprocessing: A MONAI transform of ``{"image": MetaTensor}``, shaped (channel, i, j, k); a picture has one
            slice. Labels and results follow the affine, so any transform will do that keeps it true.
        labels: Whether labels are an ``"image"`` to be predicted or a ``"mask"`` from each rater.
        structures: Those of the masks. By default one, with the value 1.
        overlapping: Whether a network takes them as independent labels, not exclusive classes.
        postprocessing: From the network's raw output and its input to the map that is to be the prediction.
        label_preprocessing: Puts a label image into the prediction's units.
        largest_side: Refuse images with a longer side, as a network for patches must.
    """

    needs_image = True

    def __init__(
        self,
        preprocessing: Callable[[dict[str, Any]], Any],
        *,
        labels: Literal["image", "mask"],
        structures: Structures | None = None,
        overlapping: bool = False,
        postprocessing: Callable[[Tensor, MetaTensor], MetaTensor] | None = None,
        label_preprocessing: Callable[[Tensor], Tensor] | None = None,
        largest_side: int | None = None,
        limits: Limits = Limits(),
    ) -> None:
        self.preprocessing = preprocessing
        self.labels = labels
        self.structures = structures or Structures.numbered(1)
        self.overlapping = overlapping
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
        inputs = self.preprocessed(loaded.image)
        values = [member.values for member in self.structures.members]
        regions = Regions(values, self.overlapping) if self.labels == "mask" else None
        return Sample.of(
            case,
            loaded,
            content=content_hash(loaded.image),
            inputs=inputs.as_tensor()[None],
            label=self._reference(loaded),
            network_grid=Grid.of(inputs),
            memory_gb=self.limits.memory_gb,
            postprocessing=self.postprocessing and Postprocessing(self.postprocessing, inputs, regions),
        )

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        """The image and its label on the network's grid, and the image's hash."""
        sample = self.sample(case, labelled=True)
        assert sample.label is not None and sample.network_grid is not None
        regrid, image = Regrid(sample.own_grid, sample.network_grid), sample.inputs[0]
        if sample.covered is not None:
            # Otherwise the network would learn that tissue beyond the label's field of view turns black.
            image = torch.where(regrid(sample.covered.byte(), 0)[0].bool(), image, image.min())
        label = sample.label if isinstance(sample.label, Tensor) else self._training_label(sample.label)
        return image, regrid(label, 0)[0], sample.content

    def _training_label(self, annotation: Annotation) -> Tensor:
        """Beside an unannotated class no voxel is known to be background, so only the annotated ones teach."""
        masks, box, ignored = annotation.masks, whole(annotation.shape), annotation.ignored
        if self.overlapping:
            label = np.stack(
                [mask.within(box) if mask else np.full(annotation.shape, IGNORED) for mask in masks],
                dtype=np.int8,
                casting="unsafe",
            )
        else:
            label = np.ascontiguousarray(label_map(masks, range(1, len(masks) + 1), annotation.shape))[None]
            if ignored or None in masks:
                label = np.where((label == 0) & (None in masks), IGNORED, label.astype(np.int16))
        if ignored:
            label[:, ignored.within(box)] = IGNORED
        return torch.from_numpy(label)[None]

    def require_image(self, case: Case) -> None:
        if not case.has_image and self.needs_image and not case.problem:
            raise InputError(
                "The case has no image, and this model reads one. Name it in the column image, or give the images as "
                "--dataset_dir and the outputs as --prediction_dir."
            )

    def _load(self, case: Case, labelled: bool) -> LoadedCase:
        self.require_image(case)
        wanted = self.structures if self.labels == "mask" else self.labels
        return load_case(case, labels=wanted if labelled else None, limits=self.limits)

    def preprocessed(self, scan: Scan) -> MetaTensor:
        if self.largest_side is not None and max(scan.shape) > self.largest_side:
            raise InputError(
                f"The image has the size {size_text(scan.shape)}, but this model takes patches. "
                "Give the object's position in the columns x_mm, y_mm and z_mm of a dataset.csv."
            )
        if scan.array.min() == scan.array.max():
            raise UnscorableError("The image is blank: all its values are equal. Check the export.")
        try:
            result = self.preprocessing({"image": _as_image(scan)})["image"]
        except RuntimeError as error:
            raise input_error_in(error) or InputError(f"The preprocessing failed: {first_cause(error)}") from error
        if not isinstance(result, MetaTensor) or result.ndim != 4:
            raise InputError("The preprocessing must keep the image a MetaTensor of shape (channel, i, j, k).")
        return result

    def _reference(self, loaded: LoadedCase) -> Tensor | Annotation | None:
        if loaded.label is None:
            return loaded.annotation
        label = torch.from_numpy(loaded.label)
        if self.label_preprocessing is not None:
            label = MetaTensor(self.label_preprocessing(label)).as_tensor()
        return label[None]


def _as_image(scan: Scan) -> MetaTensor:
    """A copy, since some transforms work in place."""
    values = torch.tensor(scan.array[..., None] if scan.is_picture else scan.array)
    image = MetaTensor(values, affine=torch.from_numpy(own_grid(scan).affine))
    image.meta.update({IS_PICTURE: scan.is_picture, NO_SPACING: scan.is_picture or not scan.has_spacing})
    return image


def corrupt(loaded: LoadedCase, corruption: Corruption) -> LoadedCase:
    scan, label = loaded.image, loaded.label
    given = [] if loaded.annotation is None else loaded.annotation.all_masks
    result = corruption(
        {
            "image": MetaTensor(torch.from_numpy(scan.array), affine=torch.tensor(scan.affine)),
            "label": np.stack([mask.within(whole(scan.shape)) for mask in given]).astype(np.uint8) if given else label,
            "covered": None if loaded.covered is None else loaded.covered[None],
        }
    )
    moved = {mask: Mask.of(values) for mask, values in zip(given, result["label"], strict=True)} if given else {}
    annotation = loaded.annotation and loaded.annotation.with_masks(moved.__getitem__, scan.shape)
    image = replace(scan, array=result["image"].as_tensor().numpy())
    covered = None if loaded.covered is None else result["covered"][0]
    grid = image if loaded.grid is scan else loaded.grid
    return replace(
        loaded, image=image, label=None if given else result["label"], covered=covered, grid=grid, annotation=annotation
    )
