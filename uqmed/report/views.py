"""How a case's grid lies on the screen, and sampling a few small slices from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from nibabel.orientations import io_orientation
from torch import Tensor

from uqmed.structures import Mask

Box = tuple[range, range]  # rows and columns of the grid

_PICTURE_SIDE, _VOLUME_SIDE = 384, 256
# For the RAS axis that slices follow: the plane, the RAS axes of rows and columns, and the top, right, bottom and left
# edges. In radiological convention all of these axes fall from the top left corner.
_PLANES = {0: ("sagittal", 2, 1, "SPIA"), 1: ("coronal", 2, 0, "SLIR"), 2: ("axial", 1, 0, "ALPR")}
_THICK = 1.5
_CONTEXT, _LEAST_CLOSE_UP = 2.2, 48


@dataclass(frozen=True)
class View:
    """A grid as a stack of slices. An oblique volume is shown in its own slices, under the nearest plane's name."""

    shape: tuple[int, ...]  # slices, rows, columns
    axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[bool, bool] = (False, False)
    spacing: tuple[float, float] = (1.0, 1.0)
    plane: str | None = None
    edges: str = ""

    @classmethod
    def of(cls, size: Sequence[int], affine: np.ndarray | None, across: int | None = None) -> Self:
        """``across`` is the grid's axis that the slices follow, if not the one that suits the scan."""
        if len(size) < 3:
            return cls((*[1] * (3 - len(size)), *size))
        if affine is None or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            axes = (across := 2 if across is None else across), *(axis for axis in (2, 1, 0) if axis != across)
            return cls(tuple(size[axis] for axis in axes), axes=axes)
        world, sense = io_orientation(affine).astype(int).T
        spacing, axis_of = np.linalg.norm(affine[:3, :3], axis=0), np.argsort(world).tolist()
        across = _slice_axis(size, spacing, axial=axis_of[2]) if across is None else across
        plane, down, right, edges = _PLANES[world[across]]
        rows, columns = axis_of[down], axis_of[right]
        return cls(
            shape=(size[across], size[rows], size[columns]),
            axes=(across, rows, columns),
            flipped=(bool(sense[rows] > 0), bool(sense[columns] > 0)),
            spacing=(float(spacing[rows]), float(spacing[columns])),
            plane=plane,
            edges=edges,
        )

    @property
    def whole(self) -> Box:
        return range(self.shape[1]), range(self.shape[2])

    def aspect(self, box: Box) -> float:
        """Width ÷ height, in millimetres where they are known."""
        height, width = self._extents(box)
        return width / height

    def place(self, box: Box) -> list[float]:
        """The top, left, height and width of a box on the screen, as shares of the whole slice."""
        sides = list(zip(box, self.shape[1:], self.flipped, strict=True))
        corner = [1 - span.stop / count if flip else span.start / count for span, count, flip in sides]
        return corner + [len(span) / count for span, count, _ in sides]

    def point(self, voxel: Sequence[int], box: Box) -> list[float]:
        """How far down and across a box a voxel's centre is on the screen, as shares."""
        shares = ((voxel[axis] + 0.5 - span.start) / len(span) for axis, span in zip(self.axes[1:], box, strict=True))
        return [round(1 - share if flip else share, 4) for share, flip in zip(shares, self.flipped, strict=True)]

    def spans(self, extent: Sequence[slice]) -> list[range]:
        """The slices, the rows and the columns of a box of the grid."""
        extent = (*[slice(0, 1)] * (3 - len(extent)), *extent)
        return [range(extent[axis].start, extent[axis].stop) for axis in self.axes]

    def shows(self, mask: Mask, at: int, box: Box) -> bool:
        """Whether a mask's box reaches into this part of a slice."""
        slices, *spans = self.spans(mask.box)
        return at in slices and all(a.start < b.stop and b.start < a.stop for a, b in zip(spans, box, strict=True))

    def around(self, tight: Sequence[range], context: float = _CONTEXT, least_gain: float = 0.4) -> Box:
        """A close-up of these rows and columns, or the whole slice if that would gain little."""
        if not len(tight[0]):
            return self.whole
        reach = max(context * max(self._extents(tight)), _LEAST_CLOSE_UP * min(self.spacing))
        spans = []
        for span, count, step in zip(tight, self.shape[1:], self.spacing, strict=True):
            length = min(int(np.ceil(reach / step)), count)
            start = min(max((span.start + span.stop - length) // 2, 0), count - length)
            spans.append(range(start, start + length))
        gains = len(spans[0]) * len(spans[1]) < least_gain * self.shape[1] * self.shape[2]
        return (spans[0], spans[1]) if gains else self.whole

    def sample_mask(self, mask: Mask, at: int, box: Box, *, side: int | None = None) -> np.ndarray:
        """(row, column) of one slice, as on the screen."""
        spans = self.spans(mask.box)
        indices = [along.astype(int) for along in self._centres(box, self._size(box, side), 1)]
        plane = np.zeros([len(along) for along in indices], bool)
        if at in spans[0]:
            rows, columns = (
                np.flatnonzero((own >= span.start) & (own < span.stop))
                for own, span in zip(indices, spans[1:], strict=True)
            )
            values = mask.values[(None,) * (3 - mask.values.ndim)].transpose(self.axes)[at - spans[0].start]
            plane[np.ix_(rows, columns)] = values[
                np.ix_(indices[0][rows] - spans[1].start, indices[1][columns] - spans[2].start)
            ]
        return plane

    def _size(self, box: Box, side: int | None) -> list[int]:
        side, extents = side or (_PICTURE_SIDE if self.shape[0] == 1 else _VOLUME_SIDE), self._extents(box)
        return [min(len(span), max(round(side * mm / max(extents)), 1)) for span, mm in zip(box, extents, strict=True)]

    def _centres(self, box: Box, size: list[int], fine: int) -> list[np.ndarray]:
        places = (
            span.start + (np.arange(n * fine) + 0.5) * len(span) / (n * fine) for span, n in zip(box, size, strict=True)
        )
        return [along[::-1] if flip else along for along, flip in zip(places, self.flipped, strict=True)]

    def sample(self, maps: Tensor, slices: np.ndarray, box: Box, *, side: int | None = None) -> np.ndarray:
        """(slice, channel, row, column) as on the screen. Only the voxels that are shown leave the device."""
        size = self._size(box, side)
        # Averaging four samples keeps noise and hair from turning into patterns. Masks must stay masks.
        fine = 2 if maps.is_floating_point() and size != [len(span) for span in box] else 1
        centres = [slices + 0.5, *self._centres(box, size, fine)]
        stack = self._stack(maps)
        # An input may be coarser than its prediction.
        indices = [
            (at * has / of).astype(int) for at, has, of in zip(centres, stack.shape[1:], self.shape, strict=True)
        ]
        # Gathering in the grid's own order of axes spares the processor's cache.
        stored = np.argsort(self.axes).tolist()
        i, j, k = (torch.as_tensor(at, device=stack.device) for at in np.ix_(*(indices[axis] for axis in stored)))
        picked = _permuted(_permuted(stack, stored)[:, i, j, k], self.axes).cpu()
        values = (
            np.nan_to_num(picked.float().numpy(), posinf=0, neginf=0) if maps.is_floating_point() else picked.numpy()
        )
        if fine == 2:
            values = values[..., ::2, :] + values[..., 1::2, :]
            values = (values[..., ::2] + values[..., 1::2]) / 4
        return values.swapaxes(0, 1)

    def _stack(self, maps: Tensor) -> Tensor:
        # As a plain tensor, since MONAI's MetaTensor does its bookkeeping on every operation.
        channels = maps.as_subclass(Tensor).detach()[0]
        return _permuted(channels[(slice(None),) + (None,) * (4 - channels.ndim)], self.axes)

    def _extents(self, box: Sequence[range]) -> tuple[float, float]:
        return len(box[0]) * self.spacing[0], len(box[1]) * self.spacing[1]


def _permuted(channels: Tensor, axes: Sequence[int]) -> Tensor:
    return channels.permute(0, *(axis + 1 for axis in axes))


def _slice_axis(size: Sequence[int], spacing: np.ndarray, axial: int) -> int:
    """The axis that the scan was acquired along, where a thin slab or thick slices show it; else the axial one."""
    thinnest, thickest = int(np.argmin(size)), int(np.argmax(spacing))
    if size[thinnest] == 1:
        return axial if size[axial] == 1 else thinnest
    if spacing[thickest] > _THICK * np.median(spacing):
        return thickest
    return thinnest if 4 * size[thinnest] <= np.median(size) else axial
