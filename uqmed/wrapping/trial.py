"""Trying a bundle's transforms on a phantom, since a transform can move or rescale an image without saying so."""

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from torch import Tensor

from uqmed.data import Case
from uqmed.data.load import around_position
from uqmed.datasets import CaseReader
from uqmed.datasets.regions import as_labels
from uqmed.errors import InputError
from uqmed.io.scan import Scan
from uqmed.wrapping.inspection import Shapes
from uqmed.wrapping.original import Original

_SHAPE = (44, 48, 40)
# Off centre by another amount along each axis, yet near enough to survive a central crop.
_SPOT = (18.0, 31.0, 25.0)
_TOLERANCE = 2.5  # voxels


class Trial:
    """A bright spot in a dimmer volume or picture, at intensities that suit a CT window too."""

    def __init__(self, original: Original, shapes: Shapes) -> None:
        dims = 3 if shapes.spatial_dims == 3 or hasattr(original.inferer, "spatial_dim") else 2
        self._spot, self._channels = np.array(_SPOT[:dims]), shapes.output.shape[1]
        distance = np.linalg.norm(np.moveaxis(np.indices(_SHAPE[:dims]), 0, -1) - self._spot, axis=-1)
        values = np.tile(20 + 130 * np.exp(-((distance / 4) ** 2)), (shapes.example.shape[1], *[1] * dims))
        scan = Scan(values.astype(np.float32), np.diag([2.0, 2, 2, 1]))
        self._case, self._loaded, self._original = Case("", "", ()), around_position(scan, None), original
        self._sample = CaseReader(original.preprocess, labels="image").sample_of(self._case, self._loaded)

    def keeps_values(self) -> bool:
        """Whether the postprocessing leaves an image in the units that its uncertainty has."""
        deployed = self._deployed(torch.full_like(self._raw(), 0.37))
        return bool((deployed[0, 0][tuple(self._spot.astype(int))] - 0.37).abs() < 1e-4)

    def check_preprocessing(self) -> None:
        assert self._sample.restore is not None
        inputs = self._sample.inputs[:, :1]
        self._require_spot("preprocessing", self._sample.restore(inputs, float(inputs.min())))

    def check_postprocessing(self, *, gives_labels: bool) -> None:
        self._require_spot("postprocessing", self._deployed(self._raw(), gives_labels)[:, -1:])

    def _raw(self) -> Tensor:
        """An output whose last channel marks the spot, under a softmax as under a sigmoid."""
        inputs = self._sample.inputs[:, :1]
        marked = torch.where(inputs > (inputs.median() + inputs.max()) / 2, 10.0, -10.0)
        return torch.cat([*[torch.full_like(marked, -5)] * (self._channels - 1), marked], dim=1)

    def _deployed(self, raw: Tensor, gives_labels: bool = False) -> Tensor:
        def postprocess(raw: Tensor, inputs: MetaTensor) -> MetaTensor:
            result = self._original.postprocess(raw, inputs)
            return MetaTensor(as_labels(result.as_tensor()), affine=result.affine) if gives_labels else result

        reader = CaseReader(self._original.preprocess, labels="image", postprocessing=postprocess)
        deploy = reader.sample_of(self._case, self._loaded).deploy
        assert deploy is not None
        return deploy(raw)[0]

    def _require_spot(self, part: str, maps: Tensor) -> None:
        values = maps[0, 0].float().numpy()
        spot = values > (np.median(values) + values.max()) / 2
        if spot.any() and np.abs(ndimage.center_of_mass(spot) - self._spot).max() > _TOLERANCE:
            raise InputError(
                f"The bundle's {part} moves the image without recording it in the affine, as Transposed or a Lambdad "
                "does, so the maps would be misplaced. Use Orientationd, Flipd or Rotate90d in its place."
            )
