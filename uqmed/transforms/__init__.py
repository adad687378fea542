"""MONAI transforms that the bundles add to MONAI's own. All take images with their channels first."""

from uqmed.transforms.corruptions import (
    CORRUPTIONS,
    Brightnessd,
    Contrastd,
    DefocusBlurd,
    Elasticd,
    GaussianNoised,
    NotApplicable,
    Saturationd,
    ZoomBlurd,
)
from uqmed.transforms.patches import Patchd
from uqmed.transforms.preprocessing import MatchChannelsd, Respaced, ScaleSlicesd

__all__ = [
    "CORRUPTIONS",
    "Brightnessd",
    "Contrastd",
    "DefocusBlurd",
    "Elasticd",
    "GaussianNoised",
    "MatchChannelsd",
    "NotApplicable",
    "Patchd",
    "Respaced",
    "Saturationd",
    "ScaleSlicesd",
    "ZoomBlurd",
]
