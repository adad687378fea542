"""How a trainer runs its network."""

from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from uqmed import processes


class TrainingPass(Inferer):
    """A trainer's inferer that adds mixed precision, compilation and, under torchrun, DistributedDataParallel.

    The trainer keeps the plain network, so checkpoints have its own keys. Unlike the trainer's own ``amp``, this
    leaves the loss in float32, and bfloat16 needs no gradient scaler, which would wait for the GPU at each step.

    Args:
        amp: Whether the network runs in bfloat16. By default on a GPU that has it.
        compile: Whether it runs through ``torch.compile``.
    """

    def __init__(self, amp: bool | None = None, compile: bool = False) -> None:
        self.amp = amp
        self.compile = compile
        self._wrapped: dict[nn.Module, tuple[Callable[..., Any], str, bool]] = {}

    def __call__(self, inputs: Tensor, network: nn.Module, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if network not in self._wrapped:
            self._wrapped[network] = self._wrap(network)
        run, device_type, amp = self._wrapped[network]
        if not amp:
            return run(inputs, *args, **kwargs)
        with torch.autocast(device_type, torch.bfloat16):
            output = run(inputs, *args, **kwargs)
        return output.float() if isinstance(output, Tensor) else output

    def _wrap(self, network: nn.Module) -> tuple[Callable[..., Any], str, bool]:
        device = next(network.parameters()).device
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        if processes.count() > 1:
            network = DistributedDataParallel(network, find_unused_parameters=True)
        run = torch.compile(network) if self.compile else network
        return run, device.type, has_bfloat16 if self.amp is None else self.amp
