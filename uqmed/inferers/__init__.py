"""The methods. Each is a MONAI inferer that returns a typed prediction."""

from uqmed.inferers.as_stored import AsStoredInferer
from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.baselines.ensemble import EnsembleInferer
from uqmed.inferers.baselines.perturbed import (
    AffineTTAInferer,
    CorruptionTTAInferer,
    DropoutInferer,
    DropoutTTAInferer,
    FullTTAInferer,
    NoiseTTAInferer,
)
from uqmed.inferers.baselines.plain import PlainInferer
from uqmed.inferers.baselines.scratch import ScratchGaussianInferer, ScratchGeneralizedInferer
from uqmed.inferers.baselines.whole_network import MeanFieldInferer, SparseInferer
from uqmed.inferers.bayescap import BayesCapInferer
from uqmed.inferers.error_cap import ErrorCapInferer
from uqmed.inferers.laplace import LaplaceInferer
from uqmed.inferers.last_layer import LastLayerInferer
from uqmed.inferers.predictions import CategoricalPrediction, ContinuousPrediction, Prediction
from uqmed.inferers.segmentation import SegmentationPrediction
from uqmed.inferers.vvl import VVLInferer
from uqmed.inferers.windows import Windows

METHODS: dict[str, type[UncertaintyInferer]] = {
    method.name: method
    for method in (
        *(BayesCapInferer, VVLInferer, LastLayerInferer, LaplaceInferer, ErrorCapInferer, AsStoredInferer),
        *(NoiseTTAInferer, AffineTTAInferer, CorruptionTTAInferer, FullTTAInferer, DropoutInferer, DropoutTTAInferer),
        *(ScratchGaussianInferer, ScratchGeneralizedInferer),
        *(PlainInferer, EnsembleInferer, MeanFieldInferer, SparseInferer),
    )
}

__all__ = [
    "AffineTTAInferer",
    "AsStoredInferer",
    "BayesCapInferer",
    "CorruptionTTAInferer",
    "DropoutInferer",
    "DropoutTTAInferer",
    "EnsembleInferer",
    "ErrorCapInferer",
    "FullTTAInferer",
    "LaplaceInferer",
    "LastLayerInferer",
    "MeanFieldInferer",
    "NoiseTTAInferer",
    "PlainInferer",
    "ScratchGaussianInferer",
    "ScratchGeneralizedInferer",
    "SparseInferer",
    "VVLInferer",
    "Windows",
]
