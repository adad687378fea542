import numpy as np
import pytest
import torch
from monai.data import DataLoader
from monai.engines import SupervisedEvaluator
from sklearn.metrics import roc_auc_score
from torch import nn

import uqmed
from tests.cohorts import blob_batches, metrics, read_map, table
from uqmed import handlers

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.mark.parametrize("decollate", [True, False])
@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_the_handlers_work_on_a_plain_monai_evaluator(task, decollate, tmp_path):
    network = nn.Conv2d(1, 1, 3, padding=1)
    nn.init.constant_(network.weight, 1 / 9)
    nn.init.constant_(network.bias, -0.5 if task == "segmentation" else 0)
    batches = [batch | {"label": batch["label"].float()} for batch in blob_batches(56)]
    model = uqmed.attach(network, task=task, example=batches[0])
    model.fit(batches[:2], validation=batches[2:5], max_epochs=1).calibrate(batches[5:11])
    images, labels = (torch.cat([batch[key] for batch in batches[11:]]) for key in ("image", "label"))
    cases = [{"image": images[n], "label": labels[n], "case_id": f"c{n}", "patient_id": n // 2} for n in range(12)]
    chain = [
        *(kind(model) for kind in (handlers.UncertaintyMetrics, handlers.FailureDetection, handlers.GuaranteeCheck)),
        *(kind(model, tmp_path) for kind in (handlers.MapWriter, handlers.TableWriter, handlers.ReportWriter)),
        handlers.Progress("Evaluating"),
    ]
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(cases, batch_size=5),
        model.network,
        inferer=model.inferer,
        val_handlers=chain,
        decollate=decollate,
    )
    for _ in range(2):
        evaluator.run()

    rows, result = table(tmp_path), model.predict(images)
    assert (evaluator.state.metrics["cases"], metrics(tmp_path)["patients"]) == (12, 6)
    assert rows["decision"].tolist() == result.decision
    assert np.allclose(read_map(tmp_path, "c7", "uncertainty"), result.uncertainty[7, 0], atol=1e-6)
    expected = roc_auc_score(rows["quality"] < rows["quality"].mean(), -result.expected_quality)
    assert evaluator.state.metrics["failure_expected_quality_auroc"] == pytest.approx(expected)
    assert "c11" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("named", [True, False])
def test_a_plain_monai_evaluator_loses_no_earlier_results(named, tmp_path):
    images = torch.randn(3, 1, 1, 8, 8)
    model = uqmed.attach(nn.Conv2d(1, 1, 1), task="regression", example=images[0])

    def evaluate(image):
        batch = {"image": image, "label": image} | ({"case_id": ["case-0001"]} if named else {})
        chain = [kind(model, tmp_path) for kind in (handlers.MapWriter, handlers.TableWriter, handlers.ReportWriter)]
        SupervisedEvaluator("cpu", [batch], model.network, inferer=model.inferer, val_handlers=chain).run()

    evaluate(images[0])
    (corrected := next(tmp_path.glob("cases/*/prediction.*"))).write_text("corrected")
    for image in (images[1], images[0]):
        evaluate(image)
    rows = table(tmp_path)
    assert rows["case_id"].tolist() == ["case-0001", "case-0001-2"] and rows["patient_id"].is_unique
    assert corrected.read_text() == "corrected"
    model.plain.bias += 1
    evaluate(images[2])
    assert len(table(tmp_path)) == 1 and table(tmp_path / "earlier/evaluate-1").equals(rows)


def test_the_files_depend_neither_on_the_handlers_order_nor_on_those_for_metrics(tmp_path):
    batches = blob_batches(108)
    model = uqmed.attach(nn.Conv2d(1, 1, 1), task="segmentation", method="plain", example=batches[0])
    model.calibrate(batches[:24])
    shifted = [batch | {"image": 30 * batch["image"]} for batch in batches[24:]]
    writers = [handlers.MapWriter, handlers.TableWriter, handlers.ReportWriter]

    def files(folder, kinds):
        chain = [kind(model, folder) if kind in writers else kind(model) for kind in kinds]
        SupervisedEvaluator("cpu", shifted, model.network, inferer=model.inferer, val_handlers=chain).run()
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert files(tmp_path / "a", [handlers.GuaranteeCheck, *writers]) == files(tmp_path / "b", writers[::-1])
    assert set(table(tmp_path / "b")["guarantee"]) == {"void"}


def test_an_engine_without_the_inferer_is_told_so():
    images = torch.randn(1, 1, 4, 4)
    model = uqmed.attach(nn.Conv2d(1, 1, 1), task="regression", example=images)
    evaluator = SupervisedEvaluator(
        "cpu", [{"image": images, "label": images}], model.network, val_handlers=[handlers.UncertaintyMetrics(model)]
    )
    with pytest.raises(uqmed.InputError, match="inferer=model.inferer"):
        evaluator.run()
