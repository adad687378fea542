"""A sample's side of the check of orientation.

An image is judged as it reaches the network, which also finds a file that the preprocessing fails to reorient. A stored
prediction had its network elsewhere, so its image is judged in RAS.
"""

import numpy as np
import torch
from nibabel.affines import obliquity
from nibabel.orientations import io_orientation
from torch import Tensor

from uqmed.calibration.orientation import Turn, layouts
from uqmed.calibration.records import Signals
from uqmed.calibration.thumbnails import thinned
from uqmed.datasets.sample import Sample
from uqmed.model.model import UncertaintyModel

_AXES = ("left-right", "front-back", "head-foot")
_MOST_TILT = np.radians(35)  # towards 45°, a few degrees more would put the axes in another order


def layouts_of(model: UncertaintyModel, sample: Sample) -> Tensor:
    none = torch.zeros(len(sample.inputs), 0, device="cpu")
    if model.inferer.runs_network:
        return layouts(sample.inputs) if sample.minds_orientation else none
    affine, dims = sample.own_grid.affine, sample.image.ndim - 2
    if not sample.has_image or obliquity(affine).max() > _MOST_TILT:
        return none
    places, senses = io_orientation(affine)[:dims].T
    order = places.argsort()
    return layouts(Turn(tuple(order), tuple(senses[order] < 0)).of(thinned(sample.image[:, :1])))


def objections_to_orientation(model: UncertaintyModel, sample: Sample, signals: Signals) -> list[str]:
    """For each case a sentence, or none."""
    if not (usual := (thresholds := model.calibration.thresholds) and thresholds.orientation):
        return [""] * len(signals.layouts)
    return [usual.objection(layout, _axis_names(model, sample)) for layout in signals.layouts]


def _axis_names(model: UncertaintyModel, sample: Sample) -> list[str]:
    """Of a layout, where a header gives them."""
    if sample.scan is None or sample.scan.is_picture:
        return []
    if not (grid := sample.network_grid if model.inferer.runs_network else sample.own_grid):
        return []
    places = io_orientation(grid.affine)[np.greater(grid.shape, 1), 0].astype(int)
    return [_AXES[place] for place in (places if model.inferer.runs_network else np.sort(places))]
