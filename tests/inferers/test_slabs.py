"""A volume that is reduced slab by slab gives what its whole logits would, which never exist."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import SlidingWindowInferer
from scipy import special, stats
from torch import nn
from torch.nn import functional as F

import uqmed
from tests.inferers.makers import frozen, small_network
from tests.inferers.test_streaming import live_bytes
from tests.predictions import dense
from uqmed import categorical
from uqmed.inferers import CategoricalPrediction
from uqmed.inferers.crops import stacked
from uqmed.inferers.slabs import sliding_slabs
from uqmed.metrics.observation import Observation
from uqmed.regrid import Grid, Regrid
from uqmed.tasks import Segmentation
from uqmed.tasks.base import Needs

SIDES = st.tuples(*[st.integers(2, 13)] * 3)


@given(
    size=SIDES,
    roi=SIDES,
    overlap=st.sampled_from([0, 0.25, 0.5, (0.6, 0, 0.3)]),
    mode=st.sampled_from(["constant", "gaussian"]),
    padding_mode=st.sampled_from(["constant", "replicate"]),
    sw_batch_size=st.integers(1, 5),
)
def test_slabs_have_the_bits_of_monais_sliding_windows(size, roi, **options):
    window, network, image = (
        SlidingWindowInferer(roi, **options),
        small_network(3, 3),
        torch.randn(1, 1, *size),
    )
    slabs = [maps for (maps,) in sliding_slabs(window, image, lambda part: [network(part)])]
    assert torch.equal(torch.cat(slabs, dim=2), window(image, network))


@pytest.mark.parametrize("roi_size", [None, 8])
@pytest.mark.parametrize(
    ("network", "options"),
    [
        (lambda: small_network(6, 3), {"method": "last_layer"}),
        (lambda: small_network(6, 3), {"method": "last_layer", "activation": "sigmoid"}),
        (lambda: frozen(*small_network(2, 3), nn.Tanh()), {"method": "last_layer", "activation": "softmax"}),
        (lambda: small_network(3, 3), {"method": "vvl"}),
        (lambda: small_network(1, 3), {"method": "vvl"}),
        (lambda: small_network(2, 3), {"method": "error_cap"}),
        (lambda: small_network(3, 3), {"method": "plain"}),
    ],
)
def test_each_method_gives_the_same_result_in_slabs(network, options, roi_size, monkeypatch):
    torch.manual_seed(0)
    image = torch.randn(1, 1, 22, 9, 10)
    model = uqmed.attach(network(), task="segmentation", example=image, roi_size=roi_size, **options)
    for weight in model.inferer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.inferer.scale = 1.7
    expected = model.predict(image).distribution
    monkeypatch.setattr("uqmed.inferers.base._LARGE", 0)
    found = model.predict(image).distribution
    assert torch.equal(found.output, expected.output)
    for name in ("uncertainty", "probability", "epistemic", "features", "agreements"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["last_layer", "vvl"])
def test_no_whole_volume_of_logits_exists_while_windows_slide(method, monkeypatch):
    monkeypatch.setattr("uqmed.inferers.base._LARGE", 0)
    network, image, held = small_network(40, 3), torch.randn(1, 1, 400, 8, 8), []
    network[-1].bias[0] = 100
    model = uqmed.attach(network, task="segmentation", method=method, example=image[:, :, :8], roi_size=8)
    calls = iter(range(1000))
    model.network.register_forward_hook(lambda *_: held.append(live_bytes()) if next(calls) in (0, 60) else None)
    model.predict(image)
    assert held[1] - held[0] < 0.5 * 40 * image.nbytes


class TestManyClasses:
    """Each is followed only near where it is likely."""

    SIZE, TASK = (60, 40, 36), Segmentation()
    REGRID = Regrid(Grid(SIZE, np.eye(4)), Grid((70, 44, 30), np.diag([0.85, 0.9, 1.2, 1])))

    @pytest.fixture(autouse=True)
    def _as_large(self, monkeypatch):
        monkeypatch.setattr("uqmed.tasks.reducing._MANY_LOGITS", 0)
        monkeypatch.setattr("uqmed.inferers.cropping._SMALL", 0)

    def logits(self, shift=0.0):
        """Ten balls, whose logits level off at 9 below the background's."""
        places = torch.from_numpy(np.indices(self.SIZE)).float().movedim(0, -1)
        centres = torch.rand(10, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(self.SIZE) + shift
        balls = [(2 * (4.1 - (places - centre).norm(dim=-1))).clamp_min(-9) for centre in centres]
        return F.pad(torch.stack(balls), (0, 0) * 3 + (1, 0))[None]

    def observed(self, logits, label=None, **needs):
        known = None if label is None else self.TASK.as_label(label, dense(logits), self.REGRID.target.shape)
        reduced = self.TASK.reduced(dense(logits), Needs(label=known, regrid=self.REGRID, **needs))
        return Observation(reduced.resampled(self.REGRID), torch.zeros(1), known)

    def test_crops_are_a_small_share_with_the_same_masks_and_nearly_the_same_probabilities(self):
        found, moved = self.observed(logits := self.logits()).prediction, self.REGRID(logits)
        assert sum(crop.values.numel() for crop in found.logits) < 0.25 * moved.numel()
        assert torch.equal(stacked(found.inside), categorical.masks(moved, True))
        torch.testing.assert_close(found.probability, moved.softmax(1), atol=10 * np.exp(-9), rtol=0)

    def test_calibration_measures_the_bounds_that_later_cases_get(self):
        label = categorical.to_label_map(categorical.masks(self.REGRID(self.logits(shift=11.0)), True))
        case = self.observed(self.logits(), label)
        losses = self.TASK.losses(case)
        for index in (600, 950, 1200):
            thresholds = {name: self.TASK.grids["outer"][index] for name in losses if name.startswith("outer")}
            later = self.observed(self.logits(), thresholds=thresholds, scales={"reach": 8}).prediction
            achieved = self.TASK.achieved(case, self.TASK.bounds(later, thresholds))
            assert all(achieved["loss_" + name] == losses[name][index] for name in thresholds)
        assert any(0 < losses[name][-1] < 1 for name in thresholds)  # some truth lies beyond the reach

    def test_a_temperature_changes_no_crop(self):
        first = self.observed(self.logits()).prediction.scaled(4.0)
        later = self.TASK.reduced(
            dense(self.logits() / 4, plain_logits=self.logits()),
            Needs(scales={"scale": 4.0, "reach": 8}, regrid=self.REGRID),
        ).resampled(self.REGRID)
        assert [crop.box for crop in first.logits] == [crop.box for crop in later.logits]
        assert torch.equal(stacked(first.inside), stacked(later.inside))

    @pytest.mark.parametrize("exclusive", [True, False])
    def test_the_uncertainty_map_is_that_of_all_classes_at_a_high_temperature(self, exclusive):
        plain = self.logits()[:, int(not exclusive) :]
        hot = CategoricalPrediction(
            logits=plain / 6, plain_logits=plain, exclusive=exclusive, features=torch.zeros(1, 1)
        )
        found = self.TASK.reduced(hot, Needs(scales={"scale": 6.0, "reach": 8}, regrid=self.REGRID))

        def entropy(logits):
            if exclusive:
                return stats.entropy(special.softmax(logits.numpy(), axis=1), axis=1)[:, None]
            return stats.entropy(special.expit([logits.numpy(), -logits.numpy()])).max(1, keepdims=True)

        assert np.abs(found.entropy_in_crops.numpy() - entropy(hot.logits)).max() > 0.4
        np.testing.assert_allclose(found.uncertainty, entropy(hot.logits), atol=1e-5)
        moved = found.resampled(self.REGRID).uncertainty
        np.testing.assert_allclose(moved, entropy(self.REGRID(hot.logits)), atol=0.03)

    def test_scores_are_the_same_whether_the_temperature_comes_before_or_after_the_crops(self):
        after = self.TASK.reduced(dense(self.logits())).scaled(4.0)
        hot = dense(self.logits() / 4, plain_logits=self.logits())
        before = self.TASK.reduced(hot, Needs(scales={"scale": 4.0, "reach": 8}))
        torch.testing.assert_close(*(self.TASK.scores(each, torch.zeros(1)) for each in (before, after)))

    def test_a_model_that_was_calibrated_without_a_reach_keeps_its_maps(self):
        found = self.observed(self.logits(), scales={"scale": 1.0}).prediction
        torch.testing.assert_close(found.probability, self.REGRID(self.logits()).softmax(1), atol=1e-5, rtol=0)

    def test_a_case_does_not_depend_on_its_batch(self):
        both = self.TASK.reduced(dense(torch.cat([self.logits(), self.logits(shift=9.0)])))
        torch.testing.assert_close(both.case(0).probability, self.TASK.reduced(dense(self.logits())).probability)


@pytest.mark.parametrize(("task", "channels"), [("segmentation", 3), ("regression", 1)])
def test_calibration_runs_the_network_once_for_each_patient_where_the_disk_has_room(task, channels, monkeypatch):
    torch.manual_seed(0)
    images, network, calls = torch.randn(12, 1, 1, 12, 12, 10), small_network(channels, 3), []
    cases = [(image, image if task == "regression" else image.abs().clamp_max(2).long()) for image in images]
    method = "bayescap" if task == "regression" else "last_layer"
    model = uqmed.attach(network, task=task, method=method, example=images[0])
    model.network.register_forward_hook(lambda *_: calls.append(None))

    def calibrated():
        calls.clear()
        model.calibration = type(model.calibration)()
        calibration = model.calibrate(cases[6:], validation=cases[:6], alpha=0.3).calibration
        return len(calls), calibration.scales, calibration.estimates and model.predict(images[0]).expected_quality

    once = calibrated()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    twice = calibrated()
    assert (once[0], twice[0]) == (12, 18) and once[1] == twice[1]
    assert once[2] == pytest.approx(twice[2], rel=1e-3)
