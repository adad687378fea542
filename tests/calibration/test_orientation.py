from unittest.mock import Mock

import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from nibabel.orientations import apply_orientation
from scipy.spatial.transform import Rotation
from torch import nn

import uqmed
from tests.cohorts import blob, body
from uqmed.calibration.orientation import Orientation, layouts, turns
from uqmed.calibration.thumbnails import thinned
from uqmed.data import Case, LoadedCase
from uqmed.datasets import CaseReader, DegradedReader
from uqmed.datasets.sample import Sample
from uqmed.inferers import AsStoredInferer
from uqmed.io.scan import Scan
from uqmed.model.orienting import layouts_of

AXES = ("first", "second", "third")


def images(count, shape, seed=0, make=body):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.array([make(shape, rng)[0] for _ in range(count)]))[:, None]


def learnt(known, patients=None):
    return Orientation.fit(list(layouts(known).numpy()), np.arange(len(known)) if patients is None else patients)


@pytest.mark.parametrize("shape", [(5, 7), (3, 4, 5)])
def test_the_turns_are_all_of_nibabels_orientations(shape):
    values = torch.rand(1, 1, *shape)
    for turn in turns(len(shape)):
        places = np.argsort(turn.order)
        expected = apply_orientation(values[0, 0].numpy(), np.c_[places, np.where(turn.flips, -1, 1)[places]])
        assert np.array_equal(turn.of(values)[0, 0], expected)
    assert len({turn.of(values).numpy().tobytes() for turn in turns(len(shape))}) == {2: 7, 3: 47}[len(shape)]


@pytest.mark.parametrize("shape", [(30, 41), (14, 19, 11)])
def test_a_turned_image_has_the_turned_layout_in_any_unit(shape):
    image = images(1, shape)
    for turn in turns(len(shape))[::3]:
        torch.testing.assert_close(layouts(turn.of(500 * image - 1000)), turn.of(layouts(image)), atol=0.02, rtol=0)


def test_the_second_frame_follows_the_body():
    image = images(1, (48, 48)) * (images(1, (48, 48)) > 0.5)
    in_view, on_body = (layouts(nn.functional.pad(image, (24, 0, 0, 10))) - layouts(image))[0].abs().mean((1, 2))
    assert on_body < 0.1 < 0.5 < in_view


def test_a_large_volume_is_not_copied():
    volume = torch.zeros(1, 1, 1, 1, 1).expand(1, 1, 512, 512, 300)
    assert thinned(volume).data_ptr() == volume.data_ptr() and thinned(volume).shape[2:] == (103, 103, 100)
    assert layouts(volume).isfinite().all()


@pytest.mark.parametrize("shape", [(32, 32), (16, 16, 16)])
def test_turns_that_show_are_found_and_ordinary_images_pass(shape):
    usual, new = learnt(images(19, shape)), layouts(images(40, shape, seed=1))
    assert usual.is_turned(new).sum() <= 1 and usual.is_turned(new.flip(2)).sum() <= 1  # which has no sides
    spot = torch.zeros(1, 1, *[3] * len(shape))
    spot[(0, 0, 1, 2, 2)[: spot.ndim]] = 1
    turned = torch.cat([turn.of(new[:10]) for turn in turns(len(shape)) if not turn.of(spot).equal(spot)])
    assert usual.is_turned(turned).double().mean() > 0.8
    assert "flipped along its second axis" in usual.objection(new.flip(3)[1].numpy(), AXES[: len(shape)])
    assert "first and second axes exchanged" in usual.objection(new.transpose(2, 3)[0].numpy(), AXES[: len(shape)])


def test_nothing_is_learnt_without_a_usual_orientation_or_from_too_few_patients():
    known = images(40, (32, 32))
    mixed = torch.cat([turn.of(some) for turn, some in zip(turns(2), known[5:].split(5), strict=True)] + [known[:5]])
    assert learnt(known) and not learnt(mixed) and not learnt(images(40, (32, 32), make=blob))
    assert not learnt(known, np.arange(40) % 18) and not learnt(torch.ones(20, 1, 8, 8))
    assert not learnt(torch.rand(20, 1, 50)) and not learnt(torch.rand(20, 7))


def test_two_flipped_calibration_images_do_not_hide_the_next():
    known = images(19, (32, 32))
    usual = learnt(torch.cat([known[:2].flip(3), known[2:]]))
    assert usual.is_turned(layouts(images(20, (32, 32), seed=1).flip(3))).all()


def test_a_few_volumes_among_pictures_are_left_out():
    pictures, volumes = layouts(images(19, (32, 32))).numpy(), layouts(images(2, (8, 8, 8))).numpy()
    usual = Orientation.fit([*volumes, *pictures], np.arange(21))
    assert np.array_equal(usual.centre, learnt(images(19, (32, 32))).centre) and not usual.objection(volumes[0])


def stored_layout(array, affine):
    image, model = torch.from_numpy(array.copy())[None, None], Mock(inferer=AsStoredInferer())
    ids = dict.fromkeys(["case_id", "patient_id", "content"], "")
    return layouts_of(model, Sample(**ids, inputs=image, image=image, scan=Scan(array[None], affine)))


def test_a_stored_predictions_picture_lies_as_a_radiologist_sees_its_slice():
    values = images(1, (20, 26))[0, 0].numpy()
    torch.testing.assert_close(
        stored_layout(values.T[::-1, ::-1], np.eye(4)), stored_layout(values[..., None], np.eye(4))
    )


@pytest.mark.parametrize(("degrees", "is_checked"), [(30, True), (42, False), (48, False)])
def test_a_stored_predictions_image_is_not_judged_where_its_tilt_leaves_its_axes_open(degrees, is_checked):
    tilt = from_matvec(Rotation.from_euler("x", degrees, degrees=True).as_matrix())
    assert bool(stored_layout(images(1, (8, 8, 8))[0, 0].numpy(), tilt).numel()) == is_checked


def test_the_restoration_bundle_takes_a_file_in_any_order_of_axes():
    case, scan = Case("a", "a", ()), Scan(images(1, (16, 16, 4))[0].numpy(), np.eye(4))
    model, loaded = Mock(inferer=Mock(runs_network=True)), LoadedCase(scan, None, None, scan)
    assert layouts_of(model, CaseReader(dict, labels="image").sample_of(case, loaded)).numel()
    restoring = DegradedReader(dict, degradation=None, simulate=False, channels=1)
    assert not layouts_of(model, restoring.sample_of(case, loaded)).numel()


@pytest.fixture(scope="module")
def model():
    """Its network is the same for every turn of an image, so that nothing else can tell one."""
    network, known = nn.Sequential(nn.Conv2d(1, 2, 1)), images(60, (16, 16))
    network[0].weight.data, network[0].bias.data = torch.tensor([-5.0, 5]).view(2, 1, 1, 1), torch.tensor([2.5, -2.5])
    batches = [(some, (some > 0.6).long()) for some in known.split(4)]
    return uqmed.attach(network, task="segmentation", method="last_layer", example=known[:1]).calibrate(batches)


@pytest.fixture(scope="module")
def accepted(model):
    new = images(8, (16, 16), seed=1)
    return new[np.equal(model.predict(new).decision, "accept")][:3]


def test_a_flipped_image_goes_to_review_and_the_rest_of_its_batch_does_not(model, accepted):
    result = model.predict(torch.cat([accepted[:1].flip(3), accepted[1:]]))
    assert result.decision == list(result.structures["decision"]) == ["review", "accept", "accept"]
    assert result.reason[0].startswith("Compared with the calibration data, the image seems flipped or turned.")
    assert not result.caveat and model.predict(accepted[:1].flip(3)).caveat == result.reason[0]


@pytest.mark.slow
def test_an_onnx_graph_makes_the_check_too(model, accepted, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")
    session, image = onnxruntime.InferenceSession(tmp_path / "model.onnx"), accepted[:1]
    assert [session.run(["accept"], {"image": one.numpy()})[0][0] for one in (image, image.flip(3))] == [True, False]
