"""From a sample to its prediction on the scan's grid, and the signals that need no label."""

import numpy as np
import torch
from torch import Tensor

from uqmed.calibration.appearance import appearance
from uqmed.calibration.records import Signals
from uqmed.categorical import totals
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, UnscorableError
from uqmed.inferers import Prediction
from uqmed.inferers.windows import takes_whole
from uqmed.io.refusals import size_text
from uqmed.metrics.observation import Observation
from uqmed.model.model import UncertaintyModel
from uqmed.regrid import Regrid


@torch.no_grad()
def observe(
    model: UncertaintyModel, sample: Sample, prediction: Prediction | None = None
) -> tuple[Observation, Signals]:
    """``prediction`` is the inferer's, where that has run already. Each step frees the maps of the one before."""
    inputs, calibration = model.placed(sample.inputs), model.calibration
    label, raters, covered, stored = (
        None if maps is None else maps.to(model.device)
        for maps in (sample.label, sample.raters, sample.covered, sample.stored)
    )
    prediction = model.inferer(inputs, model.network) if prediction is None else prediction
    regrid = _to_scan(sample, prediction.raw)
    raw = prediction.raw if sample.postprocessing else None
    thresholds = calibration.thresholds.for_site(sample.site) if calibration.thresholds else {}
    prediction = model.task.reduced(prediction, thresholds, calibration.scales, label, regrid)
    # On the network's grid, signals do not depend on the size of the file's voxels.
    signals = _signals(model.task.scores(prediction, inputs), prediction.features, sample.image)
    is_networks_own = takes_whole(model.inferer.window, inputs)
    if regrid is not None:
        before, output, labels = None if label is None else _extent(prediction), stored, stored
        prediction = prediction.pruned(labelled=label is not None, postprocessed=raw is not None or stored is not None)
        if sample.postprocessing and raw is not None:
            raw = raw.clone()  # which a postprocessing may change, and which frees any maps that it was stacked with
            output, labels = sample.postprocessing.apply(raw, regrid.target)
            del raw
        prediction = prediction.resampled(regrid, output, labels)
        is_networks_own &= before is not None and np.allclose(before, _extent(prediction), rtol=1e-4)
    return Observation(prediction, sample.image, label, raters, covered, is_networks_own), signals


def require_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        raise UnscorableError("The network gave NaN or infinite values. Check the image's intensities and the weights.")


def _to_scan(sample: Sample, output: Tensor) -> Regrid | None:
    if (grid := sample.network_grid) is None:
        return None
    if output.shape[2:] != tuple(grid.shape):
        raise InputError(
            f"The network turned an image of {size_text(grid.shape)} into a map of {size_text(output.shape[2:])}, "
            "which has no place on the input's grid. Pad to a size that it keeps."
        )
    return Regrid(grid, sample.own_grid)


def _signals(scores: dict[str, Tensor], features: Tensor, image: Tensor) -> Signals:
    """``image`` is as it was before preprocessing."""
    table = torch.stack([score.double() for score in scores.values()]).cpu().numpy()  # one wait for a GPU
    signals = Signals(dict(zip(scores, table, strict=True)), features.cpu().numpy(), appearance(image).cpu().numpy())
    require_finite(table, signals.features, signals.appearance)
    return signals


def _extent(prediction: Prediction) -> list[float]:
    """What flips and turns keep, and resampling or a postprocessing changes."""
    maps = prediction.output if prediction.masks is None else prediction.masks
    return [maps.shape[2:].numel(), float(totals(maps).sum())]
