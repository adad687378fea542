import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

import uqmed
from uqmed.calibration import Guarantee, TriageRule
from uqmed.calibration.quality import QualityModel
from uqmed.calibration.triage import Outcomes, Triage
from uqmed.errors import InputError
from uqmed.inferers import CategoricalPrediction
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import total
from uqmed.tasks import Classification

NAMES = ["a", "b", "c"]


def classifier(outputs=3, dims=2, *ending):
    """Its k-th logit grows with the brightness of channel k."""
    conv, pool = (nn.Conv2d, nn.AdaptiveAvgPool2d) if dims == 2 else (nn.Conv3d, nn.AdaptiveAvgPool3d)
    network = nn.Sequential(conv(3, 3, 1), pool(1), nn.Flatten(), nn.Linear(3, outputs), *ending)
    with torch.no_grad():
        for layer in (network[0], network[3]):
            layer.weight.copy_(2 * torch.eye(3)[: len(layer.weight)].view_as(layer.weight))
            layer.bias.zero_()
    return network


def cases(count, seed, outputs=3, dims=2, several=False):
    """Images, and labels drawn from the classifier's own probabilities."""
    torch.manual_seed(seed)
    images = 0.5 * torch.randn(count, 3, *[1] * dims) + 0.1 * torch.randn(count, 3, *[4] * dims)
    logits = classifier(outputs, dims)(images).detach()
    if several or outputs == 1:
        return images, torch.bernoulli(logits.sigmoid())
    return images, torch.multinomial(logits.softmax(1), 1)[:, 0]


def ready(network, form=lambda labels: labels, method="last_layer", options=None, **kind):
    train, val, calibration = ([(x, form(y))] for x, y in (cases(24, seed, **kind) for seed in range(3)))
    model = uqmed.attach(network, task="classification", method=method, example=train[0][0], **options or {})
    return model.fit(train, validation=val, max_epochs=1).calibrate(calibration)


def observed(task, logits, labels, exclusive):
    batch = CategoricalPrediction(logits=logits, plain_logits=logits, exclusive=exclusive, features=logits)
    prediction = task.reduced(batch)
    return prediction, [Observation(prediction.case(i), logits, labels[i : i + 1]) for i in range(len(logits))]


@pytest.fixture(scope="module")
def model():
    return ready(classifier(), options={"class_names": NAMES})


def test_the_answer_is_the_networks_own_and_lies_between_the_bounds(model):
    images = cases(50, 9)[0]
    result, answer = model.predict(images), classifier()(images).argmax(1)
    assert torch.equal(result.prediction, answer[:, None]) and result.classes == [[NAMES[k]] for k in answer]
    chosen = nn.functional.one_hot(answer, 3)
    assert (result.lower <= chosen).all() and (chosen <= result.upper).all()
    assert torch.equal(result.lower.sum(1) == 1, result.upper.sum(1) == 1) and 0 < result.lower.sum() < 50
    assert [sorted(names) for names in result.class_sets] == [
        np.array(NAMES)[row].tolist() for row in result.upper.bool().numpy()
    ]
    assert torch.allclose(
        result.uncertainty[:, 0], torch.distributions.Categorical(result.probability).entropy(), atol=1e-5
    )


def test_a_saved_model_keeps_its_names_and_results(model, tmp_path):
    model.save(tmp_path)
    images = cases(8, 9)[0]
    before, after = model.predict(images), uqmed.load(tmp_path, classifier()).predict(images)
    assert (before.class_sets, before.reason) == (after.class_sets, after.reason)
    single = uqmed.Pipeline(tmp_path, network=classifier())(images[0].permute(1, 2, 0).numpy())
    assert single.class_set == before.class_sets[0] and np.allclose(
        single.probability, before.probability[0], atol=1e-5
    )


@pytest.mark.parametrize("form", [lambda y: y[:, None].float(), lambda y: nn.functional.one_hot(y, 3)])
def test_the_form_of_the_labels_changes_nothing(model, form):
    images = cases(8, 9)[0]
    assert torch.equal(ready(classifier(), form).predict(images).probability, model.predict(images).probability)


def test_one_logit_without_its_axis_gives_sets_of_two_classes_in_3d():
    network, images = classifier(1, 3, nn.Sigmoid(), nn.Flatten(0)), cases(20, 9, 1, 3)[0]
    result = ready(classifier(1, 3, nn.Flatten(0)), lambda y: y[:, 0], "vvl", outputs=1, dims=3).predict(images)
    assert torch.equal(result.prediction[:, 0].bool(), network(images) > 0.5)
    assert result.upper.shape == result.probability.shape == (20, 2) and result.upper.sum(1).min() >= 1


def test_several_labels_are_answered_one_by_one():
    network, images = classifier(3, 2, nn.Sigmoid()), cases(20, 9)[0]
    result = ready(network, method="vvl", options={"activation": "sigmoid"}, several=True).predict(images)
    assert torch.equal(result.prediction.bool(), network(images) > 0.5)
    assert (result.lower <= result.prediction).all() and (result.prediction <= result.upper).all()


@pytest.mark.parametrize("several", [False, True])
def test_the_sets_keep_their_promise_for_an_overconfident_network(several):
    images, labels = cases(500, 0, several=several)
    task = Classification(activation="sigmoid" if several else None)
    prediction, observations = observed(task, 3 * classifier()(images).detach(), labels, not several)
    truth = (labels if several else nn.functional.one_hot(labels, 3)).numpy()
    losses, rng, missed, false = [task.losses(one) for one in observations], np.random.default_rng(0), [], []
    by_class = []
    for _ in range(150):
        known, new = np.split(rng.permutation(500), [100])
        thresholds = {}
        for name, kind in task.bound_names(prediction).items():
            table = np.stack([losses[i][name] for i in known if name in losses[i]])
            thresholds[name] = task.grids[kind][Guarantee(alpha=0.1).first_safe(table)]
        bounds, having = task.bounds(prediction, thresholds), new[truth[new].any(1)]
        missed.append(((truth > bounds.upper.numpy()).sum(1)[having] / truth[having].sum(1)).mean())
        by_class.append((truth > bounds.upper.numpy())[new].sum(0) / truth[new].sum(0))
        false.append(((bounds.lower.numpy() > truth).sum(1) / prediction.chosen.sum(1).clamp(1).numpy())[new].mean())
    assert np.mean(by_class, 0).max() < 0.11 and np.mean(missed) > 0.05 and np.mean(false) < 0.105
    achieved = [
        task.achieved(one, task.bounds(one.prediction, thresholds)) for one in (observations[i] for i in having)
    ]
    assert np.mean([found["loss_labels" if several else "loss_set"] for found in achieved]) == pytest.approx(missed[-1])


@pytest.mark.parametrize(("outputs", "several"), [(3, False), (1, False), (3, True)])
def test_metrics_agree_with_scikit_learn(outputs, several):
    images, labels = cases(120, 0, outputs, several=several)
    task, logits = Classification(activation="sigmoid" if several else None), 2 * classifier(outputs)(images).detach()
    metric_set, is_softmax = task.metrics({}), outputs > 1 and not several
    found = metric_set.summarise(total(map(metric_set.measure, observed(task, logits, labels, is_softmax)[1])))
    p = (logits.double().softmax(1) if is_softmax else logits.double().sigmoid().flatten()).numpy()
    y = labels.flatten().numpy()
    answer, confidence = (p.argmax(1), p.max(1)) if is_softmax else (p > 0.5, np.maximum(p, 1 - p))
    gaps = np.histogram(confidence, 15, (0, 1), weights=confidence - (answer == y))[0]
    expected = [sk.accuracy_score(y, answer), sk.log_loss(y, p), sk.brier_score_loss(y, p), abs(gaps).sum() / len(y)]
    assert [found[name] for name in ("accuracy", "nll", "brier", "ece")] == pytest.approx(expected)
    assert float(task.likelihood(logits, labels)) == pytest.approx(expected[1], rel=1e-4)
    if several:
        assert found["exact_match"] == pytest.approx(sk.accuracy_score(labels.numpy(), (logits > 0).numpy()))


def test_the_chance_of_being_right_is_corrected_only_where_that_clearly_helps():
    rng = np.random.default_rng(0)
    confidence, patients = rng.uniform(0.5, 1, 300), np.arange(300)
    for gap in (0, 0.3):
        right = (rng.random(300) < confidence - gap).astype(float)
        expected = QualityModel.fit({"confidence": confidence}, right, patients, (0, 1))[0].expect(
            {"confidence": confidence}
        )
        assert np.abs(expected.numpy() - (confidence - gap)).mean() <= gap / 4


def test_a_class_with_too_few_patients_is_in_every_set(caplog):
    images, labels = cases(200, 0)
    kept = torch.cat([(labels != 2).nonzero()[:, 0], (labels == 2).nonzero()[:8, 0]])
    model = uqmed.attach(classifier(), task="classification", method="plain", example=images)
    sets = model.calibrate([(images[kept], labels[kept])]).predict(images).upper
    assert sets[:, 2].all() and not sets[:, :2].all() and "'set_2' always holds its class" in caplog.text


def test_right_answers_are_no_failures_even_where_all_are_right():
    outcomes = Outcomes(np.linspace(0.6, 1, 40), np.ones(40), np.arange(40))
    triage = Triage.fit(
        TriageRule(failure_threshold=Classification.failure_level), outcomes, outcomes, right_or_wrong=True
    )
    assert triage.accept_from == 0.5 and triage.failed_share == 0
    assert Classification().failed(np.zeros(3)).all()


@pytest.mark.parametrize(
    ("network", "options", "labels", "words"),
    [
        (classifier(), {}, torch.tensor([0, 3]), "value 3, for which the network has no class"),
        (classifier(), {}, torch.tensor([[1, 1, 0], [0, 0, 1]]), 'activation="sigmoid"'),
        (classifier(), {}, ["a", "b"], "is text"),
        (classifier(), {"activation": "sigmoid"}, torch.tensor([0, 1]), "a 0 or 1 for each class"),
        (classifier(), {"class_names": ["a", "b"]}, None, "3 classes, and 2 are named"),
        (classifier(), {"class_names": ["a", "b", "a"]}, None, "stands twice"),
        (classifier(), {"roi_size": 2}, None, "sees the whole image"),
        (classifier(), {"method": "error_cap"}, None, "image"),
        (classifier(3, 2, nn.Sigmoid()), {}, None, "ends in a sigmoid"),
        (nn.Conv2d(3, 2, 1), {}, None, 'task="segmentation"'),
    ],
)
def test_bad_input_is_refused(network, options, labels, words):
    images = cases(2, 0)[0]
    with pytest.raises(InputError, match=words):
        uqmed.attach(network, task="classification", example=images, **options).fit([(images, labels)], max_epochs=1)


@pytest.mark.slow
def test_the_onnx_graph_gives_the_same_sets_and_decisions(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    names = model.export(tmp_path / "model.onnx")
    session, images = runtime.InferenceSession(tmp_path / "model.onnx"), cases(10, 9)[0]
    for image in images.split(1):
        found, result = dict(zip(names, session.run(None, {"image": image.numpy()}), strict=True)), model.predict(image)
        for name in ("prediction", "lower", "upper", "probability", "expected_quality"):
            assert np.allclose(found[name], np.asarray(getattr(result, name)), atol=1e-4), name
        assert found["accept"][0] == (result.decision[0] == "accept")


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/classification.md").read_text(encoding="utf-8")
    names = {f"{split}_loader": [cases(12, seed)] for seed, split in enumerate(("train", "val", "calibration"))}
    names |= {"network": classifier(), "images": cases(2, 9)[0]}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["result"].classes[0][0] in names["result"].class_sets[0]
