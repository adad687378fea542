"""The device of the GPU tests: CUDA, else a simulated one with CUDA's rules where that can be imported."""

from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

simulated = None if torch.cuda.is_available() or not find_spec("second_device") else import_module("second_device")
GPU = "fake" if simulated else "cuda"

needs_gpu = pytest.mark.skipif(not (simulated or torch.cuda.is_available()), reason="needs a GPU, or a simulated one")


def peak_bytes(work):
    """The most that the device holds during ``work()``, beyond what it held before."""
    if simulated:
        simulated.peak_bytes()  # each call starts a new count
        before = simulated.peak_bytes()
        work()
        return simulated.peak_bytes() - before
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
