"""Quicker 3D convolutions on a CPU, for passes whose last bits do not matter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def quick_convolutions(inputs: Tensor) -> AbstractContextManager:
    """Have oneDNN run the 3D convolutions on ``inputs``.

    For one volume of few channels PyTorch chooses its own kernel, which takes up to eight times as long.
    """
    if inputs.ndim != 5 or not inputs.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    return _OneDNN() if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled else nullcontext()


class _OneDNN(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        if func is torch.conv3d and len(args) == 7:  # as nn.Conv3d calls it
            maps, weight, bias, stride, padding, dilation, groups = args
            is_plain = type(maps) is Tensor and maps.ndim == 5 and maps.dtype == torch.float32
            is_usual = all(isinstance(setting, tuple) for setting in (stride, padding, dilation))
            if is_plain and is_usual and weight.shape[2:].numel() > 1:
                return torch.mkldnn_convolution(maps, weight, bias, padding, stride, dilation, groups)
        return func(*args, **kwargs or {})
