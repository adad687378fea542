"""What the viewer needs of one case. Colours and outlines are left to the browser, which keeps the page small."""

from collections.abc import Sequence

import numpy as np

from uqmed.inferers.classes import ClassPrediction, chosen
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.classes import truth_of
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import shaded
from uqmed.report.outlines import segmentation_preview
from uqmed.report.slices import (
    SLICES,
    Preview,
    channel_note,
    choose_slices,
    describe,
    filled_slices,
    input_layer,
    shown_channels,
    spread,
    window,
)
from uqmed.report.views import View
from uqmed.structures.rows import Row
from uqmed.tasks.base import Bounds

_CLASSES = 8  # the likeliest, beside those that matter to the case


def render(
    observation: Observation, bounds: Bounds, affine: np.ndarray | None, units: Sequence[Row], ranks: int
) -> Preview:
    """``units`` are the rows of a segmentation's structures, of which a volume shows those below ``ranks`` singly."""
    if isinstance(prediction := observation.prediction, SegmentationPrediction):
        return segmentation_preview(observation, bounds, affine, units, ranks)
    if isinstance(prediction, ClassPrediction):
        return _classes(prediction, observation, bounds, affine)
    return _continuous(prediction, observation, affine)


def _continuous(prediction: ContinuousPrediction, observation: Observation, affine: np.ndarray | None) -> Preview:
    view = View.of(prediction.mean.shape[2:], affine)
    slices, start = choose_slices(view, filled_slices(view, observation.image), prediction.std, view.whole)
    shown = shown_channels(prediction.mean)
    mean, std = (view.sample(maps[:, shown], slices, view.whole) for maps in (prediction.mean, prediction.std))
    images, heat = {"prediction": mean}, {"uncertainty": _root_mean_square(std)}
    if observation.label is not None:
        images["reference"] = view.sample(observation.reference[:, shown], slices, view.whole)
        error = images["reference"] - mean
        if observation.covered is not None:
            error *= view.sample(observation.covered[:, :1].bool(), slices, view.whole)
        heat["error"] = _root_mean_square(error)

    levels = window(images.get("reference", mean))
    top = max(float(np.quantile(values, 0.995)) for values in heat.values()) or 1.0
    layers = {"input": input_layer(view, observation.image, slices, view.whole)}
    layers |= {name: [shaded(each, *levels) for each in values] for name, values in images.items()}
    layers |= {name: [shaded(each, 0, top) for each in values] for name, values in heat.items()}
    notes = channel_note("input", observation.image) + channel_note("prediction", prediction.mean)
    return describe(view, slices, start) | {"kind": "continuous", "layers": layers, "top": top, "notes": notes}


def _classes(
    prediction: ClassPrediction, observation: Observation, bounds: Bounds, affine: np.ndarray | None
) -> Preview:
    view = View.of(observation.image.shape[2:], affine)
    slices = spread(filled_slices(view, observation.image), SLICES)
    truth = None if observation.label is None else truth_of(observation)
    given = {"answer": prediction.chosen, "in set": bounds.upper, "true": truth}
    classes = []
    for place, index in enumerate(prediction.logits[0].argsort(descending=True, stable=True).tolist()):
        marks = [mark for mark, has in given.items() if has is not None and has[0, index]]
        if place < _CLASSES or marks:
            probability = round(float(prediction.probability[0, index]), 4)
            classes.append({"name": prediction.names[index], "probability": probability, "marks": marks})
    notes = channel_note("input", observation.image)
    if not prediction.chosen.equal(chosen(prediction.logits, prediction.exclusive)):
        notes.append("The answer is the frozen network's own, and the probabilities with uncertainty favour another.")
    return describe(view, slices, len(slices) // 2) | {
        "kind": "classes",
        "layers": {"input": input_layer(view, observation.image, slices, view.whole)},
        "classes": classes,
        "notes": notes,
    }


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(1, keepdims=True))
