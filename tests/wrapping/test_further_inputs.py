"""Bundles that need more than their weights and an image: a further file, or an image's meta dict."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.cohorts import blob, read_map, save, write_table
from tests.wrapping.bundles import ARGMAX, INVERT, LOAD, RESAMPLE, WINDOWS, run_with_monai, step, unet, write_bundle
from tests.wrapping.test_wrap import AFFINE
from uqmed.cli import main

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

SEARCHED = {
    "config": {
        "code_path": "$@bundle_root + '/models/search_code.pt'",
        "code": "$torch.load(@code_path, map_location='cpu', weights_only=True)",
        "space": {
            "_target_": "TopologyInstance",
            "arch_code": ["$@code['paths'].numpy()", "$@code['cells'].numpy()"],
            "channel_mul": 0.125,
            "num_blocks": 1,
            "num_depths": 2,
        },
    },
    "further_files": {
        "search_code.pt": {"paths": torch.ones(1, 4), "cells": torch.ones(1, 4).long(), "nodes": torch.ones(2, 2)}
    },
    "network_def": {
        "_target_": "DiNTS",
        "dints_space": "@space",
        "in_channels": 1,
        "num_classes": 3,
        "node_a": "$@code['nodes']",
    },
    "before": [*LOAD, *RESAMPLE[:2]],
    "inferer": WINDOWS | {"roi_size": [16, 16, 16]},
    "after": [step("Activationsd", "pred", softmax=True), INVERT, ARGMAX],
}

PHASES = ["early", "late"]
JOIN = """
import numpy as np
from monai.transforms import MapTransform

class Join(MapTransform):
    def __call__(self, data):
        return data | {"image": np.vstack([data[key] for key in self.keys]), "image_meta_dict": data["early_meta_dict"]}
"""
JOINED = {
    "steps_code": JOIN,
    "network_def": unet(3, 2, 3),
    "before": [
        step("LoadImaged", PHASES, image_only=False, ensure_channel_first=True),
        *(each | {"keys": PHASES} for each in RESAMPLE[:2]),
        step("scripts.steps.Join", PHASES),
        step("ScaleIntensityRanged", a_min=0, a_max=1, b_min=-1, b_max=1),
    ],
    "inferer": WINDOWS,
    "after": [INVERT | {"orig_keys": "early", "meta_keys": "pred_meta_dict", "device": "@device"}, ARGMAX],
}


def assert_same_prediction(form, run, folder, keys, as_on_its_machine=None):
    theirs, rng, rows = write_bundle(folder / "theirs", form), np.random.default_rng(0), []
    for number in range(4):
        image, label = blob((14, 12, 10), rng, 3)
        arrays = {f"image_{k + 1}": image ** (k + 1) for k in range(len(keys))} | {"label": label}
        files = {name: save(folder / f"data/{name}/c{number}.nii.gz", array, AFFINE) for name, array in arrays.items()}
        rows.append({"case_id": f"c{number}", **files})
    images = {key: str(rows[0][f"image_{k + 1}"]) for k, key in enumerate(keys)}
    run_with_monai(theirs, [images], folder / "expected")
    config = theirs / "configs/inference.json"
    for old, new in (as_on_its_machine or {}).items():
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))
    assert main(["wrap", str(theirs), str(folder / "first place")]) == 0
    shutil.rmtree(theirs)
    ours = (folder / "first place").rename(folder / "ours")
    run(ours, "fit", write_table(folder / "data", rows), folder / "out", max_epochs=1)
    run(ours, "infer", write_table(folder / "data", rows[:1]), folder / "out")
    found = read_map(folder / "out", "c0", "prediction")
    assert np.array_equal(found, nib.load(folder / "expected/c0.nii.gz").get_fdata()) and len(np.unique(found)) > 1
    return ours


def test_a_network_is_built_from_a_further_file_in_models(run, tmp_path):
    fixed = {
        "map_location='cpu'": "map_location=torch.device('cuda')",
        "$@bundle_root + '/models/search_code.pt'": "/elsewhere/models/search_code.pt",
    }
    ours = assert_same_prediction(SEARCHED, run, tmp_path, ["image"], fixed)
    assert [path.name for path in (ours / "original/models").iterdir()] == ["search_code.pt"]


def test_a_missing_further_file_is_named(tmp_path, capsys):
    theirs = write_bundle(tmp_path / "theirs", SEARCHED)
    (theirs / "models/search_code.pt").unlink()
    assert main(["wrap", str(theirs), str(tmp_path / "ours")]) == 1
    assert "search_code.pt" in capsys.readouterr().err


def test_phases_are_joined_as_arrays_with_the_meta_dict_of_the_first(run, tmp_path):
    assert_same_prediction(JOINED, run, tmp_path, PHASES)


@pytest.mark.parametrize(
    ("later", "words"), [(step("SpatialPadd", spatial_size=99), "lost its geometry"), (step("Flipd"), "preprocessing")]
)
def test_a_joined_array_that_is_then_moved_is_refused(later, words, tmp_path, capsys):
    theirs = write_bundle(tmp_path / "theirs", JOINED | {"before": [*JOINED["before"], later]})
    assert main(["wrap", str(theirs), str(tmp_path / "ours")]) == 1
    assert words in capsys.readouterr().err


def test_sigmoids_with_a_background_are_told_their_option(tmp_path, capsys):
    merge = step("Lambdad", "pred", func="$lambda x: torch.where(x[[1]] > 0, 1, 2 * x[[2]])")
    cut = [step("Activationsd", "pred", sigmoid=True), step("AsDiscreted", "pred", threshold=0.5), merge]
    theirs = write_bundle(tmp_path / "theirs", JOINED | {"after": [JOINED["after"][0], *cut]})
    command = ["wrap", str(theirs), str(tmp_path / "ours")]
    assert main(command) == 1 and "--activation softmax" in capsys.readouterr().err
    assert main([*command, "--activation", "softmax"]) == 0 and "[[1], [2]]" in capsys.readouterr().out
