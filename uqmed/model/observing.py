"""From a sample to its prediction on the scan's grid, and the signals that need no label."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqmed.calibration.appearance import appearance
from uqmed.calibration.estimates import with_case_estimate
from uqmed.calibration.examination import Examination
from uqmed.calibration.modalities import agreement
from uqmed.calibration.records import Signals
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, UnscorableError, counted
from uqmed.inferers import AsStoredInferer, Prediction, SegmentationPrediction
from uqmed.inferers.crops import Crop
from uqmed.inferers.slabs import Joined
from uqmed.inferers.windows import takes_whole
from uqmed.io.refusals import size_text
from uqmed.memory import require_memory
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel
from uqmed.model.orienting import layouts_of
from uqmed.regrid import Regrid
from uqmed.structures.names import FEW
from uqmed.tasks.base import Needs
from uqmed.tasks.one_object import OneObject
from uqmed.tasks.units import measure_units


class Predicted(NamedTuple):
    """A sample's reduced prediction on the network's grid, and its label as the task takes it."""

    prediction: Prediction
    label: Any
    begun: Tensor | None  # what the user's postprocessing is to finish


@torch.no_grad()
def predict(model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None) -> Predicted:
    """``prediction`` is the inferer's, where that has run already."""
    slabs: Iterator[Prediction] | None = None
    if prediction is None and sample.outputs is not None and isinstance(model.inferer, AsStoredInferer):
        prediction = model.inferer.of_stored(sample.outputs)
    elif prediction is None:
        inputs = model.for_inferer(sample.inputs)
        _require_room(model, sample, inputs, model.inferer.share_held(inputs))
        slabs = model.inferer.slabs(inputs, model.network)
        prediction = model.inferer(inputs, model.network) if slabs is None else next(slabs)
    label, calibration, size = sample.label, model.calibration, sample.inputs.shape[2:]
    regrid = None if sample.network_grid is None else _to_scan(sample, size if slabs else prediction.raw.shape[2:])
    if isinstance(label, Tensor):
        label = label.to(prediction.features.device if regrid is None else "cpu")  # a file's would fill a GPU
    if label is not None:
        label = model.task.as_label(label, prediction, regrid.target.shape if regrid else size if slabs else None)
    thresholds = calibration.thresholds.for_site(sample.site) if calibration.thresholds else {}
    needs = Needs(thresholds, calibration.scales, label, regrid, _is_replaced(sample))
    if slabs is None:
        begun = sample.postprocessing.begin(prediction.raw) if sample.postprocessing else None
        return Predicted(model.task.reduced(prediction, needs), label, begun)
    joined = Joined(size[0])

    def passed_on(slab: Prediction) -> Prediction:
        if sample.postprocessing:
            begun = sample.postprocessing.begin(slab.raw)
            if joined.map is None and begun.shape[1] > 1:  # it needs all logits, and makes a copy of them
                _require_room(model, sample, begun, 2 * begun.element_size() / 4)
            joined.add(begun)
        return slab

    slabs = map(passed_on, chain(iter([prediction]), slabs))
    del prediction  # which may be a view of all logits
    return Predicted(model.task.reduced_slabs(slabs, size, needs), label, joined.map)


@torch.no_grad()
def observe(
    model: UncertaintyModel, sample: Sample, made: Prediction | Predicted | None = None
) -> tuple[Observation, Signals]:
    """``made`` is what exists already. Each step frees the maps of the one before."""
    prediction, label, begun = made if isinstance(made, Predicted) else predict(model, sample, made)
    device = prediction.features.device if sample.network_grid is None else "cpu"
    covered, stored = (None if maps is None else maps.to(device) for maps in (sample.covered, sample.stored))
    # On the network's grid, signals do not depend on the size of the file's voxels.
    signals = _signals(model, sample, prediction)
    is_networks_own = takes_whole(model.inferer.window, sample.inputs)
    if sample.network_grid is not None:
        regrid = Regrid(sample.network_grid, sample.own_grid)
        before, output, labels = None if label is None else _extent(prediction), stored, stored
        prediction = prediction.pruned(labelled=label is not None, postprocessed=_is_replaced(sample))
        if sample.postprocessing and begun is not None:
            begun = begun.clone()  # which a postprocessing may change, and which frees any maps stacked with it
            output, labels = sample.postprocessing.finish(begun, regrid.target)
            del begun
        prediction = prediction.resampled(regrid, output, labels)
        is_networks_own &= before is not None and np.allclose(before, _extent(prediction), rtol=1e-4)
        if sample.outputs is not None and isinstance(prediction, SegmentationPrediction):
            masks = [Crop.of(mask, prediction.size) for mask in sample.outputs.masks]
            prediction = prediction.with_masks(masks, is_postprocessed=True, folds=sample.outputs.folds)
    of_sample = sample.affines, sample.has_image, sample.outputs.unlisted if sample.outputs else ()
    return Observation(prediction, sample.image, label, covered, is_networks_own, *of_sample), signals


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


def _require_room(model: UncertaintyModel, sample: Sample, beside: Tensor, outputs: float) -> None:
    """For so many of the network's outputs, unless they lie ``beside`` a tensor on another device."""
    if beside.is_cpu:
        count, size = len(model.task.structures or ()) or 1, sample.inputs.shape[2:]
        what = f"An output of {counted(count, 'channel')} on the network's grid of {size_text(size)}"
        stored = ", or store the network's masks and use the bundle stored_predictions" * (count > FEW)
        require_memory(outputs * 4 * count * size.numel(), sample.memory_gb, what, f"Crop the image{stored}.")


def _is_replaced(sample: Sample) -> bool:
    return any(part is not None for part in (sample.postprocessing, sample.stored, sample.outputs))


def _to_scan(sample: Sample, size: Sequence[int]) -> Regrid:
    grid = sample.network_grid
    assert grid is not None
    if tuple(size) != tuple(grid.shape):
        raise InputError(
            f"The network turned an image of {size_text(grid.shape)} into a map of {size_text(size)}, "
            "which has no place on the input's grid. Pad to a size that it keeps."
        )
    return Regrid(grid, sample.own_grid)


def _shown(model: UncertaintyModel, sample: Sample, prediction: Any) -> tuple[Tensor, Tensor]:
    """The features and the image that the check for shift goes by."""
    if isinstance(model.task, OneObject) and len(sample.inputs) == 1 and (span := model.task.own_slices(prediction)):
        own = sample.inputs[..., span]
        return model.inferer.features(model.for_inferer(own), model.network), own[:, :1, ..., own.shape[-1] // 2]
    return prediction.features, sample.image if sample.has_image else torch.zeros(1, 1, 2, 2, device="cpu")


def _signals(model: UncertaintyModel, sample: Sample, prediction: Any) -> Signals:
    scores, (features, image) = model.task.scores(prediction, sample.inputs), _shown(model, sample, prediction)
    looks, layouts = appearance(image), layouts_of(model, sample)
    agreements = agreement(image[:, :1] if sample.is_coloured else image)
    table = torch.stack([score.double() for score in scores.values()]).cpu().numpy()  # one wait for a GPU
    arrays = features.cpu().numpy(), looks.cpu().numpy()
    by_case = tuple(layouts.cpu().numpy()), tuple(agreements.cpu().numpy())
    signals = Signals(dict(zip(scores, table, strict=True)), *arrays, *by_case)
    require_finite(table, signals.features, signals.appearance)
    return signals


def _extent(prediction: Prediction) -> list[float]:
    return [math.prod(prediction.size), prediction.total]
