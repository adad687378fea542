"""MONAI transforms that the bundles add to MONAI's own. All take (channel, i, j, k) images."""

from uqmed.transforms.preprocessing import MatchChannelsd, Respaced, StandardiseSlicesd

__all__ = ["MatchChannelsd", "Respaced", "StandardiseSlicesd"]
