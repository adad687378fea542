"""Networks shaped like the BayesCap paper's, which are not its networks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import uqmed


def super_resolution(clean):
    return F.avg_pool2d(clean, 4), clean


def inpainting(clean):
    holes = (torch.rand_like(clean[:, :1]) > 0.8).float()
    return torch.cat([clean * (1 - holes), holes], dim=1), clean


def depth(clean):
    return clean, 1 + 40 * clean.mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("pair", "inputs", "outputs", "factor"), [(super_resolution, 3, 3, 4), (inpainting, 4, 3, 1), (depth, 3, 1, 1)]
)
def test_a_frozen_network_attaches_fits_calibrates_and_predicts(pair, inputs, outputs, factor):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(inputs, 8, 3, padding=1),
        nn.PReLU(),
        nn.Conv2d(8, 8 * factor**2, 3, padding=1),
        nn.PixelShuffle(factor),
        nn.Conv2d(8, outputs, 3, padding=1),
    ).eval()
    train, val, calibration, ((images, labels),) = (
        [pair(torch.rand(size, 3, 16, 24)) for _ in range(batches)]
        for batches, size in ((4, 4), (1, 8), (1, 25), (1, 8))
    )
    model = uqmed.attach(network, task="regression", method="bayescap", example=images)
    model.fit(train, validation=val, max_epochs=2)
    model.calibrate(calibration, alpha=0.2)
    result = model.predict(images)

    assert result.uncertainty.shape == labels.shape and (result.uncertainty > 0).all()
    assert torch.equal(result.prediction, network(images))
    assert ((result.lower <= labels) & (labels <= result.upper)).float().mean() == pytest.approx(0.83, abs=0.05)
