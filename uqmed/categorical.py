"""The arithmetic of class probabilities, shaped (batch, channel, ...).

Channels are either *exclusive* classes under a softmax, of which the first is the background, or independent labels
under a sigmoid. A *structure* is a class other than the background, or a label.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uqmed.errors import InputError, choose, require_same_shape

# −log 10⁻¹²: one voxel outside the network's crop must not decide a mean.
MAX_NLL = 27.6
# How far a hard label's logit lies above the other classes'.
HARD_LOGIT = 20.0
# The label of a voxel that nobody has annotated.
IGNORED = -1


def is_exclusive(activation: str | None, channels: int) -> bool:
    if activation is None:
        return channels > 1
    exclusive = choose("activation", activation, {"softmax": True, "sigmoid": False})
    if exclusive and channels == 1:
        raise InputError("A softmax needs several output channels, and the network has one. Use the sigmoid.")
    return exclusive


def probabilities(logits: Tensor, exclusive: bool) -> Tensor:
    return logits.softmax(1) if exclusive else logits.sigmoid()


def entropy(logits: Tensor, exclusive: bool) -> Tensor:
    """In nats: one channel for exclusive classes, else one for each label."""
    if exclusive:
        log_probability = logits.log_softmax(1)
        return -(log_probability.exp() * log_probability).sum(1, keepdim=True)
    size = logits.abs()
    lesser = (-size).sigmoid()  # an exponential that underflows would take twenty times as long
    return size * lesser - (-lesser).log1p()


def masks(logits: Tensor, exclusive: bool) -> Tensor:
    """The mask of each structure."""
    if not exclusive:
        return logits > 0
    if logits.shape[1] == 2:
        return logits[:, 1:] > logits[:, :1]
    return to_masks(logits.max(1, keepdim=True).indices, logits.shape[1])


def to_masks(label_map: Tensor, classes: int) -> Tensor:
    return torch.cat([label_map == value for value in range(1, classes)], dim=1)


def to_label_map(structures: Tensor) -> Tensor:
    label_map = structures[:, :1].to(torch.uint8, copy=True)
    for value in range(2, structures.shape[1] + 1):
        label_map.masked_fill_(structures[:, value - 1 : value], value)
    return label_map


def hard_logits(label_map: Tensor, classes: int) -> Iterator[Tensor]:
    """One class at a time."""
    return (torch.where(label_map == value, 0.0, -HARD_LOGIT) for value in range(classes))


def negative_log_likelihood(logits: Tensor, reference: Tensor, exclusive: bool) -> Tensor:
    """For each voxel, given the structures' true masks. Labels are averaged."""
    if exclusive:
        return -logits.log_softmax(1).gather(1, to_label_map(reference).long())
    losses = F.binary_cross_entropy_with_logits(logits, reference.to(logits.dtype), reduction="none")
    return losses.mean(1, keepdim=True)


def as_bytes(masks: Tensor) -> Tensor:
    """Without a copy, which a graph cannot do."""
    return masks.byte() if torch.compiler.is_exporting() else masks.view(torch.uint8)


def as_float(masks: Tensor) -> Tensor:
    """By way of bytes, which a CPU converts several times faster than Booleans."""
    return as_bytes(masks).float()


def totals(maps: Tensor) -> Tensor:
    """Sum over the voxels, which leaves (batch, channel)."""
    voxels = maps.reshape(*maps.shape[:2], -1)
    if voxels.dtype == torch.bool and voxels.is_cpu and voxels.shape[2] > 2**14 and not torch.compiler.is_compiling():
        # PyTorch would first copy the masks into eight bytes a voxel, and take twenty times as long.
        return torch.tensor([[np.count_nonzero(mask) for mask in case] for case in voxels.numpy()], device="cpu")
    return voxels.sum(2)


def dice(first: Tensor, second: Tensor) -> Tensor:
    """Of each case and structure. One that is in neither mask has none, and gives NaN."""
    return 2 * totals(first & second) / (totals(first) + totals(second))


def of_case(scores: Tensor) -> Tensor:
    """The mean of the structures that have a score. Masks that rightly agree on nothing score 1."""
    return scores.nanmean(1).nan_to_num(1.0)


def reference_masks(label: Tensor, logits_shape: torch.Size, exclusive: bool, *, check: bool = True) -> Tensor:
    """The structures' masks, from a label map with or without a channel axis, or from one mask for each channel."""
    batch, channels, *size = logits_shape
    if label.ndim == len(logits_shape) - 1:
        label = label[:, None]
    is_label_map = exclusive and label.shape[1] == 1
    require_same_shape((batch, 1 if is_label_map else channels, *size), label.shape)
    classes = channels if is_label_map else 2
    structures = to_masks(label, classes) if is_label_map else label == 1
    # Structures do not overlap, so the counts differ only if a voxel holds another value.
    if check and totals(structures).sum() != totals(label.bool()).sum():
        known = (label == 0) | (structures.any(1, keepdim=True) if is_label_map else structures)
        raise InputError(
            f"A label holds the value {label[~known][0].item():g}, for which the network has no class. "
            f"Its label values run from 0 to {classes - 1}."
        )
    return structures[:, 1:] if exclusive and not is_label_map else structures


def without_ignored(logits: Tensor, label: Tensor, exclusive: bool) -> tuple[Tensor, Tensor]:
    """With each voxel whose label is ``IGNORED`` as sure and true background, which adds nothing to any loss."""
    label = label[:, None] if label.ndim == logits.ndim - 1 else label
    if (
        label.dtype in (torch.bool, torch.uint8)
        or label.shape[2:] != logits.shape[2:]
        or label.shape[1] not in (1, logits.shape[1])
    ):
        return logits, label
    sure = torch.full_like(logits[:1, :, *[slice(1)] * (logits.ndim - 2)], -HARD_LOGIT).detach()
    sure[:, : int(exclusive)] = HARD_LOGIT
    return torch.where(label == IGNORED, sure, logits), label.masked_fill(label == IGNORED, 0)


def suffixes(structures: int) -> list[str]:
    """What tells the structures apart in names such as ``volume_2``. A single one needs nothing."""
    return [""] if structures == 1 else [f"_{number}" for number in range(1, structures + 1)]
