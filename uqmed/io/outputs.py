"""Reading what another program has predicted. It is never interpolated, as that would change the prediction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from uqmed.errors import InputError, listed
from uqmed.io.grids import reoriented
from uqmed.io.images import read_image
from uqmed.io.label_files import LabelFile, LabelImage, MaskFolder
from uqmed.io.masks import open_labels, read_masks
from uqmed.io.nnunet import label_map_beside, open_probabilities, orientation, read_channels
from uqmed.io.refusals import size_text
from uqmed.io.scan import Limits, Scan
from uqmed.structures import Box, Mask, Structures
from uqmed.structures.masks import bounding_box, label_map, padded

_SUM_TOLERANCE = 0.02  # half precision, or 8 bits
_LEAST_KEPT, _MARGIN = 1e-4, 8  # a crop holds every voxel of this probability, and so many voxels around them
_LEAST = float(np.exp(-20))


@dataclass(frozen=True, eq=False)
class StoredSegmentation:
    masks: list[Mask]
    structures: Structures  # with the file's own values
    doubts: tuple[str, ...]
    # Each structure's logit in a box, which under a softmax is taken against the background's.
    logits: list[tuple[np.ndarray, Box]] | None = None
    label_map: np.ndarray | None = None  # the file's own, where regions share its values
    read_whole: Callable[[], np.ndarray] | None = None  # gives the probabilities as (channel, ...)
    unlisted: Sequence[int] = ()  # the structures that the program seems not to have looked for


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def output_grid(path: Path, limits: Limits) -> Scan:
    """For a case without an image."""
    if not is_array_file(path):
        return open_labels(path, limits).grid
    if beside := label_map_beside(path):
        return open_labels(beside, limits).grid
    raise InputError(f"{path} has no geometry. Put nnU-Net's label map beside it, or give the image.")


def count_channels(path: Path, limits: Limits) -> int:
    return open_probabilities(path, limits).shape[0] if is_array_file(path) else len(read_image(path, limits).array)


def read_output_scan(path: Path, like: Scan, limits: Limits = Limits()) -> Scan:
    """A float32 map on ``like``'s grid."""
    return on_grid_of(path, read_image(path, limits), like)


def on_grid_of(path: Path, scan: Scan, like: Scan) -> Scan:
    if (array := reoriented(scan, like)) is None:
        raise InputError(
            f"{path} ({size_text(scan.shape)}) lies on another grid than its image ({size_text(like.shape)}). "
            "Pass predictions that were saved on their images' grid, or pass the resampled images."
        )
    return replace(scan, array=array, affine=like.affine)


def in_memory(scan: Scan, wanted: Structures) -> StoredSegmentation:
    """Of a label map or probabilities that lie on their image's grid."""
    name = Path("The prediction")
    if len(scan.array) == 1 and not (scan.array % 1).any():
        return _of_label_file(LabelImage.of(name, scan), scan, wanted, None)
    return _of_channels(name, scan, wanted)


def read_stored_masks(
    path: Path, like: Scan, wanted: Structures, naming: Structures | None, limits: Limits
) -> StoredSegmentation:
    path = (is_array_file(path) and label_map_beside(path)) or path
    return _of_label_file(open_labels(path, limits), like, wanted, naming)


def _of_label_file(file: LabelFile, like: Scan, wanted: Structures, naming: Structures | None) -> StoredSegmentation:
    drawn = read_masks(file, like, wanted, naming)
    if isinstance(file, MaskFolder) and len(drawn.unlisted) == len(wanted):
        raise InputError(
            f"No file in {file.source} is named after a structure ({listed(wanted.names)}). Name each after its "
            "structure, or put a label map in the folder's place."
        )
    masks = [mask or Mask.empty(len(like.shape)) for mask in drawn.masks]
    own = None
    if drawn.structures.has_regions and not file.is_named:
        own = label_map(
            file.draw(range(len(file.segments)), like), [one.value or 0 for one in file.segments], like.shape
        )
    # Files with names often leave out an empty structure. For a lesion, no other check would notice that.
    unlisted = [index for index in drawn.unlisted if not file.is_named or wanted[index].is_lesion]
    return StoredSegmentation(masks, drawn.structures, drawn.doubts, label_map=own, unlisted=unlisted)


def read_stored_probabilities(
    path: Path, like: Scan, wanted: Structures, naming: Structures | None, limits: Limits
) -> StoredSegmentation:
    """The masks are those of any label map beside an ``.npz``, and else the likeliest."""
    wanted = wanted.named_by(naming)
    if naming and wanted.is_named and [wanted.find(name) for name in naming.names] != [*range(len(wanted))]:
        raise InputError(
            f"The channels of {path} are not the model's structures in its order. Pass label maps instead."
        )
    if not is_array_file(path):
        if len((scan := read_output_scan(path, like, limits)).array) == 1 < len(wanted):
            raise InputError(
                f"{path} has one channel, and the model was calibrated on probabilities. Save one for each of "
                f"{len(wanted)} structures, as nnU-Net does with --save_probabilities."
            )
        return _of_channels(path, scan, wanted)
    logits, masks, first = _cropped(path, read_channels(path, like, limits), count_channels(path, limits), wanted)
    beside = read_stored_masks(path, like, wanted, naming, limits) if label_map_beside(path) else None
    places = range(1, len(wanted) + 1)
    labels = label_map(beside.masks, places, like.shape) if beside else None
    turn, doubts = orientation(path, label_map(masks, places, first.shape), first, labels, like.shape)
    masks = [Mask.of(turn(mask.values), turn.of_box(mask.box, like.shape)) for mask in masks]
    deployed = beside or StoredSegmentation(masks, wanted, ())
    return replace(
        deployed,
        doubts=doubts + deployed.doubts,
        logits=[(turn(values).copy(), turn.of_box(box, like.shape)) for values, box in logits],
        read_whole=lambda: np.stack([turn(each) for each in read_channels(path, like, limits)], dtype=np.float32),
    )


def _of_channels(path: Path, scan: Scan, wanted: Structures) -> StoredSegmentation:
    logits, masks, _ = _cropped(path, scan.array, len(scan.array), wanted)
    return StoredSegmentation(masks, wanted, scan.doubts, logits, read_whole=lambda: scan.array)


def _cropped(
    path: Path, channels: Iterable[np.ndarray], count: int, wanted: Structures
) -> tuple[list[tuple[np.ndarray, Box]], list[Mask], np.ndarray]:
    """The logits, the likeliest masks and the first channel. Regions have a sigmoid each, and no background."""
    if count not in ((len(wanted),) if wanted.has_regions else (len(wanted), len(wanted) + 1)):
        raise InputError(f"{path} has {count} channels. Save one probability for each of {len(wanted)} structures.")
    crops, lowest, highest = [], 0.0, 0.0
    for index, channel in enumerate(channels):
        if not index:
            first, total = channel, np.zeros_like(channel, np.float32)
        lowest, highest = min(lowest, float(channel.min())), max(highest, float(channel.max()))
        if index >= count - len(wanted):
            box = padded(bounding_box(channel > _LEAST_KEPT) or (slice(0, 1),) * first.ndim, _MARGIN, first.shape)
            crops.append((np.array(channel[box], np.float32, order="C"), box))
            total[box] += crops[-1][0]
    background = first if count > len(wanted) else (1 - total).clip(0)
    adds_up = wanted.has_regions or np.abs(background + total - 1).max() < _SUM_TOLERANCE
    if lowest < -_SUM_TOLERANCE or highest > 1 + _SUM_TOLERANCE or not adds_up:
        raise InputError(f"{path} holds no probabilities from 0 to 1 that add up to 1. Save those, or label maps.")
    if wanted.has_regions:
        masks = [Mask.of(values > 0.5, box) for values, box in crops]
    else:
        best, winners = np.array(background, np.float32), np.zeros_like(background, np.uint8)
        for number, (values, box) in enumerate(crops, start=1):
            winners[box][values > best[box]] = number
            np.maximum(best[box], values, out=best[box])
        masks = [Mask.of(winners[box] == number, box) for number, (_, box) in enumerate(crops, start=1)]
    for values, box in crops:
        rest = 1 - values if wanted.has_regions else background[box].astype(np.float32)
        values[:] = np.log(values.clip(_LEAST) / rest.clip(_LEAST))
    return crops, masks, first
