import itertools

import numpy as np
import pytest

from tests.io.makers import make_affine, make_volume, reorient
from uqmed.io import Scan, paste

GRID = Scan(make_volume()[None], make_affine())


def patch_at(start, shape):
    affine = GRID.affine.copy()
    affine[:, 3] = GRID.affine @ (*start, 1)
    return make_volume(shape, seed=1) + 1, affine


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_a_patch_that_overhangs_lands_on_its_voxels(order, dtype):
    values, affine = patch_at((-1, 4, 2), (3, 4, 1))
    expected = np.zeros(GRID.shape, dtype)
    expected[:2, 4:, 2:3] = values[1:, :2]
    turned, affine = reorient(values.astype(dtype), affine, order, (True, False, True))
    pasted = paste(np.stack([turned, turned]), Scan(turned[None], affine), GRID)
    assert pasted.dtype == dtype
    assert np.array_equal(pasted, [expected, expected])


@pytest.mark.parametrize("grid", [GRID, Scan(np.ones((3, 4, 6)), np.eye(4))])
def test_a_map_on_the_grid_itself_is_not_copied(grid):
    assert paste(grid.array, grid, grid) is grid.array


def test_a_patch_between_voxels_is_refused():
    values, affine = patch_at((0.5, 0, 0), (2, 2, 2))
    with pytest.raises(ValueError, match="does not lie on the voxels"):
        paste(values[None], Scan(values[None], affine), GRID)
