import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK

from uqmed.io.deflate import write_gzip
from uqmed.io.nifti import write_nifti


def test_noise_is_stored_and_background_is_compressed_in_one_stream(tmp_path):
    noise, background = np.random.default_rng(0).random(50_000, np.float32), np.zeros(50_000, np.float32)
    with (tmp_path / "a.gz").open("wb") as file:
        write_gzip(file, [background, noise, background[:3]])
    written = (tmp_path / "a.gz").read_bytes()
    assert gzip.decompress(written) == background.tobytes() + noise.tobytes() + bytes(12)
    assert noise[:100].tobytes() in written
    assert len(written) < 1.02 * noise.nbytes


@pytest.mark.parametrize("shape", [(1, 100, 90, 70), (3, 5, 4, 3), (1, 4, 3, 1)])
def test_a_compressed_map_holds_the_bytes_that_nibabel_writes(tmp_path, shape):
    array, affine = np.random.default_rng(0).random(shape, np.float32), np.diag([-1, 2, 3, 1.0])
    for name in ("a.nii", "a.nii.gz"):
        write_nifti(tmp_path / name, array, affine)
    assert gzip.decompress((tmp_path / "a.nii.gz").read_bytes()) == (tmp_path / "a.nii").read_bytes()
    values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "a.nii.gz"))
    assert np.array_equal(values.T, nibabel.load(tmp_path / "a.nii").get_fdata())
