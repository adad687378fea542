"""A network with its method and its calibration."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uqmed.calibration.state import Calibration
from uqmed.datasets.sample import Sample
from uqmed.errors import InputError
from uqmed.inferers import UncertaintyInferer
from uqmed.inferers.windows import stitches_on_cpu
from uqmed.model.folder import NETWORK_FILE, Manifest, ModelFolder, Part, load_weights
from uqmed.networks.outputs import one_output
from uqmed.networks.tracing import small_example
from uqmed.tasks import Task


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
        task.check_method(inferer)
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
            structures=self.task.structures,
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
        # With any newer options, and any names that a data set has given the structures since.
        self.manifest = stored.manifest.model_copy(
            update={"task": self.manifest.task, "structures": self.task.structures}
        )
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

    def for_inferer(self, images: Tensor) -> Tensor:
        """As ``placed``, but they stay where they are if only their windows are to reach the device."""
        return images.to(self._first_weight.dtype) if stitches_on_cpu(self.inferer.window) else self.placed(images)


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
