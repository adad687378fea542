"""Predictions and observations made from given numbers, with no network."""

import torch

from uqmed.inferers import CategoricalPrediction, ContinuousPrediction
from uqmed.metrics.observation import Observation


def categorical(logits, exclusive=None, **fields):
    exclusive = logits.shape[1] > 1 if exclusive is None else exclusive
    fields = {"plain_logits": logits, "features": torch.zeros(len(logits), 1)} | fields
    return CategoricalPrediction(logits=logits, exclusive=exclusive, **fields)


def segmented(logits, label, exclusive=None, raters=None, **fields):
    return Observation(categorical(logits, exclusive, **fields), torch.ones_like(logits[:, :1]), label, raters)


def regressed(mean, label, std=1.0, beta=2.0, image=None, covered=None):
    ones = torch.ones_like(mean)
    prediction = ContinuousPrediction(mean=mean, std=std * ones, beta=beta * ones, features=torch.zeros(len(mean), 1))
    return Observation(prediction, ones if image is None else image, label, covered=covered)
