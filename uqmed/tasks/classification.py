"""Classification: one of several classes for each image, or any number of labels."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqmed import categorical
from uqmed.calibration.quality import CONFIDENCE
from uqmed.calibration.scales import best_temperature, nll_by_temperature
from uqmed.errors import InputError
from uqmed.inferers.base import Batches, Fitness, UncertaintyInferer
from uqmed.inferers.classes import ClassPrediction, chosen
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.metrics.classes import ClassMetrics, as_voxels, true_classes, truth_of
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics
from uqmed.networks.outputs import OneOutput
from uqmed.tasks.base import MARGINS, Bounds, Task, count_above, shared_fitness

Case = Observation[ClassPrediction]

SEPARATOR = "|"  # between the classes in a table's cell
_MOST_CLASSES = 256


class Classification(Task[ClassPrediction]):
    """Each image gets a set of classes that holds the answer and, as promised, the truth. A wrong answer is a failure.

    The set adds to the answer each class whose probability reaches a threshold of its own, so that the promise holds
    for each class, however rare. A class with too few calibration patients is always in the set. Of several labels,
    those of the answer whose probability exceeds another threshold are called sure. One logit stands for two classes.

    Args:
        activation: ``"softmax"``, or ``"sigmoid"`` for labels that can coincide. Several logits default to softmax.
        class_names: In the order of the network's outputs. By default their numbers.

    Example:
        >>> task = Classification(class_names=["benign", "malignant"])
    """

    name = "classification"
    predicts = CategoricalPrediction
    default_methods = ("last_layer", "plain")
    labels = "class"
    also_exported = ("probability",)
    quality_name = "accuracy"
    quality_range = (0.0, 1.0)
    failure_level = 0.5  # nor is an answer accepted that is more likely wrong than right
    headline = ("accuracy", "auc", "set_size", "ece", "nll", "failure_expected_quality_auroc")
    detectors: ClassVar = {"mean_entropy": 1, CONFIDENCE: -1, "margin": -1, "agreement": -1}
    grids: ClassVar = {"set": MARGINS, "labels": MARGINS, "sure": MARGINS}
    loss_words: ClassVar = {
        "set": "of cases have their true class outside their set",
        "labels": "of a case's true labels are missing from its set",
        "sure": "of a case's predicted labels are called sure and are false",
    }

    def __init__(self, *, activation: str | None = None, class_names: Sequence[object] | None = None) -> None:
        super().__init__(activation=activation, class_names=None if class_names is None else _checked(class_names))

    def check_method(self, inferer: UncertaintyInferer) -> None:
        super().check_method(inferer)
        if inferer.window is not None:
            raise InputError("A network for classification sees the whole image. Leave out roi_size and window.")

    def check_failure_threshold(self, given: float | None) -> None:
        if given is not None:
            raise InputError("A classifier's failure is a wrong answer. Leave out failure_threshold.")

    def adapted(self, network: nn.Module, example: Tensor) -> nn.Module:
        shape = network(example).shape
        if any(side > 1 for side in shape[2:]):
            raise InputError(
                f"A classifier gives (batch, classes), and the network gives {tuple(shape)}. "
                'For maps, use task="segmentation".'
            )
        outputs, names = shape[1:].numel(), self.options["class_names"]
        if outputs > _MOST_CLASSES:
            raise InputError(f"The network has {outputs} outputs. Give one for at most {_MOST_CLASSES} classes.")
        if names and len(names) != max(outputs, 2):
            raise InputError(f"The network has {max(outputs, 2)} classes, and {len(names)} are named. Name each once.")
        if self._exclusive(outputs) and outputs > 1 and getattr(network, "activation", None) == "sigmoid":
            raise InputError('The network ends in a sigmoid, so its labels can coincide. Pass activation="sigmoid".')
        return network if len(shape) == 2 else _Flat(network)

    def _exclusive(self, outputs: int) -> bool:
        return categorical.is_exclusive(self.options["activation"], outputs) or outputs == 1

    def reduced(self, prediction: CategoricalPrediction, *_: Any, **__: Any) -> ClassPrediction:
        logits = _two_or_more(prediction.logits)
        changes: dict[str, Any] = {
            "logits": logits,
            "plain_logits": _two_or_more(prediction.plain_logits),
            "exclusive": self._exclusive(prediction.logits.shape[1]),
            "names": self.options["class_names"] or [str(number) for number in range(logits.shape[1])],
        }
        return ClassPrediction(**{**prediction, **changes})

    def _against(self, output: Tensor, label: Tensor, *, check: bool = True) -> tuple[Tensor, Tensor, bool]:
        logits, exclusive = _two_or_more(output), self._exclusive(output.shape[1])
        return logits, true_classes(label, logits, exclusive, check=check), exclusive

    def likelihood(self, output: Tensor, label: Tensor) -> Tensor:
        logits, truth, exclusive = self._against(output, label, check=label.device.type == "cpu")
        return (F.cross_entropy if exclusive else F.binary_cross_entropy_with_logits)(logits, truth.to(logits.dtype))

    def raw_quality(self, output: Tensor, label: Tensor) -> Tensor:
        logits, truth, exclusive = self._against(output, label)
        return (chosen(logits, exclusive) == truth).all(1).float()

    def soft_accuracy(self, output: Tensor, label: Tensor) -> Tensor:
        """1 − the mean squared error of each case's probabilities, to choose an epoch by.

        Where most labels are absent, accuracy itself would favour a network that has learnt to find none.
        """
        logits, truth, exclusive = self._against(output, label)
        return 1 - (categorical.probabilities(logits, exclusive) - truth.float()).square().mean(1)

    def fitness(self, run: Callable[[Tensor], Tensor], batches: Batches) -> Fitness:
        outputs, labels = zip(*((run(image), label) for image, label in batches), strict=True)
        output, label = torch.cat(outputs), torch.cat(labels)
        return shared_fitness(self.raw_quality(output, label), _by_temperature(*self._against(output, label)))

    def scale_statistics(self, observation: Case) -> Statistics:
        prediction, truth = observation.prediction, truth_of(observation)
        logits = {"scale": prediction.logits, "plain_temperature": prediction.plain_logits}
        return {name: _by_temperature(values, truth, prediction.exclusive) for name, values in logits.items()}

    def scales(self, sums: Statistics) -> dict[str, float]:
        return {name: best_temperature(values)[0] for name, values in sums.items()}

    def scores(self, prediction: ClassPrediction, images: Tensor) -> dict[str, Tensor]:
        probability, answer = prediction.probability.float(), prediction.chosen
        if prediction.exclusive:
            confidence = (probability * answer).sum(1)
            margin = confidence - (probability * ~answer).amax(1)
        else:
            each = torch.where(answer, probability, 1 - probability)
            confidence, margin = each.prod(1), 2 * each.amin(1) - 1
        scores = {
            "mean_entropy": prediction.uncertainty.mean(1),
            CONFIDENCE: confidence,
            "margin": margin,
            "epistemic": prediction.epistemic.mean(1),
        }
        return scores if prediction.agreement is None else scores | {"agreement": prediction.agreement}

    def quality(self, observation: Case) -> float:
        return float(torch.equal(observation.prediction.chosen, truth_of(observation)))

    def failed(self, quality: np.ndarray) -> np.ndarray:
        return quality < 1

    def truth(self, observation: Case) -> str:
        return str(truth_of(observation)[0].nonzero()[:, 0].tolist())

    def bound_words(self, name: str) -> str:
        if not (index := name.partition("_")[2]):
            return super().bound_words(name)
        label = self.options["class_names"][int(index)] if self.options["class_names"] else index
        return f"of the cases that truly are {label!r} lack it in their set"

    def answers(self, observation: Case, bounds: Bounds) -> dict[str, str | float]:
        prediction = observation.prediction
        members = {
            "predicted_class": prediction.chosen,
            "class_set": bounds.upper,
            "sure_classes": None if prediction.exclusive else bounds.lower,
            "true_class": None if observation.label is None else truth_of(observation),
        }
        found: dict[str, str | float] = {
            column: SEPARATOR.join(prediction.class_names(has)[0]) for column, has in members.items() if has is not None
        }
        if bounds.upper is not None:
            found["set_size"] = int(bounds.upper.sum())
        probabilities = zip(prediction.names, prediction.probability[0].tolist(), strict=True)
        return found | {f"probability_{name}": value for name, value in probabilities}

    def bound_names(self, prediction: ClassPrediction) -> dict[str, str]:
        kind = _set_name(prediction)
        names = {f"{kind}_{index}": kind for index in range(len(prediction.names))}
        return names if prediction.exclusive else names | {"sure": "sure"}

    def losses(self, observation: Case) -> dict[str, np.ndarray]:
        prediction, truth, losses = observation.prediction, truth_of(observation), {}
        answer, evidence = prediction.chosen, prediction.evidence
        for index in truth[0].nonzero()[:, 0].tolist():
            missed = count_above(-evidence[:, index][~answer[:, index]], MARGINS)
            losses[f"{_set_name(prediction)}_{index}"] = missed.astype(float)
        if not prediction.exclusive:
            losses["sure"] = count_above(evidence[answer & ~truth], MARGINS) / max(int(answer.sum()), 1)
        return losses

    def bounds(self, prediction: ClassPrediction, thresholds: Mapping[str, float]) -> Bounds:
        answer, evidence, lower, upper = prediction.chosen, prediction.evidence, None, None
        kind = _set_name(prediction)
        if any(name.startswith(kind) for name in thresholds):
            shared = thresholds.get(kind, torch.inf)  # format 1 has one threshold for all classes
            margins = [thresholds.get(f"{kind}_{index}", shared) for index in range(len(prediction.names))]
            upper = answer | (evidence >= -evidence.new_tensor(margins))
        if prediction.exclusive and upper is not None:
            lower = answer & (upper.sum(1, keepdim=True) == 1)
        elif "sure" in thresholds:
            lower = answer & (evidence > thresholds["sure"])
        return Bounds(None if lower is None else lower.byte(), None if upper is None else upper.byte())

    def achieved(self, observation: Case, bounds: Bounds) -> dict[str, float]:
        prediction, truth, found = observation.prediction, truth_of(observation), {}
        if bounds.upper is not None and (true := int(truth.sum())):
            name, missed = "loss_" + _set_name(prediction), (truth & ~bounds.upper.bool())[0].tolist()
            found[name] = sum(missed) / true
            found |= {f"{name}_{index}": float(missed[index]) for index in truth[0].nonzero()[:, 0].tolist()}
        if bounds.lower is not None and not prediction.exclusive:
            found["loss_sure"] = int((bounds.lower.bool() & ~truth).sum()) / max(int(prediction.chosen.sum()), 1)
        return found

    def metrics(self, scales: Mapping[str, float]) -> ClassMetrics:
        return ClassMetrics(scales.get("plain_temperature"))


class _Flat(OneOutput):
    """For a network that gives (batch,) or (batch, classes, 1, 1)."""

    def __init__(self, network: nn.Module) -> None:
        inner = network if isinstance(network, OneOutput) else OneOutput(network, (), None)
        super().__init__(inner.network, inner.path, inner.activation)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        output = super().forward(inputs)
        return output.reshape(len(output) if output.ndim else 1, -1)


def _checked(class_names: Sequence[object]) -> list[str]:
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or len(names) < 2:
        raise InputError(f"Expected a list of at least two class names, got {class_names!r}.")
    if bad := [name for name, uses in Counter(names).items() if uses > 1 or not name or SEPARATOR in name]:
        raise InputError(f"The class name {bad[0]!r} is empty, stands twice or holds {SEPARATOR!r}. Choose another.")
    return names


def _two_or_more(logits: Tensor) -> Tensor:
    """One logit is that of the second class against the first."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _set_name(prediction: ClassPrediction) -> str:
    return "set" if prediction.exclusive else "labels"


def _by_temperature(logits: Tensor, truth: Tensor, exclusive: bool) -> np.ndarray:
    voxels, reference, _ = as_voxels(logits, truth, exclusive)
    return nll_by_temperature(voxels, reference, exclusive)
