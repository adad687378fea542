import numpy as np
import pytest
import torch

from tests.cohorts import metrics, table, write_pictures

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SEGMENTATION = {"filters": [4, 8, 8], "image_size": [32, 32], "batch_size": 2, "learning_rate": 0.02}


@pytest.mark.parametrize(
    ("bundle", "settings"),
    [
        ("mri_t1_t2_bayescap", {"width": 4}),
        ("isic_lesion_vvl", SEGMENTATION),
        ("lidc_nodule_vvl", SEGMENTATION | {"method": "last_layer"}),
        ("stored_predictions", {}),
        ("restoration_bayescap", {"degradation": "inpainting", "steps_per_epoch": 4, "hole_width": 4.0}),
        ("isic_lesion_vvl", SEGMENTATION | {"method": "ensemble"}),
        ("isic_lesion_vvl", SEGMENTATION | {"method": "sparse_vi", "compile": True}),
        ("mri_t1_t2_bayescap", {"width": 4, "method": "dropout_tta"}),
    ],
)
def test_all_stages_run_on_a_gpu_and_the_cpu_agrees(run, mri_data, tmp_path, bundle, settings):
    data = mri_data / "labelled" if "mri" in bundle else write_pictures(tmp_path / "data", raters=2)
    if bundle == "stored_predictions":
        text = (data / "dataset.csv").read_text()
        (data / "dataset.csv").write_text(text.replace("label_1", "label").replace("label_2", "prediction"))
    on_gpu = run(bundle, "all", data, tmp_path / "gpu", device="auto", max_epochs=4, save_images=True, **settings)
    on_cpu = run(bundle, "evaluate", data, tmp_path / "cpu", ckpt_dir=on_gpu)
    assert "on cuda" in (on_gpu / "report.html").read_text()
    assert metrics(on_gpu)["nll"] == pytest.approx(metrics(on_cpu)["nll"], rel=0.02)
    assert np.allclose(table(on_gpu)["uncertainty"], table(on_cpu)["uncertainty"], rtol=0.02)
