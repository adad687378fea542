"""MONAI transforms that the bundles add to MONAI's own. All take (channel, i, j, k) images."""

from uqmed.transforms.patches import Patchd
from uqmed.transforms.preprocessing import MatchChannelsd, Respaced, ScaleSlicesd

__all__ = ["MatchChannelsd", "Patchd", "Respaced", "ScaleSlicesd"]
