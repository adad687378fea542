"""Calibration metrics on 100 million voxels, against MONAI's and torchmetrics'.

pip install --no-deps --target PEERS torchmetrics lightning-utilities
PYTHONPATH=PEERS OMP_NUM_THREADS=1 python scripts/benchmark_metrics.py [--device cuda]
"""

import resource
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from benchmarking import clock, options, say_hardware, seconds
from monai.metrics import CalibrationErrorMetric
from torch import Tensor
from torch.nn import functional as F

from uqmed.inferers import CategoricalPrediction
from uqmed.inferers.blocks import blocks
from uqmed.metrics.categorical import CategoricalMetrics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics, total
from uqmed.metrics.voxels import by_confidence
from uqmed.tasks import Segmentation
from uqmed.tasks.base import Needs

Metric = tuple[Callable[..., object], Callable[[], Any]]  # adds a case; gives the ECE

SIZE, BINS = (100, 100, 100), 15
METRICS = CategoricalMetrics(plain_temperature=2.0)


class Ours:
    """Adds up the statistics of cases, as ``evaluate`` does."""

    def __init__(self, measure: Callable[..., Statistics]) -> None:
        self.measure = measure
        self.sums: Statistics = {}

    def __call__(self, *maps: Tensor) -> None:
        self.sums = total([self.sums, self.measure(*maps)])

    def ece(self) -> float:
        return METRICS.summarise(self.sums)["ece"]


def ece_alone(confidence: Tensor, right: Tensor) -> Statistics:
    """The peers' job, from their inputs."""
    return total({"by_confidence": by_confidence(sure, 1 - correct)} for sure, correct in blocks(confidence, right))


def observed(logits: Tensor, label: Tensor) -> Observation:
    prediction = CategoricalPrediction(logits=logits, plain_logits=logits, exclusive=False, features=logits.new_ones(1))
    annotation = (task := Segmentation()).as_label(label, prediction, None)
    return Observation(task.reduced(prediction, Needs(label=annotation)), logits, annotation)


def simulated(seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Smooth logits with a few objects, and the labels of a network that is somewhat too sure."""
    generator = torch.Generator().manual_seed(seed)
    logits = 8 * F.interpolate(torch.randn(1, 1, 8, 8, 8, generator=generator), SIZE, mode="trilinear") - 10
    label = torch.rand(logits.shape, generator=generator) < (logits / 1.5).sigmoid()
    return logits.to(device), label.to(device, torch.uint8)


def peers(device: torch.device) -> dict[str, Metric]:
    monai = CalibrationErrorMetric(num_bins=BINS)
    found: dict[str, Metric] = {"MONAI": (monai, monai.aggregate)}
    if find_spec("torchmetrics") is None:
        print("torchmetrics is not installed, so it is left out.")
        return found
    from torchmetrics.classification import BinaryCalibrationError

    theirs = BinaryCalibrationError(BINS, validate_args=False).to(device)
    return found | {"torchmetrics": (theirs.update, theirs.compute)}


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--cases", type=int, default=100, help="of a million voxels each")
    arguments = parser.parse_args()
    device = arguments.device
    say_hardware(device, f"{arguments.cases} simulated cases of a million voxels.")

    alone, peaks = Ours(lambda *maps: METRICS.measure(observed(*maps))), []
    for seed in range(min(arguments.cases, 20)):
        alone(*simulated(seed, device))
        peaks.append(peak())
    print(f"Peak memory with ours alone: {peaks[:2][-1]:.2f} GB after 2 cases, {peaks[-1]:.2f} GB after {len(peaks)}")

    from_logits = {
        "uqmed: ECE, NLL, Brier, Dice and IoU, from logits": Ours(lambda *maps: METRICS.brief(observed(*maps))),
        "uqmed: all that evaluate reports, with six ECEs": Ours(alone.measure),
    }
    same_job, others, times = Ours(ece_alone), peers(device), defaultdict[str, float](float)
    metrics: dict[str, Metric] = {
        **others,
        "uqmed: ECE": (same_job, same_job.ece),
        **{name: (it, it.ece) for name, it in from_logits.items()},
    }
    for seed in range(arguments.cases):
        logits, label = simulated(seed, device)
        answers = logits.abs().sigmoid(), ((logits > 0) == label).float()  # the confidence, and whether it is right
        for name, (update, _) in metrics.items():
            times[name] += seconds(partial(update, *((logits, label) if name in from_logits else answers)), device)
    for name, (_, compute) in metrics.items():
        started, ece = clock(device), float(compute())
        times[name] += clock(device) - started
        speeds = "".join(
            f", {times[peer] / times[name]:.1f} times as fast as {peer}" for peer in others if name not in others
        )
        print(f"{name}: ECE {ece:.5f} in {times[name]:.2f} s{speeds}")
    print(f"Peak memory with the peers: {peak():.2f} GB")


if __name__ == "__main__":
    main()
