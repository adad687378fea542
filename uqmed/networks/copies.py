"""Copies of a network that are trained anew."""

from copy import deepcopy

from torch import nn


def reinitialised(network: nn.Module) -> nn.Module:
    """A trainable copy with new weights."""
    fresh = deepcopy(network).requires_grad_()
    for module in fresh.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return fresh


def without_side_outputs(network: nn.Module) -> nn.Module:
    """Networks with deep supervision look at their own training flag, and then return more than their output."""
    network.training = False
    return network
