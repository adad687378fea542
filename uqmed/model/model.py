"""Prediction with bounds and a decision."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqmed.calibration.appearance import appearance
from uqmed.calibration.records import Signals
from uqmed.calibration.shift import is_shifted
from uqmed.calibration.state import Calibration
from uqmed.categorical import totals
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError, UnscorableError
from uqmed.inferers import Prediction, UncertaintyInferer
from uqmed.inferers.windows import takes_whole
from uqmed.metrics.observation import Observation
from uqmed.model.folder import NETWORK_FILE, Manifest, ModelFolder, Part, load_weights
from uqmed.model.result import Result
from uqmed.networks.outputs import one_output
from uqmed.networks.tracing import small_example
from uqmed.tasks import Task

NOT_FINITE = "The network gave NaN or infinite values. Check the image's intensities and the weights."
_OUTDATED = (
    "An earlier uqmed calibrated this model, with a triage that had no guarantee. Recalibrate it to accept cases."
)


class UncertaintyModel:
    """A network, the method that gives it uncertainty, and what calibration found.

    It runs on the network's device. ``attach`` or ``restore`` freezes the network and makes the model ready.

    Args:
        output: The key or index of the output, for a network that has several.
        device: For a network that has no weights to tell it.
    """

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        inferer: UncertaintyInferer,
        output: str | int | None = None,
        device: str = "cpu",
    ) -> None:
        if not issubclass(inferer.returns, task.predicts):
            raise InputError(
                f"The method {inferer.name!r} does not serve {task.name}. Use {task.default_methods[0]!r}."
            )
        if inferer.window is not None and not task.gives_maps:
            raise InputError(f"A network for {task.name} sees the whole image. Leave out roi_size and window.")
        self.plain = network
        self.network = network  # as the method calls it
        self.task = task
        self._no_weight = torch.zeros((), device=device)
        self.inferer = inferer
        self.manifest = Manifest(output=output)
        self.calibration = Calibration()

    @property
    def calibration(self) -> Calibration:
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self.inferer.scale, self.inferer.power = (calibration.scales.get(name, 1.0) for name in ("scale", "power"))

    def attach(self, example: Tensor) -> None:
        """Give the method new weights, for a network that takes the batch ``example``."""
        for weight in self.plain.eval().parameters():
            weight.requires_grad_(False)
        example = small_example(self.plain, self.placed(example[:1]))
        network = one_output(self.plain, example, self.manifest.output, logits=self.task.labels != "image")
        self.network = self.task.adapted(network, example)
        self.inferer.attach(self.network, example)
        self.calibration = Calibration()
        self.note(
            task=Part(name=self.task.name, options=_plain(self.task.options)),
            method=Part(name=self.inferer.name, options=_plain(self.inferer.options)),
            input_shape=list(example.shape[1:]),
            calibrated_on=[],
        )

    def restore(self, stored: ModelFolder, folder: Path) -> None:
        if stored.uncertainty is None or stored.manifest.method is None:
            raise InputError(f"{folder} holds a network without uncertainty weights. Run fit and calibrate first.")
        load_weights(self.plain, stored.network, folder / NETWORK_FILE)
        self.note(output=stored.manifest.output)
        self.attach(torch.rand(1, *stored.manifest.input_shape, generator=torch.Generator().manual_seed(0)))
        for kind in ("task", "method"):
            _require_same(kind, getattr(stored.manifest, kind), getattr(self.manifest, kind), folder)
        self.inferer.load_added_state(dict(stored.uncertainty))
        self.manifest = stored.manifest.model_copy(update={"task": self.manifest.task})  # with any newer options
        self.calibration = stored.calibration or Calibration()

    def stored(self) -> ModelFolder:
        calibration = self.calibration if self.calibration.scales or self.calibration.thresholds else None
        return ModelFolder(self.plain.state_dict(), self.manifest, self.inferer.added_state(), calibration)

    def note_fitted(self, samples: Iterable[Sample]) -> None:
        """Remember whom the model has seen, so that they never set its thresholds."""
        seen = [(sample.hashes, sample.person) for sample in samples]
        hashes, people = (name for some, _ in seen for name in some), (person for _, person in seen)
        self.manifest = self.manifest.with_fitted(hashes, people)

    def note(self, **entries: Any) -> None:
        self.manifest = self.manifest.model_copy(update=entries)

    @property
    def device(self) -> torch.device:
        return self._first_weight.device

    @property
    def _first_weight(self) -> Tensor:
        return next(self.network.parameters(), next(self.inferer.parameters(), self._no_weight))

    def placed(self, images: Tensor) -> Tensor:
        """On the network's device, in its precision."""
        return images.to(self.device, self._first_weight.dtype)

    @torch.no_grad()
    def observe(self, sample: Sample, prediction: Prediction | None = None) -> tuple[Observation, Signals]:
        """Run one case, unless its ``prediction`` is given, and bring the result to the case's own grid."""
        # Signals are taken on the network's grid, where they do not depend on the size of the file's voxels.
        prediction, signals = self.scored(self.placed(sample.inputs), sample.image, prediction)
        is_networks_own = takes_whole(self.inferer.window, sample.inputs)
        if sample.restore is not None or sample.deploy is not None:
            before = _extent(prediction) if sample.label is not None else None
            prediction = replace(prediction)  # a copy to change, whose maps are freed as they are replaced
            prediction = self._as_written(prediction, sample)
            is_networks_own &= before is not None and np.allclose(before, _extent(prediction), rtol=1e-4)
        label, raters, covered = (
            None if maps is None else maps.to(self.device) for maps in (sample.label, sample.raters, sample.covered)
        )
        return Observation(prediction, sample.image, label, raters, covered, is_networks_own), signals

    def _as_written(self, prediction: Prediction, sample: Sample) -> Prediction:
        raw = None if sample.deploy is None else prediction.raw
        if sample.restore is not None:
            prediction.compact_(labelled=sample.label is not None, deployed=raw is not None)
        deployed = None
        if sample.deploy is not None and raw is not None:
            raw = raw.clone()  # which a postprocessing may change, and which frees any maps that it was stacked with
            deployed = sample.deploy(raw)
            del raw
        if sample.restore is not None:
            prediction.resample_(sample.restore)
        if deployed is None:
            return prediction
        output, masks = deployed
        return prediction.deployed_as(output.to(self.device), None if masks is None else masks.to(self.device))

    def scored(self, inputs: Tensor, image: Tensor, prediction: Prediction | None = None) -> tuple[Prediction, Signals]:
        """A batch's prediction and signals. ``image`` is as it was before preprocessing."""
        prediction = self.task.postprocessed(self.inferer(inputs, self.network) if prediction is None else prediction)
        scores = self.task.scores(prediction, inputs)
        table = torch.stack([score.double() for score in scores.values()]).cpu().numpy()  # one wait for a GPU
        signals = Signals(
            dict(zip(scores, table, strict=True)),
            prediction.features.cpu().numpy(),
            appearance(image).cpu().numpy(),
        )
        if not all(np.isfinite(values).all() for values in (table, signals.features, signals.appearance)):
            raise UnscorableError(NOT_FINITE)
        return prediction, signals

    def shift(self, signals: Signals) -> dict[str, np.ndarray]:
        """The score, its p-value and each detector's, by their columns. Without calibration there are none."""
        estimates, thresholds = self.calibration.estimates, self.calibration.thresholds
        if not (estimates and thresholds and (reference := thresholds.shift)):
            return {}
        distances = reference.with_appearance(estimates.distances(signals), signals.appearance)
        score = reference.score(distances)
        found = {f"shift_p_{name}": reference.p_value(values, name).numpy() for name, values in distances.items()}
        return {"shift_p": reference.p_value(score).numpy(), "shift_distance": score.numpy(), **found}

    def decide(
        self,
        prediction: Prediction,
        signals: Signals,
        *,
        site: str | None = None,
        voxel_volume: Sequence[float] | float = 1.0,
        doubts: Sequence[str] = (),
    ) -> Result:
        estimates, thresholds = self.calibration.estimates, self.calibration.thresholds
        expected = None if estimates is None else estimates.quality.expect(signals.scores).numpy()
        shift = self.shift(signals)
        caveat = " ".join([*doubts, self._caveat(prediction, site)]).strip()
        triage, name = thresholds and thresholds.triage, self.task.quality_name
        decisions, reasons = [], []
        for index in range(len(signals.uncertainty)):
            objections = [caveat]
            if shift and is_shifted(p_value := shift["shift_p"][index]):
                objections.append(f"The scan is unlike the calibration data (shift p = {p_value:.3f}).")
            own = np.nan if expected is None else expected[index]
            if thresholds:
                objections.append(triage.objection(own, name) if triage else _OUTDATED)
            reason = " ".join(filter(None, objections))
            decisions.append("accept" if triage and not reason else "review")
            reasons.append(triage.approval(own, name) if triage and not reason else reason)
        return Result(
            distribution=prediction,
            bounds=self.task.bounds(prediction, thresholds.for_site(site) if thresholds else {}),
            voxel_volume=np.asarray(voxel_volume),
            case_uncertainty=signals.uncertainty,
            expected_quality=expected,
            shift=shift,
            decision=decisions,
            reason=reasons,
            caveat=caveat,
        )

    def _caveat(self, prediction: Prediction, site: str | None) -> str:
        thresholds = self.calibration.thresholds
        if thresholds is None:
            return "The model is not calibrated, so it gives no bounds and accepts no case."
        if (dims := spatial_dims(prediction)) not in thresholds.spatial_dims:
            return (
                f"The model was calibrated on {thresholds.spatial_dims[0]}D cases, so its {dims}D bounds carry no "
                f"guarantee until it is recalibrated on {'volumes' if dims == 3 else 'such cases'}."
            )
        if thresholds.site_bounds and not site:
            return "The model is calibrated per site and this case names none, so its bounds hold only over all sites."
        if thresholds.site_bounds and not thresholds.for_site(site):
            return f"The model is calibrated per site and has no bounds for the site {site!r}."
        return ""


def _extent(prediction: Prediction) -> list[float]:
    """What flips and turns keep, and resampling or a postprocessing changes."""
    maps = getattr(prediction, "masks", prediction.raw)
    return [maps.shape[2:].numel(), float(totals(maps).sum())]


def spatial_dims(prediction: Prediction) -> int:
    """A volume of one slice counts as 2D. Classes have no extent."""
    return sum(side > 1 for side in prediction.uncertainty.shape[2:])


def _require_same(kind: str, stored: Part, built: Part, folder: Path) -> None:
    """Other settings would give other maps, for which the stored thresholds promise nothing."""
    then, now = ({kind: part.name, **part.options} for part in (stored, built))
    for name in (name for name in then if then[name] != now.get(name, then[name])):
        raise InputError(
            f"The model in {folder} was fitted with the {name} {then[name]!r}, not {now[name]!r}. "
            "Use that, or fit and calibrate again."
        )


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold them. A class of the user's own is stored by name, and has to be passed again on loading."""

    def stored(value: Any) -> Any:
        if callable(value):
            return f"<{getattr(value, '__name__', type(value).__name__)}>"
        return list(value) if isinstance(value, tuple) else value

    return {name: stored(value) for name, value in options.items()}
