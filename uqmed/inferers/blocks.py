"""Working through large maps in blocks, so that intermediate values fit the processor's cache and take no memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Span = tuple[slice, ...]  # a block's index

_VOXELS_A_THREAD = 2**17
_VOXELS_ON_A_GPU = 2**24  # where each operation costs a launch
_CHANNELS = 8  # with more, a block has fewer voxels


def spans(maps: Tensor) -> list[Span]:
    """The index of each block of (batch, channel, ...) maps. Blocks are cut along the first axis of space."""
    if maps.ndim < 3 or torch.compiler.is_exporting():
        return [()]
    most = _VOXELS_A_THREAD * torch.get_num_threads() if maps.is_cpu else _VOXELS_ON_A_GPU
    most //= max(maps.shape[1] // _CHANNELS, 1)
    if (voxels := maps.shape[2:].numel()) <= most:
        return [()]
    rows = max(most * maps.shape[2] // voxels, 1)
    return [(slice(None), slice(None), slice(start, start + rows)) for start in range(0, maps.shape[2], rows)]


def blocks(*maps: Tensor) -> Iterator[list[Tensor]]:
    """Views of the same voxels in maps that share a grid."""
    for span in spans(maps[0]):
        yield [each[span] for each in maps]


def blockwise(function: Callable[..., Tensor], *maps: Tensor) -> Tensor:
    """``function(*maps)``, for a function that takes each voxel by itself."""
    first, *others = spans(maps[0])
    start = function(*(each[first] for each in maps))
    if not others:
        return start
    result = start.new_empty(*start.shape[:2], *maps[0].shape[2:])
    result[first] = start
    for span in others:
        result[span] = function(*(each[span] for each in maps))
    return result


def owned(maps: Tensor) -> Tensor:
    """A copy of maps that would keep a larger tensor in memory."""
    return maps if torch.compiler.is_exporting() or maps.untyped_storage().nbytes() <= maps.nbytes else maps.clone()
