"""Predictions and observations made from given numbers, with no network."""

from dataclasses import replace

import numpy as np
import torch

from uqmed.categorical import reference_masks
from uqmed.inferers import CategoricalPrediction, ContinuousPrediction
from uqmed.inferers.segmentation import whole_masks
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import annotation_of
from uqmed.regrid import Grid, Regrid
from uqmed.tasks import Segmentation


def dense(logits, exclusive=None, **fields):
    exclusive = logits.shape[1] > 1 if exclusive is None else exclusive
    fields = {"plain_logits": logits, "features": torch.zeros(len(logits), 1)} | fields
    return CategoricalPrediction(logits=logits, exclusive=exclusive, **fields)


def categorical(logits, exclusive=None, labels=None, **fields):
    """``labels`` stand for a postprocessing's."""
    prediction = Segmentation().reduced(dense(logits, exclusive, **fields))
    if labels is None:
        return prediction
    masks = reference_masks(labels, logits.shape, prediction.exclusive)
    return prediction.with_masks(whole_masks(masks), is_postprocessed=True)


def regrid(source, target, last_step=1, last_start=0):
    affine = np.eye(4)
    affine[2, 2:] = last_step, last_start
    return Regrid(Grid(source, np.eye(4)), Grid(target, affine))


def segmented(logits, label, exclusive=None, raters=None, **fields):
    prediction = categorical(logits, exclusive, **fields)
    annotation = annotation_of(label, logits.shape, prediction.exclusive)
    if raters is not None:
        each = [annotation_of(rater, logits.shape, prediction.exclusive).masks for rater in raters.split(1, dim=1)]
        annotation = replace(annotation, raters=each)
    return Observation(prediction, torch.ones_like(logits[:, :1]), annotation)


def regressed(mean, label, std=1.0, beta=2.0, image=None, covered=None):
    ones = torch.ones_like(mean)
    prediction = ContinuousPrediction(mean=mean, std=std * ones, beta=beta * ones, features=torch.zeros(len(mean), 1))
    return Observation(prediction, ones if image is None else image, label, covered=covered)
