"""A damaged model folder is refused, or else it predicts."""

import json
import shutil
from functools import reduce

import numpy as np
import pytest
import torch
from torch import nn

import uqmed
from tests.fuzz.mutations import damaged_json, fuzz
from uqmed.bundle_folders import BUNDLES
from uqmed.calibration.state import Calibration
from uqmed.errors import InputError

IMAGE = np.random.default_rng(0).random((16, 16, 1), np.float32)


@pytest.mark.parametrize("bundle", ["mri_t1_t2_bayescap", "lidc_nodule_vvl"])
def test_calibration(tmp_path, bundle):
    pipeline = uqmed.Pipeline(bundle=bundle, device="cpu")
    content = json.loads((BUNDLES / bundle / "models" / "calibration.json").read_text())

    def attempt(rng):
        (tmp_path / "calibration.json").write_bytes(damaged_json(rng, content))
        pipeline.model.calibration = Calibration.read(tmp_path / "calibration.json")
        result = pipeline(IMAGE)
        assert result.lower is None or (result.lower <= result.prediction).all(), "lower"
        assert result.upper is None or (result.upper >= result.prediction).all(), "upper"
        assert np.isfinite(result.uncertainty).all() and (result.uncertainty >= 0).all(), "uncertainty"
        assert np.isfinite(result.expected_quality or 0) and 0 < (result.shift_p or 1) <= 1, "scores"

    fuzz(20, attempt)


@pytest.mark.parametrize(("task", "method"), [("regression", "bayescap"), ("segmentation", "vvl")])
def test_manifest_from_python(tmp_path, task, method):
    network = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 1, 1))
    images = torch.from_numpy(IMAGE.T[None])
    uqmed.attach(network, task=task, method=method, example=images).save(tmp_path)
    content = json.loads((tmp_path / "uqmed.json").read_text())

    def attempt(rng):
        (tmp_path / "uqmed.json").write_bytes(damaged_json(rng, content))
        uqmed.load(tmp_path, network).predict(images)

    fuzz(50, attempt)


def test_manifest_of_a_bundle(tmp_path):
    folder = shutil.copytree(BUNDLES / "mri_t1_t2_bayescap" / "models", tmp_path / "models")
    (folder / "calibration.json").unlink()
    content = json.loads((folder / "uqmed.json").read_text())

    def attempt(rng):
        part = damaged_json(rng, {"settings": content["settings"]})
        (folder / "uqmed.json").write_bytes(json.dumps(content).encode()[:-1] + b", " + part[1:])
        uqmed.Pipeline(folder, device="cpu")(IMAGE)

    fuzz(6, attempt)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("scales.scale", -1),
        ("estimates.quality.spread", [1, 1]),
        ("estimates.quality.weights", []),
        ("estimates.features.whitening", [1]),
        ("thresholds.shift.appearance.spread", [1]),
        ("thresholds.bounds.interval.threshold", -1),
        ("thresholds.shift.patients", [*range(49), 9999]),
        ("thresholds.shift.distances", {}),
        ("thresholds.spatial_dims", []),
        ("thresholds.orientation.centre", [1]),
        ("thresholds.orientation.limits", [[0.5, 0.5]]),
        ("thresholds.modalities", {"limits": [[0.5]]}),
    ],
)
def test_entries_of_a_calibration_must_fit_together(tmp_path, place, value):
    content = json.loads((BUNDLES / "mri_t1_t2_bayescap" / "models" / "calibration.json").read_text())
    *parents, name = place.split(".")
    reduce(dict.get, parents, content)[name] = value
    (tmp_path / "calibration.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"calibration.json is damaged.* {parents[0]}"):
        Calibration.read(tmp_path / "calibration.json")
