"""Making any network return one tensor: its logits, or its image."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from uqmed.categorical import hard_logits
from uqmed.errors import InputError

_USUAL_KEYS = ("out", "pred", "logits", "output", "prediction", "seg")
_TINY = 1e-30


class OneOutput(nn.Module):
    """A network's main output, with a final softmax or sigmoid undone.

    Args:
        path: The keys and indices that lead to the tensor.
    """

    def __init__(self, network: nn.Module, path: Sequence[str | int], activation: str | None) -> None:
        super().__init__()
        self.network = network
        self.path = path
        self.activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.network(inputs)
        for step in self.path:
            output = output[step]
        if self.activation == "sigmoid":
            return output.clamp_min(_TINY).log() - (1 - output).clamp_min(_TINY).log()
        return output.clamp_min(_TINY).log() if self.activation else output


def one_output(network: nn.Module, example: Tensor, choice: str | int | None, *, logits: bool) -> nn.Module:
    """The network itself where it needs no change.

    Args:
        choice: The key or index of the output. By default a usual key, or the first of the largest tensors,
            as with deep supervision.
        logits: Whether a final activation is to be undone.
    """
    try:
        with torch.enable_grad():
            output = network(example.detach().requires_grad_().clone())
    except (RuntimeError, ValueError) as error:
        cause = [line for line in str(error).splitlines() if line][-1]
        raise InputError(f"The network cannot run on a batch of shape {tuple(example.shape)}: {cause}") from error
    path: list[str | int] = []
    while not isinstance(output, Tensor):
        path.append(_main(output) if path or choice is None else _chosen(output, choice))
        output = output[path[-1]]
    if not output.is_floating_point():
        raise InputError(f"The network returns {output.dtype} values. Give one that returns its logits.")
    last_step = type(output.grad_fn).__name__
    activation = next((name for name in ("softmax", "sigmoid") if last_step.lower().startswith(name)), None)
    activation = activation if logits else None
    return OneOutput(network, path, activation).eval() if path or activation else network


def _entries(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list) and output:
        return dict(enumerate(output))
    raise InputError(
        f"The network returns a {type(output).__name__}. Give one that returns a tensor, a tuple or a dict."
    )


def _chosen(output: Any, choice: str | int) -> str | int:
    if choice not in (entries := _entries(output)):
        raise InputError(f"The network has no output {choice!r}. Choose from: {', '.join(map(repr, entries))}.")
    return choice


def _main(output: Any) -> str | int:
    entries = _entries(output)
    if not isinstance(output, Mapping):
        voxels = {index: part[0, 0].numel() for index, part in entries.items() if getattr(part, "ndim", 0) > 1}
        return max(voxels, key=lambda index: voxels[index], default=0)
    if usual := [key for key in _USUAL_KEYS if key in entries]:
        return usual[0]
    if len(entries) != 1:
        raise InputError(f"The network has the outputs {', '.join(map(repr, entries))}. Name one with output=.")
    return next(iter(entries))


class StoredOutput(nn.Module):
    """Stands in for a network whose predictions were stored: they arrive as channels after the image's own.

    A label map arrives as one channel, and becomes logits only window by window. The arguments are ``StoredReader``'s.
    """

    def __init__(self, in_channels: int, predictions: str, classes: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.predictions = predictions
        self.classes = classes

    def example(self) -> Tensor:
        return torch.zeros(1, self.in_channels + (self.classes if self.predictions == "probabilities" else 1), 4, 4, 4)

    def has_label_map(self, inputs: Tensor) -> bool:
        return self.predictions == "labels" and inputs.shape[1] == self.in_channels + 1

    def with_logits(self, inputs: Tensor) -> Tensor:
        if not self.has_label_map(inputs):
            return inputs
        return torch.cat([inputs[:, :-1], *hard_logits(inputs[:, -1:], self.classes)], dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.with_logits(inputs)[:, self.in_channels :]
