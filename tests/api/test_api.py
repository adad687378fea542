import logging
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from monai.data import IterableDataset, MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import DynUNet, SegResNetDS
from monai.transforms import LoadImage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uqmed
from tests.cohorts import blob_batches
from tests.devices import GPU, needs_gpu
from uqmed.datasets.sample import samples_of
from uqmed.export import _require_replaceable
from uqmed.inferers import Windows
from uqmed.inferers.crops import stacked
from uqmed.networks import TranslationNet


def small_network(channels=1, dims=2):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    torch.manual_seed(0)
    return nn.Sequential(conv(1, 6, 3, padding=1), norm(6), nn.ReLU(), nn.Dropout(0.1), conv(6, channels, 3, padding=1))


def trained(network, batches, loss):
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for batch in batches * 8:
        optimizer.zero_grad()
        loss(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
    return network


def regression_batches(count, seed):
    return [{"image": batch["image"], "label": batch["label"].float()} for batch in blob_batches(count, seed=seed)]


def several_labels(count, seed):
    batches = blob_batches(count, classes=3, seed=seed)
    return [(batch["image"], torch.cat([batch["label"] >= 1, batch["label"] == 2], 1)) for batch in batches]


KINDS = {
    "regression": (1, regression_batches, {"task": "regression"}),
    "binary": (1, lambda count, seed: blob_batches(count, seed=seed), {"task": "segmentation"}),
    "classes": (
        3,
        lambda count, seed: blob_batches(count, classes=3, seed=seed),
        {"task": "segmentation", "method": "last_layer"},
    ),
    "labels": (2, several_labels, {"task": "segmentation", "method": "error_cap", "activation": "sigmoid"}),
}


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    channels, batches, options = KINDS[request.param]
    pairs = [
        batch if isinstance(batch, dict) else dict(zip(("image", "label"), batch, strict=True))
        for batch in batches(16, 0)
    ]
    task = uqmed.attach(small_network(channels), example=pairs[0]["image"], **options).task
    network = trained(small_network(channels), pairs, task.likelihood)
    network[0].bias.requires_grad_(False)
    before = deepcopy(network)
    model = uqmed.attach(network, example=pairs[0]["image"], **options)
    model.fit(batches(16, 0), validation=batches(12, 1), max_epochs=3).calibrate(batches(32, 2), alpha=0.1)
    return model, network, before, torch.cat([batch["image"] for batch in blob_batches(4, (20, 24), seed=3)])


def test_the_callers_network_is_left_as_it_was(fitted):
    _, network, before, _ = fitted
    assert all(module.training for module in network.modules())
    assert [p.requires_grad for p in network.parameters()] == [p.requires_grad for p in before.parameters()]
    assert all(torch.equal(tensor, before.state_dict()[name]) for name, tensor in network.state_dict().items())
    assert not any(module._forward_hooks for module in network.modules())


def test_the_prediction_is_the_networks_own_between_its_bounds_at_any_size(fitted):
    model, network, _, images = fitted
    result = model.predict(images)
    with torch.no_grad():
        output = deepcopy(network).eval()(images)
    if model.task.name == "segmentation":
        output = output.argmax(1, keepdim=True) if output.shape[1] == 3 else output > 0
    assert torch.equal(result.prediction, output.to(result.prediction.dtype))
    inside = result.prediction if model.task.name == "regression" else stacked(result.distribution.inside)
    assert (result.lower <= inside).all() and (inside <= result.upper).all()
    assert result.uncertainty.shape[2:] == images.shape[2:] and (result.uncertainty >= 0).all()
    assert len(result.decision) == len(result.reason) == len(result.shift_p) == len(result.expected_quality) == 4


def test_a_saved_model_gives_the_same_results_in_a_new_network(fitted, tmp_path):
    model, network, _, images = fitted
    model.save(tmp_path)
    loaded = uqmed.load(tmp_path, small_network(network[-1].out_channels))
    first, second = model.predict(images), loaded.predict(images)
    assert all(torch.equal(maps, second.maps[name]) for name, maps in first.maps.items() if maps is not None)
    assert first.reason == second.reason and np.array_equal(first.shift_p, second.shift_p)
    assert torch.load(tmp_path / "model.pt", weights_only=True).keys() == network.state_dict().keys()


def test_a_strange_scan_goes_to_review(fitted):
    model, *_, images = fitted
    result = model.predict(10 * torch.randn_like(images))
    assert result.decision == ["review"] * 4 and all(
        "unlike the calibration data" in reason for reason in result.reason
    )


@pytest.mark.slow
def test_the_onnx_graph_agrees_with_the_model(fitted, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, *_ = fitted
    if model.inferer.name == "vvl":
        with pytest.raises(uqmed.InputError, match="last_layer"):
            model.export(tmp_path / "model.onnx")
        return
    names = model.export(tmp_path / "model.onnx", size=(16, 16))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert str(tmp_path.home()).encode() not in (tmp_path / "model.onnx").read_bytes()
    for image in blob_batches(8, seed=5, size=8)[0]["image"].split(1):
        found, result = dict(zip(names, session.run(None, {"image": image.numpy()}), strict=True)), model.predict(image)
        for name in ("prediction", "uncertainty", "lower", "upper", "shift_p"):
            assert np.allclose(found[name], np.asarray(getattr(result, name)), atol=1e-4), name
        expected, accepts = result.expected_quality, result.decision[0] == "accept"
        if len(model.task.structures or ()) > 1:  # which a graph cannot judge one by one
            scores = model.task.scores(result.distribution, image)
            expected, accepts = model.calibration.estimates.quality.expect(scores).numpy(), False
        assert np.allclose(found["expected_quality"], expected, atol=1e-4) and found["accept"][0] == accepts


def test_fitting_is_reproducible_and_leaves_the_random_state_alone():
    def weights(seed):
        model = uqmed.attach(network, task="segmentation", example=batches[0], seed=seed, sigma=0.1)
        return torch.cat(
            [tensor.flatten() for tensor in model.fit(batches, max_epochs=1, seed=seed).inferer.added_state().values()]
        )

    network, batches = small_network(), blob_batches(8)
    state = torch.get_rng_state()
    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))
    assert torch.equal(state, torch.get_rng_state())


def test_forty_patients_are_divided_and_slices_count_by_patient():
    batches = [batch | {"patient_id": [f"p{n}"] * 2} for n, batch in enumerate(blob_batches(80, size=2))]
    model = uqmed.attach(small_network(), task="segmentation", method="last_layer", example=batches[0]).calibrate(
        iter(batches)
    )
    assert (model.calibration.thresholds.patients, model.calibration.thresholds.cases) == (25, 50)
    assert len(set(model.calibration.estimates.patients)) == 15
    assert not set(model.manifest.fitted_on) & set(model.manifest.calibrated_on)


def test_patients_are_known_by_their_ids_and_not_by_a_blank_slice():
    def patients(names, seed):
        batches = blob_batches(2 * len(names), seed=seed, size=2)
        for batch in batches:
            batch["image"][0] = 0
        return [batch | {"patient_id": [name] * 2} for name, batch in zip(names, batches, strict=True)]

    model = uqmed.attach(small_network(), task="segmentation", example=torch.rand(1, 1, 16, 16))
    model.fit(DataLoader(IterableDataset(patients("abc", 0)), batch_size=None), max_epochs=1)
    assert model.calibrate(patients("bcdefg", 1)).calibration.thresholds.patients == 4


def test_too_few_patients_give_a_warning_and_no_bounds(caplog):
    batches = regression_batches(4, 0)
    model = uqmed.attach(small_network(), task="regression", example=batches[0]).fit(batches, max_epochs=1)
    with pytest.raises(uqmed.InputError, match="fitted on every calibration patient"):
        model.calibrate(batches)
    with caplog.at_level(logging.WARNING):
        result = model.calibrate(regression_batches(8, 1)).predict(batches[0]["image"])
    assert "at least 9" in caplog.text and result.lower is None and result.decision == ["review"] * 4


def test_a_large_volume_runs_in_windows_and_its_volume_is_in_cubic_millimetres(tmp_path):
    network, batches = small_network(dims=3).eval(), blob_batches(2, (20, 14, 6), size=1)
    model = uqmed.attach(network, task="segmentation", example=batches[0], roi_size=8).fit(batches, max_epochs=1)
    model.save(tmp_path)
    image = MetaTensor(batches[0]["image"], affine=torch.diag(torch.tensor([2.0, 2, 0.5, 1])))
    result = uqmed.load(tmp_path, network).predict(image)
    with torch.no_grad():
        expected = SlidingWindowInferer(8, mode="gaussian")(batches[0]["image"], network) > 0
    assert torch.equal(result.prediction.bool(), expected)
    assert result.volumes["volume"] == pytest.approx([2 * int(expected.sum())])


class Returning(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.body, self.form = small_network(2), form

    def forward(self, images):
        return self.form(self.body(images))


FORMS = {
    "tuple": lambda z: (z, z.mean()),
    "coarse first": lambda z: [z[..., ::2, ::2], z],
    "dict": lambda z: {"aux": -z, "out": z},
    "nested": lambda z: {"masks": (z, -z)},
    "softmax": lambda z: z.softmax(1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["vvl", "last_layer", "error_cap"])
def test_the_main_output_is_found(form, method, tmp_path):
    network, batches = Returning(FORMS[form]).eval(), blob_batches(4)
    uqmed.attach(network, task="segmentation", method=method, example=batches[0]).fit(batches, max_epochs=1).save(
        tmp_path
    )
    model = uqmed.load(tmp_path, network)
    result, found = model.predict(batches[0]["image"]), model.inferer(batches[0]["image"], model.network)
    logits = network.body(batches[0]["image"])
    assert torch.equal(result.prediction.long(), logits.argmax(1, keepdim=True))
    assert torch.allclose(found.plain_logits.softmax(1), logits.softmax(1), atol=1e-6)


def test_an_unclear_output_has_to_be_named(tmp_path):
    network, images = Returning(lambda z: {"edges": -z, "organs": z}).eval(), torch.randn(1, 1, 8, 8)
    with pytest.raises(uqmed.InputError, match="'edges', 'organs'. Name one with output="):
        uqmed.attach(network, task="segmentation", example=images)
    uqmed.attach(network, task="segmentation", example=images, output="organs", layers=["body.4"]).save(tmp_path)
    model = uqmed.load(tmp_path, network)
    assert torch.equal(model.inferer(images, model.network).plain_logits, network.body(images))


@pytest.mark.parametrize(
    "network",
    [
        DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[4] * 4, deep_supervision=True),
        SegResNetDS(2, 4, 1, 2, blocks_down=(1, 1, 1), dsdepth=2),
    ],
    ids=lambda network: type(network).__name__,
)
def test_deep_supervision_in_train_mode_attaches(network):
    batches = blob_batches(4)
    result = (
        uqmed.attach(network, task="segmentation", example=batches[0])
        .fit(batches, max_epochs=1)
        .predict(batches[0]["image"])
    )
    assert network.training
    assert torch.equal(result.prediction.long(), network.eval()(batches[0]["image"]).argmax(1, keepdim=True))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_network_gets_the_method_that_needs_no_layers(tmp_path):
    network, batches = torch.jit.script(small_network(2)), blob_batches(4)
    with pytest.raises(uqmed.InputError, match="no linear layer or convolution"):
        uqmed.attach(network, task="segmentation", method="vvl", example=batches[0])
    uqmed.attach(network, task="segmentation", example=batches[0]).fit(batches, max_epochs=1).save(tmp_path)
    model = uqmed.load(tmp_path, network)
    assert model.inferer.name == "error_cap" and network.training
    assert torch.equal(
        model.predict(batches[0]["image"]).prediction.long(),
        network.eval()(batches[0]["image"]).argmax(1, keepdim=True),
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda net, x, model: uqmed.attach(net, task="detection", example=x), "Choose from: regression, segmentation"),
        (
            lambda net, x, model: uqmed.attach(net, task="regression", method="vvl", example=x),
            "does not serve regression",
        ),
        (
            lambda net, x, model: uqmed.attach(net, task="segmentation", example=x, sampels=3),
            "Unknown option 'sampels'",
        ),
        (lambda net, x, model: uqmed.attach(net, task="segmentation", example=x[0]), "cannot run on a batch of shape"),
        (lambda net, x, model: model.predict(x[0]), "Add the batch or channel axis"),
        (lambda net, x, model: model.predict(x * torch.nan), "NaN"),
        (lambda net, x, model: model.fit([]), "hold at least one"),
        (lambda net, x, model: model.fit([{"image": x}]), "no labels"),
        (lambda net, x, model: model.fit([{"img": x}]), "got the keys"),
        (lambda net, x, model: model.fit([(x, torch.full_like(x, 2))]), "value 2, for which the network has no class"),
        (lambda net, x, model: model.fit([(x, x[..., 1:] > 0)]), "do not match"),
        (lambda net, x, model: model.calibrate([(x, x > 0)], alpha=0), "alpha"),
    ],
)
def test_misuse_is_refused_by_name(call, words):
    network, images = small_network(), torch.randn(2, 1, 8, 8)
    with pytest.raises(uqmed.InputError, match=words):
        call(network, images, uqmed.attach(network, task="segmentation", example=images))


@needs_gpu
def test_a_model_moves_to_a_gpu_and_fits_there(fitted, tmp_path):
    model, network, _, images = fitted
    model.save(tmp_path)
    on_gpu = uqmed.load(tmp_path, deepcopy(network).to(GPU))
    expected, found = model.predict(images), on_gpu.predict(images)
    assert found.uncertainty.device.type == GPU
    assert torch.allclose(found.uncertainty.cpu(), expected.uncertainty, atol=1e-2)
    batches = next(
        make
        for channels, make, options in KINDS.values()
        if options["task"] == model.task.name and channels == network[-1].out_channels
    )
    on_gpu.fit(batches(8, 0), validation=batches(12, 1), max_epochs=1).calibrate(batches(32, 2)).save(tmp_path)
    assert uqmed.load(tmp_path, network).predict(images).upper.device.type == "cpu"


def test_a_model_is_not_loaded_with_other_settings_than_it_was_calibrated_with(tmp_path):
    network, batches = small_network(), blob_batches(8)
    uqmed.attach(network, task="segmentation", example=batches[0]).save(tmp_path)
    with pytest.raises(uqmed.InputError, match="fitted with the samples 5, not 2"):
        uqmed.load(tmp_path, network, samples=2)


def test_validation_leaves_each_seed_its_own_draws():
    network, batches, draws = small_network(), blob_batches(4), []
    for seed in (1, 2):
        model = uqmed.attach(network, task="segmentation", example=batches[0], sigma=0.1)
        model.inferer.after_fit = lambda *_: draws.append(float(torch.rand(())))
        model.fit(batches, validation=batches, max_epochs=2, seed=seed)
    assert draws[0] != draws[1]


def test_fitted_patients_set_no_threshold_after_loading(tmp_path):
    def visits(seed):
        return [
            batch | {"patient_id": [f"p{n}"]} for n, batch in enumerate(blob_batches(4 + 4 * seed, seed=seed, size=1))
        ]

    network = small_network()
    uqmed.attach(network, task="segmentation", example=visits(0)[0]).fit(visits(0), max_epochs=1).save(tmp_path)
    assert uqmed.load(tmp_path, network).calibrate(visits(1)).calibration.thresholds.patients == 4


def test_a_bundles_model_knows_its_fitted_images_when_a_program_passes_them(mri_run, mri_data):
    rows = pd.read_csv(mri_data / "labelled/dataset.csv").groupby("split").head(3)
    network = TranslationNet(2, 1, width=4)
    model = uqmed.load(mri_run / "models", network, window=Windows(2))
    read = LoadImage(ensure_channel_first=True)
    batches = [
        {key: read(mri_data / "labelled" / row[key])[None] for key in ("image", "label")} for _, row in rows.iterrows()
    ]
    assert model.calibrate(batches).calibration.thresholds.patients == 6  # of calibration and test


@pytest.mark.slow
def test_an_export_leaves_out_bounds_that_were_set_for_other_masks_and_holds_no_hash(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    batches = blob_batches(48)
    model = uqmed.attach(small_network(), task="segmentation", method="last_layer", example=batches[0], roi_size=8)
    names = model.calibrate(batches).export(path := tmp_path / "model.onnx")
    assert model.predict(batches[0]["image"]).upper is not None and not {"lower", "upper", "volume_upper"} & set(names)
    assert not onnxruntime.InferenceSession(path).run(["accept"], {"image": np.ones((1, 1, 8, 8), np.float32)})[0]
    assert not any(name.encode() in path.read_bytes() for name in model.manifest.fitted_on)
    _require_replaceable(path)
    model.save(tmp_path)
    for name in ("model.pt", "uqmed.json"):
        with pytest.raises(uqmed.InputError, match="no earlier export"):
            model.export(tmp_path / name)


def test_pairs_keep_the_geometry_of_their_metatensors_as_dictionaries_do():
    affines = torch.diag_embed(torch.tensor([[2.0, -2, 3, 1], [1, 1, 5, 1]]))
    images, labels = MetaTensor(torch.rand(2, 1, 4, 4, 4), affine=affines), torch.zeros(2, 1, 4, 4, 4)
    for batch in ((images, labels), [images, labels], {"image": images, "label": labels}):
        assert np.array_equal([sample.affines[0] for sample in samples_of(batch)], affines)


def test_saving_keeps_a_checkpoint_of_the_users_own(tmp_path):
    network = small_network()
    model = uqmed.attach(network, task="segmentation", example=blob_batches(1)[0])
    torch.save({"model": network.state_dict(), "epoch": 7}, tmp_path / "model.pt")
    own = (tmp_path / "model.pt").read_bytes()
    for _ in range(2):
        model.save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("earlier/*/*")] == [own]
    with pytest.raises(uqmed.InputError, match="is a file"):
        model.save(tmp_path / "model.pt")


def test_a_data_set_without_a_loader_and_a_whole_batch_to_predict_get_a_message():
    (batch,) = blob_batches(2, size=2)
    model = uqmed.attach(small_network(), task="segmentation", example=batch)
    for use in (model.fit, model.calibrate):
        with pytest.raises(uqmed.InputError, match="Pass a DataLoader"):
            use(TensorDataset(batch["image"], batch["label"]))
    with pytest.raises(uqmed.InputError, match="is a dictionary"):
        model.predict(batch)
