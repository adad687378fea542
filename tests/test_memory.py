import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch

from tests.cohorts import save
from uqmed import io
from uqmed.data import Case
from uqmed.datasets import CaseReader
from uqmed.datasets.cases import failure_text
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.structures import Structures


def test_a_header_is_refused_by_the_memory_that_it_would_take(tmp_path):
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).header
    header.set_data_shape((512, 512, 1000))
    header["vox_offset"] = 352
    (path := tmp_path / "body.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(
        InputError, match=r"512×512×1000 voxels, needs at least 2\.7 GB.*there are 2\.0 GB.*--memory_gb"
    ):
        io.read_image(path, Limits(memory_gb=2))


def test_many_structures_are_refused_before_the_network_runs_where_few_are_not(tmp_path):
    case = Case("a", "a", (save(tmp_path / "a.nii", np.random.default_rng(0).random((100, 100, 50), np.float32)),))

    def read(count):
        reader = CaseReader(dict, labels="mask", structures=Structures.numbered(count), limits=Limits(memory_gb=0.9))
        return reader.sample(case, labelled=False)

    assert read(5).inputs.shape[2:] == (100, 100, 50)
    with pytest.raises(InputError, match=r"105 channels.*at least 1\.0 GB.*stored_predictions"):
        read(105)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on a process")
def test_a_cap_on_the_process_counts():
    program = "import resource as r, uqmed.memory as m; r.setrlimit(r.RLIMIT_AS, (10**9,) * 2); print(m.machine_gb())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1.0\n"


def test_the_allocators_own_words_do_not_reach_the_user():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert failure_text(raised.value).startswith("The memory ran out on this image.")
