import json

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from tests.report.makers import block, noise, pixels, regression, segmentation, stored, unit
from uqmed.report import Previews
from uqmed.tasks.base import Bounds
from uqmed.tasks.mask_bounds import MaskBounds

SMALL = regression(noise(1, 8, 8))


def preview_of(observation, bounds=None, affine=None):
    previews = Previews()
    previews.add("case", observation, bounds or Bounds(), affine, review=True, expected_quality=None)
    return previews.export("case")


def kept(previews, ids):
    return [case_id for case_id in ids if previews.export(case_id) is not None]


@pytest.mark.parametrize("seed", range(3))
def test_the_worst_cases_and_a_few_accepted_ones_are_kept_in_any_order(seed):
    previews = Previews(max_cases=10)
    for number in np.random.default_rng(seed).permutation(60).tolist():
        previews.add(str(number), SMALL, Bounds(), None, review=number < 30, expected_quality=number)
    assert kept(previews, map(str, range(30))) == list("01234567")
    assert len(kept(previews, map(str, range(30, 60)))) == 2


def test_accepted_cases_take_the_room_that_reviews_leave():
    previews = Previews(max_cases=10)
    for number in range(30):
        previews.add(str(number), SMALL, Bounds(), None, review=number == 29, expected_quality=1)
    assert previews.count == 10
    assert previews.export("29") is not None


def test_the_bytes_stay_within_the_budget_and_no_estimate_counts_as_the_worst():
    size = len(json.dumps(preview_of(SMALL)))
    previews = Previews(max_bytes=int(2.5 * size))
    for case_id, expected in {"a": 0.3, "b": 0.1, "c": None, "d": 0.2}.items():
        previews.add(case_id, SMALL, Bounds(), None, review=True, expected_quality=expected)
    assert kept(previews, "abcd") == ["b", "c"]


def test_planes_give_way_before_cases_do_and_those_of_accepted_structures_first():
    size = (8, 8, 8)
    observation = stored(size, *(block(size, (at, at + 1), (2, 6), (2, 6)) for at in range(8)))
    units = [unit(at, expected) for at, expected in enumerate([0.9, 0.5, 0.4, 0.3, 0.2, 0.1, 0.8, 0.95])]

    def filled(budget):
        previews = Previews(max_bytes=int(budget))
        for case_id in "ab":
            previews.add(case_id, observation, Bounds(), np.eye(4), review=True, expected_quality=0.1, units=units)
        pictures = [previews.export(case_id) for case_id in kept(previews, "ab")]
        assert sum(len(json.dumps(one)) for one in pictures) <= budget
        return pictures

    whole = filled(1e9)[0]
    total, one = 2 * len(json.dumps(whole)), 2 * len(json.dumps(whole["planes"]["7"]))
    for fewer, left in ((0.5, "5432160"), (3.5, "5432"), (4.5, "543")):
        assert ["".join(picture["planes"]) for picture in filled(total - fewer * one)] == [left, left]
    assert ["".join(picture["planes"]) for picture in filled(total - 6 * one)] == ["543"]


def test_a_case_that_would_not_be_kept_is_not_drawn(monkeypatch):
    drawn = []
    monkeypatch.setattr("uqmed.report.previews.render", lambda *case: drawn.append(case) or {})
    previews = Previews(max_cases=3)
    for number in range(50):
        previews.add(str(number), SMALL, Bounds(), None, review=True, expected_quality=number)
    assert len(drawn) == 4


def test_a_case_that_is_added_again_counts_once():
    previews = Previews(max_cases=2)
    for case_id, review in (("a", False), ("a", True), ("a", True), ("b", True)):
        previews.add(case_id, SMALL, Bounds(), None, review=review, expected_quality=0.5)
    assert kept(previews, "ab") == ["a", "b"]


def test_pictures_survive_json_for_a_resumed_run():
    mask = block((100, 100, 4), (10, 14), (10, 14), (1, 3))
    exported, previews = preview_of(segmentation(mask, mask - 0.5, mask), affine=np.eye(4)), Previews()
    previews.restore("a", json.loads(json.dumps(exported, allow_nan=False)), review=True, expected_quality=0.5)
    previews.restore("b", None, review=True, expected_quality=0.1)
    assert (previews.export("a"), previews.export("b")) == (exported, None)


def test_error_and_uncertainty_share_one_scale():
    image = torch.zeros(1, 1, 8, 8)
    preview = preview_of(regression(image, label=image - 4, std=image + 1))
    assert preview["top"] == 4
    assert [pixels(preview["layers"][name][0]).max() for name in ("error", "uncertainty")] == [255, 64]


def test_slices_follow_the_object_and_open_at_the_most_uncertain():
    mask = block((12, 12, 200), (4, 8), (4, 8), (100, 130))
    logits = 20 * mask - 10
    logits[..., 117] /= 10
    preview = preview_of(segmentation(mask, logits), affine=np.eye(4))
    assert preview["slices"] == sorted(set(preview["slices"]) & set(range(100, 130)))
    assert (len(preview["slices"]), preview["slices"][preview["start"]]) == (9, 117)


def test_slices_of_air_are_left_out():
    head = noise(1, 12, 12, 40) * block((12, 12, 40), (0, 12), (0, 12), (20, 40))
    assert min(preview_of(regression(head), affine=np.eye(4))["slices"]) >= 20


def test_empty_masks_and_a_flat_image_are_ordinary():
    nothing = torch.zeros(1, 1, 6, 6, 3)
    observation = segmentation(nothing, nothing - 5, nothing)
    preview = preview_of(observation, MaskBounds(observation.prediction, {"outer": 1}), np.eye(4))
    assert (preview["bits"], preview["slices"]) == (["prediction", "reference", "outer"], [0, 1, 2])
    assert not pixels(preview["layers"]["masks"][0]).any()


@pytest.mark.parametrize("convert", [torch.Tensor.byte, torch.Tensor.bfloat16, MetaTensor, lambda image: image / 200])
def test_a_photograph_keeps_its_colours_in_any_type_and_range(convert):
    image = torch.tensor([200.0, 120, 40]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    preview = preview_of(segmentation(convert(image), torch.ones(1, 1, 8, 8)))
    assert pixels(preview["layers"]["input"][0])[0, 0].tolist() == [255, 153, 51]


def test_three_modalities_of_a_volume_are_not_taken_for_colours():
    preview = preview_of(segmentation(noise(3, 8, 8, 1), torch.ones(1, 1, 8, 8, 1)), affine=np.eye(4))
    assert pixels(preview["layers"]["input"][0]).shape == (8, 8)
    assert preview["notes"] == ["The first of the input's 3 channels is shown."]
