"""The methods' losses."""

from uqmed.losses.annotated import AnnotatedLoss
from uqmed.losses.bayescap import BayesCapLoss
from uqmed.losses.elbo import ELBOLoss

__all__ = ["AnnotatedLoss", "BayesCapLoss"]
