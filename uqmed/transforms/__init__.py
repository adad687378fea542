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
from uqmed.transforms.degradations import Holesd, LowResolutiond, MotionBlurd
from uqmed.transforms.patches import OffCentred, Patchd, WithNeighboursd
from uqmed.transforms.preprocessing import MatchChannelsd, Respaced, ScaleSlicesd, ScaleTissue, ScaleTissued, SliceLastd

__all__ = [
    "CORRUPTIONS",
    "Brightnessd",
    "Contrastd",
    "DefocusBlurd",
    "Elasticd",
    "GaussianNoised",
    "Holesd",
    "LowResolutiond",
    "MatchChannelsd",
    "MotionBlurd",
    "NotApplicable",
    "OffCentred",
    "Patchd",
    "Respaced",
    "Saturationd",
    "ScaleSlicesd",
    "ScaleTissue",
    "ScaleTissued",
    "SliceLastd",
    "WithNeighboursd",
    "ZoomBlurd",
]
