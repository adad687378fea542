"""From a case's files to a classifier's input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform
from torch import Tensor

from uqmed.data import Case, LoadedCase, content_hash, load_case
from uqmed.data.case import ClassList
from uqmed.data.classes import indicators
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan


class ClassReader(CaseReader):
    """Gives a whole image, and as its label a 0 or 1 for each class.

    Args:
        class_names: In the order of the network's outputs. Without them no label can be read.
        multi_label: Whether a case can have several classes, or none.
        spatial_dims: Of the network. One of 2 takes pictures, and scans of a single slice in any plane.
        as_stored: Whether such a scan keeps its axes and its affine, in place of being turned into a picture.
    """

    def __init__(
        self,
        preprocessing: Callable[[dict[str, Any]], Any],
        *,
        class_names: Sequence[str] | None = None,
        multi_label: bool = False,
        spatial_dims: int = 2,
        limits: Limits = Limits(),
        as_stored: bool = False,
    ) -> None:
        super().__init__(preprocessing, labels="mask", limits=limits)
        self.class_list = ClassList(tuple(class_names or ()), multi_label)
        self.spatial_dims = spatial_dims
        self.as_stored = as_stored

    def sample_of(self, case: Case, loaded: LoadedCase) -> Sample:
        return Sample.of(
            case,
            replace(loaded, image=self._shaped(loaded.image)),
            content=content_hash(loaded.image),
            inputs=self._network_input(loaded.image)[None],
            label=None if loaded.classes is None else torch.from_numpy(loaded.classes)[None],
        )

    def pair(self, case: Case) -> tuple[Tensor, Tensor, str]:
        loaded = self._load(case, labelled=True)
        scan, label = self._shaped(loaded.image), torch.as_tensor(loaded.classes)
        # A training set passes over a blank image, of which a large public set has a few.
        is_blank = scan.array.min() == scan.array.max()
        return torch.zeros(1) if is_blank else self._network_input(loaded.image), label, content_hash(loaded.image)

    def _load(self, case: Case, labelled: bool) -> LoadedCase:
        loaded = load_case(case, labels=None, limits=self.limits)
        return replace(loaded, classes=indicators(case, self.class_list)) if labelled else loaded

    def _network_input(self, scan: Scan) -> Tensor:
        inputs = self.preprocessed(scan if self.as_stored else self._shaped(scan)).as_tensor()
        if self.spatial_dims == 2 and inputs.shape[-1] != 1:
            raise InputError(f"The image has the size {size_text(scan.shape)}. Save its one slice along the last axis.")
        return inputs[..., 0] if self.spatial_dims == 2 else inputs

    def _shaped(self, scan: Scan) -> Scan:
        is_flat = scan.is_picture or min(scan.shape) == 1
        if is_flat != (self.spatial_dims == 2):
            raise InputError(
                f"The image has the size {size_text(scan.shape)}, and the network takes {self.spatial_dims}D images. "
                f"Check the file, or train with --spatial_dims {2 if is_flat else 3}."
            )
        return _as_picture(scan) if is_flat and not scan.is_picture else scan


def _as_picture(scan: Scan) -> Scan:
    """As a radiologist sees the slice. Of these three directions, the first that it spans runs down its rows."""
    turn = ornt_transform(io_orientation(scan.affine), axcodes2ornt("IPL"))
    values = np.moveaxis(apply_orientation(np.moveaxis(scan.array, 0, -1), turn), -1, 0)
    return Scan(values.squeeze(1 + int(np.argmin(values.shape[1:]))).copy(), np.eye(4))
