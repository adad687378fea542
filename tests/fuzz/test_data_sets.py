"""Damaged data sets give findings or a clear error."""

import io
import json
import shutil
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from tests.data import folders
from tests.fuzz.mutations import WORDS, damaged_bytes, damaged_json, damaged_text, fuzz
from uqmed.cli.check import check
from uqmed.data import SPLITS, Case, Cohort, Pseudonyms, assign_splits, find_cases
from uqmed.errors import InputError
from uqmed.io import DicomSeries

pytestmark = pytest.mark.slow

TABLES = {
    "masks": "case_id,patient_id,image,label,split,site\n1,a,a.nii,m.nii,train,x\n2,b,b.nii,m.nii,test,y\n",
    "classes": "image;label;split\na.png;mass|edema;train\nb.png;none;val\nc.png;2.0;test\n",
    "positions": "image_1,image_2,label_1,label_2,x_mm,y_mm,z_mm,group\na.nii,b.nii,m.nii,m.nii,30.5,-14,43,g\n",
    "series": "image,label,prediction\nct,m.nii,a.nii\nct/001.dcm,m.nii,b.nii\n",
}
DESCRIPTIONS = {
    "decathlon": {
        "modality": {"0": "MR"},
        "labels": {"0": "background", "1": "organ"},
        "training": [{"image": "./imagesTr/a.nii", "label": "./labelsTr/a.nii"}],
        "validation": [{"image": ["imagesTr/b_0000.nii"], "label": "labelsTr/b.nii"}],
        "test": ["./imagesTs/c.nii"],
    },
    "nnunet": {"channel_names": {"0": "MR"}, "labels": {"background": 0, "organ": [1, 2]}, "file_ending": ".nii"},
    "elsewhere": {"dataset": {"a": {"images": ["imagesTr/a_0000.nii"], "label": "labelsTr/a.nii"}}},
}
TREES = {
    "ixi": [f"IXI-{kind}/IXI00{n}-Guys-0828-{kind}.nii" for n in (1, 2) for kind in ("T1", "T2")],
    "isic": ["ISIC-2017_Training_Data/ISIC_1.png", "ISIC-2017_Training_Part1_GroundTruth/ISIC_1_segmentation.png"],
    "lidc": [f"LIDC-IDRI-1/nodule-0/{kind}/slice-0.png" for kind in ("images", *(f"mask-{n}" for n in range(4)))],
    "classes": [f"{split}/{name}/a.png" for split in ("train", "test") for name in ("mass", "edema")],
    "nnunet": ["dataset.json", "imagesTr/a_0000.nii", "labelsTr/a.nii"],
}


def read_all(folder):
    """``check`` reads every case, and has to list even a fault of the whole data set."""
    try:
        check(folder)
    except InputError as error:
        raise AssertionError(error) from error
    with suppress(InputError):
        find_cases(folder, labelled=False)
    assign_splits(find_cases(folder, labelled=True), purpose="adapt", seed=0, saved=None)


def fuzz_file(examples, path, damage):
    def attempt(rng):
        path.write_bytes(damage(rng))
        read_all(path.parent)

    fuzz(examples, attempt)


@pytest.mark.parametrize("kind", TABLES)
def test_tables(tmp_path, kind):
    for name in "abc":
        folders.volume(tmp_path / f"{name}.nii")
        folders.picture(tmp_path / f"{name}.png")
    folders.mask(tmp_path / "m.nii")
    folders.series(tmp_path / "ct")
    assert check(folders.table(tmp_path, TABLES[kind])) == (kind == "classes") + (kind == "series")
    fuzz_file(10 if kind == "series" else 40, tmp_path / "dataset.csv", lambda rng: damaged_text(rng, TABLES[kind]))


@pytest.mark.parametrize("kind", DESCRIPTIONS)
def test_descriptions(tmp_path, kind):
    for name in "ab":
        folders.volume(tmp_path / f"imagesTr/{name}_0000.nii")
        folders.mask(tmp_path / f"labelsTr/{name}.nii")
    fuzz_file(30, tmp_path / "dataset.json", lambda rng: damaged_json(rng, DESCRIPTIONS[kind]))


@pytest.mark.parametrize("labels", [{"0": "background", "1": ["a", "b"], "2": "ignore"}, {"a": [1, 2], "b": 2}])
def test_lists_of_labels(tmp_path, labels):
    folders.volume(tmp_path / "a.nii")
    folders.mask(tmp_path / "m.nii")
    folders.mask(tmp_path / "masks/b.nii")
    folders.table(tmp_path, "image,label,prediction\na.nii,masks,m.nii\n")
    fuzz_file(40, tmp_path / "labels.json", lambda rng: damaged_json(rng, labels))


def test_lidc_xml(tmp_path):
    xml = folders.lidc_series(tmp_path, [[[folders.box(1, 60, 62), folders.box(1, 61, 62, "FALSE")]], []])
    text = xml.read_text()

    def damage(rng):
        if rng.random() < 0.3:
            return damaged_text(rng, text)
        parts = text.split(">")
        place = rng.choice([place for place, part in enumerate(parts) if part.find("<") > 0])
        parts[place] = rng.choice(WORDS) + parts[place][parts[place].index("<") :]
        return ">".join(parts).encode()

    fuzz_file(12, xml, damage)


def test_npz(tmp_path):
    def damage(rng):
        arrays = {}
        for split in ("train", "val", "test"):
            arrays |= {f"{split}_images": np.arange(50).reshape(2, 5, 5), f"{split}_labels": np.array([[0], [1]])}
        odd, way = rng.choice([*arrays]), rng.randrange(4)
        if way < 2:
            shape = [rng.choice((2, 2, 0))] + [rng.choice((0, 1, 3, 5)) for _ in range(rng.randrange(6))]
            values = np.full(shape, rng.choice((0, 1, -1, 300))).astype(
                rng.choice(("?", "u1", ">i4", "f2", "c8", "U2"))
            )
            arrays |= {name: values for name in arrays if name == odd or (way and name[-6:] == odd[-6:])}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, array in arrays.items():
                np.save(file := io.BytesIO(), array)
                content = file.getvalue()
                if way == 2 and name == odd:
                    content = (
                        content[:10] + damaged_text(rng, content[10:128].decode()).ljust(118)[:118] + content[128:]
                    )
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content)
        return damaged_bytes(rng, buffer.getvalue()) if way == 3 else buffer.getvalue()

    fuzz_file(40, tmp_path / "breastmnist.npz", damage)


@pytest.mark.parametrize("layout", TREES)
def test_folder_layouts(tmp_path, layout):
    contents = {
        ".png": folders.picture_mask(tmp_path / "a.png").read_bytes(),
        ".nii": folders.mask(tmp_path / "a.nii").read_bytes(),
        ".json": json.dumps(DESCRIPTIONS["nnunet"]).encode(),
    }
    names = [*(word for word in WORDS if 0 < len(word) < 99 and word.strip(".") and "/" not in word), "\udce9.png"]
    names += ["dataset.csv", "dataset.json", "a.npz", "a.xml", "a.dcm", "a.mhd", ".nii.gz", "a" * 250 + ".nii"]

    def attempt(rng):
        shutil.rmtree(folder := tmp_path / "data", ignore_errors=True)
        for path in (folder / name for name in TREES[layout]):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents[path.suffix])
        path = rng.choice(sorted(folder.rglob("*")))
        with suppress(OSError):  # the name is taken
            path.rename(rng.choice((tmp_path / "data" / ".gone", path.with_name(rng.choice(names)))))
        if not path.exists():
            link = path.symlink_to
            rng.choice((path.touch, path.mkdir, lambda: link(path), lambda: link(folder), lambda: link("no"), str))()
        read_all(folder)

    fuzz(25, attempt)


def test_saved_splits(tmp_path):
    saved = {"format_version": 1, "splits": {"none": {"0": "train", "1": "val"}, "train": {"2": "calibration"}}}

    def attempt(rng):
        (tmp_path / "splits.json").write_bytes(
            damaged_json(rng, saved) if rng.random() < 0.7 else json.dumps(saved).encode()
        )
        given = rng.choice(([None], rng.sample(SPLITS, rng.randint(1, 4))))
        cases = tuple(Case(str(n), str(n), (), split=rng.choice(given)) for n in range(rng.choice((1, 2, 3, 5, 9, 41))))
        purpose = rng.choice(("train", "fit", "adapt"))
        cohort = assign_splits(Cohort(cases, ""), purpose=purpose, seed=0, saved=tmp_path / "splits.json")
        assert all(case.split in SPLITS for case in cohort.cases)
        assert all(new.split == "test" for old, new in zip(cases, cohort.cases, strict=True) if old.split == "test")

    fuzz(200, attempt)


def test_saved_pseudonyms(tmp_path):
    series = [
        DicomSeries((tmp_path / f"{n}/a.dcm",), f"1.2.3.4.{n}", f"SECRET-{n}" if n else "", "CT") for n in range(4)
    ]
    earlier = Pseudonyms(path := tmp_path / "pseudonyms.json")
    for one in series[:3]:
        earlier.series(one)
    earlier.save()
    saved = json.loads(path.read_text())

    def attempt(rng):
        path.write_bytes(damaged_json(rng, saved))
        pseudonyms = Pseudonyms(path)
        for name in (pseudonyms.series, pseudonyms.patient):
            assert len(set(map(name, series))) == len(series), "two share a pseudonym"
        pseudonyms.hide_folders_up_to(tmp_path)
        assert "SECRET" not in pseudonyms.scrub("SECRET-1")
        pseudonyms.save()

    fuzz(100, attempt)
