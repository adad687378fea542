import numpy as np
import pytest

from tests.io.makers import make_affine, make_volume, reorient
from uqmed.errors import InputError
from uqmed.io import Scan, covered, resample_like

LIKE = Scan(make_volume()[None].astype(np.float32), make_affine())


def ramp(shape, affine):
    """A linear function of position, which linear interpolation keeps."""
    indices = np.stack([*np.indices(shape), np.ones(shape)], -1)
    return Scan((indices @ affine.T @ (1, 2, -3, 0))[None].astype(np.float32), affine)


def test_flips_and_permutations_are_exact():
    array, affine = reorient(LIKE.array[0], LIKE.affine, (1, 2, 0), (True, False, True))
    turned = Scan(array[None], affine)
    assert np.array_equal(resample_like(turned, LIKE).array, LIKE.array)
    assert covered(turned, LIKE) is None


def test_another_grid_is_interpolated_linearly():
    other = ramp((40, 40, 40), make_affine((1.3, -1.2, 1.5), (0, 0, 0), (-55, 35, 15)))
    result = resample_like(other, LIKE)
    assert np.allclose(result.array, ramp(LIKE.shape, LIKE.affine).array, atol=1e-3)
    assert np.array_equal(result.affine, LIKE.affine)
    assert covered(other, LIKE) is None


def test_what_lies_outside_the_field_of_view_is_zero_and_reported():
    slab = Scan(LIKE.array[..., :3], LIKE.affine)
    inside = covered(slab, LIKE)
    assert inside[..., :3].all() and not inside[..., 3:].any()
    assert np.allclose(resample_like(slab, LIKE).array, LIKE.array * inside, atol=1e-4)


def test_images_that_do_not_overlap_are_refused():
    with pytest.raises(InputError, match="do not overlap"):
        resample_like(Scan(LIKE.array, make_affine(origin=(500, 0, 0))), LIKE)


def test_pictures_must_have_one_size():
    picture = Scan(np.ones((3, 4, 6), np.float32), np.eye(4))
    assert np.array_equal(resample_like(picture, Scan(picture.array[:1], np.eye(4))).array, picture.array)
    with pytest.raises(InputError, match="4×6 and 6×4"):
        resample_like(Scan(np.ones((3, 6, 4)), np.eye(4)), picture)
