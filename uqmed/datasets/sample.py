"""One case, ready for a network."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import convert_to_tensor
from torch import Tensor

from uqmed.data import Case, LoadedCase, content_hash
from uqmed.datasets.postprocessing import Postprocessing
from uqmed.datasets.units import Units
from uqmed.errors import InputError
from uqmed.inferers.as_stored import StoredOutputs
from uqmed.io.scan import Scan
from uqmed.regrid import Grid
from uqmed.structures import Annotation, Structures

# In place of a hash for an image of one value, which many patients share.
BLANK = "blank"

# A picture is taken as an axial slice the way a radiologist sees it: rows run to the back, columns to the left.
_PICTURE_AFFINE = np.array([[0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=float)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """All tensors are batches of one. All but ``inputs`` lie on the grid that results are judged on."""

    case_id: str
    patient_id: str
    person: str | None = None  # as in ``Case``
    doubts: tuple[str, ...] = ()  # about its files, as in ``Scan``
    content: str  # a hash of the image
    is_recognisable: bool = True  # false where other patients have that hash too
    inputs: Tensor
    image: Tensor
    has_image: bool = True  # else ``image`` is blank, or only for show
    minds_orientation: bool = True  # false for a network that takes a file in any order of axes
    label: Tensor | Annotation | None = None
    covered: Tensor | None = None
    network_grid: Grid | None = None  # that of ``inputs``, where results have to be moved to that of ``scan``
    memory_gb: float | None = None  # what there is for it, if not the machine's
    postprocessing: Postprocessing | None = None  # the user's own
    stored: Tensor | None = None  # a predicted image as its file holds it
    outputs: StoredOutputs | None = None  # or a stored segmentation
    structures: Structures | None = None  # with the label values of that segmentation's file
    voxel_size: float | np.ndarray | None = None  # of each case, where ``scan`` does not say
    units: Units | None = None  # where ``image`` and ``label`` were scaled, which the written maps undo
    site: str | None = None
    group: str | None = None
    scan: Scan | None = None  # the geometry of ``image``, where it has one
    batch_scans: Sequence[Scan | None] = ()  # in its place, for a batch of several
    grid: Scan | None = None  # what maps are written on, where ``image`` was cut from something larger

    @classmethod
    def of(cls, case: Case, loaded: LoadedCase, **fields: Any) -> Self:
        """``fields`` add to what the case's files give, or replace it."""
        array = loaded.image.array
        read: dict[str, Any] = {
            "doubts": loaded.grid.doubts,
            "image": torch.from_numpy(array)[None] if case.has_image else torch.zeros(1).expand(1, *array.shape),
            "has_image": case.has_image,
            "covered": None if loaded.covered is None else torch.from_numpy(loaded.covered)[None, None],
        }
        listed = {name: getattr(case, name) for name in ("case_id", "patient_id", "person", "site", "group")}
        return cls(**listed | read | fields, scan=loaded.image, grid=loaded.grid)

    def without_inputs(self) -> Self:
        """Once the network has run, only their shape is needed."""
        return replace(self, inputs=self.inputs.new_zeros(()).expand(self.inputs.shape), postprocessing=None)

    @property
    def own_grid(self) -> Grid:
        assert self.scan is not None
        return own_grid(self.scan)

    @property
    def affines(self) -> list[np.ndarray | None]:
        """Of each case, to RAS millimetres, where it has them."""
        scans = self.batch_scans or [self.scan]
        return [scan.affine if scan and scan.has_spacing and not scan.is_picture else None for scan in scans]

    @property
    def is_coloured(self) -> bool:
        """Three channels of a picture are taken for colours, and not for modalities."""
        return self.image.shape[1] == 3 and (self.scan.is_picture if self.scan else self.image.ndim == 4)

    @property
    def voxel_volume(self) -> float | np.ndarray:
        return self.voxel_size if self.voxel_size is not None else self.scan.voxel_volume if self.scan else 1.0

    @cached_property
    def hashes(self) -> set[str]:
        """Its file's, and those of the tensors that a program would pass for it, as read and as preprocessed."""
        tensors = {self.image, self.inputs} if self.has_image and self.outputs is None else ()
        return {self.content, *map(bytes_hash, tensors)} if self.is_recognisable and self.content != BLANK else set()


def own_grid(scan: Scan) -> Grid:
    return Grid(scan.shape, _PICTURE_AFFINE if scan.is_picture else scan.affine)


def bytes_hash(image: Tensor) -> str:
    return hashlib.sha256(image.detach().cpu().float().contiguous().numpy().data).hexdigest()[:16]


def image_and_label(batch: Any) -> tuple[Tensor, Tensor | None]:
    image, label = _as_given(batch)
    return plain(image, "An image"), None if label is None else plain(label, "A label")


def _as_given(batch: Any) -> tuple[Any, Any]:
    """The image and the label of ``{"image": ..., "label": ...}``, ``(image, label)`` or a bare image."""
    if isinstance(batch, Mapping) and "image" in batch:
        return batch["image"], batch.get("label")
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], Mapping | str):
        return batch[0], batch[1]
    if isinstance(batch, Tensor | np.ndarray):
        return batch, None
    found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
    raise InputError(f'Expected a batch as {{"image": ..., "label": ...}} or (image, label), got {found}.')


def plain(values: Any, what: str) -> Tensor:
    if isinstance(values, Mapping):
        raise InputError(f'{what} is a dictionary. Pass the tensor itself, such as batch["image"].')
    entries = values.flat[:1] if isinstance(values, np.ndarray) else values if isinstance(values, Sequence) else ()
    if any(isinstance(entry, str) for entry in entries):
        raise InputError(f"{what} is text. Pass numbers; for a class, its place among the network's outputs.")
    tensor = convert_to_tensor(values, track_meta=False, wrap_sequence=True)
    # The extremes are NaN if any value is, and finding them takes no memory.
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise InputError(f"{what} holds NaN or infinite values. Replace them, for example with torch.nan_to_num.")
    return tensor


def samples_of(batch: Any) -> Iterator[Sample]:
    """The cases of a batch. One without a ``patient_id`` is a patient of its own."""
    images, labels = image_and_label(batch)
    source = _as_given(batch)[0]
    for index, image in enumerate(images.split(1)):
        scan, values = geometry_of(source, image, index), image[0].detach().cpu().float().numpy()
        as_file = Scan(values, scan.affine if scan else np.eye(4))
        content = (
            BLANK if image.min() == image.max() else content_hash(as_file) if image.ndim > 3 else bytes_hash(image)
        )
        case_id = _text(batch, "case_id", index) or content
        yield Sample(
            case_id=case_id,
            patient_id=_text(batch, "patient_id", index) or case_id,
            person=_text(batch, "patient_id", index),
            content=content,
            inputs=image,
            image=image,
            label=None if labels is None else labels[index : index + 1],
            site=_text(batch, "site", index),
            group=_text(batch, "group", index),
            scan=scan,
        )


def _text(batch: Any, key: str, index: int) -> str | None:
    if not isinstance(batch, Mapping) or batch.get(key) is None:
        return None
    values = batch[key]
    if isinstance(values, str | int):
        return str(values)
    return str(values[index].item() if isinstance(values, Tensor | np.ndarray) else values[index])


def geometry_of(source: Any, image: Tensor, index: int) -> Scan | None:
    if not isinstance(source, MetaTensor) or image.ndim != 5:
        return None
    affine = source.affine if source.affine.ndim == 2 else source.affine[index]
    return Scan.blank(image.shape[2:], affine.cpu().numpy())
