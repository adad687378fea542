"""Trying a bundle's transforms on a phantom, since a transform can move or rescale an image without saying so."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from torch import Tensor

from uqmed.datasets import CaseReader
from uqmed.datasets.sample import own_grid
from uqmed.errors import InputError
from uqmed.io.scan import Scan
from uqmed.regrid import Grid, Regrid
from uqmed.wrapping.inspection import Shapes
from uqmed.wrapping.original import Original
from uqmed.wrapping.postprocessing import keeps_label_values

_SHAPE = (44, 48, 40)
# Off centre by another amount along each axis, yet near enough to survive a central crop.
_SPOT = (18.0, 31.0, 25.0)
_RADIUS = 8  # voxels
_TOLERANCE = 2.5  # voxels
# Around the spot and in it: soft tissue and pictures, then lung, bone, and images that come scaled.
_INTENSITIES = ((20.0, 150.0), (-900.0, -300.0), (200.0, 1500.0), (0.1, 0.9))
_SPACINGS = (2.0, 0.5)  # millimetres; the finer one fits into a small crop


class Trial:
    """A bright spot in a dimmer volume or picture. Making one checks the preprocessing."""

    def __init__(self, original: Original, shapes: Shapes) -> None:
        dims = 3 if shapes.spatial_dims == 3 or hasattr(original.inferer, "spatial_dim") else 2
        self._original, self._shapes = original, shapes
        self._distance = np.linalg.norm(np.moveaxis(np.indices(_SHAPE[:dims]), 0, -1) - _SPOT[:dims], axis=-1)
        for scan, inputs in self._phantoms():
            self._scan, self._inputs = scan, inputs
            if not shapes.gives_maps:  # a class has no place
                return
            if (spot := self._standing_out(self._restored(self._first_channel.clone()))).any():
                self._require_in_place("preprocessing", spot)
                return
        raise InputError(
            "The bundle's preprocessing leaves nothing of a phantom, so it cannot be shown to keep an image in place. "
            "Check its crops and its intensity window."
        )

    def check_image(self) -> None:
        """The postprocessing has to leave a synthetic image in place, and in the units that its uncertainty has."""
        marked = torch.where(self._marked(), 0.63, 0.37).repeat(1, self._shapes.channels, 1, 1, 1)
        values = self._deployed(marked)[-1]
        self._require_in_place("postprocessing", self._standing_out(values))
        ends = np.median(values[self._covered]), np.median(values[self._covered & (self._distance < _RADIUS / 2)])
        if not np.allclose(ends, (0.37, 0.63), atol=1e-3):
            raise InputError(
                "The bundle's postprocessing changes the image's units, which its uncertainty would not follow. "
                "Remove that step, and give the labels in the network's own units."
            )

    def label_values(self, structures: int) -> list[int] | None:
        """Check that the postprocessing gives labels in place. Return each structure's, where it has its own."""
        is_plain, values = keeps_label_values(self._original.after), []
        for structure in range(structures):
            labels = self._deployed(self._logits(structure - structures))
            if not np.array_equal(labels, labels.astype(np.uint8)):
                raise InputError(
                    "The bundle's postprocessing gives values that are no labels from 0 to 255. "
                    "End it with AsDiscreted, or leave only Activationsd and Invertd in it."
                )
            found = labels[-structures:].max(0)
            if (found > 0).mean() > 0.5:
                raise InputError("The bundle's postprocessing marks most of a phantom, not only its spot. Check it.")
            if found.any():
                self._require_in_place("postprocessing", found > 0)
                if is_plain or len(labels) > 1 or structures == 1:
                    return None
            values.append(int(np.median(found[found > 0])) if found.any() else 0)
        self._require_found("postprocessing", any(values))
        return values

    def _phantoms(self) -> Iterator[tuple[Scan, MetaTensor]]:
        """Those that reach the network with its number of channels, which the preprocessing may change."""
        wanted, problems = self._shapes.example.shape[1], []
        bump = np.exp(-((self._distance / 4) ** 2)) * (self._distance < _RADIUS)
        for count in dict.fromkeys((wanted, len(self._original.keys), 1, 3)):
            fits = False
            for spacing, (low, high) in product(_SPACINGS, _INTENSITIES):
                values = np.stack([low + (high - low) * bump] * count).astype(np.float32)
                scan = Scan(values, np.diag([spacing] * 3 + [1]))
                try:
                    inputs = CaseReader(self._original.preprocess, labels="image").preprocessed(scan)
                except InputError as error:
                    problems.append(str(error))
                    continue
                if (found := len(inputs)) != wanted:
                    problems.append(f"The preprocessing gives {found} channels, and the network takes {wanted}.")
                    break
                fits = True
                yield scan, inputs
            if fits:
                return
        raise InputError(f"The bundle cannot be tried on a phantom. {problems[0]}")

    def _to_scan(self, image: MetaTensor) -> Regrid:
        return Regrid(Grid.of(image), own_grid(self._scan))

    def _restored(self, maps: Tensor, fill: float | None = None) -> np.ndarray:
        return self._to_scan(self._inputs)(maps, fill)[0, 0].numpy()

    @property
    def _first_channel(self) -> Tensor:
        return self._inputs.as_tensor()[None, :1]

    @property
    def _covered(self) -> np.ndarray:
        """What the network sees of the phantom."""
        return self._restored(torch.ones_like(self._first_channel), 0) > 0.5

    def _standing_out(self, values: np.ndarray) -> np.ndarray:
        covered = self._covered
        if not (covered & (self._distance < 1)).any():
            return np.zeros_like(covered)
        usual = np.median(values[covered])
        apart = np.abs(values - usual) * covered
        return apart > max(apart.max() / 2, 1e-4 * abs(usual))

    def _marked(self) -> Tensor:
        """The spot on the network's grid. Its affine has been shown to be true, and its intensities may be any."""
        ball = torch.from_numpy(self._distance < _RADIUS).to(torch.uint8)[None, None]
        return self._to_scan(self._inputs).inverse()(ball, 0).bool()

    def _logits(self, channel: int) -> Tensor:
        """An output in which one channel marks the spot, under a softmax as under a sigmoid."""
        marked = self._marked()
        logits = torch.full((1, self._shapes.channels, *marked.shape[2:]), -6.0)
        logits[:, 0] = -5
        logits[:, channel] = torch.where(marked[:, 0], 10, -10)
        return logits

    def _deployed(self, raw: Tensor) -> np.ndarray:
        result = self._original.postprocess(raw, self._inputs)
        values = result.as_tensor()[None].float()
        is_whole = bool((values == values.round()).all())  # labels take their nearest neighbour, as in a run
        return self._to_scan(result)(values.long() if is_whole else values, 0)[0].numpy()

    def _require_found(self, part: str, is_found: bool) -> None:
        if not is_found:
            raise InputError(
                f"The bundle's {part} leaves nothing of a phantom, so it cannot be shown to keep a map in place. "
                "Check its thresholds and filters."
            )

    def _require_in_place(self, part: str, spot: np.ndarray) -> None:
        self._require_found(part, bool(spot.any()))
        expected = ndimage.center_of_mass(self._covered & (self._distance < _RADIUS))
        if np.abs(np.subtract(ndimage.center_of_mass(spot), expected)).max() > _TOLERANCE:
            raise InputError(
                f"The bundle's {part} moves the image without recording it in the affine, as Transposed or a Lambdad "
                "does, so the maps would be misplaced. Use Orientationd, Flipd or Rotate90d in its place."
            )
