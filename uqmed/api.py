"""uqmed on a network in Python."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SlidingWindowInferer
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.guarantees import Form
from uqmed.calibration.state import Calibration
from uqmed.data.split_sizes import sizes_without_split
from uqmed.datasets.sample import Sample, geometry_of, image_and_label, plain, samples_of
from uqmed.datasets.seeding import seeded
from uqmed.engines import Calibrator, MethodTrainer, fitting
from uqmed.engines.calibrator import has_estimates
from uqmed.errors import InputError, choose
from uqmed.export import export_onnx
from uqmed.inferers import METHODS
from uqmed.model import Result, UncertaintyModel
from uqmed.model.assessment import assess
from uqmed.model.folder import ModelFolder, keep_foreign_weights
from uqmed.tasks import TASKS, OneObject


class Model(UncertaintyModel):
    """A frozen copy of a network with uncertainty. ``attach`` and ``load`` make one.

    Batches are ``{"image", "label"}``, optionally with ``"patient_id"`` and ``"site"``, or ``(image, label)``.
    Without ``patient_id`` each image counts as a patient, so give it if a patient has several. Patients that the model
    was fitted on are left out of calibration, also after ``load``.
    """

    def fit(
        self,
        loader: Iterable,
        *,
        validation: Iterable | None = None,
        max_epochs: int = 10,
        learning_rate: float | None = None,
        patience: int | None = None,
        views: int | None = None,
        amp: bool | None = None,
        compile: bool = False,
        seed: int = 0,
    ) -> Self:
        """Train what the method adds.

        Args:
            validation: Patients that the network was not trained on. They choose the epoch and the size of σ, and
                give the scale, the expected quality and the shift detector.
            learning_rate: By default the method's own.
            patience: Stops after this many epochs without a better validation.
            views: A cap is fitted on this many passes over ``loader``, whose frozen outputs are computed once, if
                they fit in 2 GB. By default on one for a list of batches, and else on a new one in each epoch.
            amp: Whether training runs in bfloat16. By default on a GPU that has it.
            compile: Whether it runs through ``torch.compile``.
        """
        if max_epochs < 1:
            raise InputError(f"max_epochs must be at least 1, got {max_epochs}.")
        training = self._batches(loader, "training")
        held_out = None if validation is None else self._batches(validation, "validation")
        self.calibration = Calibration()
        if views is None and isinstance(training, list) and self.inferer.window is None:
            views = 1
        settings = fitting.TrainingSettings(patience=patience, fit_views=views, amp=amp, compile=compile, seed=seed)
        with seeded(seed, self.device):
            trainer = None
            if self.inferer.has_weights:
                loaders = fitting.Pairs(self, training, random=True), held_out and fitting.Pairs(self, held_out)
                trainer = MethodTrainer(self, *loaders, max_epochs, learning_rate=learning_rate, settings=settings)
            fitting.fit(self, trainer, training, training if held_out is None else held_out)
            self.note_fitted(_Samples(training))
            if held_out is not None:
                Calibrator(self).estimate(_Samples(held_out), _Samples(training, most=Calibrator.ENOUGH_TRAINING_CASES))
        return self

    def calibrate(
        self,
        loader: Iterable,
        *,
        alpha: float | None = None,
        form: Form | None = None,
        delta: float | None = None,
        share: float | None = None,
        per_site: bool | None = None,
        failure_threshold: float | None = None,
        escape_rate: float | None = None,
        failure_rate: float | None = None,
        validation: Iterable | None = None,
        source: str = "",
    ) -> Self:
        """Set the bounds and triage, on patients that nothing was fitted on.

        ``Guarantee`` and ``TriageRule`` explain the settings. One that is not given stays as it was calibrated before.
        Scales and estimates come from ``validation``, else they stay as they are. Where there are none yet, 3 in 8
        of forty patients or more are set aside for them. ``source`` is a name for the data, which the promises give.
        """
        bounds: dict[str, Any] = {"alpha": alpha, "form": form, "share": share, "per_site": per_site, "delta": delta}
        rates: dict[str, Any] = {"escape_rate": escape_rate, "failure_rate": failure_rate, "delta": delta}
        calibrator = Calibrator(self, Guarantee(**bounds), TriageRule(failure_threshold=failure_threshold, **rates))
        batches = self._batches(loader, "calibration")
        calibration = _Samples(batches)
        if validation is not None:
            calibrator.estimate(_Samples(self._batches(validation, "validation")))
        elif not has_estimates(self.calibration, self.task.structures):
            patients = sorted({sample.patient_id for sample in calibration})
            sizes = sizes_without_split(len(patients), Counter(), "adapt")[0]
            if aside := set(np.random.default_rng(0).permutation(patients)[: sizes.get("val", 0)]):
                calibrator.estimate(_Samples(batches, patients=aside))
                calibration = _Samples(batches, patients=set(patients) - aside)
        calibrator.set_thresholds(calibration, source)
        return self

    def predict(self, images: Any, *, site: str | None = None, spacing: Sequence[float] | None = None) -> Result:
        """The prediction, its uncertainty, its bounds and a decision, for a batch shaped (batch, channel, ...).

        Args:
            site: Picks the bounds of a model that was calibrated per site.
            spacing: A voxel's sides in mm, for the volumes. A ``MetaTensor`` brings its own.
        """
        inputs = self.for_inferer(plain(images, "An image"))
        expected = self.manifest.input_shape
        if (inputs.ndim != len(expected) + 1 and self.inferer.window is None) or inputs.shape[1] != expected[0]:
            raise InputError(
                f"Expected a batch shaped like {(len(inputs), *expected)}, with any size of image, "
                f"got {tuple(inputs.shape)}. Add the batch or channel axis, as in image[None]."
            )
        volume: Any = 1.0 if spacing is None else np.prod(spacing)
        if spacing is None and isinstance(images, MetaTensor) and inputs.ndim == 5:
            volume = np.abs(np.linalg.det(images.affine.cpu().numpy()))
        scans = [geometry_of(images, inputs, index) for index in range(len(inputs))]
        batch = Sample(case_id="", patient_id="", content="", inputs=inputs, image=inputs, site=site, voxel_size=volume)
        return assess(self, replace(batch, batch_scans=scans)).result

    def to(self, device: str | torch.device) -> Self:
        self.network.to(device)
        self.inferer.to(device)
        return self

    def export(self, path: str | Path, *, size: Sequence[int] | None = None, site: str | None = None) -> list[str]:
        """Write a one-pass method with its calibration as ONNX, for one image of ``size``, and name the outputs."""
        return export_onnx(self, path, size=size, site=site)

    def save(self, folder: str | Path) -> None:
        """Write the network's weights, the method's and the calibration, in place of any model in that folder.

        An earlier calibration, or a ``model.pt`` that uqmed did not write, is kept in ``earlier/``.
        """
        if (folder := Path(folder)).is_file():
            raise InputError(f"{folder} is a file, and a model is saved as a folder. Give another name.")
        keep_foreign_weights(folder)
        self.stored().write(folder)

    def _batches(self, loader: Iterable, role: str) -> Any:
        """That can be read more than once."""
        streams = not isinstance(loader, Sized) or isinstance(getattr(loader, "dataset", None), IterableDataset)
        batches: Any = [batch for batch in loader] if streams else loader  # noqa: C416 (list() would ask for its length)
        if isinstance(batches, Tensor | dict) or not len(batches):
            raise InputError(f"The {role} data must be a loader or a list of batches, and hold at least one.")
        is_indexed = isinstance(batches, Sequence | Dataset)  # a loader is not started just to look
        if is_indexed and (first := image_and_label(batches[0])[0]).ndim <= len(self.manifest.input_shape):
            raise InputError(
                f"The {role} data holds images shaped {tuple(first.shape)}, which lack the batch or channel axis. "
                "Pass a DataLoader, or a list of batches."
            )
        return batches


def attach(
    network: nn.Module,
    *,
    task: str,
    method: str | None = None,
    example: Any,
    output: str | int | None = None,
    roi_size: int | Sequence[int] | None = None,
    window: Inferer | None = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    """Give a copy of ``network`` uncertainty. The network itself is never changed.

    Args:
        task: ``"regression"``, ``"segmentation"`` or ``"classification"``.
        method: ``"bayescap"``, ``"last_layer"``, ``"vvl"`` or ``"error_cap"``. By default the task's first that
            applies to the network and takes the options.
        example: A batch of images that the network takes.
        output: The key or index of the output, where the network has several and the usual one is not meant.
        roi_size: Runs larger images in sliding windows of this size, and fits on such patches.
        window: A MONAI inferer of your own in its place.
        options: Those of the task, such as ``structures`` or ``class_names``, and of the method, such as ``layers``.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", example=images)
        >>> model.fit(train_loader, validation=val_loader, max_epochs=5).calibrate(calibration_loader)
        >>> result = model.predict(images)
    """
    kind = choose("task", task, TASKS)
    network = _copy(network)
    if method is None:
        usable = (name for name in kind.default_methods if METHODS[name].applies_to(network))
        method = next(usable, kind.default_methods[0])  # which then says why it does not apply
        if method == "last_layer":
            shared = {"example": example, "output": output, "roi_size": roi_size, "window": window, "seed": seed}
            with suppress(InputError):  # vvl takes more networks and more options, and names any other fault too
                return attach(network, task=task, method=method, **shared, **options)
            method = "vvl"
    inferer = choose("method", method, METHODS)
    takes = [set(signature(part).parameters) for part in (kind, inferer)]
    if unknown := options.keys() - takes[0] - takes[1]:
        known = ", ".join(sorted(takes[0] | takes[1]))
        raise InputError(f"Unknown option {min(unknown)!r} for {task} with {inferer.name}. Choose from: {known}.")
    given: dict[str, Any] = options | {"seed": seed, "window": window or _sliding(roi_size)}
    for_task, for_method = ({name: given[name] for name in names & given.keys()} for names in takes)
    model = Model(network, kind(**for_task), inferer(**for_method), output)
    model.note(roi_size=[*roi_size] if isinstance(roi_size, Sequence) else roi_size, has_own_window=window is not None)
    with seeded(seed, model.device):
        model.attach(fitting.in_patches(model, image_and_label(example)[0], None)[0])
    return model


def load(folder: str | Path, network: nn.Module, *, window: Inferer | None = None, **options: Any) -> Model:
    """Read a model folder into a copy of ``network``, which gives the architecture and the device.

    ``window`` and a cap of your own are code, which no folder holds, so pass them again.
    """
    stored = ModelFolder.read(Path(folder))
    task, method = stored.manifest.task, stored.manifest.method
    if task is None or method is None:
        raise InputError(f"{folder} holds a network without uncertainty weights. Use uqmed.attach on that network.")
    if stored.manifest.has_own_window and window is None:
        raise InputError(f"The model in {folder} was calibrated with an inferer of your own. Pass it again as window=.")
    window = window or _sliding(stored.manifest.roi_size)
    if not choose("method", method.name, METHODS).runs_network:
        raise InputError(f"The model in {folder} is for stored predictions. Open it with uqmed.Pipeline.")
    inferer = choose("method", method.name, METHODS)(**{**method.options, **options, "window": window})
    named = {"structures": stored.manifest.structures} if stored.manifest.structures else {}
    kind: Any = OneObject if "in_stack" in task.options else choose("task", task.name, TASKS)
    model = Model(_copy(network), kind(**task.options | named), inferer)
    with seeded(0, model.device):
        model.restore(stored, Path(folder))
    return model


@torch.no_grad()  # or the copy of a TorchScript module stays tied to the original's gradients
def _copy(network: object) -> nn.Module:
    if not isinstance(network, nn.Module):
        raise InputError(f"Expected the network as a torch.nn.Module, got a {type(network).__name__}.")
    return deepcopy(network)


def _sliding(roi_size: int | Sequence[int] | None) -> Inferer | None:
    return None if roi_size is None else SlidingWindowInferer(roi_size, mode="gaussian")


class _Samples:
    """The cases of some batches: of the given patients alone, and no more than ``most``."""

    def __init__(self, batches: Iterable, *, patients: set[str] | None = None, most: int | None = None) -> None:
        self.batches = batches
        self.patients = patients
        self.most = most

    def __iter__(self) -> Iterator[Sample]:
        samples = (sample for batch in self.batches for sample in samples_of(batch))
        return islice((one for one in samples if self.patients is None or one.patient_id in self.patients), self.most)
