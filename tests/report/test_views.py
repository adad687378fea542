from itertools import permutations, product

import numpy as np
import pytest
import torch

from tests.report.makers import block, noise
from uqmed.report.views import View
from uqmed.structures import Mask


def stored_as(volume, order, flips, spacing=(1, 1, 1)):
    """A volume in RAS order as a file with other axes would hold it, and that file's affine."""
    affine = np.diag([*spacing, 1.0])[:, [*order, 3]] @ np.diag([-1 if flip else 1 for flip in flips] + [1])
    array = volume.permute(0, 1, *(axis + 2 for axis in order))
    return array.flip([axis + 2 for axis, flip in enumerate(flips) if flip]), affine


def brightest(volume, affine):
    """The view, and the brightest voxel's row and column on the screen."""
    view = View.of(volume.shape[2:], affine)
    shown = view.sample(volume, np.arange(view.shape[0]), view.whole)
    return view, np.unravel_index(shown.argmax(), shown.shape)[2:]


def test_right_and_anterior_are_at_the_top_left_in_all_48_orientations():
    marked = block((10, 12, 8), (9, 10), (10, 11), (3, 4))
    for order, flips in product(permutations(range(3)), product((False, True), repeat=3)):
        view, place = brightest(*stored_as(marked, order, flips))
        assert (view.plane, view.edges, place) == ("axial", "ALPR", (1, 0))


@pytest.mark.parametrize(
    ("spacing", "plane", "place", "aspect"),
    [
        ((5, 1, 1), "sagittal", (4, 1), 12 / 8),
        ((2, 5, 1), "coronal", (4, 0), 20 / 8),
        ((1, 2, 5), "axial", (1, 0), 10 / 24),
    ],
)
def test_thick_slices_are_shown_as_acquired_with_their_true_aspect(spacing, plane, place, aspect):
    marked = block((10, 12, 8), (9, 10), (10, 11), (3, 4))
    view, found = brightest(*stored_as(marked, (2, 0, 1), (True, False, True), spacing))
    assert (view.plane, found) == (plane, place)
    assert view.aspect(view.whole) == pytest.approx(aspect)


def test_a_volume_of_one_slice_is_shown_in_that_slice():
    view = View.of((30, 1, 20), np.eye(4))
    assert (view.plane, view.shape) == ("coronal", (1, 20, 30))


def test_a_degenerate_affine_claims_no_orientation():
    view = View.of((4, 5, 6), np.zeros((4, 4)))
    assert (view.plane, view.edges) == (None, "")


def test_a_small_picture_is_shown_pixel_for_pixel():
    picture, view = noise(3, 5, 7), View.of((5, 7), None)
    np.testing.assert_array_equal(view.sample(picture, np.array([0]), view.whole), picture.numpy())


def test_a_large_picture_shrinks_and_its_masks_stay_masks():
    mask, view = block((1000, 2000), (0, 500), (0, 2000)).bool(), View.of((1000, 2000), None)
    shown = view.sample(mask, np.array([0]), view.whole)
    assert (shown.shape, shown.dtype, shown.mean()) == ((1, 1, 192, 384), bool, 0.5)


def test_a_coarser_input_covers_the_same_field():
    view = View.of((4, 4), None)
    shown = view.sample(torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), np.array([0]), view.whole)
    np.testing.assert_array_equal(shown[0, 0], np.kron([[1, 2], [3, 4]], np.ones((2, 2))))


def test_a_close_up_holds_the_object_and_is_framed_where_the_screen_shows_it():
    mask = block((200, 200, 3), (195, 200), (0, 4), (1, 2)).bool()  # right and posterior
    view = View.of(mask.shape[2:], np.eye(4))
    slices, *tight = view.spans(Mask.of(mask[0, 0].numpy()).box)
    box = view.around(tight)
    assert view.sample(mask, np.array(slices), box).sum() == 20
    assert view.place(box) == pytest.approx([0.76, 0, 0.24, 0.24])
