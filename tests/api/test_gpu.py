from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from torch import nn

import uqmed
from tests.cohorts import blob_batches, read_map, table
from tests.devices import GPU, needs_gpu, peak_bytes
from uqmed import handlers

pytestmark = [needs_gpu, pytest.mark.usefixtures("without_figures")]

SIGMA = {"task": "segmentation", "sigma": 0.05}
# The network's channels, and the options of attach
KINDS = {
    "binary vvl": (1, SIGMA | {"method": "vvl", "samples": 2}),
    "classes last_layer": (3, SIGMA | {"method": "last_layer"}),
    "classes first layer": (3, SIGMA | {"method": "last_layer", "layer": "first", "samples": 2}),
    "labels error_cap": (2, {"task": "segmentation", "method": "error_cap", "activation": "sigmoid"}),
    "bayescap": (1, {"task": "regression"}),
    "dropout_tta": (1, {"task": "regression", "method": "dropout_tta", "samples": 2}),
}
WINDOWS = {
    "stitched on the cpu": {"device": "cpu"},
    "only windows on the gpu": {"device": "cpu", "sw_device": GPU},
    "windows on the cpu": {"device": GPU, "sw_device": "cpu"},
    "large images on the cpu": {"cpu_thresh": 100},
}


def network_of(channels, conv=nn.Conv2d):
    """It finds the ball, and its core."""
    network = nn.Sequential(conv(1, 2, 3, padding=1), nn.Tanh(), conv(2, channels, 1))
    slopes, cuts = {1: ([8], [0.45]), 2: ([8, 8], [0.45, 0.8]), 3: ([0, 8, 16], [0, 0.45, 0.65])}[channels]
    with torch.no_grad():
        network[0].weight.fill_(1 / network[0].weight[0].numel())
        network[0].bias.zero_()
        network[2].weight.view(channels, 2).copy_(torch.tensor(slopes)[:, None] / 2)
        network[2].bias.copy_(-torch.tensor(slopes) * torch.tensor(cuts))
    return network


def batches_of(kind, count, seed):
    batches = blob_batches(count, classes=2 if KINDS[kind][0] == 1 else 3, seed=seed)
    if "labels" in kind:
        return [batch | {"label": torch.cat([batch["label"] >= 1, batch["label"] == 2], 1)} for batch in batches]
    return [batch | {"label": batch["label"].float()} for batch in batches]


def evaluated(model, batches, folder, decollate=True):
    chain = [kind(model) for kind in (handlers.UncertaintyMetrics, handlers.FailureDetection, handlers.GuaranteeCheck)]
    chain += [kind(model, folder) for kind in (handlers.MapWriter, handlers.TableWriter, handlers.ReportWriter)]
    evaluator = SupervisedEvaluator(
        model.device, batches, model.network, inferer=model.inferer, val_handlers=chain, decollate=decollate
    )
    evaluator.run()
    return evaluator.state.metrics


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        *((kind, None) for kind in KINDS if "first" not in kind and "tta" not in kind),
        *((kind, "stitched on the cpu") for kind in KINDS),
        *(("binary vvl", window) for window in list(WINDOWS)[1:]),
    ],
)
def test_ones_own_engine_on_a_gpu_agrees_with_the_cpu(kind, window, tmp_path, monkeypatch):
    monkeypatch.setattr("uqmed.report.page.plots", lambda findings: ())
    monkeypatch.setattr("uqmed.inferers.cropping._SMALL", 0)  # so that structures get boxes, as in large volumes
    (channels, options), test = KINDS[kind], batches_of(kind, 2, 3)
    network, own = network_of(channels), window and SlidingWindowInferer(12, 4, **WINDOWS[window])
    model = uqmed.attach(deepcopy(network).to(GPU), example=test[0], window=own, **options)
    model.fit(batches_of(kind, 4, 0), validation=batches_of(kind, 5, 1), max_epochs=1, amp=True)
    model.calibrate(batches_of(kind, 4, 2), alpha=0.3).save(tmp_path / "model")
    on_cpu = uqmed.load(tmp_path / "model", network, window=window and SlidingWindowInferer(12, 4))

    found, expected = evaluated(model, test, tmp_path / "gpu"), evaluated(on_cpu, test, tmp_path / "cpu")
    assert found["nll"] == pytest.approx(expected["nll"], rel=0.02, abs=1e-3)
    assert np.allclose(*(table(tmp_path / place)["uncertainty"] for place in ("gpu", "cpu")), rtol=0.02)
    case_id, direct = table(tmp_path / "gpu")["case_id"][0], model.predict(test[0]["image"][:1])
    first = direct.uncertainty[0, 0]
    assert np.isclose(read_map(tmp_path / "gpu", case_id, "uncertainty").sum(), float(first.sum()), 1e-3)
    assert direct.upper.device == direct.prediction.device


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "first" not in kind])
@pytest.mark.parametrize("in_slabs", [True, False])
def test_a_gpu_holds_no_map_of_a_volume_that_is_stitched_on_the_cpu(kind, in_slabs, monkeypatch):
    monkeypatch.setattr("uqmed.inferers.base._LARGE", 0 if in_slabs else 2**20)
    (channels, options), window = KINDS[kind], SlidingWindowInferer(24, overlap=0, device="cpu")
    small, large = torch.rand(1, 1, 72, 24, 24), torch.rand(1, 1, 72, 48, 48)
    model = uqmed.attach(network_of(channels, nn.Conv3d).to(GPU), example=small, window=window, **options)
    peaks = [peak_bytes(partial(model.predict, images)) for images in (small, small, large)][1:]
    # The least map has a byte for each voxel. Each window leaves only its pooled features.
    assert peaks[0] > 0 and peaks[1] - peaks[0] < 0.2 * (large.numel() - small.numel())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "first" not in kind and "tta" not in kind])
def test_slabs_on_a_gpu_give_the_maps_of_the_whole_volume(kind, monkeypatch):
    (channels, options), image = KINDS[kind], torch.rand(1, 1, 30, 8, 8)
    model = uqmed.attach(network_of(channels, nn.Conv3d).to(GPU), example=image, roi_size=8, **options)
    expected = model.predict(image)
    monkeypatch.setattr("uqmed.inferers.base._LARGE", 0)
    torch.testing.assert_close(model.predict(image).uncertainty.cpu(), expected.uncertainty.cpu(), atol=0.01, rtol=0.01)
