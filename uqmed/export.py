"""A one-pass method with its calibration as an ONNX file."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from uqmed import __version__
from uqmed.calibration.appearance import appearance
from uqmed.calibration.modalities import agreement
from uqmed.calibration.orientation import layouts
from uqmed.calibration.quality import OPTIONAL
from uqmed.calibration.shift import FEATURES, is_shifted
from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.model import UncertaintyModel
from uqmed.tasks import OneObject

FORMAT_VERSION = 2


def export_onnx(
    model: UncertaintyModel, path: str | Path, *, size: Sequence[int] | None = None, site: str | None = None
) -> list[str]:
    """Write a graph from one preprocessed image of ``size`` to its maps, bounds and decision, and name its outputs.

    The graph is one window of the network: reading, preprocessing, sliding windows and postprocessing stay outside.
    Where those changed the calibration cases' results, the bounds would promise nothing for it, and are left out.
    """
    if not model.inferer.runs_network:
        raise InputError("A model for stored predictions has no network to export. Use uqmed.Pipeline.")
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
    # An answer for the whole image has no dimensions.
    if thresholds and not {0, example.ndim - 2} & set(thresholds.spatial_dims):
        raise InputError(
            f"The model was calibrated on {thresholds.spatial_dims[0]}D cases, so its guarantees and its triage would "
            f"not hold for a graph of {example.ndim - 2}D images. Calibrate on such images first."
        )
    graph = _Graph(model, site).eval()
    window, model.inferer.window = model.inferer.window, None
    try:
        _require_replaceable(Path(path))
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
        "guarantee": thresholds.guarantee.model_dump() if thresholds and graph.bounds else None,
        "triage": (thresholds and thresholds.triage and graph.can_accept and thresholds.triage.model_dump()) or None,
    }
    program.model.metadata_props["uqmed"] = json.dumps(facts)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with whole_file(Path(path)) as partial:
        program.save(partial, external_data=False)
    return names


def _require_replaceable(path: Path) -> None:
    import onnx
    from google.protobuf.message import DecodeError

    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(DecodeError):
        if any(entry.key == "uqmed" for entry in onnx.load_from_string(path.read_bytes()).metadata_props):
            return
    raise InputError(f"{path} exists, and is no earlier export of uqmed's. Choose another name.")


class _Graph(nn.Module):
    def __init__(self, model: UncertaintyModel, site: str | None) -> None:
        super().__init__()
        self.network, self.inferer, self.task = model.network, model.inferer, model.task
        self.estimates, self.thresholds = model.calibration.estimates, model.calibration.thresholds
        thresholds = self.thresholds
        if isinstance(self.task, OneObject) and self.task.measures_masks:
            # Shapes are measured outside PyTorch, so only an estimate that goes without them fits in a graph.
            names = self.estimates.quality.names if self.estimates else ()
            if self.task.options["in_stack"] or any(name.startswith(OPTIONAL) for name in names):
                self.estimates = None
            self.task = copy(self.task)
            self.task.measures_masks = False
        if thresholds and thresholds.site_bounds and not thresholds.site_bounds.get(site or ""):
            sites = ", ".join(name for name, bounds in thresholds.site_bounds.items() if bounds)
            raise InputError(f"The model is calibrated per site. Name one that has bounds: {sites}.")
        is_from_python = not model.manifest.bundle  # and so was calibrated on the very tensors that the graph takes
        is_own = is_from_python and model.inferer.window is None
        if thresholds and thresholds.is_networks_own is not None:
            is_own = thresholds.is_networks_own
        self.bounds = thresholds.for_site(site) if thresholds and (is_own or thresholds.spatial_dims == [0]) else {}
        # The check for shift looks at an image before its preprocessing, which a bundle's graph never sees.
        # Nor can it measure single structures.
        self.can_accept = is_from_python and is_own and len(model.task.structures or ()) < 2
        self.sees_appearance = is_from_python

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        prediction = self.task.reduced(self.inferer(image, self.network))
        bounds = self.task.bounds(prediction, self.bounds)
        maps = {"prediction": prediction.output, "uncertainty": prediction.uncertainty}
        maps |= {name: bound for name, bound in (("lower", bounds.lower), ("upper", bounds.upper)) if bound is not None}
        maps |= bounds.volumes
        maps |= {name: getattr(prediction, name) for name in self.task.also_exported}
        if not (self.estimates and self.thresholds and (shift := self.thresholds.shift)):
            return maps
        expected = self.estimates.quality.expect(self.task.scores(prediction, image))
        distances = {FEATURES: self.estimates.features.distance(prediction.features)}
        if self.sees_appearance:
            shift_p = shift.p_value(shift.score(distances := shift.with_appearance(distances, appearance(image))))
        else:
            shift_p = shift.p_value(distances[FEATURES], FEATURES)
        accept = torch.zeros_like(expected).bool()
        if self.can_accept and (triage := self.thresholds.triage):
            accept = triage.meets(expected) & ~is_shifted(shift_p) & ~shift.is_far(distances)
            if (usual := self.thresholds.orientation) and (found := layouts(image)).ndim == usual.dims + 2:
                accept &= ~usual.is_turned(found)
            if modalities := self.thresholds.modalities:
                accept &= ~modalities.is_mismatched(agreement(image)).any(1)
        return maps | {"expected_quality": expected.float(), "shift_p": shift_p.float(), "accept": accept}
