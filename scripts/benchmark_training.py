"""A training step in a bundle's engine, with its handlers, checkpoints and MLflow, against a bare PyTorch loop.

OMP_NUM_THREADS=1 python scripts/benchmark_training.py

Epochs of the two alternate, on the same batches, which are made beforehand so that loading hides no overhead.
"""

import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from benchmarking import clock, options, say_hardware
from ignite.engine import Events

from uqmed.demo import write_cohort
from uqmed.workflow.opening import open_job

EPOCHS, STEPS = 6, 20


def measure(data: Path, output: Path, device: torch.device, width: int) -> str:
    settings = {"device": str(device), "width": width, "pixdim": None, "amp": False}
    places = {"dataset_dir": str(data), "output_dir": str(output)}
    job = open_job("mri_t1_t2_bayescap", "train", max_epochs=EPOCHS, val_interval=EPOCHS, **settings, **places)
    job.get("network").to(memory_format=torch.channels_last)
    network, loss, trainer = deepcopy(job.get("network")), job.get("train::loss"), job.get("train::trainer")
    optimizer = torch.optim.AdamW(network.parameters(), job.get("learning_rate"))
    trainer.data_loader = batches = [next(iter(trainer.data_loader)) for _ in range(STEPS)]
    trainer.state.epoch_length = STEPS
    marks = []

    def bare_epoch() -> None:
        marks.append(clock(device))
        for batch in batches:
            optimizer.zero_grad()
            loss(network(batch["image"].to(device)), batch["label"].to(device)).backward()
            optimizer.step()
        marks.append(clock(device))

    trainer.add_event_handler(Events.EPOCH_COMPLETED(before=EPOCHS), bare_epoch)
    with job.tracker:
        trainer.run()
    ours, bare = np.diff(marks)[1:].reshape(-1, 2).T  # the first epoch of each warms up
    low, middle, high = np.quantile(ours / bare, [0.25, 0.5, 0.75])
    return f"{middle:.2f} ({low:.2f} to {high:.2f}; a bare step takes {1000 * np.median(bare) / STEPS:.0f} ms)"


def main() -> None:
    device = options(__doc__).parse_args().device
    say_hardware(device, "The scans are simulated.")
    with tempfile.TemporaryDirectory() as name:
        write_cohort(folder := Path(name), patients=50)
        for width in (16, 4):
            found = measure(folder / "labelled", folder / f"run{width}", device, width)
            print(f"Engine ÷ bare loop, the MRI network at width {width}: {found}", flush=True)


if __name__ == "__main__":
    main()
