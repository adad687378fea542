"""How a network is laid over an image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer, SimpleInferer, SlidingWindowInferer, SlidingWindowInfererAdapt
from monai.utils import ensure_tuple_rep
from torch import Tensor

from uqmed.inferers.slabs import Several

_SLICES_A_BATCH = 4
_SLICES_A_SLAB = 16  # are gathered at once, as neighbours along the last axis share the cache's lines


class Windows(Inferer):
    """Runs a 2D network on the slices along a volume's last axis, and a 3D network in sliding windows.

    Args:
        spatial_dims: Those of the network.
        roi_size: The side, or the three sides, of a 3D network's windows. Without it the network gets the volume.

    Example:
        >>> volumes = Windows(spatial_dims=2)(images[..., None], network)
    """

    def __init__(self, spatial_dims: int, roi_size: int | Sequence[int] | None = None) -> None:
        self.spatial_dims = spatial_dims
        self.roi_size = None if roi_size is None else ensure_tuple_rep(roi_size, 3)

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        if self.takes_slices(inputs):
            return _by_slices(inputs, lambda slices: [network(slices)])[0]
        if self.takes_whole(inputs):
            return network(inputs)
        return self.sliding(inputs)(inputs, network)

    def sliding(self, inputs: Tensor) -> SlidingWindowInferer:
        return SlidingWindowInferer(self._sides(inputs), mode="gaussian")

    def _sides(self, inputs: Tensor) -> tuple[int, ...]:
        return tuple(map(min, self.roi_size or inputs.shape[2:], inputs.shape[2:]))

    def takes_whole(self, inputs: Tensor) -> bool:
        """Whether the network is called once, on the whole batch."""
        if self.takes_slices(inputs):
            return inputs.shape[-1] == 1
        return self.spatial_dims != 3 or self._sides(inputs) == inputs.shape[2:]

    def takes_slices(self, inputs: Tensor) -> bool:
        return self.spatial_dims == 2 and inputs.ndim == 5


def takes_whole(window: Inferer | None, inputs: Tensor) -> bool:
    return window is None or (isinstance(window, Windows) and window.takes_whole(inputs))


def sliding_window(window: Inferer | None, inputs: Tensor) -> SlidingWindowInferer | None:
    """MONAI's plain sliding windows, also as a wrapped bundle's, if that is how a volume is to be taken."""
    if inputs.ndim != 5 or inputs.shape[-1] == 1 or takes_whole(window, inputs):
        return None
    if isinstance(window, Windows):
        return None if window.takes_slices(inputs) else window.sliding(inputs)
    inner: Any = getattr(window, "inferer", window)
    is_plain = type(inner) is SlidingWindowInferer or (type(inner) is SlidingWindowInfererAdapt and inputs.is_cpu)
    return inner if is_plain and not (inner.buffer_steps or inner.with_coord) else None


def stitches_on_cpu(window: Inferer | None) -> bool:
    """Whether a MONAI inferer, also a wrapped bundle's, was told to keep the whole image's maps off the device."""
    device = getattr(getattr(window, "inferer", window), "device", None)
    return str(device).partition(":")[0] == "cpu"


def run_on(device: torch.device, predictor: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """An inferer may hold its windows elsewhere than the network is, and expects the answer where it holds them."""

    def run(part: Tensor) -> Any:
        if part.device == device:
            return predictor(part)
        found = predictor(part.to(device))
        return found.to(part.device) if isinstance(found, Tensor) else [maps.to(part.device) for maps in found]

    return run


def several_maps(window: Inferer | None, inputs: Tensor, predictor: Several) -> Sequence[Tensor]:
    """Lay a predictor of several maps over an image. Any inferer can, since it gets them stacked as channels."""
    if isinstance(window, Windows) and window.takes_slices(inputs):
        return _by_slices(inputs, predictor)
    is_simple = type(getattr(window, "inferer", window)) is SimpleInferer and inputs.shape[-1] > 1
    if window is None or is_simple or takes_whole(window, inputs):
        return predictor(inputs)
    channels: list[int] = []

    def stacked(part: Tensor) -> Tensor:
        maps = list(predictor(part))
        channels[:] = [each.shape[1] for each in maps]
        return torch.cat(maps, dim=1) if len(maps) > 1 else maps[0]

    return window(inputs, stacked).split(channels, dim=1)


def _by_slices(inputs: Tensor, predictor: Several) -> list[Tensor]:
    """As MONAI's ``SliceInferer``, without its volume of weights. Each map can be freed by itself."""
    if inputs.shape[-1] == 1:
        return [maps[..., None] for maps in predictor(inputs[..., 0])]
    results: list[Tensor] = []
    for start in range(0, inputs.shape[-1], _SLICES_A_SLAB):
        slab = inputs[..., start : start + _SLICES_A_SLAB].contiguous().movedim(-1, 1).flatten(0, 1)
        # The clone has the usual strides. With others a network may take another path, and give other bits.
        slices = slab.clone(memory_format=torch.contiguous_format)
        found = [torch.cat(parts) for parts in zip(*map(predictor, slices.split(_SLICES_A_BATCH)), strict=True)]
        results = results or [inputs.new_empty(len(inputs), *maps.shape[1:], inputs.shape[-1]) for maps in found]
        for result, maps in zip(results, found, strict=True):
            result[..., start : start + _SLICES_A_SLAB] = maps.unflatten(0, (len(inputs), -1)).movedim(1, -1)
    return results
