import numpy as np
import pytest
import torch
from torch import nn

import uqmed
from tests.cohorts import save, table, two_modalities, write_table
from uqmed.calibration.modalities import Modalities, agreement


def mixed(images):
    return torch.cat([images[:, :1], images[:, 1:].roll(1, 0)], dim=1)


def learnt(images, patients=None):
    return Modalities.fit(list(agreement(images).numpy()), np.arange(len(images)) if patients is None else patients)


@pytest.mark.parametrize("shape", [(6, 9), (6, 9, 1), (5, 6, 7)])
def test_two_ramps_agree_by_the_squared_cosine_of_their_angle_in_any_unit(shape):
    dims = sum(side > 1 for side in shape)
    ways = np.random.default_rng(0).normal(size=(3, dims))
    ramps = np.tensordot(ways, np.indices(shape)[:dims], 1)
    images = torch.tensor(np.array([ramps[0], 500 - 40 * ramps[1], ramps[2] / 1000]))[None]
    cosines = ways[1:] @ ways[0] / np.linalg.norm(ways[1:], axis=1) / np.linalg.norm(ways[0])
    assert agreement(images)[0].numpy() == pytest.approx((dims * cosines**2 - 1) / (dims - 1), abs=1e-4)


@pytest.mark.parametrize("shape", [(24, 24), (12, 12, 12)])
def test_another_patients_modality_agrees_by_chance_and_is_objected_to(shape):
    usual, (new, _) = learnt(two_modalities(19, shape=shape)[0]), two_modalities(100, seed=1, shape=shape)
    assert abs(agreement(mixed(new)).mean()) < 0.05
    assert usual.is_mismatched(agreement(mixed(new))).all() and usual.is_mismatched(agreement(new)).sum() <= 3


def test_only_channels_that_usually_agree_are_checked_and_the_odd_one_is_named():
    images, noise = two_modalities(20)[0], torch.randn(20, 1, 24, 24, generator=torch.Generator().manual_seed(0))
    usual = learnt(torch.cat([images[:, :1], noise, images[:, 1:]], dim=1))
    blank = torch.cat([images[:, :1], 0 * noise, images[:, 1:]], dim=1)
    assert not usual.objection(agreement(blank)[0].numpy())
    assert "in channel 3 fit" in usual.objection(agreement(mixed(blank))[0].numpy())
    assert not usual.objection(agreement(images[:, :1])[0].numpy())


def test_nothing_is_learnt_from_one_channel_from_unrelated_ones_or_from_few_patients():
    images = two_modalities(20)[0]
    assert learnt(images[:, :1]) is learnt(mixed(images)) is learnt(images, np.arange(20) // 2) is None


def test_a_pictures_colours_are_no_modalities():
    images, masks = two_modalities(20)
    images = images[:, [0, 1, 1]]
    model = uqmed.attach(nn.Sequential(nn.Conv2d(3, 1, 1)), task="segmentation", method="plain", example=images[:1])
    assert learnt(images) and not model.calibrate([(images, masks)]).calibration.thresholds.modalities


def test_a_table_that_names_another_patients_second_image(run, tmp_path):
    def listed(folder, images, masks, splits):
        files = {"image_1": images[:, 0], "image_2": images[:, 1], "label": masks[:, 0].byte()}
        files["prediction"] = (images[:, 0] > 0).byte()
        columns = {
            name: [save(folder / f"{name}/{number}.nii", one.numpy()[..., None]) for number, one in enumerate(maps)]
            for name, maps in files.items()
        }
        return write_table(folder, columns | {"split": splits})

    images, masks = two_modalities(34)
    images[-2:] = mixed(images[-2:])
    data = listed(tmp_path / "data", images, masks, ["val"] * 10 + ["calibration"] * 20 + ["test"] * 4)
    rows = table(run("stored_predictions", "all", data, tmp_path / "out"))
    assert rows["reason"].str.contains("of one patient").tolist() == [False, False, True, True]
    assert rows["guarantee"].tolist() == ["valid", "valid", "void", "void"]


@pytest.fixture(scope="module")
def model():
    """Its network reads the first modality alone, so that nothing else can tell a wrong second one."""
    network, (images, masks) = nn.Sequential(nn.Conv2d(2, 1, 1, bias=False)), two_modalities(60)
    network[0].weight.data = torch.tensor([8.0, 0]).view(1, 2, 1, 1)
    batches = list(zip(images.split(4), masks.split(4), strict=True))
    return uqmed.attach(network, task="segmentation", method="plain", example=images[:1]).calibrate(batches)


def test_a_mixed_up_case_goes_to_review_without_a_guarantee(model):
    new = two_modalities(8, seed=1)[0]
    result = model.predict(torch.cat([new, mixed(new)]))
    assert result.decision[:8].count("accept") >= 6 and set(result.decision[8:]) == {"review"}
    assert all("images are of one patient" in reason for reason in result.reason[8:])
    assert not result.caveat and "of one patient" in model.predict(mixed(new)[:1]).caveat


@pytest.mark.slow
def test_an_onnx_graph_makes_the_check_too(model, tmp_path):
    onnxruntime, new = pytest.importorskip("onnxruntime"), two_modalities(8, seed=1)[0]
    model.export(tmp_path / "model.onnx")
    session, images = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.cat([new, mixed(new)])
    accepted = [session.run(["accept"], {"image": one.numpy()})[0][0] for one in images.split(1)]
    assert accepted == [decision == "accept" for decision in model.predict(images).decision]
