"""Calibration metrics on 100 million voxels, against MONAI's and torchmetrics'.

pip install --no-deps --target PEERS torchmetrics lightning-utilities
PYTHONPATH=PEERS OMP_NUM_THREADS=1 python scripts/benchmark_metrics.py [--device cuda]
"""

import resource
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from benchmarking import options, say_hardware, seconds
from monai.metrics import CalibrationErrorMetric
from torch import Tensor
from torch.nn import functional as F

from uqmed.inferers import CategoricalPrediction
from uqmed.metrics.categorical import CategoricalMetrics
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics, total

SIZE, BINS = (100, 100, 100), 15


class Ours:
    """With the interface of torchmetrics. It starts from logits, while the peers are handed probabilities."""

    def __init__(self, *, everything: bool) -> None:
        self.metrics = CategoricalMetrics(plain_temperature=2.0)
        self.measure = self.metrics.measure if everything else self.metrics.brief
        self.sums: Statistics = {}

    def update(self, logits: Tensor, label: Tensor) -> None:
        prediction = CategoricalPrediction(logits=logits, plain_logits=logits, exclusive=False, features=logits[:, :0])
        self.sums = total([self.sums, self.measure(Observation(prediction, logits, label))])

    def compute(self) -> float:
        return self.metrics.summarise(self.sums)["ece"]


def simulated(seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Smooth logits with a few objects, and the labels of a network that is somewhat too sure."""
    generator = torch.Generator().manual_seed(seed)
    logits = 8 * F.interpolate(torch.randn(1, 1, 8, 8, 8, generator=generator), SIZE, mode="trilinear") - 10
    label = torch.rand(logits.shape, generator=generator) < (logits / 1.5).sigmoid()
    return logits.to(device), label.to(device, torch.uint8)


def peers(device: torch.device) -> dict[str, tuple[Callable[..., object], Callable[[], Any]]]:
    monai = CalibrationErrorMetric(num_bins=BINS)
    found: dict[str, tuple[Callable[..., object], Callable[[], Any]]] = {"MONAI": (monai, monai.aggregate)}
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

    alone, peaks = Ours(everything=True), []
    for seed in range(min(arguments.cases, 20)):
        alone.update(*simulated(seed, device))
        peaks.append(peak())
    print(f"Peak memory with ours alone: {peaks[:2][-1]:.2f} GB after 2 cases, {peaks[-1]:.2f} GB after {len(peaks)}")

    ours = {"uqmed's ECE, NLL, Brier and Dice": Ours(everything=False), "all of uqmed's": Ours(everything=True)}
    others, times = peers(device), Counter[str]()
    for seed in range(arguments.cases):
        logits, label = simulated(seed, device)
        # All are given the same problem: the confidence in the answer, and whether that is right.
        confidence, right = logits.abs().sigmoid(), ((logits > 0) == label).float()
        steps = {name: partial(metric.update, logits, label) for name, metric in ours.items()}
        steps |= {name: partial(update, confidence, right) for name, (update, _) in others.items()}
        times.update({name: seconds(step, device) for name, step in steps.items()})
    results = {name: metric.compute for name, metric in ours.items()} | {name: end for name, (_, end) in others.items()}
    for name, compute in results.items():
        values: list[float] = []
        times.update({name: seconds(lambda: values.append(float(compute())), device)})  # noqa: B023
        print(f"{name}: {times[name]:.2f} s, ECE {values[0]:.5f}; the peak is then {peak():.2f} GB")
    for name in ours:
        print(f"Faster, {name}:", ", ".join(f"{times[peer] / times[name]:.1f} times {peer}" for peer in others))


if __name__ == "__main__":
    main()
