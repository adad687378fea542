"""Crops give the maps, bounds and losses that all logits would, on any grid."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.inferers.makers import attached
from tests.predictions import dense
from uqmed import categorical
from uqmed.inferers import ErrorCapInferer, Windows
from uqmed.inferers.crops import stacked
from uqmed.metrics.observation import Observation
from uqmed.networks import StoredOutput
from uqmed.regrid import Grid, Regrid
from uqmed.tasks import Segmentation
from uqmed.tasks.base import Needs

TASK = Segmentation()
SIZE = (40, 36, 30)
CENTRES = ((10, 10, 9), (14, 13, 11), (31, 27, 22))
SCALES = {"scale": 1.0, "plain_temperature": 1.5}
TURNED = np.eye(4)
TURNED[:3, :3], TURNED[:3, 3] = Rotation.from_euler("z", 10, degrees=True).as_matrix(), (4, -3, 0)
TARGETS = {
    "finer": Grid((50, 44, 41), np.diag([0.8, 0.8, 0.7, 1])),
    "coarser and flipped": Grid((16, 36, 12), np.array([[-2.5, 0, 0, 38], [0, 1, 0, 0], [0, 0, 2.5, 1], [0, 0, 0, 1]])),
    "turned": Grid((34, 34, 30), TURNED),
}


@pytest.fixture(autouse=True)
def _small_maps_are_cropped_in_blocks(monkeypatch):
    monkeypatch.setattr("uqmed.inferers.cropping._SMALL", 0)
    monkeypatch.setattr("uqmed.inferers.blocks._VOXELS_A_THREAD", 2**13 // torch.get_num_threads())


def balls(structures, exclusive, shift=0.0):
    """Logits that fall by 4 a voxel from each centre."""
    places = torch.from_numpy(np.indices(SIZE)).float().movedim(0, -1)
    logits = [4 * (3.3 - (places - torch.tensor(centre) - shift).norm(dim=-1)) for centre in CENTRES[:structures]]
    return torch.stack([places[..., 0] * 0] * exclusive + logits)[None] + 0.05 * places[..., 1] * exclusive


def log_odds_of(logits):
    others = (logits.index_fill(1, torch.tensor(own), -torch.inf).logsumexp(1) for own in range(1, logits.shape[1]))
    return logits[:, 1:] - torch.stack(list(others), dim=1)


def label_of(logits, exclusive):
    masks = categorical.masks(logits, exclusive)
    return categorical.to_label_map(masks) if exclusive else masks.byte()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("structures", "exclusive"), [(1, True), (3, True), (3, False)])
@pytest.mark.parametrize("margin", [3.0, 22.0])
def test_maps_and_bounds_are_those_of_all_logits_resampled(structures, exclusive, target, margin):
    logits, plain = balls(structures, exclusive), balls(structures, exclusive, 0.6)
    regrid = Regrid(Grid(SIZE, np.eye(4)), TARGETS[target])
    suffixes = categorical.suffixes(structures)
    thresholds = {kind + suffix: value for kind, value in (("outer", margin), ("inner", 2.1)) for suffix in suffixes}
    prediction = dense(logits, exclusive, plain_logits=plain)
    found = TASK.reduced(prediction, Needs(thresholds, SCALES, regrid=regrid)).resampled(regrid)
    assert stacked(found.logits).numel() > 1.5 * sum(crop.values.numel() for crop in found.logits)

    moved, masks = regrid(logits), categorical.masks(regrid(plain), exclusive)
    log_odds, bounds = log_odds_of(moved) if exclusive else moved, TASK.bounds(found, thresholds)
    assert torch.equal(stacked(found.inside), masks)
    assert torch.equal(bounds.upper.bool(), masks | (log_odds >= -margin))
    assert torch.equal(bounds.lower.bool(), masks & (log_odds > 2.1))
    torch.testing.assert_close(found.uncertainty, categorical.entropy(moved, exclusive), atol=2e-5, rtol=0)
    torch.testing.assert_close(found.probability, categorical.probabilities(moved, exclusive), atol=2e-5, rtol=0)


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_truth_far_from_the_prediction_has_the_losses_of_the_bounds_as_written(exclusive, monkeypatch):
    regrid = Regrid(Grid(SIZE, np.eye(4)), TARGETS["finer"])
    prediction, label = dense(balls(2, exclusive), exclusive), label_of(regrid(balls(2, exclusive, 9.0)), exclusive)
    image, label = label, TASK.as_label(label, prediction, regrid.target.shape)

    def observed(thresholds, known):
        return Observation(
            TASK.reduced(prediction, Needs(thresholds, SCALES, known, regrid)).resampled(regrid), image, label
        )

    case, metrics = observed({}, label), TASK.metrics(SCALES)
    losses, measured = TASK.losses(case), metrics.summarise(metrics.measure(case))
    for index in (600, 1050, 1080, 1200):
        thresholds = dict.fromkeys(("outer_1", "outer_2", "inner_1", "inner_2"), TASK.grids["outer"][index])
        deployed = observed(thresholds, None)
        achieved = TASK.achieved(deployed, TASK.bounds(deployed.prediction, thresholds))
        assert all(achieved["loss_" + name] == losses[name][index] for name in thresholds)
    assert 0 < losses["outer_1"][1050] < 1 and losses["outer_1"][-1] == 0

    monkeypatch.setattr("uqmed.inferers.cropping._SMALL", 2**30)
    assert measured == pytest.approx(metrics.summarise(metrics.measure(observed({}, label))), abs=1e-5)


@pytest.mark.parametrize("exclusive", [True, False])
def test_nan_far_from_any_structure_is_not_cropped_away(exclusive):
    logits = balls(2, exclusive)
    logits[0, -1, -1, 0, -1] = torch.nan
    assert TASK.scores(TASK.reduced(dense(logits, exclusive)), None)["mean_entropy"].isnan()


def test_an_absent_structure_takes_one_voxel_and_is_certain_background():
    logits = balls(2, True)
    logits[:, 2] = -50
    found = TASK.reduced(dense(logits))
    assert found.logits[1].values.numel() == 1 and stacked(found.log_odds)[:, 1].max() < -40
    assert torch.stack(list(TASK.scores(found, None).values())).isfinite().all()


def test_a_stored_label_map_gives_what_its_logits_would_and_stays_one_channel():
    labels, image = label_of(balls(3, True), True), torch.randn(1, 1, *SIZE)
    network, inputs = StoredOutput(1, "labels", 4), torch.cat([image, labels], dim=1)
    inferer = attached(ErrorCapInferer(window=Windows(3, 32)), network, inputs)
    torch.nn.init.normal_(inferer.cap.head.weight)
    found, expected = inferer(inputs, network), inferer(network.with_logits(inputs), network)
    assert torch.equal(found.plain_logits, labels)
    torch.testing.assert_close(found.logits, expected.logits)
    torch.testing.assert_close(found.features, expected.features, atol=1e-3, rtol=1e-4)
    assert torch.equal(TASK.reduced(found).output, labels)
