import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from uqmed.structures import Mask
from uqmed.structures.surfaces import compare_surfaces, signed_distance


def box(shape, *spans):
    values = np.zeros(shape, bool)
    values[tuple(slice(*span) for span in spans)] = True
    return Mask.of(values)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("shape", "spacing"), [((20, 18, 12), (0.8, 1.1, 2.5)), ((30, 24), (1.0, 0.6))])
@pytest.mark.parametrize("seed", range(3))
def test_surface_dice_and_hd95_are_monais(shape, spacing, seed):
    noise = np.random.default_rng(seed).normal(size=(2, *shape))
    masks = [ndimage.gaussian_filter(noise[0] + share * noise[1], 2) > 0.05 for share in (0, 0.8)]
    found = compare_surfaces(*map(Mask.of, masks), shape, np.array(spacing), 2.0)
    pair = [torch.from_numpy(mask)[None, None] for mask in masks]
    options = {"include_background": True, "spacing": spacing}
    assert found.surface_dice == pytest.approx(float(compute_surface_dice(*pair, [2.0], **options)), abs=1e-6)
    assert found.hd95 == pytest.approx(float(compute_hausdorff_distance(*pair, percentile=95, **options)), abs=1e-5)


def test_a_truth_that_reaches_further_gives_an_outward_margin_in_millimetres():
    shape, spacing = (30, 30, 30), np.array([1.0, 1.0, 2.0])
    small, large = box(shape, (5, 25), (5, 25), (5, 20)), box(shape, (5, 25), (5, 25), (5, 23))
    assert compare_surfaces(small, large, shape, spacing, 2.0)[2:] == (0, 6)
    assert compare_surfaces(large, small, shape, spacing, 2.0)[2:] == (6, 0)


def test_an_outline_that_only_unannotated_voxels_make_sets_no_margin():
    shape = (30, 30, 30)
    mask, ignored = box(shape, (5, 25), (5, 25), (5, 25)), box(shape, (0, 30), (0, 30), (15, 30))
    assert compare_surfaces(mask, mask - ignored, shape, np.ones(3), 2.0, ignored)[2:] == (0, 0)


def test_the_signed_distance_outside_is_scipys_less_half_a_voxel():
    mask, spacing = box((12, 12, 12), (3, 7), (4, 9), (2, 6)).within((slice(0, 12),) * 3), np.array([1.0, 1.5, 2.0])
    found = signed_distance(mask, spacing)
    assert (found[mask] < 0).all()
    np.testing.assert_allclose(found[~mask], ndimage.distance_transform_edt(~mask, spacing)[~mask] - 0.5, atol=1e-4)
