"""A one-pass method with its calibration as an ONNX file."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from uqmed import __version__
from uqmed.calibration.quality import CONFIDENCE, REACH
from uqmed.calibration.records import case_weights
from uqmed.calibration.shift import OURS, SHIFT_LEVEL
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.inferers.classes import ClassPrediction
from uqmed.model import UncertaintyModel

FORMAT_VERSION = 1


def export_onnx(
    model: UncertaintyModel, path: str | Path, *, size: Sequence[int] | None = None, site: str | None = None
) -> list[str]:
    """Write a graph from one preprocessed image of ``size`` to its maps, bounds and decision, and name its outputs.

    The graph is one window of the network: reading, preprocessing, sliding windows and postprocessing stay outside.
    """
    if not model.inferer.is_one_pass:
        raise InputError(
            f"The method {model.inferer.name} runs the network several times and cannot be exported. "
            "Fit with --method last_layer or error_cap."
        )
    channels, *fitted_size = model.manifest.input_shape
    if size is not None and len(size) != len(fitted_size):
        raise InputError(
            f"The network takes {len(fitted_size)}D images, so give {len(fitted_size)} numbers as the size."
        )
    example = model.placed(torch.rand(1, channels, *(size or fitted_size)))
    thresholds = model.calibration.thresholds
    if thresholds and model.task.gives_maps and example.ndim - 2 not in thresholds.spatial_dims:
        raise InputError(
            f"The model was calibrated on {thresholds.spatial_dims[0]}D cases, so its guarantees and its triage would "
            f"not hold for a graph of {example.ndim - 2}D images. Calibrate on such images first."
        )
    graph = _Graph(model, site).eval()
    window, model.inferer.window = model.inferer.window, None
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            names = list(graph(example))
            program = torch.onnx.export(graph, (example,), input_names=["image"], output_names=names, verbose=False)
    except ImportError as error:
        raise InputError(f"Export needs the extra uqmed[onnx] ({error}). Install it with pip.") from None
    finally:
        model.inferer.window = window
    assert program is not None
    facts = {
        "format_version": FORMAT_VERSION,
        "uqmed_version": __version__,
        "task": model.task.name,
        "task_options": model.task.options,
        "method": model.inferer.name,
        "guarantee": thresholds and thresholds.guarantee.model_dump(),
        "triage": thresholds and thresholds.triage and thresholds.triage.model_dump(),
    }
    program.model.metadata_props["uqmed"] = json.dumps(facts)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with whole_file(Path(path)) as partial:
        program.save(partial, external_data=False)
    return names


class _Graph(nn.Module):
    def __init__(self, model: UncertaintyModel, site: str | None) -> None:
        super().__init__()
        self.network, self.inferer, self.task = model.network, model.inferer, model.task
        estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
        if thresholds and thresholds.site_bounds and not thresholds.site_bounds.get(site or ""):
            sites = ", ".join(name for name, bounds in thresholds.site_bounds.items() if bounds)
            raise InputError(f"The model is calibrated per site. Name one that has bounds: {sites}.")
        self.bounds = thresholds.for_site(site) if thresholds else {}
        self.triage = _Triage(model) if estimates and thresholds and thresholds.triage else None

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        prediction = self.task.postprocessed(self.inferer(image, self.network))
        bounds = self.task.bounds(prediction, self.bounds)
        maps = {"prediction": prediction.output, "uncertainty": prediction.uncertainty}
        maps |= {name: bound for name, bound in (("lower", bounds.lower), ("upper", bounds.upper)) if bound is not None}
        maps |= bounds.volumes
        if isinstance(prediction, ClassPrediction):
            maps["probability"] = prediction.probability
        if self.triage is not None:
            maps |= self.triage(self.task.scores(prediction, image), prediction.features)
        return maps


class _Triage(nn.Module):
    """``QualityModel.expect``, ``ShiftReference.p_values`` and ``Triage.objections`` in operations that ONNX has."""

    def __init__(self, model: UncertaintyModel) -> None:
        super().__init__()
        estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
        assert estimates and thresholds and thresholds.shift and thresholds.triage
        quality, detectors, shift = estimates.quality, estimates.detectors, thresholds.shift
        self.names, self.curvature, self.mean = quality.names, quality.curvature, quality.mean
        self.limits, self.patients = (quality.low, quality.high), max(shift.patients) + 1
        self.accept_from = np.inf if thresholds.triage.accept_from is None else thresholds.triage.accept_from
        arrays = {
            **{name: getattr(quality, name) for name in ("centre", "spread", "cases", "weights")},
            "feature_centre": detectors.centre,
            "whitening": (detectors.factor / detectors.spread).T,
            "distances": shift.distances[OURS],
            "case_weights": case_weights(np.array(shift.patients)),
        }
        self.numbers = nn.ParameterDict(
            {name: torch.tensor(array, device=model.device) for name, array in arrays.items()}
        )
        self.requires_grad_(False)

    def forward(self, scores: dict[str, Tensor], features: Tensor) -> dict[str, Tensor]:
        numbers = self.numbers
        case = torch.stack([scores[name].double() for name in self.names], dim=1)
        case = ((case - numbers["centre"]) / numbers["spread"]).clamp(-REACH, REACH)
        kernel = case @ numbers["cases"].T / len(self.names)
        if self.curvature:
            kernel = kernel + (-self.curvature * (case - numbers["cases"]).square().sum(1)).exp()
        fitted = (self.mean + (kernel * numbers["weights"]).sum(1)).float()
        expected = (fitted + scores.get(CONFIDENCE, 0.0)).clamp(*self.limits)
        distance = ((features.double() - numbers["feature_centre"]) @ numbers["whitening"]).square().sum(1).sqrt()
        beyond = ((numbers["distances"] >= distance[:, None]) * numbers["case_weights"]).sum(1)
        shift_p = (1 + beyond) / (self.patients + 1)
        accept = (expected >= self.accept_from) & (shift_p > SHIFT_LEVEL + 1e-8)
        return {"expected_quality": expected, "shift_p": shift_p.float(), "accept": accept}
