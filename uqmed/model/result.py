"""What a model says about a batch."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from torch import Tensor

from uqmed.inferers.predictions import Prediction
from uqmed.structures import Structures
from uqmed.structures.rows import LESIONS, STRUCTURES, Row, visible
from uqmed.tasks.base import Bounds, Task


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """Maps are (batch, channel, ...), and all else has one entry for each case. ``None`` marks what needs calibration.

    A classifier's are (batch, class), or (batch, 1) for the prediction and the entropy of exclusive classes.

    Attributes:
        distribution: The prediction that the maps come from.
        case_uncertainty: The mean standard deviation or entropy.
        expected_quality: The expected Dice, the expected PSNR in dB, or the chance that the answer is right.
        caveat: Why the whole batch's bounds are missing or carry no guarantee. ``reason`` adds what is of one case.

    Example:
        >>> result = uqmed.attach(network, task="segmentation", example=images).predict(images)
        >>> print(result.prediction.shape, result.decision[0], result.reason[0])
    """

    task: Task
    distribution: Prediction
    bounds: Bounds
    written_structures: Structures | None  # with the label values that maps are to have
    voxel_volume: np.ndarray
    case_uncertainty: np.ndarray
    expected_quality: np.ndarray | None
    shift: dict[str, np.ndarray]  # the score's p-value and each detector's, as ``cases.csv`` names them
    caveat: str
    decided: list[Row] = field(default_factory=list)  # each case's decision and reason, with those of its structures
    achieved: dict[str, float] = field(default_factory=dict)  # the bounds' losses, where there is a label

    @property
    def decision(self) -> list[str]:
        """``"accept"`` or ``"review"``."""
        return [case["decision"] for case in self.decided]

    @property
    def reason(self) -> list[str]:
        """Why, in a sentence or a few."""
        return [case["reason"] for case in self.decided]

    @property
    def structures(self) -> pd.DataFrame | None:
        """A segmentation's ``structures.csv``, in which ``case`` is the place in the batch."""
        return self._table(STRUCTURES)

    @property
    def lesions(self) -> pd.DataFrame | None:
        """Likewise ``lesions.csv``."""
        return self._table(LESIONS)

    def _table(self, key: str) -> pd.DataFrame | None:
        rows = [{"case": index} | visible(row) for index, case in enumerate(self.decided) for row in case.get(key, ())]
        return pd.DataFrame(rows).fillna(np.nan).infer_objects() if key in self.decided[0] else None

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
        """Of each class, with any background."""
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
        """Of one case, as they are written. Like the bounds, ``probability`` leaves out any background."""
        return self.task.maps(self.distribution, self.bounds, self.written_structures)

    @property
    def volumes(self) -> dict[str, np.ndarray]:
        """``volume``, ``volume_lower`` and ``volume_upper``, or ``volume_liver``, … for several structures.

        They are in mm³ where the spacing is known, else in voxels.
        """
        volumes = self.bounds.volumes.items()
        return {self.task.named(key): voxels.cpu().numpy() * self.voxel_volume for key, voxels in volumes}
