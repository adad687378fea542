"""Preprocessed images and labels, cached as plain tensors."""

import math
import tempfile
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from monai.data import get_track_meta, set_track_meta
from torch import Tensor
from torch.utils.data import Dataset

from uqmed.data import Case
from uqmed.datasets.reader import CaseReader
from uqmed.datasets.sample import bytes_hash
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.progress import tracked

_PROBLEMS_SHOWN = 5
_SLICES_A_PATCH = 16
_STACK_BYTES = 2**24


class TrainingSet(Dataset):
    """``{"image", "label"}`` of each slice for a 2D network, or of each volume for a 3D one. A classifier's are whole.

    Every case is read once, at the start, and all unreadable ones are named together. Blank slices are left out.

    Args:
        transform: Augmentation and cropping, run on each access.
        repeat: Whether a thick volume stands several times, so that an epoch of patches sees a fair part of it.
        cache_dir: Where to keep what exceeds ``cache_gb`` of memory.
    """

    def __init__(
        self,
        data: Sequence[Case],
        reader: CaseReader,
        transform: Callable[[dict[str, Tensor]], Any] | None = None,
        *,
        spatial_dims: int = 2,
        slice_axis: int = 2,
        repeat: bool = True,
        cache_gb: float = 2.0,
        cache_dir: str | Path | None = None,
    ) -> None:
        self.data = data
        self.transform = transform
        self._repeat = repeat
        self._slice_axis = slice_axis + 1
        self.hashes: set[str] = set()
        self.checksum = 0  # of the images and labels, in their order
        self._items: list[tuple[Tensor, Tensor]] = []
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._cache = _Cache(cache_gb * 2**30, cache_dir)
        problems = []
        for case in tracked(data, "Reading"):
            try:
                image, label, content = reader.pair(case)
            except InputError as error:
                problems.append(f"Case {case.case_id}: {error}")
                continue
            self.hashes |= {content, bytes_hash(image)}
            self.checksum = zlib.crc32(label.contiguous().numpy().data, zlib.crc32(content.encode(), self.checksum))
            cut = self._whole if label.ndim == 1 else self._slices if spatial_dims == 2 else self._volumes
            self._items += cut(image, label)
        self._items += self._stacked()
        if problems:
            more = len(problems) - _PROBLEMS_SHOWN
            ending = [f"{more:,} more cases cannot be read. `uqmed check` lists them."] if more > 0 else []
            raise InputError("\n".join(problems[:_PROBLEMS_SHOWN] + ending))

    def _whole(self, image: Tensor, classes: Tensor) -> list[tuple[Tensor, Tensor]]:
        if not image.max() > image.min():
            return []
        waiting = self._waiting
        is_full = waiting and (image.shape != waiting[0][0].shape or len(waiting) * image.nbytes >= _STACK_BYTES)
        done = self._stacked() if is_full else []
        self._waiting.append((image, classes))
        return done

    def _stacked(self) -> list[tuple[Tensor, Tensor]]:
        """Small images are cached together, as a process can map only some 65,000 files."""
        if not self._waiting:
            return []
        (images, labels), self._waiting = zip(*self._waiting, strict=True), []
        return list(zip(self._cache.keep(torch.stack(images)), labels, strict=True))

    def _slices(self, image: Tensor, label: Tensor) -> list[tuple[Tensor, Tensor]]:
        image, label = image.movedim(self._slice_axis, 0), label.movedim(self._slice_axis, 0)
        shown = image.amax((1, 2, 3)) > image.amin((1, 2, 3))
        images, labels = self._cache.keep(image[shown]), self._cache.keep(label[shown])
        return list(zip(images, labels, strict=True))

    def _volumes(self, image: Tensor, label: Tensor) -> list[tuple[Tensor, Tensor]]:
        times = math.ceil(image.shape[-1] / _SLICES_A_PATCH) if self._repeat else 1
        return [(self._cache.keep(image), self._cache.keep(label))] * times

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        image, label = self._items[index]
        item = {"image": image, "label": label.float()}
        if self.transform is None:
            return item
        # Tracking metadata can double the time of a small step.
        was_tracking = get_track_meta()
        set_track_meta(False)
        try:
            return self.transform(item)
        finally:
            set_track_meta(was_tracking)


class _Cache:
    """Keeps tensors in memory up to a budget of bytes, and the others in files that are mapped into memory."""

    def __init__(self, budget: float, folder: str | Path | None) -> None:
        self.budget = budget
        self.folder = folder

    def keep(self, values: Tensor) -> Tensor:
        self.budget -= values.nbytes
        values = values.contiguous()
        if self.budget >= 0 or not values.numel():
            return values
        with whole_file(path := Path(self.folder or tempfile.gettempdir()) / f".cache-{uuid.uuid4().hex}") as partial:
            partial.write_bytes(values.numpy().data)
        mapped = torch.from_file(str(path), shared=False, size=values.numel(), dtype=values.dtype)
        # The mapping outlives the name, so not even a killed job leaves images behind. Windows refuses this.
        with suppress(PermissionError):
            path.unlink()
        return mapped.view(values.shape)
