"""The methods' losses."""

from uqmed.losses.bayescap import BayesCapLoss
from uqmed.losses.elbo import ELBOLoss

__all__ = ["BayesCapLoss"]
