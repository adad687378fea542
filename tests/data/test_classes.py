import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.data import folders
from uqmed.cli.check import check
from uqmed.data import assign_splits, find_cases, load_case
from uqmed.data.case import ClassList
from uqmed.data.classes import indicators
from uqmed.errors import InputError
from uqmed.io import npz


def write_npz(path, shape=(6, 5, 3), columns=1, **changes):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 20), ("val", 4), ("test", 4)):
        arrays[f"{split}_images"] = rng.integers(0, 256, (count, *shape), np.uint8)
        arrays[f"{split}_labels"] = rng.integers(0, 2, (count, columns), np.uint8)
    np.savez_compressed(path, **arrays | changes)
    return arrays | changes


def write_pictures(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4), np.uint8)).save(folder / name)


def listed_with(folder, *labels):
    names = [f"nevus/{number}.png" for number in range(len(labels))]
    write_pictures(folder, *names)
    (folder / "dataset.csv").write_text("\n".join(["image,label", *map(",".join, zip(names, labels, strict=True))]))
    return find_cases(folder, labelled=True).cases


@pytest.mark.parametrize(("shape", "axes"), [((6, 5, 3), (3, 6, 5)), ((6, 5), (1, 6, 5)), ((6, 5, 4), (1, 6, 5, 4))])
def test_an_npz_gives_the_rows_that_numpy_does(shape, axes, tmp_path):
    arrays = write_npz(tmp_path / "breastmnist_224.npz", shape)
    case = find_cases(tmp_path, labelled=True).select("val")[2]
    image = load_case(case, labels=None).image.array
    assert image.shape == axes and np.array_equal(np.moveaxis(image, 0, -1).squeeze(), arrays["val_images"][2])
    assert case.classes == (["malignant", "normal or benign"][arrays["val_labels"][2, 0]],)


def test_a_large_array_is_decompressed_once_and_never_held_whole(tmp_path, monkeypatch):
    images = write_npz(tmp_path / "large.npz", (40, 40))["train_images"]
    cases, sizes, read = find_cases(tmp_path, labelled=True).select("train"), [], zipfile.ZipExtFile.read
    monkeypatch.setattr(npz, "_HELD_WHOLE", 0)
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda file, size: sizes.append(size) or read(file, size))
    assert np.array_equal([load_case(case, labels=None).image.array[0] for case in cases], images)
    assert max(sizes) == images[0].nbytes and sum(sizes) < 1.05 * images.nbytes
    assert np.array_equal(load_case(cases[3], labels=None).image.array[0], images[3])


def test_several_labels_of_an_npz_come_back_and_calibration_spares_test(tmp_path):
    labels = write_npz(tmp_path / "own.npz", columns=3)["test_labels"]
    cohort = assign_splits(find_cases(tmp_path / "own.npz", labelled=True), purpose="train", seed=0, saved=None)
    assert np.array_equal([indicators(case, case.class_list) for case in cohort.select("test")], labels)
    assert {case.images[0].index[0] for case in cohort.select("calibration")} == {"train_images"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_objects_are_refused_unread(tmp_path):
    write_npz(tmp_path / "a.npz", val_labels=np.array([Trap(tmp_path / "sprung")] * 4))
    with pytest.raises(InputError, match="pickled objects in val_labels"):
        find_cases(tmp_path, labelled=True)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"val_labels": np.zeros((3, 1))}, "val_images of 4×6×5×3 and val_labels of 3×1"),
        ({"val_labels": np.full((4, 1), -1)}, "holds -1"),
        ({"val_labels": np.zeros((4, 2))}, "different numbers of labels"),
        ({"val_labels": np.array(["a"] * 4)}, "no array of numbers"),
    ],
)
def test_a_malformed_npz_is_refused(changes, words, tmp_path):
    write_npz(tmp_path / "a.npz", **changes)
    with pytest.raises(InputError, match=words):
        find_cases(tmp_path, labelled=True)


def test_several_files_are_named_and_a_cut_download_is_recognised(tmp_path):
    for name in ("dermamnist.npz", "chestmnist.npz"):
        write_npz(tmp_path / name)
    with pytest.raises(InputError, match="chestmnist.npz, dermamnist.npz. Give the path of one"):
        find_cases(tmp_path, labelled=True)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:500])
    with pytest.raises(InputError, match="chestmnist.npz is truncated"):
        find_cases(tmp_path, labelled=True)


def test_class_folders_are_found_with_and_without_splits(tmp_path):
    write_pictures(tmp_path, "train/10/a.png", "train/2/a.png", "train/2/deeper/b.jpg", "Validation/2/a.png")
    cases = find_cases(tmp_path, labelled=True).cases
    assert sorted((case.split, *case.classes) for case in cases) == [
        ("train", "10"),
        *[("train", "2")] * 2,
        ("val", "2"),
    ]
    assert cases[0].class_list == ClassList(("2", "10"), False) and len({case.case_id for case in cases}) == 4
    assert {case.split for case in find_cases(tmp_path / "train", labelled=True).cases} == {None}


def test_folders_of_images_and_masks_are_no_classes(tmp_path):
    write_pictures(tmp_path, "images/a.png", "masks/a.png")
    with pytest.raises(InputError, match="no labelled data set"):
        find_cases(tmp_path, labelled=True)


def test_a_tables_classes_stay_text_even_beside_a_folder_of_their_name(tmp_path):
    cases = listed_with(tmp_path, "nevus", "NA", "007", "2.0", "true")
    assert [case.classes for case in cases] == [("nevus",), ("NA",), ("007",), ("2",), ("true",)]
    with pytest.raises(InputError, match="is a class, and this model needs a file"):
        load_case(cases[0], labels="mask")


def test_a_table_gives_several_labels_or_none(tmp_path):
    cases = listed_with(tmp_path, "mass|edema", "No Finding", "mass; hernia", "")
    assert cases[0].class_list == ClassList(("edema", "hernia", "mass"), True)
    assert [indicators(case, case.class_list).tolist() for case in cases[:3]] == [[1, 0, 1], [0, 0, 0], [0, 1, 1]]
    assert "empty" in cases[3].problem


def test_a_number_is_a_place_only_among_names_that_are_no_numbers(tmp_path):
    (case,) = listed_with(tmp_path, "0")
    assert indicators(case, ClassList(("nevus", "melanoma"), False)).tolist() == [1, 0]
    with pytest.raises(InputError, match="The class '0' is unknown: the model has '1', '2'"):
        indicators(case, ClassList(("1", "2"), False))


def test_check_counts_the_classes_and_finds_one_that_only_test_has(tmp_path, capsys):
    write_pictures(tmp_path, "train/nevus/a.png", "train/nevus/b.png", "train/other/c.png", "test/Nevus/d.png")
    assert check(tmp_path) == 1
    text = capsys.readouterr().out
    assert "nevus (2 cases), other (1 case)" in text and "'Nevus' stands in the split test alone" in text


def labelled_table(folder, *labels, last_row=""):
    rows = [f'{folders.picture(folder / f"{number}.png").name},"{label}"' for number, label in enumerate(labels)]
    return folders.table(folder, "\n".join(["image,label", *rows, last_row]))


@pytest.mark.parametrize(
    ("labels", "names"),
    [(("0E+00", "1.0E+01", "2.000000000000000000e+00", "２"), ("0", "2", "10")), (("é", "e\u0301", "f"), ("f", "é"))],
)
def test_a_class_is_the_same_however_a_program_wrote_it(tmp_path, labels, names):
    assert find_cases(labelled_table(tmp_path, *labels), labelled=True).cases[0].class_list.names == names


@pytest.mark.parametrize("gap", ["NaN", "n/a", "NA", "#N/A", "#DIV/0!", "NULL"])
def test_missing_values_and_totals_are_no_classes(tmp_path, gap):
    cases = find_cases(labelled_table(tmp_path, 0, 1, gap, last_row="Total,14"), labelled=True).cases
    assert cases[0].class_list.names == ("0", "1")
    assert "missing value" in cases[2].problem


@pytest.mark.parametrize("odd", ["Mass", "mass.", "ｍａｓｓ", "mass, edema", "['mass', 'edema']"])
def test_a_class_that_repeats_others_is_refused(tmp_path, odd):
    with pytest.raises(InputError, match=r"look like one|looks like several"):
        find_cases(labelled_table(tmp_path, "mass", "edema", odd), labelled=True)
    assert not find_cases(tmp_path, labelled=False).cases[2].problem


def test_a_class_of_one_case_is_noted(tmp_path):
    cohort = find_cases(labelled_table(tmp_path, *["HER2+", "HER2-"] * 10, "HRE2+"), labelled=True)
    assert "Only one case has the class 'HRE2+'" in " ".join(cohort.notes)
