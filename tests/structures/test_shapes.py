import numpy as np
import pytest

from tests.io.makers import make_affine, reorient
from uqmed.structures import Mask
from uqmed.structures.shapes import CUT, PLACE, SPREAD, Space, columns, describe

SHAPE = (30, 24, 20)


def brick():
    values = np.zeros(SHAPE, bool)
    values[4:14, 6:12, 5:9] = True
    return values


def test_a_brick_has_its_closed_forms():
    (found,) = describe([Mask.of(brick())], Space(SHAPE, np.diag([1.0, 2.0, 3.0, 1.0])))
    sides = np.array([10, 12, 12])
    assert np.exp(columns(found, "volume", "area")) == pytest.approx([sides.prod(), 2 * (120 + 120 + 144)])
    assert np.exp(columns(found, *SPREAD)) == pytest.approx(sides / 12**0.5, rel=1e-4)
    assert columns(found, *PLACE) == pytest.approx([8.5, 17, 19.5])
    assert columns(found, *CUT, "pieces", "exposure", "skew_x") == pytest.approx([0, 0, 0, 0, 1, 0])


def test_the_order_of_a_files_axes_changes_nothing():
    labels, image = brick().astype(np.uint8), np.random.default_rng(0).normal(size=SHAPE)
    labels[14:17, 6:9, 5:9], labels[17:, 6:9, 5:7] = 1, 2

    def described(order, flips):
        (values, affine), (turned, _) = (reorient(each, make_affine(), order, flips) for each in (labels, image))
        return describe([Mask.of(values == 1), Mask.of(values == 2)], Space(values.shape, affine), turned)

    np.testing.assert_allclose(described((2, 0, 1), (1, 0, 1)), described((0, 1, 2), (0, 0, 0)), atol=1e-5)


@pytest.mark.parametrize("spacing", [(2, 2, 2), (1, 1.5, 2), (1, 1, 8)])
def test_alignment_is_1_on_an_edge_of_either_contrast_and_0_by_chance(spacing):
    space = Space((60, 50, 40), np.diag([*spacing, 1.0]))
    offsets = (np.moveaxis(np.indices(space.shape), 0, -1) - (30, 25, 20)) * spacing
    distance = np.linalg.norm(offsets[..., space.fine_axes], axis=-1)
    ball = [Mask.of(distance < 22)]

    def found(image):
        return columns(describe(ball, space, image), "alignment").item()

    assert found(distance) == pytest.approx(found(900 - 40 * distance)) and found(distance) > 0.9
    assert abs(found(offsets[..., 0] + offsets[..., 1])) < 0.1 and found(np.full(space.shape, 0.3)) == 0
    assert abs(found(np.random.default_rng(0).normal(size=space.shape))) < 0.2


def test_a_far_speck_counts_as_a_piece_and_leaves_the_extent():
    specked, space = brick(), Space(SHAPE, np.eye(4))
    specked[28, 22, 18] = True
    clean, found = (describe([Mask.of(values)], space)[0] for values in (brick(), specked))
    assert columns(found, *PLACE, *SPREAD) == pytest.approx(columns(clean, *PLACE, *SPREAD))
    assert columns(found, "pieces") == pytest.approx(1 / 241)
