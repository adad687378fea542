import numpy as np
import pytest

from uqmed.calibration.atlas import Atlas
from uqmed.structures import Structures
from uqmed.structures.shapes import COLUMNS, Space

NAMES, SPACE = Structures.numbered(2, ["lungs", "liver"]), Space((100, 100, 100), np.eye(4))


def shapes(lungs_z=80, **of_lungs):
    table = np.zeros((2, len(COLUMNS)))
    table[:, :3] = (50, 50, lungs_z), (50, 50, lungs_z - 60)
    table[0, [COLUMNS.index(name) for name in of_lungs]] = list(of_lungs.values())
    return table


def fitted(cases):
    return Atlas.fit(np.repeat(cases, 2, axis=0), np.arange(len(cases)).repeat(2), [(case, SPACE) for case in cases])


def objection(atlas, case):
    return atlas.objections(case, atlas.deviations(case), NAMES, True)[0]


@pytest.mark.parametrize(("patients", "finding"), [(1, "lungs is in pieces"), (2, "")])
def test_what_two_fitting_patients_show_is_plausible(patients, finding):
    atlas = fitted([shapes(pieces=0.45 * (number < patients)) for number in range(12)])
    assert objection(atlas, shapes(pieces=0.45)).partition(",")[0] == finding


def test_a_structure_that_the_scans_edge_cuts_is_partial_and_not_too_small():
    atlas = fitted([shapes()] * 12)
    assert "0.14 times" in objection(atlas, shapes(volume=-2)) and not objection(atlas, shapes(volume=-2, cut_z=1))


@pytest.mark.parametrize(("lungs_z", "is_expected"), [(80, True), (30, False)])
def test_a_structure_is_missed_only_where_its_place_is_in_the_scan(lungs_z, is_expected):
    case = shapes(lungs_z)
    case[1] = np.nan
    assert fitted([shapes()] * 12).is_expected(case, SPACE)[1] == is_expected


@pytest.mark.parametrize(
    ("alignments", "flagged"),
    [([0.1, 0.3, 0.5, np.nan], 3), ([0.1, np.nan, np.nan, 0.6], 2), ([0.1, 0.6, 0.6, 0.6], 0), ([0.6, 0.6, 0.6, 0], 0)],
)
def test_outlines_that_miss_the_images_edges_may_be_of_another_image_with_their_lesions(alignments, flagged):
    usual, names = np.zeros((4, len(COLUMNS))), Structures.numbered(4, ["a", "b", "c", "cyst"]).choosing(None, ["cyst"])
    usual[:, 0], usual[:, COLUMNS.index("alignment")] = (20, 40, 60, 80), 0.6
    atlas, case = fitted([usual] * 12), usual.copy()
    case[:, COLUMNS.index("alignment")] = alignments
    case[np.isnan(alignments)] = np.nan
    texts = atlas.objections(case, atlas.deviations(case), names, True)
    assert sum("another image" in text for text in texts) == sum(map(bool, texts)) == flagged
