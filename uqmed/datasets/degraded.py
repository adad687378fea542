"""Cases for restoration: clean images that are degraded on reading, or images that come degraded."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from uqmed import io
from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.data.load import frame_doubts, stacked
from uqmed.datasets.reader import CaseReader, corrupt
from uqmed.datasets.sample import Sample
from uqmed.datasets.units import Units
from uqmed.errors import InputError
from uqmed.io.doubts import doubts_about
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan, Source
from uqmed.regrid import Grid, Regrid
from uqmed.structures import Mask, Structures
from uqmed.structures.masks import whole
from uqmed.tasks.restoration import HOLE
from uqmed.transforms.corruptions import Corruption
from uqmed.transforms.degradations import Degradation, resized, with_holes
from uqmed.transforms.preprocessing import MatchChannelsd

logger = logging.getLogger(__name__)

_CASES_SURVEYED = 20
_RANGES_APART = 10  # between an image and its label, beyond which they cannot be in one unit


class DegradedReader(CaseReader):
    """Gives the degraded image on the grid of the result, scaled to 0..1 by nothing but its own known values.

    Args:
        preprocessing: Of that image, with its mask as a last channel if it has one. It keeps the intensities.
        degradation: What the network undoes. ``None`` for any other fault, which needs pairs.
        simulate: Whether the files hold clean images. They are then degraded, each case always alike, and any
            labels are ignored. Otherwise the files hold degraded images, and their labels the clean ones: images
            for super-resolution are coarse, and those for inpainting have their mask in a last image column.
        channels: Of the image, without a mask.
        crop_size: Clean images are cut to this many voxels around their centre, along the degraded axes. 0 keeps all.
    """

    def __init__(
        self,
        preprocessing: Callable[[dict[str, Any]], Any],
        *,
        degradation: Degradation | None,
        simulate: bool,
        channels: int,
        crop_size: int = 0,
        limits: Limits = Limits(),
    ) -> None:
        if simulate and degradation is None:
            raise InputError("There is no degradation to simulate. Name one, or give pairs.")
        if crop_size < 0:
            raise InputError(f"--crop_size should be 0 or more, got {crop_size}.")
        super().__init__(preprocessing, labels="image", limits=limits)
        self.degradation = degradation
        self.simulate = simulate
        self.crop_size = crop_size if simulate else 0
        self._warned = False
        self._match = MatchChannelsd("image", channels)

    @property
    def facts(self) -> dict[str, str]:
        """For the report."""
        cut = f"cut to the central {self.crop_size} voxels a side, " if self.crop_size else ""
        return {
            "Restoration": self.degradation.undone_by if self.degradation else "learnt from pairs",
            "Inputs": f"taken as clean, {cut}then degraded by simulation" if self.simulate else "taken as degraded",
            "Units": "each input runs from 0 to 1 here; the written maps have the input's own",
        }

    def sample(self, case: Case, *, labelled: bool) -> Sample:
        return self._sample(case, labelled)

    def corrupted(self, case: Case, corruption: Corruption) -> Sample:
        """A clean image is corrupted and then degraded, so the reference is corrupted too. That of a pair is not."""
        return self._sample(case, True, corruption)

    def sample_of(self, case: Case, loaded: LoadedCase) -> Sample:
        return self.of_scan(case, loaded.image, None)

    def of_scan(self, case: Case, scan: Scan, holes: np.ndarray | None) -> Sample:
        """Of an image that has been read. ``holes`` are for inpainting."""
        return self._prepared(case, scan, holes, labelled=False)

    @property
    def takes_mask(self) -> bool:
        return _takes_mask(self.degradation, self.simulate)

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        sample = self._sample(case, labelled=True)
        assert sample.network_grid is not None and isinstance(sample.label, Tensor)
        label = sample.label if sample.covered is None else sample.label.where(sample.covered, sample.image)
        return sample.inputs[0], Regrid(sample.own_grid, sample.network_grid)(label)[0], sample.content

    def _sample(self, case: Case, labelled: bool, corruption: Corruption | None = None) -> Sample:
        if self.simulate and case.labels and not self._warned:
            self._warned = True
            logger.warning("The images are taken as clean, and their labels ignored. For pairs, pass --paired true.")
        return self._prepared(case, *_read(case, self.takes_mask, self.limits), labelled, corruption)

    def _prepared(
        self, case: Case, scan: Scan, holes: np.ndarray | None, labelled: bool, corruption: Corruption | None = None
    ) -> Sample:
        content, scan = content_hash(scan), self._cropped(self._matched(scan))
        loaded = LoadedCase(scan, None, None, scan) if self.simulate else self._as_given(case, scan, labelled)
        if corruption is not None:
            loaded, holes = _corrupted(loaded, holes, corruption, case.case_id)
        if self.simulate:
            loaded, holes = self._degraded(loaded.image, case.case_id)

        image, mask = torch.from_numpy(loaded.image.array), None if holes is None else torch.from_numpy(holes)
        units = Units.of(image, mask)
        image = inputs = units.apply(image)
        if mask is not None:
            image, inputs = image.masked_fill(mask, HOLE), with_holes(image, mask[None])
        label = units.apply(torch.from_numpy(loaded.label)) if labelled and loaded.label is not None else None
        if (
            label is not None
            and not self.simulate
            and not 1 / _RANGES_APART < label.max() - label.min() < _RANGES_APART
        ):
            raise InputError("The label's intensities are on another scale than the image's. Save both in one unit.")

        prepared = self.preprocessed(replace(loaded.image, array=inputs.numpy()))
        return Sample.of(
            case,
            loaded,
            content=content,
            inputs=prepared.as_tensor()[None],
            image=image[None],
            label=None if label is None else label[None],
            network_grid=Grid.of(prepared),
            units=units,
            minds_orientation=False,
        )

    def _matched(self, scan: Scan) -> Scan:
        values = self._match.apply(MetaTensor(torch.from_numpy(scan.array).reshape(*scan.array.shape[:3], -1)))
        return replace(scan, array=values.as_tensor().reshape(-1, *scan.shape).numpy())

    def _cropped(self, scan: Scan) -> Scan:
        if not self.crop_size or self.degradation is None:
            return scan
        region, shift = [slice(None)] * scan.array.ndim, np.eye(4)
        for axis in self.degradation.axes(scan.array):
            start = max(scan.array.shape[axis] - self.crop_size, 0) // 2
            region[axis], shift[axis - 1, 3] = slice(start, start + self.crop_size), 0 if scan.is_picture else start
        return replace(scan, array=scan.array[*region].copy(), affine=scan.affine @ shift, dicom=None)

    def _degraded(self, clean: Scan, case_id: str) -> tuple[LoadedCase, np.ndarray | None]:
        assert self.degradation is not None
        made = self.degradation.for_case(case_id)({self.degradation.source: clean.array})
        image, holes = (
            (made["image"][:-1], made["image"][-1] > 0) if self.degradation.adds_mask else (made["image"], None)
        )
        scan = replace(clean, array=image, dicom=clean.dicom if image.shape[1:] == clean.shape else None)
        return LoadedCase(scan, made["label"], None, scan), holes

    def _as_given(self, case: Case, scan: Scan, labelled: bool) -> LoadedCase:
        factor = self.degradation.factor if self.degradation else 1
        fine = self._enlarged(scan) if factor > 1 else scan
        if not labelled:
            return LoadedCase(fine, None, None, fine)
        if not case.labels:
            raise InputError(f"Case {case.case_id} has no label. Name its clean image in the column label.")
        clean = stacked([io.read_image(source, self.limits) for source in case.labels], "label")
        if factor > 1 and (
            clean.shape != fine.shape if scan.is_picture else clean.voxel_volume >= scan.voxel_volume / 2
        ):
            raise InputError(
                f"The image of {size_text(scan.shape)} needs a label that is {factor} times finer, but that has the "
                f"size {size_text(clean.shape)}. Give the coarse image as it is, not enlarged."
            )
        label = io.resample_like(self._matched(clean), fine).array
        fine = replace(fine, doubts=fine.doubts + clean.doubts + frame_doubts("label", clean, scan))
        return LoadedCase(fine, label, io.covered(clean, fine), fine)

    def _enlarged(self, scan: Scan) -> Scan:
        """On a finer grid with the same field of view. DICOM objects need their source's grid, so it gives none."""
        assert self.degradation is not None
        factor, axes = self.degradation.factor, self.degradation.axes(scan.array)
        setting = "max_pixels" if scan.is_picture else "max_voxels"
        if (size := np.prod(scan.shape) * factor ** len(axes)) > getattr(self.limits, setting):
            raise InputError(
                f"Enlarged {factor} times, the image would have {size:,} voxels. Crop it, or raise --{setting}."
            )
        steps = np.diag([1 / factor if axis in axes and not scan.is_picture else 1 for axis in (1, 2, 3)] + [1.0])
        steps[:3, 3] = (steps.diagonal()[:3] - 1) / 2
        array = resized(torch.from_numpy(scan.array), axes, factor).numpy()
        return replace(scan, array=array, affine=scan.affine @ steps, dicom=None)


def count_channels(cases: Sequence[Case], degradation: Degradation | None, simulate: bool, limits: Limits) -> int:
    """The most channels among some cases, so that grey and colour together count as colour."""
    counts = [1]
    for case in cases[:: max(len(cases) // _CASES_SURVEYED, 1)]:
        with suppress(InputError):  # the training set names every unreadable case
            counts.append(len(_read(case, _takes_mask(degradation, simulate), limits)[0].array))
    return max(counts)


def _takes_mask(degradation: Degradation | None, simulate: bool) -> bool:
    return not simulate and degradation is not None and degradation.adds_mask


def _read(case: Case, has_mask: bool, limits: Limits) -> tuple[Scan, np.ndarray | None]:
    """The whole image, and where its holes are."""
    if has_mask and len(case.images) < 2 and not case.problem:
        raise InputError(
            "Inpainting needs a mask that is 1 in the holes. "
            "Give a dataset.csv with the image in the column image_1 and the mask in image_2."
        )
    images = case.images[:-1] if has_mask else case.images
    scan = load_case(replace(case, images=images, position=None), labels=None, limits=limits).image
    return read_holes(case.images[-1], scan, limits) if has_mask else (scan, None)


def read_holes(mask: Source, scan: Scan, limits: Limits) -> tuple[Scan, np.ndarray]:
    """The scan comes back with any doubts about the mask."""
    drawn = io.read_masks(io.open_labels(mask, limits), scan, Structures.numbered(1))
    holes = (drawn.masks[0] or Mask.empty(len(scan.shape))).within(whole(scan.shape))
    return replace(scan, doubts=scan.doubts + doubts_about("mask", drawn)), holes


def _corrupted(
    loaded: LoadedCase, holes: np.ndarray | None, corruption: Corruption, case_id: str
) -> tuple[LoadedCase, np.ndarray | None]:
    if holes is None:
        return corrupt(loaded, corruption.for_case(case_id)), None
    # What the file has in the holes would otherwise set the range, and be smeared beyond them.
    array = loaded.image.array
    image = replace(
        loaded.image, array=np.where(holes, array.mean(tuple(range(1, array.ndim)), where=~holes, keepdims=True), array)
    )
    moved = corrupt(LoadedCase(image, None, ~holes, image), corruption.for_case(case_id)).covered
    assert moved is not None
    return corrupt(replace(loaded, image=image), corruption.for_case(case_id)), ~moved
