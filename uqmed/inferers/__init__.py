"""The methods. Each is a MONAI inferer that returns a typed prediction."""

from uqmed.inferers.base import UncertaintyInferer
from uqmed.inferers.bayescap import BayesCapInferer
from uqmed.inferers.error_cap import ErrorCapInferer
from uqmed.inferers.last_layer import LastLayerInferer
from uqmed.inferers.predictions import CategoricalPrediction, ContinuousPrediction, Prediction
from uqmed.inferers.vvl import VVLInferer
from uqmed.inferers.windows import Windows

METHODS: dict[str, type[UncertaintyInferer]] = {
    method.name: method for method in (BayesCapInferer, VVLInferer, LastLayerInferer, ErrorCapInferer)
}

__all__ = [
    "BayesCapInferer",
    "CategoricalPrediction",
    "ContinuousPrediction",
    "ErrorCapInferer",
    "LastLayerInferer",
    "Prediction",
    "UncertaintyInferer",
    "VVLInferer",
    "Windows",
]
