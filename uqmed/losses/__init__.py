"""The methods' losses."""

from uqmed.losses.annotated import AnnotatedLoss
from uqmed.losses.bayescap import BayesCapLoss
from uqmed.losses.elbo import ELBOLoss
from uqmed.losses.presence import PresenceLoss

__all__ = ["AnnotatedLoss", "BayesCapLoss", "PresenceLoss"]
