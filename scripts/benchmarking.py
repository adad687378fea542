"""What the benchmarks share: their options, the hardware's name, and ratios whose two sides alternate."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", type=torch.device)
    return parser


def say_hardware(device: torch.device, inputs: str) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} with {name}"
    print(f"torch {torch.__version__} with {torch.get_num_threads()} CPU threads, on {name}. {inputs}", flush=True)


def clock(device: torch.device) -> float:
    """CPU time on one thread, which other jobs on the machine disturb least. Else wall time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


@torch.no_grad()
def seconds(run: Callable[[], object], device: torch.device) -> float:
    started = clock(device)
    run()
    return clock(device) - started


def ratio(first: Callable[[], object], second: Callable[[], object], device: torch.device, rounds: int) -> str:
    """The median and the quartiles over rounds, after one to warm up."""
    times = np.array([(seconds(first, device), seconds(second, device)) for _ in range(rounds + 1)][1:])
    low, middle, high = np.quantile(times[:, 0] / times[:, 1], [0.25, 0.5, 0.75])
    above, below = 1000 * np.median(times, axis=0)
    return f"{middle:.2f} ({low:.2f} to {high:.2f}; {above:.1f} ms and {below:.1f} ms)"


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak: float  # GB of resident memory

    def __str__(self) -> str:
        return f"{self.wall:.1f} s, {self.cpu:.1f} s of CPU, {self.peak:.2f} GB"


# A child's peak starts from the memory of its parent, so the parent is this small program.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, peak)
sys.exit(status)
"""


def cost_of(arguments: Sequence[object]) -> Cost:
    """Of ``python ARGUMENTS``, from its start to its end."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command[3:])} failed:\n{done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()))
