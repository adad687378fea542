"""From a sample to its prediction on the scan's grid, and the signals that need no label."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from uqmed.calibration.appearance import appearance
from uqmed.calibration.estimates import with_case_estimate
from uqmed.calibration.examination import Examination
from uqmed.calibration.records import Signals
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, UnscorableError
from uqmed.inferers import AsStoredInferer, Prediction, SegmentationPrediction
from uqmed.inferers.crops import Crop
from uqmed.inferers.windows import takes_whole
from uqmed.io.refusals import size_text
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel
from uqmed.regrid import Grid, Regrid
from uqmed.tasks.units import measure_units


@torch.no_grad()
def observe(
    model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None
) -> tuple[Observation, Signals]:
    """``prediction`` is the inferer's, where that has run already. Each step frees the maps of the one before."""
    calibration, inputs = model.calibration, sample.inputs
    if sample.outputs is not None and isinstance(model.inferer, AsStoredInferer):
        prediction = model.inferer.of_stored(sample.outputs) if prediction is None else prediction
    else:
        inputs = model.for_inferer(inputs)
        prediction = model.inferer(inputs, model.network) if prediction is None else prediction
    # Maps at a file's size would fill a GPU.
    device = prediction.features.device if sample.network_grid is None else "cpu"
    label = sample.label.to(device) if isinstance(sample.label, Tensor) else sample.label
    covered, stored = (None if maps is None else maps.to(device) for maps in (sample.covered, sample.stored))
    regrid = None if sample.network_grid is None else _to_scan(sample, sample.network_grid, prediction.raw)
    raw = prediction.raw if sample.postprocessing else None
    if label is not None:
        label = model.task.as_label(label, prediction, regrid.target.shape if regrid else None)
    thresholds = calibration.thresholds.for_site(sample.site) if calibration.thresholds else {}
    prediction = model.task.reduced(prediction, thresholds, calibration.scales, label, regrid)
    # On the network's grid, signals do not depend on the size of the file's voxels.
    signals = _signals(model.task.scores(prediction, inputs), prediction.features, sample)
    is_networks_own = takes_whole(model.inferer.window, inputs)
    if regrid is not None:
        before, output, labels = None if label is None else _extent(prediction), stored, stored
        is_replaced = raw is not None or stored is not None or sample.outputs is not None
        prediction = prediction.pruned(labelled=label is not None, postprocessed=is_replaced)
        if sample.postprocessing and raw is not None:
            raw = raw.clone()  # which a postprocessing may change, and which frees any maps that it was stacked with
            output, labels = sample.postprocessing.apply(raw, regrid.target)
            del raw
        prediction = prediction.resampled(regrid, output, labels)
        is_networks_own &= before is not None and np.allclose(before, _extent(prediction), rtol=1e-4)
    if sample.outputs is not None and isinstance(prediction, SegmentationPrediction) and regrid is not None:
        masks = [Crop.of(mask, prediction.size) for mask in sample.outputs.masks]
        prediction = prediction.with_masks(masks, is_postprocessed=True, folds=sample.outputs.folds)
    seen = Observation(prediction, sample.image, label, covered, is_networks_own, sample.affines, sample.has_image)
    return seen, signals


def examine(model: UncertaintyModel, observation: Observation, signals: Signals) -> list[Examination]:
    """Of each case in a segmentation's batch."""
    if (structures := model.task.structures) is None:
        return []
    estimates, prediction = model.calibration.estimates, observation.prediction
    judge = model.calibration.structure_model
    if judge and len(judge.usual_dice) != len(structures):
        raise InputError("The calibration is of another number of structures than the model has. Calibrate again.")
    expected, examined = estimates and estimates.quality.expect(signals.scores).tolist(), []
    for index in range(len(prediction.features)):
        case = observation
        if len(prediction.features) > 1:
            case = replace(
                observation,
                prediction=prediction.case(index),
                image=observation.image[[index]],
                affines=observation.affines[index:],
            )
        units = measure_units(case, structures, judge.is_metric if judge else True)
        if judge is None or not expected or judge.spatial_dims != len(units.space.long_axes):
            examined.append(Examination(structures, units))
        elif mismatch := judge.mismatch(units := with_case_estimate(units, expected[index])):
            examined.append(Examination(structures, units, objection=mismatch))
        else:
            examined.append(Examination(structures, units, judge.judge(units, structures)))
    return examined


def require_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        raise UnscorableError("The network gave NaN or infinite values. Check the image's intensities and the weights.")


def _to_scan(sample: Sample, grid: Grid, output: Tensor) -> Regrid:
    if output.shape[2:] != tuple(grid.shape):
        raise InputError(
            f"The network turned an image of {size_text(grid.shape)} into a map of {size_text(output.shape[2:])}, "
            "which has no place on the input's grid. Pad to a size that it keeps."
        )
    return Regrid(grid, sample.own_grid)


def _signals(scores: dict[str, Tensor], features: Tensor, sample: Sample) -> Signals:
    looks = appearance(sample.image if sample.has_image else torch.zeros(1, 1, 2, 2, device="cpu"))
    table = torch.stack([score.double() for score in scores.values()]).cpu().numpy()  # one wait for a GPU
    signals = Signals(dict(zip(scores, table, strict=True)), features.cpu().numpy(), looks.cpu().numpy())
    require_finite(table, signals.features, signals.appearance)
    return signals


def _extent(prediction: Prediction) -> list[float]:
    return [math.prod(prediction.size), prediction.total]
