"""What a forward pass reveals about a network's layers. Registration order says nothing of execution order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from uqmed.errors import InputError

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Hook = Callable[[nn.Module, tuple[Tensor, ...], Tensor], Tensor | None]


@dataclass(frozen=True)
class Layer:
    """A linear layer or convolution, as one call showed it."""

    name: str
    input_shape: torch.Size
    reads_input: bool  # no other such layer lies between the network's input and this one
    feeds_output: bool  # nor between this one and the network's output


def weight_layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in network.named_modules() if isinstance(module, WEIGHT_LAYERS)}


@contextmanager
def hooked(network: nn.Module, hooks: Mapping[str, Hook]) -> Iterator[None]:
    """Run forward hooks on the named layers for the length of the block."""
    handles = [network.get_submodule(name).register_forward_hook(hook) for name, hook in hooks.items()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@torch.no_grad()
def small_example(network: nn.Module, example: Tensor) -> Tensor:
    """A corner of a large example, if the network takes one. Tracing keeps every layer's output in memory."""
    for side in (32, 64) if example[0, 0].numel() > 2**20 else ():
        corner = example[(slice(None),) * 2 + (slice(side),) * (example.ndim - 2)]
        with suppress(RuntimeError, ValueError, AssertionError):
            network(corner)
            return corner
    return example


def trace(network: nn.Module, example: Tensor) -> list[Layer]:
    """List the weight layers of a network whose parameters are frozen, in the order of their calls."""
    calls: list[tuple[str, Tensor, Tensor]] = []

    # Each layer's output starts a new graph, so autograd tells what lies directly before and after it.
    def cut(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        leaf = output.detach().requires_grad_()
        calls.append((name, inputs[0], leaf))
        return leaf.clone()

    with torch.enable_grad(), hooked(network, {name: partial(cut, name) for name in weight_layers(network)}):
        output = network(example)
        if not isinstance(output, Tensor):
            raise InputError(
                f"The network returns a {type(output).__name__}, and one tensor is needed. "
                "Wrap it in a module that returns its main output alone."
            )
        if not calls or not output.requires_grad:
            return []
        gradients = torch.autograd.grad(output.sum(), [leaf for *_, leaf in calls], allow_unused=True)
    return [
        Layer(name, hidden.shape, not hidden.requires_grad, gradient is not None)
        for (name, hidden, _), gradient in zip(calls, gradients, strict=True)
    ]


def first_layers(layers: list[Layer]) -> list[str]:
    return list(dict.fromkeys(layer.name for layer in layers if layer.reads_input))


def last_layer(layers: list[Layer]) -> str:
    return next(layer.name for layer in reversed(layers) if layer.feeds_output)


def last_features(network: nn.Module, layers: list[Layer], out_channels: int) -> Layer | None:
    """The last convolution that reads hidden maps of more channels than the output has."""
    convolutions = [layer for layer in layers if not isinstance(network.get_submodule(layer.name), nn.Linear)]
    rich = [layer for layer in convolutions if layer.input_shape[1] > out_channels and not layer.reads_input]
    return rich[-1] if rich else None


@torch.no_grad()
def adds_to_output(network: nn.Module, name: str, example: Tensor) -> bool:
    """Whether a change in this layer's output reaches the network's output as it is."""
    changes: list[Tensor] = []

    def disturb(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        changes.append(torch.arange(output.numel(), device=output.device).view(output.shape).sin().to(output.dtype))
        return output + changes[-1]

    before = network(example)
    with hooked(network, {name: disturb}):
        effect = network(example) - before
    return len(changes) == 1 and effect.shape == changes[0].shape and torch.allclose(effect, changes[0], atol=1e-3)
