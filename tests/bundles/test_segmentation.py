from itertools import product

import numpy as np
import pytest

from tests.cohorts import metrics, read_map, save, table, write_pictures, write_table
from uqmed.model.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("without_mlflow")

SMALL = {"max_epochs": 4, "batch_size": 2, "filters": [4, 8, 8], "image_size": [32, 32], "learning_rate": 0.02}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"), raters=3)


@pytest.fixture(scope="module")
def isic_run(run, pictures, tmp_path_factory):
    return run("isic_lesion_vvl", "all", pictures, tmp_path_factory.mktemp("isic"), save_images=True, **SMALL)


def test_the_written_masks_are_nested_and_give_the_reported_figures(isic_run):
    for row in table(isic_run).itertuples():
        lower, mask, upper, label = (
            read_map(isic_run, row.case_id, n) > 0 for n in ("lower", "prediction", "upper", "label")
        )
        assert mask.shape == read_map(isic_run, row.case_id, "probability").shape == (48, 64)
        assert (lower <= mask).all() and (mask <= upper).all()
        assert 2 * (mask & label).sum() / (mask.sum() + label.sum()) == pytest.approx(row.dice, abs=1e-6)
        assert (label & ~upper).sum() / label.sum() == pytest.approx(row.loss_outer, abs=1e-6)
        assert row.volume_lower <= row.volume == mask.sum() <= row.volume_upper and row.volume_unit == "pixels"


def test_all_case_scores_and_the_raters_are_reported(isic_run):
    found = metrics(isic_run)
    scores = ("mean_entropy", "size", "soft_dice", "agreement", "expected_quality")
    assert {f"failure_{score}_auroc" for score in scores} | {
        "ged",
        "rater_correlation",
        "tempered_near_ece",
    } <= found.keys()
    assert found["near_aleatoric"] + found["near_epistemic"] == pytest.approx(found["near_entropy"], abs=1e-6)
    assert found["dice"] > 0.5


def test_another_method_is_remembered_and_sites_get_their_own_bounds(run, isic_run, pictures, tmp_path):
    settings = {"method": "last_layer", "max_epochs": 1, "per_site": True, "alpha": 0.2}
    run("isic_lesion_vvl", "all", pictures, tmp_path, ckpt_dir=isic_run, **settings)
    assert ModelFolder.read(tmp_path / "models").calibration.thresholds.site_bounds.keys() == {"A", "B"}
    assert metrics(tmp_path)["dice"] == metrics(isic_run)["dice"]
    rows = [{"image": str(pictures / "p0.png"), "case_id": site, "site": site} for site in "AC"]
    out = run("isic_lesion_vvl", "infer", write_table(tmp_path / "new", rows), tmp_path / "out", ckpt_dir=tmp_path)
    assert [path.parent.name for path in out.glob("cases/*/upper.png")] == ["A"]
    assert "no bounds for the site 'C'" in table(out)["reason"][1]


@pytest.mark.parametrize("bundle", ["lidc_nodule_vvl", "isic_lesion_vvl"])
def test_the_papers_recipe_runs_with_a_backbone_that_is_trained_too(run, bundle, tmp_path):
    data = write_pictures(tmp_path / "in", splits={"train": 2, "val": 2, "calibration": 1, "test": 1})
    out = run(
        bundle, "all", data, tmp_path / "out", "paper", **SMALL | {"max_epochs": 1}, scheme="joint", layers="first"
    )
    assert metrics(out)["dice"] == metrics(out)["predictive_dice"]


def test_the_nodule_network_learns_from_whole_stacks_and_knows_them_again(run, tmp_path):
    rng, mask = np.random.default_rng(0), np.pad(np.full((6, 6), 255, np.uint8), 13)
    for patient, kind, number in product(range(10), ("images", *(f"mask-{n}" for n in range(4))), range(2)):
        (folder := tmp_path / f"in/LIDC-IDRI-{patient}/nodule-0" / kind).mkdir(parents=True, exist_ok=True)
        noise = rng.integers(100, size=mask.shape, dtype=np.uint8)
        save(folder / f"slice-{number}.png", mask // 2 + noise if kind == "images" else mask)
    settings = {"max_epochs": 1, "image_size": [32, 32], "sigma": 0.05, "samples": 2}
    out = run("lidc_nodule_vvl", "all", tmp_path / "in", tmp_path / "run", **settings)
    assert table(out)["case_id"].str.endswith("_nodule-0").all()
    assert ModelFolder.read(out / "models").calibration.thresholds.spatial_dims == [3]
    again = run("lidc_nodule_vvl", "evaluate", tmp_path / "in", tmp_path / "again", ckpt_dir=out)
    assert list(table(again)["case_id"]) == list(table(out)["case_id"])


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (np.zeros((40, 64), np.uint8), "does not fit its image"),
        (np.arange(48 * 64).reshape(48, 64).astype(np.uint8) % 3, "2"),
    ],
)
def test_a_mask_of_another_size_or_with_an_unknown_class_is_refused(run, isic_run, pictures, tmp_path, mask, words):
    rows = [{"image": str(pictures / "p49.png"), "label": save(tmp_path / "mask.png", mask).name}]
    with pytest.raises(SystemExit, match=f"mask.png.*{words}"):
        run(
            "isic_lesion_vvl", "evaluate", write_table(tmp_path, rows), tmp_path / "out", ckpt_dir=isic_run, split="all"
        )


def test_a_wrong_layer_name_lists_the_right_ones(run, isic_run, pictures, tmp_path):
    with pytest.raises(SystemExit, match=r"no layer 'head'.*Choose from: .*conv"):
        run("isic_lesion_vvl", "fit", pictures, tmp_path, ckpt_dir=isic_run, layers="head")
