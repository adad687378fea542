"""What the viewer needs of one case. Colours and outlines are left to the browser, which keeps the page small."""

import math
from functools import singledispatch
from typing import Any

import numpy as np
from torch import Tensor

from uqmed.inferers.classes import ClassPrediction, chosen
from uqmed.inferers.predictions import ContinuousPrediction, Prediction
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.metrics.categorical import reference_masks
from uqmed.metrics.classes import truth_of
from uqmed.metrics.observation import Observation
from uqmed.report.encoding import exact, shaded
from uqmed.report.views import Box, View
from uqmed.tasks.base import Bounds

Preview = dict[str, Any]

_SLICES, _CANDIDATES, _COARSE_SIDE = 9, 48, 64
_CLASSES = 8  # the likeliest, beside those that matter to the case


@singledispatch
def render(prediction: Prediction, observation: Observation, bounds: Bounds, affine: np.ndarray | None) -> Preview:
    raise TypeError(f"The report cannot draw a {type(prediction).__name__}. Register it with `render.register`.")


@render.register
def _continuous(
    prediction: ContinuousPrediction, observation: Observation, bounds: Bounds, affine: np.ndarray | None
) -> Preview:
    view = View.of(prediction.mean.shape[2:], affine)
    slices, start = _choose_slices(view, _filled_slices(view, observation.image), prediction.std, view.whole)
    shown = _shown_channels(prediction.mean)
    mean, std = (view.sample(maps[:, shown], slices, view.whole) for maps in (prediction.mean, prediction.std))
    images, heat = {"prediction": mean}, {"uncertainty": _root_mean_square(std)}
    if observation.label is not None:
        images["reference"] = view.sample(observation.label[:, shown], slices, view.whole)
        error = images["reference"] - mean
        if observation.covered is not None:
            error *= view.sample(observation.covered[:, :1].bool(), slices, view.whole)
        heat["error"] = _root_mean_square(error)

    window = _window(images.get("reference", mean))
    top = max(float(np.quantile(values, 0.995)) for values in heat.values()) or 1.0
    layers = {"input": _input(view, observation.image, slices, view.whole)}
    layers |= {name: [shaded(each, *window) for each in values] for name, values in images.items()}
    layers |= {name: [shaded(each, 0, top) for each in values] for name, values in heat.items()}
    notes = _channel_note("input", observation.image) + _channel_note("prediction", prediction.mean)
    return _describe(view, slices, start) | {"kind": "continuous", "layers": layers, "top": top, "notes": notes}


@render.register
def _segmentation(
    prediction: SegmentationPrediction, observation: Observation, bounds: Bounds, affine: np.ndarray | None
) -> Preview:
    view = View.of(prediction.masks.shape[2:], affine)
    reference = None if observation.label is None else reference_masks(observation)
    occupied, rows, columns = view.occupied(prediction.masks if reference is None else prediction.masks | reference)
    box = view.around(rows, columns)
    slices, start = _choose_slices(view, occupied, prediction.uncertainty, box)

    given = {"prediction": prediction.masks, "reference": reference, "inner": bounds.lower, "outer": bounds.upper}
    masks = {name: view.sample(mask, slices, box) != 0 for name, mask in given.items() if mask is not None}
    # One bit for each mask, and for each slice the planes of the structures in it, one below the other.
    flags = np.bitwise_or.reduce([mask.astype(np.uint8) << bit for bit, mask in enumerate(masks.values())])
    present = [np.flatnonzero(planes.any((1, 2))).tolist() or [0] for planes in flags]
    top = math.log(prediction.logits_shape[1] if prediction.exclusive else 2)
    entropy = view.sample(prediction.uncertainty, slices, box).max(1, keepdims=True)
    layers = {
        "input": _input(view, observation.image, slices, view.whole),
        "masks": [exact(np.concatenate(planes[kept])) for planes, kept in zip(flags, present, strict=True)],
        "uncertainty": [shaded(each, 0, top) for each in entropy],
    }
    preview = _describe(view, slices, start) | {
        "kind": "categorical",
        "layers": layers,
        "top": top,
        "notes": _channel_note("input", observation.image),
        "bits": list(masks),
        "structures": flags.shape[1],
        "present": present,
    }
    if box != view.whole:
        layers["close_up"] = _input(view, observation.image, slices, box)
        preview["close_up"] = {"place": view.place(box), "aspect": view.aspect(box)}
    return preview


@render.register
def _classes(
    prediction: ClassPrediction, observation: Observation, bounds: Bounds, affine: np.ndarray | None
) -> Preview:
    view = View.of(observation.image.shape[2:], affine)
    slices = _spread(_filled_slices(view, observation.image), _SLICES)
    truth = None if observation.label is None else truth_of(observation)
    given = {"answer": prediction.chosen, "in set": bounds.upper, "true": truth}
    classes = []
    for place, index in enumerate(prediction.logits[0].argsort(descending=True, stable=True).tolist()):
        marks = [mark for mark, has in given.items() if has is not None and has[0, index]]
        if place < _CLASSES or marks:
            probability = round(float(prediction.probability[0, index]), 4)
            classes.append({"name": prediction.names[index], "probability": probability, "marks": marks})
    notes = _channel_note("input", observation.image)
    if not prediction.chosen.equal(chosen(prediction.logits, prediction.exclusive)):
        notes.append("The answer is the frozen network's own, and the probabilities with uncertainty favour another.")
    return _describe(view, slices, len(slices) // 2) | {
        "kind": "classes",
        "layers": {"input": _input(view, observation.image, slices, view.whole)},
        "classes": classes,
        "notes": notes,
    }


def _describe(view: View, slices: np.ndarray, start: int) -> Preview:
    return {
        "aspect": view.aspect(view.whole),
        "plane": view.plane,
        "edges": view.edges,
        "slices": slices.tolist(),
        "depth": view.shape[0],
        "start": start,
    }


def _filled_slices(view: View, image: Tensor) -> np.ndarray:
    """Some slices that show more than air."""
    slices = _spread(np.arange(view.shape[0]), _CANDIDATES)
    if len(slices) <= _SLICES:
        return slices
    contrast = view.sample(image[:, :1], slices, view.whole, side=_COARSE_SIDE).std((1, 2, 3))
    return slices[contrast >= 0.2 * contrast.max()]


def _choose_slices(view: View, worthwhile: np.ndarray, uncertainty: Tensor, box: Box) -> tuple[np.ndarray, int]:
    """Evenly spread slices, of which one gives way to the most uncertain, and the place of that one among them."""
    candidates = _spread(worthwhile if len(worthwhile) else np.arange(view.shape[0]), _CANDIDATES)
    if len(candidates) == 1:
        return candidates, 0
    peak = candidates[view.sample(uncertainty, candidates, box, side=_COARSE_SIDE).sum((1, 2, 3)).argmax()]
    slices = _spread(candidates, _SLICES)
    start = int(np.abs(slices - peak).argmin())
    slices[start] = peak
    return slices, start


def _spread(indices: np.ndarray, most: int) -> np.ndarray:
    count = min(len(indices), most)
    return indices[((np.arange(count) + 0.5) * len(indices) / count).astype(int)]


def _shown_channels(maps: Tensor) -> slice:
    """A picture's three channels are colours. Of any others, which may be modalities, the first is shown."""
    return slice(3 if maps.ndim == 4 and maps.shape[1] == 3 else 1)


def _channel_note(name: str, maps: Tensor) -> list[str]:
    channels = maps.shape[1]
    return [f"The first of the {name}'s {channels} channels is shown."] if channels > _shown_channels(maps).stop else []


def _input(view: View, image: Tensor, slices: np.ndarray, box: Box) -> list[str]:
    values = view.sample(image[:, _shown_channels(image)], slices, box)
    window = _window(values)
    return [shaded(each, *window) for each in values]


def _window(values: np.ndarray) -> tuple[float, float]:
    """Grey images are stretched, without their few extreme voxels. That would falsify a photograph's colours."""
    least, most = float(values.min()), float(values.max())
    if values.shape[1] == 3:
        return min(least, 0), most
    low, high = np.quantile(values.astype(np.float32), [0.005, 0.998]).tolist()
    return (low, high) if high > low else (least, most)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(1, keepdims=True))
