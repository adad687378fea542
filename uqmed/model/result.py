"""What a model says about a batch."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from uqmed.inferers.predictions import Prediction
from uqmed.tasks.base import Bounds


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """Maps are (batch, channel, ...), and all else has one entry for each case. ``None`` marks what needs calibration.

    A classifier's are (batch, class), or (batch, 1) for the prediction and the entropy of exclusive classes.

    Attributes:
        distribution: The prediction that the maps come from.
        case_uncertainty: The mean standard deviation or entropy.
        expected_quality: The expected Dice, the expected PSNR in dB, or the chance that the answer is right.
        decision: ``"accept"`` or ``"review"``, with its ``reason``.
        caveat: Why the bounds are missing or carry no guarantee; empty if they do.

    Example:
        >>> result = uqmed.attach(network, task="segmentation", example=images).predict(images)
        >>> print(result.prediction.shape, result.decision[0], result.reason[0])
    """

    distribution: Prediction
    bounds: Bounds
    voxel_volume: np.ndarray
    case_uncertainty: np.ndarray
    expected_quality: np.ndarray | None
    shift: dict[str, np.ndarray]  # the score's p-value and each detector's, as ``cases.csv`` names them
    decision: list[str]
    reason: list[str]
    caveat: str

    @property
    def shift_p(self) -> np.ndarray | None:
        """Small for a case that is unlike the calibration data."""
        return self.shift.get("shift_p")

    @property
    def prediction(self) -> Tensor:
        """The frozen network's output, its label map, or its class's number; with several labels, a 0 or 1 for each."""
        return self.distribution.output

    @property
    def uncertainty(self) -> Tensor:
        """The standard deviation in the prediction's units, or the entropy in nats."""
        return self.distribution.uncertainty

    @property
    def lower(self) -> Tensor | None:
        """The interval's lower end, the inner mask of each class but the background, or the classes that are sure."""
        return self.bounds.lower

    @property
    def upper(self) -> Tensor | None:
        """The interval's upper end, the outer mask of each class but the background, or the set of classes."""
        return self.bounds.upper

    @property
    def probability(self) -> Tensor | None:
        return self.distribution.probability

    @property
    def classes(self) -> list[list[str]] | None:
        """A classifier's answer for each case, by name: one class, or any number of labels."""
        return self.distribution.class_names()

    @property
    def class_sets(self) -> list[list[str]] | None:
        """A classifier's ``upper`` by name, the likeliest class first."""
        return None if self.upper is None else self.distribution.class_names(self.upper)

    @property
    def maps(self) -> dict[str, Tensor]:
        """Those that there are, as they are written. Like the bounds, ``probability`` leaves out any background."""
        maps = {name: getattr(self, name) for name in ("prediction", "uncertainty", "lower", "upper")}
        maps["probability"] = self.distribution.structure_probability
        return {name: values for name, values in maps.items() if values is not None}

    @property
    def volumes(self) -> dict[str, np.ndarray]:
        """``volume``, ``volume_lower`` and ``volume_upper``, or ``volume_1``, … for several classes.

        They are in mm³ where the spacing is known, else in voxels.
        """
        return {name: voxels.cpu().numpy() * self.voxel_volume for name, voxels in self.bounds.volumes.items()}
