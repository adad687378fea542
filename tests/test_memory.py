import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import nibabel
import numpy as np
import pytest
import torch

import uqmed
from tests.cohorts import save
from tests.inferers.makers import small_network
from uqmed import io
from uqmed.data import Case
from uqmed.datasets import CaseReader
from uqmed.datasets.cases import failure_text
from uqmed.engines.workers import in_workers
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.model.observing import observe


def test_a_header_is_refused_by_the_memory_that_it_would_take(tmp_path):
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).header
    header.set_data_shape((512, 512, 1000))
    header["vox_offset"] = 352
    (path := tmp_path / "body.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(
        InputError, match=r"512×512×1000 voxels, needs at least 2\.7 GB.*there are 2\.0 GB.*--memory_gb"
    ):
        io.read_image(path, Limits(memory_gb=2))


def test_many_structures_are_refused_before_the_network_runs_unless_windows_make_them_fit(tmp_path):
    case = Case("a", "a", (save(tmp_path / "a.nii", np.random.default_rng(0).random((200, 100, 60), np.float32)),))
    sample = CaseReader(dict, labels="mask", limits=Limits(memory_gb=0.9)).sample(case, labelled=False)

    class Ran(Exception):
        pass

    def run(count, roi_size=None):
        network, example = small_network(count + 1, 3), torch.zeros(1, 1, 4, 4, 4)
        model = uqmed.attach(network, task="segmentation", method="plain", example=example, roi_size=roi_size)
        model.network.register_forward_pre_hook(Mock(side_effect=Ran))
        observe(model, sample)

    for fitting in ((5,), (105, 32)):
        with pytest.raises(Ran):
            run(*fitting)
    with pytest.raises(InputError, match=r"105 channels.*at least 1\.1 GB.*stored_predictions"):
        run(105)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on a process")
def test_a_cap_on_the_process_counts():
    program = "import resource as r, uqmed.memory as m; r.setrlimit(r.RLIMIT_AS, (10**9,) * 2); print(m.machine_gb())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1.0\n"


def test_the_allocators_own_words_do_not_reach_the_user():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert failure_text(raised.value).startswith("The memory ran out on this image.")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_worker_that_is_killed_gets_a_message():
    with pytest.raises(InputError, match="Lower --num_workers"):
        list(in_workers(lambda index: os.kill(os.getpid(), signal.SIGKILL), [0], 1))
