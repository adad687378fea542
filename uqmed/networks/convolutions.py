"""Quicker 3D convolutions on a CPU, for passes whose last bits do not matter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEW_CHANNELS = 4
_MOST_COLUMNS = 2**26  # the numbers that PyTorch's transposed convolution may spread a volume into


def quick_convolutions(inputs: Tensor) -> AbstractContextManager:
    """Choose between PyTorch's own kernels and oneDNN's for the 3D convolutions on ``inputs``.

    For one volume of few channels PyTorch takes its own convolution, which is up to eight times slower, and oneDNN's
    transposed one, which is up to three times slower.
    """
    if inputs.ndim != 5 or not inputs.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    return _Kernels() if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled else nullcontext()


class _Kernels(TorchFunctionMode):
    """Takes the calls that ``nn.Conv3d`` and ``nn.ConvTranspose3d`` make."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        if func is torch.conv3d and len(args) == 7 and _is_usual(args):
            maps, weight, bias, stride, padding, dilation, groups = args
            if weight.shape[2:].numel() > 1:
                return torch.mkldnn_convolution(maps, weight, bias, padding, stride, dilation, groups)
        if func is torch.conv_transpose3d and len(args) == 8 and _is_usual(args):
            maps, weight, bias, stride, padding, extra, groups, dilation = args
            columns = weight.shape[1:].numel() * maps.shape[2:].numel()
            if groups == 1 and weight.shape[1] <= _FEW_CHANNELS and columns <= _MOST_COLUMNS:
                settings = stride, padding, extra, dilation
                return torch.ops.aten.slow_conv_transpose3d(maps, weight, weight.shape[2:], bias, *settings)
        return func(*args, **kwargs or {})


def _is_usual(args: Sequence) -> bool:
    """A plain float32 batch, with its stride and padding spelt out."""
    maps, _, _, stride, padding, *_ = args
    is_plain = type(maps) is Tensor and maps.ndim == 5 and maps.dtype == torch.float32
    return is_plain and isinstance(stride, tuple) and isinstance(padding, tuple)
