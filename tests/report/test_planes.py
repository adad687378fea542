from itertools import permutations, product

import numpy as np
import pytest

from tests.report.makers import block, noise, pixels, previews_of, segmentation, stored, unit
from uqmed.report.places import most_doubtful, with_worst_lesions
from uqmed.structures.rows import LESIONS, STRUCTURES

SIZE = (30, 30, 30)
CUBE = block(SIZE, (4, 15), (4, 15), (4, 15))
NOTHING = 0 * CUBE


def place(observation, row):
    reference = None if observation.label is None else observation.annotation.masks[0]
    return most_doubtful(observation.prediction, row, reference)


def planes_of(observation, affine, row):
    return previews_of(observation, affine, units=[row]).export("a")["planes"]["0"]["views"]


def test_a_mask_alone_is_shown_at_its_middle_and_says_so():
    voxel, words = place(stored(SIZE, CUBE), unit(0))
    assert voxel == [9, 9, 9] and "middle" in words


def test_a_speck_far_away_is_the_place_only_of_an_implausible_structure():
    observation = stored(SIZE, CUBE + block(SIZE, (27, 28), (25, 26), (3, 4)))
    assert place(observation, unit(0, finding="Too long.")).voxel == [27, 25, 3]
    assert CUBE[0, 0, *place(observation, unit(0)).voxel]


def test_folds_point_at_their_dispute():
    fold = CUBE + block(SIZE, (15, 18), (6, 9), (10, 13))
    assert place(stored(SIZE, CUBE, folds=[[CUBE], [fold]]), unit(0)).voxel == [16, 7, 11]


def test_probabilities_point_at_their_doubt():
    logits = 20 * CUBE - 10 - 9.9 * block(SIZE, (5, 8), (11, 14), (8, 11))
    assert place(segmentation(CUBE, logits), unit(0)).voxel == [6, 12, 9]


def test_a_missing_structure_is_sought_at_its_label_or_else_where_it_usually_lies():
    missing = unit(0, finding="Missing.", _usual_place=[20.0, 21.0, 22.0])
    assert place(stored(SIZE, NOTHING, labels=[CUBE]), missing).voxel == [9, 9, 9]
    assert place(stored(SIZE, NOTHING), missing) == ([20, 21, 22], "where it usually lies")
    assert (
        place(stored(SIZE, NOTHING), missing | {"_usual_place": [20, 21, 99]}).words == "the nearest edge of the scan"
    )
    assert place(stored(SIZE, NOTHING), missing | {"_usual_place": [None] * 3}).words == "the middle of the scan"


def test_the_least_likely_doubted_lesion_is_the_place():
    kinds = [("keep", 0.9), ("doubt", 0.2), ("doubt", 0.6), ("", None)]
    lesions = [
        {"structure": "s0", "lesion": at + 1, "decision": decision, "chance": chance, "volume": 9}
        | {"i": at, "j": 2, "k": 3}
        for at, (decision, chance) in enumerate(kinds)
    ]
    (row,) = with_worst_lesions({STRUCTURES: [unit(0)], LESIONS: lesions})
    assert place(stored(SIZE, CUBE), row) == ([1, 2, 3], "lesion 2")


def test_image_mask_and_mark_meet_in_the_right_corner_of_each_plane_in_all_48_orientations():
    marked = block((10, 12, 8), (8, 9), (10, 11), (1, 2))  # right, anterior and inferior
    expected = {"axial": (1, 1), "coronal": (6, 1), "sagittal": (6, 1)}
    for order, flips in product(permutations(range(3)), product((False, True), repeat=3)):
        affine = np.eye(4)[:, [*order, 3]] @ np.diag([-1 if flip else 1 for flip in flips] + [1])
        volume = marked.permute(0, 1, *(axis + 2 for axis in order))
        volume = volume.flip([axis + 2 for axis, flip in enumerate(flips) if flip])
        views = planes_of(stored(tuple(volume.shape[2:]), volume, image=volume), affine, unit(0))
        assert [view["plane"] for view in views] == list(expected)
        for view in views:
            image, mask = pixels(view["input"])[..., 0], pixels(view["masks"])
            found = [np.unravel_index(each.argmax(), each.shape) for each in (image, mask)]
            assert [*found, tuple(np.multiply(view["mark"], mask.shape).astype(int))] == [expected[view["plane"]]] * 3


def test_a_single_slice_has_no_other_planes():
    square = block((8, 8, 1), (2, 5), (2, 5), (0, 1))
    assert "planes" not in previews_of(stored((8, 8, 1), square), np.eye(4), units=[unit(0)]).export("a")


def test_soft_tissue_keeps_its_contrast_between_air_and_bone():
    image = 60 * CUBE + 1500 * block(SIZE, (20, 25), (0, 30), (0, 30)) - 1000 * block(SIZE, (25, 30), (0, 30), (0, 30))
    axial = pixels(planes_of(stored(SIZE, CUBE, image=image), np.eye(4), unit(0))[0]["input"])[..., 0].astype(int)
    assert axial[20, 20] - axial[5, 20] > 2 * 255 * 60 / 2500


@pytest.mark.parametrize(("image", "is_blank"), [(None, True), (noise(1, *SIZE), False)])
def test_hard_masks_show_no_map_of_uncertainty_and_say_if_they_have_no_image(image, is_blank):
    preview = previews_of(stored(SIZE, CUBE, image=image), np.eye(4)).export("a")
    assert "uncertainty" not in preview["layers"]
    assert any("no image" in note for note in preview["notes"]) is is_blank
