"""What was guessed about any file of a case stands in its row."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from monai.transforms import LoadImage
from PIL import Image

import uqmed
from tests.cohorts import blob, table, write_table
from tests.io.makers import box, change_tags, make_affine, write_dicom_series, write_itk, write_rtstruct
from uqmed.cli import main
from uqmed.data import Case, load_case
from uqmed.datasets import DegradedReader
from uqmed.io import read_image
from uqmed.structures import Structures

IMAGE, LABEL = blob((12, 10, 8), np.random.default_rng(0))
AFFINE = np.diag([-1.0, -1, 1, 1])  # what ITK takes where a file states nothing
MIRRORED = AFFINE @ np.diag([-1, 1, 1, 1])
TURNED = AFFINE[:, [1, 0, 2, 3]] @ np.diag([-1, 1, 1, 1])
MOVED = nib.affines.from_matvec(AFFINE[:3, :3], (30, 0, 0))
SHEARED = AFFINE + np.eye(4, k=1) * [0, 0, 0.4, 0]
ROUNDED = AFFINE @ np.diag([1.001, 1, 1, 1])  # a spacing of exactly 1 counts as a placeholder
SPACING, MATRIX = "ElementSpacing = 1 1 1", "TransformMatrix = 1 0 0 0 1 0 0 0 1"


def nifti(path, array=IMAGE, sform=AFFINE, qform=None, codes=(1, 1), pixdim=None):
    image = nib.Nifti1Image(array, None)
    image.header.set_sform(sform, codes[0])
    image.header.set_qform(sform if qform is None else qform, codes[1])
    if pixdim:
        image.header.set_zooms(pixdim)
    image.to_filename(path)
    return path


def metaimage(path, *fields, array=IMAGE):
    lines = ["NDims = 3", "DimSize = 12 10 8", *fields, "ElementType = MET_FLOAT", "ElementDataFile = LOCAL", ""]
    path.write_bytes("\n".join(lines).encode() + array.tobytes("F"))
    return path


def nrrd(path, *fields):
    lines = ["NRRD0004", "type: float", "dimension: 3", "sizes: 12 10 8", "endian: little", "encoding: raw", *fields]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + IMAGE.tobytes("F"))
    return path


def doubts_of(*images, labels=(), kind=None, **more):
    return " ".join(load_case(Case("a", "a", images, labels, **more), labels=kind).grid.doubts)


@pytest.mark.slow
def test_a_doubt_about_any_file_stands_in_the_row(run, tmp_path):
    mask, rng = nifti(tmp_path / "mask.nii", LABEL), np.random.default_rng(1)
    rows = [
        {"image": nifti(tmp_path / f"{k}.nii", blob(IMAGE.shape, rng)[0]), "label": mask, "prediction": mask}
        for k in range(4)
    ]
    models = run("stored_predictions", "fit", write_table(tmp_path, rows), tmp_path / "run", max_epochs=1)
    directions = "space directions: (1,0,0) (0,1,0) (0,0,1)"
    bare = {"label": nifti(tmp_path / "bare_mask.nii", LABEL, codes=(0, 0)), "prediction": tmp_path / "bare_mask.nii"}
    changes = {
        "image's file states no orientation": {"image": nifti(tmp_path / "a.nii", codes=(0, 0)), **bare},
        "image's file has a qform that is mirrored": {"image": nifti(tmp_path / "b.nii", qform=MIRRORED)},
        "label's file has a qform that is mirrored or turned": {
            "label": nifti(tmp_path / "c.nii", LABEL, qform=TURNED)
        },
        "prediction's file has a qform that puts it": {"prediction": nifti(tmp_path / "d.nii", LABEL, qform=MOVED)},
        "another in its pixdim": {
            "image": nifti(tmp_path / "e.nii", sform=ROUNDED, codes=(2, 0), pixdim=(1.5, 1.5, 10))
        },
        "file states no orientation": {"image": nrrd(tmp_path / "a.nrrd", "spacings: 1 1 1")},
        "states no orientation": {"image": nrrd(tmp_path / "b.nrrd", "space: scanner-xyz", directions)},
        "unknown unit": {"image": nrrd(tmp_path / "c.nrrd", "space: LPS", directions, 'space units: "in" "in" "in"')},
        "no orientation": {"image": metaimage(tmp_path / "a.mha", SPACING)},
        "AnatomicalOrientation": {"image": metaimage(tmp_path / "b.mha", SPACING, "AnatomicalOrientation = LAI")},
        "no voxel size": {"image": metaimage(tmp_path / "c.mha", MATRIX)},
        "": {"image": metaimage(tmp_path / "d.mha", SPACING, MATRIX)},
    }
    sound = rows[0] | {"image": nifti(tmp_path / "sound.nii")}
    new = [sound | change | {"case_id": f"n{k}", "split": "test"} for k, change in enumerate(changes.values())]
    out = run(
        "stored_predictions",
        "evaluate",
        write_table(tmp_path / "new", new),
        tmp_path / "out",
        ckpt_dir=models / "models",
    )
    cases = table(out).fillna("").set_index("case_id")
    for number, doubt in enumerate(changes):
        row = cases.loc[f"n{number}"]
        assert row["status"] == "ok" and doubt in row["message"] and doubt in row["reason"]
        assert ("'s file" in row["message"]) == bool(doubt) and str(tmp_path) not in row["message"]


@pytest.mark.parametrize(
    "header",
    [
        {"qform": AFFINE + 1e-3 * np.eye(4, k=3)},
        {"sform": make_affine()},
        {"sform": SHEARED},
        {"qform": MIRRORED, "codes": (1, 0)},
        {"qform": MOVED, "codes": (4, 1)},
        {"sform": make_affine(), "codes": (2, 0), "pixdim": (1, 1, 1)},
        {"array": IMAGE[..., :1], "qform": AFFINE @ np.diag([1, 1, -5, 1])},
    ],
    ids=["rounded", "oblique", "tilted gantry", "unused qform", "in a template", "unset pixdim", "one slice"],
)
def test_harmless_differences_raise_no_doubt(tmp_path, header):
    assert not doubts_of(nifti(tmp_path / "a.nii", **header))


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.nii"])
@pytest.mark.parametrize("affine", [AFFINE, MIRRORED, make_affine()])
def test_what_itk_writes_raises_no_doubt(tmp_path, name, affine):
    assert not doubts_of(write_itk(tmp_path / name, IMAGE, affine))


def test_doubts_about_modalities_and_label_images_outlast_a_cut(tmp_path):
    sound, mirrored = nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii", qform=MIRRORED)
    assert "second image's file has a qform" in doubts_of(sound, mirrored, position=(5, 5, 4))
    assert "label's file has a qform" in doubts_of(sound, labels=(mirrored,), kind="image", position=(5, 5, 4))
    assert "second image misses" in doubts_of(sound, nifti(tmp_path / "c.nii", IMAGE[..., :4]))
    assert not doubts_of(nifti(tmp_path / "d.nii", LABEL), nifti(tmp_path / "e.nii", IMAGE[:-1]))
    reader = DegradedReader(dict, degradation=None, simulate=False, channels=1)
    assert "label's file" in reader.sample(Case("a", "a", (sound,), (mirrored,)), labelled=True).doubts[0]


def test_doubts_about_dicom(tmp_path):
    values = (IMAGE * 100).astype(np.int16)
    write_dicom_series(tmp_path / "a", values, AFFINE)
    write_dicom_series(tmp_path / "b", values, AFFINE + 0.2 * np.eye(4, k=3))
    assert "frame of reference" in doubts_of(tmp_path / "a", tmp_path / "b")
    (path,) = write_dicom_series(tmp_path / "c", values[..., :1], AFFINE)
    assert "no thickness" in doubts_of(change_tags(path, SliceThickness="", SpacingBetweenSlices=""))


def test_an_overlap_loses_no_voxel_and_raises_no_doubt(tmp_path):
    rois = write_rtstruct(tmp_path / "rt", [[box((0.5, 0.5), (5.5, 5.5), 2)], [box((0.5, 0.5), (2.5, 2.5), 2)]], AFFINE)
    loaded = load_case(Case("a", "a", (nifti(tmp_path / "a.nii"),), (rois,)), labels=Structures.numbered(2))
    assert [mask.count for mask in loaded.annotation.masks] == [25, 4] and not loaded.grid.doubts


@pytest.mark.parametrize(("hidden", "is_doubted"), [(0, False), (200, True)])
def test_colours_behind_transparency_are_doubted(tmp_path, hidden, is_doubted):
    pixels = np.full((4, 4, 4), 255, np.uint8)
    pixels[0] = hidden, hidden, hidden, 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert bool(doubts_of(tmp_path / "a.png")) == is_doubted


def test_check_tells_of_a_doubt(tmp_path, capsys):
    nifti(tmp_path / "a.nii", qform=MIRRORED)
    main(["check", str(tmp_path)])
    assert "mirrored" in capsys.readouterr().out


def test_a_metaimage_is_read_in_its_stated_units(tmp_path):
    scale = ("ElementToIntensityFunctionSlope = 2", "ElementToIntensityFunctionOffset = -1024")
    scan = read_image(metaimage(tmp_path / "a.mha", SPACING, MATRIX, "DistanceUnits = cm", *scale))
    assert np.allclose(scan.array[0], 2 * IMAGE - 1024) and scan.voxel_volume == pytest.approx(1000) and not scan.doubts


@pytest.fixture(scope="module")
def pipeline():
    return uqmed.Pipeline(bundle="mri_t1_t2_bayescap", device="cpu")


@pytest.mark.parametrize("read", [str, nib.load, sitk.ReadImage, LoadImage()], ids=["path", "nibabel", "itk", "monai"])
def test_a_pipeline_gives_the_doubt_as_a_reason(pipeline, tmp_path, read):
    two = IMAGE[..., 3:5]
    assert "no orientation" in pipeline(read(nifti(tmp_path / "a.nii", two, codes=(0, 0)))).reason
    assert "mirrored" in pipeline(read(nifti(tmp_path / "b.nii", two, qform=MIRRORED))).reason
    assert "file" not in pipeline(read(nifti(tmp_path / "c.nii", two, MIRRORED))).reason
