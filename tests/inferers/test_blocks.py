"""A large map, which is taken in blocks, gives what it would give whole."""

import numpy as np
import pytest
import torch

from tests.predictions import regressed, segmented
from uqmed.inferers.samples import SampleAverage, agreements
from uqmed.regrid import Grid, Regrid
from uqmed.tasks import Regression, Segmentation

SIZE = (40, 9, 8)


@pytest.fixture
def same_in_blocks(monkeypatch):
    def check(compute):
        whole = compute()
        monkeypatch.setattr("uqmed.inferers.blocks._VOXELS_A_THREAD", 200 // torch.get_num_threads())
        monkeypatch.setattr("uqmed.metrics.continuous._SSIM_VOXELS", 1)
        monkeypatch.setattr("uqmed.regrid._SLAB_VOXELS", 500)
        torch.testing.assert_close(compute(), whole, rtol=1e-4, atol=1e-5)

    return check


def everything(task, observation, thresholds):
    prediction, metrics = observation.prediction, task.metrics({"plain_temperature": 2.0})
    bounds = task.bounds(prediction, thresholds)
    return {
        "maps": [prediction.output, prediction.scaled(2.0, 0.9).uncertainty, bounds.lower, bounds.upper],
        "volumes": bounds.volumes,
        "scores": task.scores(prediction, observation.image),
        "losses": task.losses(observation),
        "achieved": task.achieved(observation, bounds),
        "metrics": metrics.summarise(metrics.measure(observation)),
    }


@pytest.mark.parametrize(("channels", "exclusive"), [(1, False), (2, False), (2, True), (3, True)])
def test_segmentation(same_in_blocks, channels, exclusive):
    samples = 3 * torch.randn(3, 1, channels, *SIZE)
    label = torch.randint(channels, (1, 1, *SIZE)) if exclusive else torch.randint(2, (1, channels, *SIZE))

    def compute():
        average, task = SampleAverage(exclusive), Segmentation()
        for sample in samples:
            average.add(sample)
        spreads = {"mutual_information": average.mutual_information, **agreements(average.overlaps)}
        case = segmented(average.logits, label, exclusive, plain_logits=samples[0], **spreads)
        return everything(task, case, dict.fromkeys(task.bound_names(case.prediction), 0.5))

    same_in_blocks(compute)


def test_regression(same_in_blocks):
    mean, label, std, image = torch.rand(4, 1, 2, *SIZE)
    image[:, :, :10] = 0
    same_in_blocks(lambda: everything(Regression(), regressed(mean, label, std + 0.1, image=image), {"interval": 1.0}))


@pytest.mark.parametrize("step", [-1, 0.4, -2.5])
def test_resampling(same_in_blocks, step):
    affine = np.array([[0, step, 0, 20], [-1, 0, 0, 9], [0, 0, 0.7, -2], [0, 0, 0, 1]])[:, [1, 0, 2, 3]]
    maps = torch.randn(1, 2, *SIZE)
    same_in_blocks(lambda: Regrid(Grid(SIZE, np.eye(4)), Grid((30, 11, 14), affine))(maps, -5.0))


def test_the_brief_metrics_are_among_the_full_ones():
    case, metrics = segmented(torch.randn(1, 3, 6, 5), torch.randint(3, (1, 1, 6, 5))), Segmentation().metrics({})
    brief, full = metrics.summarise(metrics.brief(case)), metrics.summarise(metrics.measure(case))
    assert brief == pytest.approx({name: full[name] for name in ("nll", "brier", "ece", "dice", "iou")})
