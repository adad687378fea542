"""A verdict for each structure, from simulated stored masks."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from tests.cohorts import read_map, save, table, write_table

SHAPE, AFFINE = (44, 36, 28), np.diag([2.0, 2.0, 2.0, 1.0])
NAMES = {"kidney_left": 3, "kidney_right": 7, "liver": 20, "spine": 21, "nodule": 300}
CENTRES = {3: (9, 10, 8), 7: (34, 10, 8), 20: (30, 24, 18), 21: (21, 7, 18)}
NODULES = [(6, 30, 22), (14, 30, 6), (6, 22, 18)]


def drawn(balls):
    labels, places = np.zeros(SHAPE, np.int16), np.moveaxis(np.indices(SHAPE), 0, -1)
    for value, centre, radius in balls:
        labels[np.linalg.norm(places - centre, axis=-1) < radius] = value
    return labels


def case(rng, nodules=2):
    """The reference and a good prediction, which in some patients has a small false nodule."""
    organs = [(value, centre + rng.normal(0, 0.4, 3), rng.uniform(4.2, 4.8)) for value, centre in CENTRES.items()]
    true = [(300, centre, rng.uniform(2.4, 3)) for centre in NODULES[:nodules]]
    false = [(300, NODULES[2], 1.1)] * (rng.random() < 0.3)
    guessed = [(value, centre + rng.normal(0, 0.2, 3), radius) for value, centre, radius in organs]
    return drawn(organs + true), drawn(guessed + true + false)


def write(folder, cases):
    rows = [
        {"case_id": name, "label": save(folder / f"{name}_true.nii", label, AFFINE)}
        | {"prediction": save(folder / f"{name}.nii", prediction, AFFINE)}
        for name, (label, prediction) in cases.items()
    ]
    (folder / "labels.json").write_text(json.dumps({"background": 0} | NAMES))
    return write_table(folder, rows)


@pytest.fixture(scope="module")
def calibrated(run, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("verdicts"), np.random.default_rng(0)
    data = write(folder / "data", {f"p{number}": case(rng) for number in range(44)})
    return run("stored_predictions", "all", data, folder / "run", lesions="nodule")


@pytest.fixture(scope="module")
def judged(run, calibrated):
    label, _ = case(np.random.default_rng(1))
    spine, liver = label == 21, label == 20
    predictions = {
        "good": label,
        "swapped": np.select([label == 3, label == 7], [7, 3], label),
        "missing": label * ~liver,
        "moved": np.where(np.roll(spine, -8, axis=2), 21, label * ~spine),
        "in_pieces": label * ~(liver & (np.indices(SHAPE)[0] == 30)),
        "shrunken": label * (~liver | ndimage.binary_erosion(liver, iterations=2)),
        "false_nodule": label + drawn([(300, NODULES[2], 1.1)]),
        "missed_nodule": label - drawn([(300, NODULES[1], 4)]) * (label == 300),
    }
    data = write(calibrated.parent / "new", {name: (label, one.astype(np.int16)) for name, one in predictions.items()})
    places = {"ckpt_dir": calibrated / "models", "split": "all", "save_images": True}
    return run("stored_predictions", "evaluate", data, calibrated.parent / "judged", **places)


def rows(folder, case_id, name="structures"):
    found = pd.read_csv(folder / f"{name}.csv")
    return found[found["case_id"] == case_id].set_index("structure")


def test_a_good_case_is_accepted_with_bounds_around_each_structures_figures(judged):
    found = rows(judged, "good")
    assert list(found.index) == list(NAMES) and set(found["decision"]) == {"accept"}
    assert table(judged).set_index("case_id")["decision"]["good"] == "accept"
    assert ((found["dice_lower"] > 0.7) & (found["dice_lower"] <= found["expected_dice"])).all()
    assert ((found["volume_lower"] <= found["true_volume"]) & (found["true_volume"] <= found["volume_upper"])).all()
    assert found["volume"]["liver"] == 8 * (read_map(judged, "good", "prediction") == 20).sum()
    assert found[["margin_in_mm", "margin_out_mm"]].stack().between(0, 6).all()


@pytest.mark.parametrize(
    ("case_id", "reasons"),
    [
        ("swapped", {"kidney_left": "lies to the right of", "kidney_right": "lies to the left of"}),
        ("missing", {"liver": "is missing, although 100%"}),
        ("moved", {"spine": "lies (1\\d mm further down|below)"}),
        ("in_pieces", {"liver": "is in pieces"}),
        ("shrunken", {"liver": "is 0.[12]\\d* times its usual volume"}),
    ],
)
def test_an_impossible_structure_alone_goes_to_review_with_its_finding(judged, case_id, reasons):
    found, whole = rows(judged, case_id), table(judged).set_index("case_id").loc[case_id]
    assert set(found.index[found["decision"] == "review"]) == set(reasons) and whole["decision"] == "review"
    for name, reason in reasons.items():
        assert found["reason"].str.contains(f"{name} {reason}".replace("(", "(?:"))[name], found["reason"][name]
        assert found["reason"][name] in whole["reason"] and np.isnan(found["dice_lower"][name])


def test_a_missing_structure_has_no_range_of_volume(judged):
    liver = rows(judged, "missing").loc["liver"]
    assert liver["status"] == "missing" and liver["dice"] == 0 and np.isnan(liver["volume_upper"])


def test_each_lesion_is_kept_doubted_or_counted_as_missed(judged):
    false, missed = rows(judged, "false_nodule", "lesions"), rows(judged, "missed_nodule", "lesions")
    assert false[["decision", "is_true"]].to_numpy().tolist() == [["keep", 1], ["keep", 1], ["doubt", 0]]
    assert "1 doubtful lesion" in rows(judged, "false_nodule")["reason"]["nodule"]
    assert list(missed["status"]) == ["predicted", "missed"] and tuple(missed.iloc[1][[*"ijk"]]) == NODULES[1]
    assert rows(judged, "missed_nodule")["loss_missed"]["nodule"] == 0.5


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_lesion_that_the_program_does_not_list_is_not_taken_for_absent(run, calibrated, tmp_path, as_folder):
    label, _ = case(np.random.default_rng(1), nodules=0)
    for kind, names in (("listed", NAMES), ("unlisted", {name: NAMES[name] for name in NAMES if name != "nodule"})):
        if as_folder:
            for name, value in names.items():
                save(tmp_path / kind / f"p/{name}.nii", (label == value).astype(np.uint8), AFFINE)
        else:
            save(tmp_path / kind / "p.nii", label, AFFINE)
            (tmp_path / kind / "dataset.json").write_text(json.dumps({"labels": {"background": 0} | names}))
        places = {"prediction_dir": tmp_path / kind, "ckpt_dir": calibrated}
        found = rows(run("stored_predictions", "infer", tmp_path / kind, tmp_path / f"{kind}_out", **places), "p")
        assert found["status"]["nodule"] == {"listed": "not_found", "unlisted": "missing"}[kind]
    assert found["decision"]["nodule"] == "review" and "not have been looked for" in found["reason"]["nodule"]
    assert table(tmp_path / "unlisted_out")["decision"].item() == "review"


def test_stored_masks_train_nothing(calibrated):
    assert json.loads((calibrated / "models/uqmed.json").read_text())["method"]["name"] == "as_stored"
