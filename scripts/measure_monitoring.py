"""False alarms of `uqmed monitor`, and how soon it finds a change.

simulation: normal scores, and losses of 0 or 1.
ixi:        the shipped T1→T2 model on the test patients and on those of the other scanner, in many random orders.
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from uqmed.data import find_cases
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Row, assess
from uqmed.monitoring import ALARM_LEVEL, Stream, audit
from uqmed.monitoring.drift import DriftTest, log_mean
from uqmed.workflow.opening import open_job

LEVEL = math.log(ALARM_LEVEL)


def simulated_alarm(calibration: int, shifts: np.ndarray, rng: np.random.Generator) -> float:
    """The patient who raises it, or ∞. There are two scores, as in the service, and only the first one shifts."""
    tests = [DriftTest(rng.normal(size=calibration).tolist()) for _ in range(2)]
    scores = rng.normal(size=(len(shifts), 2)) + np.outer(shifts, [1, 0])
    draws = zip(scores.tolist(), rng.random(scores.shape).tolist(), strict=True)
    logs = [
        [test.bet(test.rank(*pair), number) for test, *pair in zip(tests, *draw, strict=True)]
        for number, draw in enumerate(draws, start=1)
    ]
    return float(min(np.flatnonzero(log_mean(np.transpose(logs)) >= LEVEL) + 1, default=math.inf))


def simulate(runs: int, rng: np.random.Generator) -> None:
    for calibration in (20, 50):
        false = np.mean([simulated_alarm(calibration, np.zeros(1000), rng) < math.inf for _ in range(runs)])
        delays = {
            sd: np.median([simulated_alarm(calibration, np.full(200, sd), rng) for _ in range(200)]) for sd in (1, 2)
        }
        print(
            f"{calibration} calibration patients: false alarms in {false:.1%} of {runs:,} streams of 1,000 patients. "
            f"Median delay after a shift of 1 SD {delays[1]:.0f}, of 2 SD {delays[2]:.0f}.",
            flush=True,
        )
    for rate, count in ((0.1, 500), (0.2, 60), (0.3, 30), (0.3, 60)):
        share = np.mean([audit.log_evidence(rng.random(count) < rate, 0.1).max() >= LEVEL for _ in range(runs)])
        print(f"One promise of 10%, with a true loss of {rate:.0%}: an alarm within {count} audits in {share:.1%}.")


def real_alarm(model: UncertaintyModel, parts: Sequence[list[Row]], rng: np.random.Generator) -> float:
    stream = Stream(model, [], rng)
    for part in parts:
        for index in rng.permutation(len(part)):
            stream.admit(part[index])
    return stream.alarm or math.inf


@torch.no_grad()
def on_ixi(data: Path, runs: int, rng: np.random.Generator) -> None:
    job = open_job("mri_t1_t2_bayescap", "infer", ckpt_dir="shipped", device="cpu")
    model, reader = job.ready_model(), job.get("reader")
    usual, other = (
        [
            assess(model, reader.sample(case, labelled=False)).row
            for case in find_cases(data / name, labelled=False).select("test")
        ]
        for name in ("ixi", "ixi_other_scanner")
    )
    false = np.mean([real_alarm(model, [usual], rng) < math.inf for _ in range(runs)])
    print(f"IXI's {len(usual)} test patients raise the alarm in {false:.1%} of {runs:,} orders.")
    for words, before in (("from the start", []), ("after those", usual)):
        delays = np.array([real_alarm(model, [before, other], rng) for _ in range(runs)]) - len(before)
        low, middle, high = np.quantile(delays, [0.05, 0.5, 0.95], method="higher")
        print(f"The other scanner, {words}: the alarm comes with its patient {middle:.0f} ({low:.0f} to {high:.0f}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("simulation", "ixi"))
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("UQMED_DATA"), help="holds ixi and ixi_other_scanner"
    )
    parser.add_argument("--runs", type=int, default=1000)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if options.what == "ixi":
        on_ixi(options.data, options.runs, rng)
    else:
        simulate(options.runs, rng)


if __name__ == "__main__":
    main()
