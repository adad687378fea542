"""Copies of a network that are trained anew."""

from collections.abc import Callable
from copy import deepcopy

from torch import nn


def reinitialised(network: nn.Module, build: Callable[[], nn.Module] | None = None) -> nn.Module:
    """A trainable copy with the weights of a network that ``build`` makes, or else with PyTorch's usual new ones."""
    fresh = deepcopy(network).requires_grad_()
    if build is not None:
        # The network may lie inside modules that adapt its output, which add no weights.
        fresh.load_state_dict(dict(zip(fresh.state_dict(), build().state_dict().values(), strict=True)))
        return fresh
    for module in fresh.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return fresh


def without_side_outputs(network: nn.Module) -> nn.Module:
    """Networks with deep supervision look at their own training flag, and then return more than their output."""
    network.training = False
    return network
