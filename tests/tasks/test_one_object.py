import numpy as np
import pytest
import torch
from torch.nn import functional as F

from uqmed.inferers import CategoricalPrediction
from uqmed.metrics.observation import Observation
from uqmed.tasks import OneObject

TASK = OneObject(by_shape=True, in_stack=True, keep_central=True)


def ball(radius, slices):
    axes = (torch.arange(side) - (side - 1) / 2 for side in (24, 24, slices))
    return (radius - torch.stack(torch.meshgrid(*axes, indexing="ij")).norm(dim=0))[None, None]


def predicted(logits):
    dense = CategoricalPrediction(logits=logits, plain_logits=logits, exclusive=False, features=torch.zeros(1, 2))
    return TASK.reduced(dense)


@pytest.mark.parametrize("radius", [3.2, -1])
def test_a_nodule_scores_alike_in_a_stack_of_any_length(radius):
    short, long = (TASK.scores(predicted(logits), logits.sigmoid()) for logits in (ball(radius, 7), ball(radius, 31)))
    assert short.keys() == long.keys() > {"soft_dice", "shape_compactness"}
    for name in short:
        assert float(short[name]) == pytest.approx(float(long[name]), abs=1e-4), name


def test_the_diameter_is_that_of_a_ball_with_the_volume():
    prediction = predicted(logits := F.pad(ball(8, 20), (1, 1), value=-9))
    seen = Observation(prediction, logits, None, None, True, [np.diag([0.5, 0.5, 0.5, 1])])
    found = TASK.answers(seen, TASK.bounds(prediction, {"volume": 0.5}))
    assert found["diameter_lower_mm"] < found["diameter_mm"] < found["diameter_upper_mm"]
    assert found["diameter_mm"] == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize(("padding", "words"), [((9, 9), ""), ((0, 3), "last slice"), ((1, 20), "Check the position")])
def test_a_mask_that_runs_out_of_a_cts_stack_or_misses_its_centre_is_doubted(padding, words):
    prediction = predicted(logits := F.pad(ball(3.2, 7), padding, value=-9))
    doubt, in_patches = (
        TASK.doubt(Observation(prediction, logits, None, None, True, [affine])) for affine in (np.eye(4), None)
    )
    assert words in doubt and bool(doubt) == bool(words) and not in_patches
