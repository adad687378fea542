"""How a network is laid over an image."""

from collections.abc import Callable
from typing import Any

from monai.inferers import Inferer, SliceInferer, SlidingWindowInferer
from torch import Tensor


class Windows(Inferer):
    """Runs a 2D network on the slices along a volume's last axis, and a 3D network in sliding windows.

    Args:
        spatial_dims: Those of the network.
        roi_size: The side of a 3D network's windows. Without it the network gets the whole volume.
    """

    def __init__(self, spatial_dims: int, roi_size: int | None = None) -> None:
        self.spatial_dims = spatial_dims
        self.roi_size = roi_size

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        size = inputs.shape[2:]
        if self.spatial_dims == 2 and len(size) == 3:
            if size[2] == 1:
                return network(inputs[..., 0])[..., None]
            return SliceInferer(spatial_dim=2, roi_size=size[:2], sw_batch_size=4, overlap=0.0)(inputs, network)
        if self.spatial_dims == 3 and self.roi_size is not None and max(size) > self.roi_size:
            roi_size = [min(self.roi_size, side) for side in size]
            return SlidingWindowInferer(roi_size, mode="gaussian")(inputs, network)
        return network(inputs)
