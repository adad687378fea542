import logging

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import LoadImage
from scipy.spatial.transform import Rotation

import uqmed
from tests.cohorts import read_map, save


@pytest.fixture(scope="module")
def pipeline(mri_run):
    return uqmed.Pipeline(mri_run / "models", device="cpu")


@pytest.fixture(scope="module")
def scan(run, mri_run, tmp_path_factory):
    """An oblique volume's path, and the uncertainty that the stage infer writes for it."""
    folder, affine = tmp_path_factory.mktemp("scan"), np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [100, 10, 190], degrees=True).as_matrix() * [2, 3, 2.5]
    affine[:3, 3] = [10, -20, 30]
    path = save(folder / "in/scan.nii.gz", np.random.default_rng(0).random((20, 6, 24), np.float32), affine)
    return path, read_map(
        run("mri_t1_t2_bayescap", "infer", folder / "in", folder / "out", ckpt_dir=mri_run), "scan", "uncertainty"
    )


def test_a_path_gives_paths_or_nibabel_images(pipeline, scan, tmp_path):
    path, expected = scan
    assert np.array_equal(nib.load(pipeline(path, output_dir=tmp_path).uncertainty).get_fdata(), expected)
    result = pipeline(str(path))
    assert np.array_equal(result.uncertainty.get_fdata(), expected)
    assert result.decision == "review" and 0 < result.shift_p <= 1 and result.probability is None


def test_maps_of_another_image_and_corrected_ones_are_not_overwritten(pipeline, scan, tmp_path):
    other = save(tmp_path / "scan.nii.gz", np.random.default_rng(1).random((8, 8, 2), np.float32))
    out = tmp_path / "out"
    first, second = (pipeline(path, output_dir=out).prediction for path in (scan[0], other))
    assert first == out / "prediction.nii.gz" and second.parent.parent == out
    assert nib.load(first).shape == scan[1].shape and nib.load(second).shape == (8, 8, 2)
    assert pipeline(other, output_dir=out).prediction == second
    first.write_text("corrected")
    assert pipeline(scan[0], output_dir=out).prediction != first and first.read_text() == "corrected"


def test_nibabel_numpy_and_monai_images_come_back_as_they_came(pipeline, scan):
    path, expected = scan
    image = nib.load(path)
    found = pipeline(image).uncertainty
    assert np.array_equal(found.get_fdata(), expected) and np.array_equal(found.affine, image.affine)
    assert np.array_equal(pipeline(image.get_fdata(), affine=image.affine).uncertainty, expected)
    for channel_first in (True, False):
        tensor = LoadImage(ensure_channel_first=channel_first)(path)
        found = pipeline(tensor).uncertainty
        assert found.shape == tensor.shape and torch.equal(found.affine, tensor.affine)
        assert np.allclose(found.squeeze(), expected, atol=1e-5)


def test_a_simpleitk_image_keeps_its_geometry(pipeline, scan):
    image = sitk.ReadImage(scan[0])
    found = pipeline(image).uncertainty
    assert found.IsSameImageGeometryAs(image)
    assert np.allclose(sitk.GetArrayFromImage(found).T, scan[1], atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_itk_image_keeps_its_geometry(pipeline, scan):
    itk = pytest.importorskip("itk")
    source = sitk.ReadImage(scan[0])
    image = itk.image_from_array(sitk.GetArrayFromImage(source))
    image.SetOrigin(source.GetOrigin())
    image.SetSpacing(source.GetSpacing())
    image.SetDirection(itk.matrix_from_array(np.reshape(source.GetDirection(), (3, 3))))
    found = pipeline(image).uncertainty
    assert type(found) is itk.Image[itk.F, 3]
    assert np.allclose(found.TransformIndexToPhysicalPoint((3, 4, 5)), source.TransformIndexToPhysicalPoint((3, 4, 5)))
    assert np.allclose(itk.array_from_image(found).T, scan[1], atol=1e-5)


def test_a_picture_gives_one_result_however_it_is_held(pipeline, tmp_path):
    picture = np.random.default_rng(0).integers(0, 255, (12, 20), np.uint8)
    path = save(tmp_path / "slice.png", picture)
    expected = pipeline(path).prediction
    assert np.array_equal(pipeline(picture).prediction, expected)
    assert np.array_equal(sitk.GetArrayFromImage(pipeline(sitk.ReadImage(path)).prediction), expected)
    assert np.array_equal(pipeline(LoadImage(ensure_channel_first=True)(path)).prediction[0].numpy().T, expected)


def test_a_model_from_python_runs_with_its_network(tmp_path):
    network, volume = torch.nn.Conv2d(1, 3, 1), np.random.default_rng(0).normal(size=(9, 8, 4))
    uqmed.attach(network, task="segmentation", example=torch.rand(1, 1, 8, 8), roi_size=6).save(tmp_path)
    with pytest.raises(uqmed.InputError, match="network="):
        uqmed.Pipeline(tmp_path)
    result = uqmed.Pipeline(tmp_path, network=network)(sitk.GetImageFromArray(volume.T))
    expected = network(torch.tensor(volume).float().movedim(-1, 0)[:, None]).argmax(1).movedim(0, -1)
    assert np.array_equal(sitk.GetArrayFromImage(result.prediction).T, expected)
    assert result.probability.GetNumberOfComponentsPerPixel() == 2


def test_bad_images_are_refused_and_the_programs_logging_is_left_alone(pipeline, mri_run):
    handlers = logging.getLogger().handlers[:]
    with pytest.raises(uqmed.InputError, match="Unknown device"):
        uqmed.Pipeline(mri_run / "models", device="tpu")
    assert logging.getLogger().handlers == handlers
    for image, words in (
        (np.full((8, 8), np.nan), "NaN"),
        (np.zeros((2, 3, 4, 5)), "no image of 1 channels"),
        (3, "got a int"),
    ):
        with pytest.raises(uqmed.InputError, match=words):
            pipeline(image)
