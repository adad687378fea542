import numpy as np
import pytest
from PIL import Image

from tests.data.folders import ONE, by_rater
from uqmed.data import find_cases, load_case
from uqmed.errors import InputError


@pytest.fixture
def nodule(tmp_path):
    folder = tmp_path / "LIDC-IDRI-0001" / "nodule-0"
    for place, kind in enumerate(("images", "mask-0", "mask-1", "mask-2", "mask-3")):
        (folder / kind).mkdir(parents=True)
        for number in (8, 9, 10):
            values = np.zeros((6, 8), np.uint8)
            values[number - 8, place] = 255
            Image.fromarray(values).save(folder / kind / f"slice-{number}.png")
    return folder


def loaded(nodule):
    (case,) = find_cases(nodule.parents[1], labelled=True, whole_nodules=True).cases
    assert (case.case_id, case.patient_id) == ("LIDC-IDRI-0001_nodule-0", "LIDC-IDRI-0001")
    return load_case(case, labels=ONE)


def test_a_nodules_pictures_are_one_volume_with_the_axes_of_a_cts_patches(nodule):
    found = loaded(nodule)
    assert not found.image.has_spacing and np.argwhere(found.image.array[0]).tolist() == [[0, k, k] for k in range(3)]
    assert np.argwhere(by_rater(found)).tolist() == [[rater, rater + 1, k, k] for rater in range(4) for k in range(3)]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "images/slice-9.png").unlink(), "lacks slice 9"),
        (lambda folder: (folder / "mask-2/slice-9.png").unlink(), "mask-2.slice-9.png does not exist"),
        (lambda folder: Image.new("L", (5, 5)).save(folder / "images/slice-9.png"), "slice-9.png differs"),
        (lambda folder: (folder / "images/slice-10.png").write_text("no"), "slice-10.png is no PNG"),
    ],
)
def test_a_nodule_that_is_not_whole_is_refused(nodule, spoil, words):
    spoil(nodule)
    with pytest.raises(InputError, match=words):
        loaded(nodule)
