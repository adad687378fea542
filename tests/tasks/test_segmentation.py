import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.predictions import categorical, segmented
from uqmed.categorical import masks, to_label_map
from uqmed.inferers.crops import stacked
from uqmed.tasks import Segmentation

TASK = Segmentation()
KINDS = {"sigmoid": (1, False), "two classes": (2, True), "three classes": (3, True), "two labels": (2, False)}


def sampled_label(logits, exclusive):
    if exclusive:
        return torch.distributions.Categorical(logits=logits.movedim(1, -1)).sample()[:, None]
    return torch.bernoulli(logits.sigmoid())


@pytest.fixture(params=KINDS)
def case(request):
    """The deployed masks disagree with the probabilities here and there, and postprocessing has removed some."""
    channels, exclusive = KINDS[request.param]
    logits = 3 * torch.randn(1, channels, 12, 12)
    plain = logits + torch.randn_like(logits)
    kept = masks(plain, exclusive) & (torch.rand(1, 1, 12, 12) < 0.9)
    fields = {"plain_logits": plain, "labels": to_label_map(kept) if exclusive else kept.byte()}
    return segmented(logits, sampled_label(logits, exclusive), exclusive, **fields)


def bounds_at(prediction, index):
    return TASK.bounds(
        prediction, {name: TASK.grids[kind][index] for name, kind in TASK.bound_names(prediction).items()}
    )


def test_every_loss_falls_from_at_most_one_to_zero(case):
    losses = TASK.losses(case)
    assert losses.keys() == TASK.bound_names(case.prediction).keys()
    assert all(loss[0] <= 1 and loss[-1] == 0 and (np.diff(loss) <= 0).all() for loss in losses.values())


def test_the_loss_at_a_threshold_is_that_of_the_bounds_as_written(case):
    losses = TASK.losses(case)
    for index in range(0, 1201, 30):
        achieved = TASK.achieved(case, bounds_at(case.prediction, index))
        assert {name: achieved["loss_" + name] for name in losses} == {name: losses[name][index] for name in losses}


def test_the_bounds_enclose_the_prediction_at_every_threshold(case):
    masks = stacked(case.prediction.inside)
    for index in range(0, 1201, 100):
        bounds = bounds_at(case.prediction, index)
        assert ((bounds.lower <= masks) & (masks <= bounds.upper)).all()
        for name in (name for name in bounds.volumes if name + "_lower" in bounds.volumes):
            assert 0 <= bounds.volumes[name + "_lower"] <= bounds.volumes[name] <= bounds.volumes[name + "_upper"]


def test_losses_match_a_worked_example():
    case = segmented(torch.tensor([[[5.0, 2, 0.5, 0.5, -0.5, -2, -5]]]), torch.tensor([[[1, 0, 0, 0, 1, 1, 0]]]))
    found = TASK.achieved(case, TASK.bounds(case.prediction, {"outer": 1.0, "inner": 1.0, "volume": 0.1}))
    assert found == pytest.approx({"loss_outer": 1 / 3, "outer_ratio": 5 / 3, "loss_inner": 1 / 4, "loss_volume": 1})


def test_a_structure_in_neither_mask_enters_no_loss_and_no_quality():
    logits, label = torch.full((1, 4, 4), -9.0), torch.zeros(1, 4, 4)
    logits[0, 0, :2], label[0, 0, 1:3] = 9, 1  # half right
    logits[0, 1, 0] = 9  # invented
    label[0, 2, 0] = 1  # missed, so it has no bounds and counts against its case
    case = segmented(logits, label, exclusive=False)
    expected = {"outer_1", *(f"{kind}_{number}" for kind in ("inner", "volume") for number in (1, 2))}
    assert set(TASK.losses(case)) == expected
    bounds = TASK.bounds(case.prediction, dict.fromkeys(TASK.bound_names(case.prediction), 1.0))
    assert {name[5:] for name in TASK.achieved(case, bounds) if name.startswith("loss_")} == expected
    assert TASK.quality(case) == pytest.approx(0.5 / 3)


@pytest.mark.parametrize("counts_empty", [False, True])
def test_a_case_that_rightly_has_nothing_is_no_failure_and_has_a_dice_only_by_convention(counts_empty):
    case, metrics = (
        segmented(-torch.ones(1, 1, 4), torch.zeros(1, 1, 4)),
        Segmentation(counts_empty=counts_empty).metrics({}),
    )
    found = metrics.summarise(metrics.measure(case))
    assert (
        TASK.quality(case) == 1 and found.get("dice") == (1 if counts_empty else None) and "nonempty_dice" not in found
    )


def test_a_class_without_a_threshold_gets_no_bounds():
    bounds = TASK.bounds(categorical(torch.randn(2, 3, 5, 5)), {"outer_1": 0.0, "inner_1": 0.0})
    assert bounds.upper[:, 0].any() and not bounds.upper[:, 1].any()
    assert not bounds.lower[:, 1].any()
    assert set(bounds.volumes) == {"volume_1", "volume_2"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_temperature_undoes_a_known_overconfidence(kind):
    channels, exclusive = KINDS[kind]
    logits = 2 * torch.randn(1, channels, 100, 100)
    case = segmented(3 * logits, sampled_label(logits, exclusive), exclusive, plain_logits=logits / 2)
    assert TASK.scales(TASK.scale_statistics(case)) == pytest.approx({"scale": 3, "plain_temperature": 0.5}, rel=0.06)


def test_perfect_labels_do_not_drive_the_temperature_to_zero():
    logits = torch.randn(1, 1, 8, 8)
    assert TASK.scales(TASK.scale_statistics(segmented(logits, logits > 0)))["scale"] == pytest.approx(0.25)


def test_fitness_gives_the_nll_after_temperature_scaling():
    logits = 2 * torch.randn(4, 3, 30, 30)
    label = sampled_label(logits, True)
    fitness = TASK.fitness(lambda images: 4 * images, list(zip(logits.split(3), label.split(3), strict=True)))
    assert fitness.nll == pytest.approx(float(F.cross_entropy(logits, label[:, 0])), abs=2e-3)
    assert fitness.quality == pytest.approx(
        np.mean([TASK.quality(segmented(logits[[i]], label[[i]])) for i in range(4)])
    )


def test_soft_dice_compares_the_probabilities_with_their_own_mask():
    scores = TASK.scores(categorical(torch.tensor([[[0.9, 0.7, 0.2]]]).logit()), None)
    assert float(scores["soft_dice"]) == pytest.approx(2 * 1.6 / (2 + 1.8))


@pytest.mark.parametrize("logit", [-1000.0, 1000.0])
def test_scores_of_an_empty_or_a_full_prediction_are_finite(logit):
    logits = torch.full((2, 1, 4, 4), logit)
    scores = TASK.scores(categorical(logits, agreement=torch.ones(2), mutual_information=0 * logits), None)
    assert torch.stack(list(scores.values())).isfinite().all()
    assert set(TASK.detectors) <= set(scores)
