import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.cohorts import write_table
from tests.tracking.models import STORED, write_patients
from uqmed.cli import main
from uqmed.cohort.means import Group, estimate

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

TRUE = np.random.default_rng(0).gamma(11, 1000, 100)
PREDICTED = (TRUE * np.random.default_rng(1).normal(0.8, 0.03, 100)).round()


def results(folder, numbers, *, labelled, visits=1, ids="p{}", scale=1, **columns):
    """An output folder's two tables. A second visit has 1,000 mm³ more."""
    rows = [
        {"case_id": f"c{number}_{visit}", "patient_id": ids.format(place if "patient" in ids else number)}
        | {"structure": "=liver", "volume": scale * PREDICTED[number] + 800 * visit, "visit": visit}
        | ({"true_volume": TRUE[number] + 1000 * visit} if labelled else {})
        for place, number in enumerate(numbers)
        for visit in range(visits)
    ]
    table = pd.DataFrame(rows).assign(**{"model": "m1", "volume_unit": "mm3", "guarantee": "valid"} | columns)
    folder.mkdir(exist_ok=True)
    table.assign(status="found", structure="'=liver").to_csv(folder / "structures.csv", index=False)
    table.assign(status="ok").drop(columns="structure").to_csv(folder / "cases.csv", index=False)
    return folder


@pytest.fixture
def cohort(tmp_path, capsys):
    def run(*options):
        if main(["cohort", str(tmp_path / "out"), "--labelled", str(tmp_path / "run"), *map(str, options)]):
            return capsys.readouterr().err
        return pd.read_csv(tmp_path / "out/cohort.csv").fillna({"group": "", "minus": "", "note": ""})

    results(tmp_path / "run", range(20), labelled=True)
    results(tmp_path / "out", range(20, 100), labelled=False)
    return run


def test_the_bias_of_the_predictions_is_corrected(cohort):
    (row,) = cohort().itertuples()
    assert row.predicted_mean < row.lower < TRUE.mean() < row.upper and row.structure == "'=liver"
    assert (row.labelled_patients, row.unlabelled_patients, row.unit) == (20, 80, "mm3")
    labels = stats.ttest_1samp(TRUE[:20], 0).confidence_interval()
    assert (row.labels_lower, row.labels_upper) == pytest.approx(tuple(labels), rel=1e-6)
    assert row.upper - row.lower < 0.7 * np.ptp(labels) and "under 60" in row.note and "random" not in row.note


def test_further_cases_of_a_patient_and_labelled_patients_in_the_cohort_add_nobody(cohort, tmp_path):
    before = cohort()
    results(tmp_path / "out", range(100), labelled=False)
    pd.testing.assert_frame_equal(cohort(), before)
    assert not (tmp_path / "out/earlier").exists()
    results(tmp_path / "run", range(20), labelled=True, visits=2)
    results(tmp_path / "out", range(100), labelled=False, visits=2)
    after = cohort("--by", "visit")
    assert np.allclose(after.loc[0, ["lower", "upper"]].tolist(), before.loc[0, ["lower", "upper"]] + 500)
    assert set(after["labelled_patients"]) == {20} and len(pd.read_csv(tmp_path / "out/earlier/cohort.csv")) == 1
    paired = after.iloc[3]
    assert (paired["group"], paired["minus"]) == (0, 1) and paired["mean"] == pytest.approx(-1000)
    assert paired["labels_upper"] == pytest.approx(-1000)


def test_groups_come_from_a_table_as_a_spreadsheet_saves_it(cohort, tmp_path):
    lines = [f"p{number};{['Sick', 'NA'][number % 2] if number < 98 else ''}" for number in range(100)]
    lines[50] = lines[50].lower()
    (table := tmp_path / "groups.csv").write_text("\r\n".join(["\ufeffMy study", "Patient ID;Diagnosis", *lines]))
    cohort("--by", "diagnosis", "--table", table)
    found = pd.read_csv(tmp_path / "out/cohort.csv", keep_default_na=False)
    assert list(zip(found["group"], found["minus"], strict=True)) == [
        ("", ""),
        ("NA", ""),
        ("Sick", ""),
        ("NA", "Sick"),
    ]
    numbers = np.arange(100)
    odd, even = (
        Group(np.where(is_in & (numbers < 20), TRUE, np.nan), np.where(is_in, PREDICTED, np.nan))
        for is_in in ((numbers % 2 == rest) & (numbers < 98) for rest in (1, 0))
    )
    assert (found["lower"][3], found["upper"][3]) == pytest.approx(estimate(odd, even).interval, rel=1e-6)
    assert "In no group: 2 cases" in found["note"][3]
    table.write_text("patient_id,diagnosis\np1,a\np1,b\n")
    assert "Line 3" in cohort("--by", "diagnosis", "--table", table)
    assert "no column 'sex'" in cohort("--by", "sex", "--table", table)
    table.write_text("patient_id,diagnosis\np1,a\n")
    few = cohort("--by", "diagnosis", "--table", table).iloc[1]
    assert np.isnan(few["mean"]) and "needs 5 labelled patients" in few["note"]


def test_a_pseudonym_is_another_patient_in_each_folder_unless_it_stands_for_the_same_id(cohort, tmp_path):
    results(tmp_path / "run", range(20), labelled=True, ids="patient-{:04d}")
    results(tmp_path / "out", range(19, 100), labelled=False, ids="patient-{:04d}")
    assert cohort()["unlabelled_patients"][0] == 81
    for folder, name in (("run", "patient-0019"), ("out", "patient-0000")):
        (tmp_path / folder / "pseudonyms.json").write_text(json.dumps({"format_version": 1, "patients": {"7": name}}))
    assert cohort()["unlabelled_patients"][0] == 80


def test_a_labelled_patient_is_known_again_by_nnunets_name_for_their_image(cohort, tmp_path):
    results(tmp_path / "out", range(100), labelled=False, ids="p{}_0000")
    (table := tmp_path / "groups.csv").write_text("patient_id,arm\n" + "".join(f"p{n},a\n" for n in range(100)))
    assert cohort("--by", "arm", "--table", table)["unlabelled_patients"].tolist() == [80, 80]
    table.write_text("patient_id,arm\np50,a\n")
    assert "no labelled patient" in cohort("--by", "arm", "--table", table)


@pytest.mark.parametrize(("patient", "is_counted"), [("c20_0-2", False), ("p20", False), ("someone else", True)])
def test_a_case_that_was_predicted_again_does_not_count_twice(cohort, tmp_path, patient, is_counted):
    for name in ("cases", "structures"):
        rows = pd.read_csv(tmp_path / f"out/{name}.csv")
        again = rows[:1].assign(case_id="c20_0-2", patient_id=patient, listed_as="c20_0")
        pd.concat([rows, again]).to_csv(tmp_path / f"out/{name}.csv", index=False)
    assert cohort()["unlabelled_patients"][0] == 81 if is_counted else "several rows for c20_0" in cohort()


def test_what_casts_doubt_stands_in_the_row(cohort, tmp_path):
    results(tmp_path / "out", range(20, 100), labelled=False, scale=2, guarantee="void")
    with (tmp_path / "out/cases.csv").open("a") as cases:
        cases.write("broken,p200,,,m1,,,error\n")
    note = cohort()["note"][0]
    assert "no random sample" in note and "100% of the unlabelled" in note and "processed: 1 case" in note


def test_results_that_do_not_belong_together_are_refused(cohort, tmp_path):
    assert "--table" in cohort("--by", "diagnosis") and "at most 20" in cohort("--by", "patient_id")
    for change, words in (
        ({"model": "m2"}, "same --ckpt_dir"),
        ({"volume_unit": "pixels"}, "pixels"),
        ({"volume": "x"}, "text"),
    ):
        results(tmp_path / "out", range(20, 100), labelled=False, **change)
        assert words in cohort()
    results(tmp_path / "out", range(20, 100), labelled=False)
    results(tmp_path / "run", range(20), labelled=False)
    assert "no true volumes" in cohort()
    (tmp_path / "out/structures.csv").unlink()
    assert "of a segmentation" in cohort() and not (tmp_path / "out/cohort.csv").exists()


def test_one_folder_with_an_evaluation_and_new_cases_is_enough(run, tmp_path):
    inputs = write_patients(tmp_path / "data", 16)
    labelled = write_table(tmp_path / "data", pd.read_csv(tmp_path / "data/dataset.csv")[:12])
    out = run(STORED, "all", labelled, tmp_path / "out")
    true = pd.read_csv(out / "structures.csv").groupby("structure")["true_volume"]
    run(STORED, "infer", write_table(tmp_path / "new", inputs[12:]), out)
    assert main(["cohort", str(out), "--labelled", str(out)]) == 0
    found = pd.read_csv(out / "cohort.csv").set_index("structure")
    assert found["labels_mean"].to_dict() == pytest.approx(true.mean().to_dict())
    assert found["labelled_patients"].to_dict() == true.size().to_dict() and set(found["unlabelled_patients"]) == {4}
