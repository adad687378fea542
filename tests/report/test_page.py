import html
import re

import pytest
from PIL import Image

from tests.report.makers import LINE, case_of, evaluated, inferred, of_structures, row, triage, unit
from uqmed.calibration import TriageRule
from uqmed.calibration.shift import BatchShift
from uqmed.files import WriteError
from uqmed.report import Previews, names, render_report, write_figures
from uqmed.results import INFER, REPORT_FILE, Results
from uqmed.summary import Findings, Promise
from uqmed.summary.findings import Skill

ROWS = [row("a", 0.9)]


@pytest.fixture
def words():
    """The text of a report, without its markup and scripts."""

    def read(findings):
        page = render_report(findings, Previews()).decode()
        bare = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL)
        return " ".join(html.unescape(bare).split())

    return read


def test_a_promise_stands_beside_what_was_observed(words):
    text = words(evaluated(ROWS))
    assert "Outer mask At most 10% … 9.3% mean loss over 40 patients (95% interval 6% to 13%) 50 patients" in text
    assert "not kept" not in text
    assert "promises nothing for one given patient, nor for the accepted cases alone, and is void under shift" in text


def test_a_broken_promise_says_so(words):
    promise = Promise("inner_2", "Little is wrong.", 30, observed=0.3, interval=(0.2, 0.4), broken=True)
    assert "Inner mask, class 2 Little is wrong. 30% not kept" in words(evaluated(ROWS, promises=[promise]))


def test_triage_states_its_promise_and_its_data_and_counts_as_the_table_does(words):
    rows = [row(str(number), 0.8 if number < 7 else 0.1, failed=int(number > 5)) for number in range(10)]
    text = words(evaluated(rows))
    assert "at most 5% of cases are accepted although they have a Dice below 0.5" in text
    assert "Without triage it was 20% in calibration, on 50 patients of cohort" in text
    assert "4 cases had a Dice below 0.5, and 1 of them stand among the 7 accepted" in text


def test_triage_counts_structures_and_owns_up_to_those_that_it_cannot_see(words):
    unseen = unit(2, decision="", expected_dice=None, failed=1)
    rows = [case_of("a", unit(0, failed=1), unit(1, 0.2, failed=1), unseen, failed=1)]
    text = words(of_structures(rows, list("xyz"), metrics={"triage_escape_rate": 0.5}))
    assert "1 of 2 structures accepted" in text
    assert "2 structures had a Dice below 0.5, and 1 of them stand among the 1 accepted" in text
    assert "The labels also hold 1 structure that the model neither found nor expected" in text


@pytest.mark.parametrize("adds_something", [True, False])
def test_the_estimate_stands_beside_the_baseline(words, adds_something):
    skill = Skill("these cases", 80, 0.05, 0.08, 0.9, 0.6, adds_something)
    text = words(of_structures([case_of("a", unit(0), unit(1))], list("xy"), skill=skill))
    assert "Expected Dice 0.0500 90% Usual Dice 0.0800 60%" in text
    assert ("adds nothing" in text.partition("Triage")[0]) is not adds_something


def test_the_worklist_comes_first_and_statistics_last(words):
    text = words(evaluated(ROWS))
    parts = ("0 of 1 case to review", "Previous case", "Calibrated on", "Headline metrics", "All metrics")
    assert sorted(parts, key=text.index) == list(parts)


def test_a_certified_threshold_states_its_confidence(words):
    text = words(evaluated(ROWS, triage=triage(rule=TriageRule(failure_threshold=0.5, failure_rate=0.1))))
    assert "With 90% confidence, at most 10% of the cases that reach the threshold have a Dice below 0.5" in text


def test_triage_without_a_threshold_says_why(words):
    text = words(inferred(ROWS, triage=triage(accept_from=None, refusal="Too few.")))
    assert "Too few." in text and "accepted although" not in text


def test_no_promise_is_printed_for_cases_that_it_does_not_apply_to(words):
    void = [row("far", 0.1, guarantee="void")]
    text = words(inferred(void, batch_shift=BatchShift(patients=40, far=31, expected=1.6, p_value=1e-9)))
    assert "No guarantee applies to these cases" in text and "at most" not in text.lower()
    assert "31 of 40 patients lie beyond nearly all calibration patients, where chance would give 1.6" in text
    assert "No guarantee applies to 1 of these cases" in words(inferred([*void, row("usual")]))


def test_a_p_value_that_chance_often_gives_raises_no_alarm(words):
    text = words(inferred(ROWS, batch_shift=BatchShift(patients=40, far=6, expected=1.6, p_value=0.03)))
    assert "A weak sign of shift" in text
    assert "No guarantee applies" not in text


def test_a_flood_of_warnings_is_folded_and_none_is_lost(words):
    text = words(inferred(ROWS, warnings=[f"Number {number}." for number in range(100)]))
    assert "Number 2. 97 more warnings Number 3." in text
    assert "Number 99." in text


def test_a_report_without_labels_leaves_out_what_needs_them(words):
    with_labels, without = words(evaluated(ROWS)), words(inferred(ROWS))
    for part in ("Observed here", "Headline metrics", "Which score finds the failures", "Sites", "All metrics"):
        assert part in with_labels
        assert part not in without


def test_failure_scores_stand_best_first_above_their_baselines(words):
    assert (
        "Expected quality 0.830 0.740 0.170 Mean entropy 0.460 – – "
        "A random score 0.500 0.410 0.410 A perfect score 1 1 0.100"
    ) in words(evaluated(ROWS))


def test_unknown_and_undefined_metrics_are_shown(words):
    text = words(evaluated(ROWS, metrics={"novelty": 12.345, "dice": float("nan")}, sites={"X": {"local": 2.5}}))
    assert "novelty novelty 12.3" in text
    assert "Dice dice –" in text
    assert "local local – 2.50" in text


def test_a_run_without_cases_still_gives_a_report(words):
    assert "nothing is guaranteed" in words(Findings("infer", {}, "PSNR", []))


def test_an_undecodable_file_name_does_not_stop_the_report(words):
    assert "caf?" in words(inferred([row("caf\udce9", 0.1)]))


def test_an_unwritable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WriteError, match="Cannot write"):
        Results(tmp_path / "file", INFER, "m").rewrite(REPORT_FILE, b"page", ROWS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("patient_plain_near_ece", "Calibration error (ECE), near the object, plain network, mean over patients"),
        ("group_failure_soft_dice_uaupr", "uAUPR for failures: soft Dice, per nodule"),
        ("loss_outer_2", "Loss of the outer mask, class 2"),
        ("foreground_z2", "Mean squared z-score, foreground"),
        ("patients", "Patients"),
        ("near_something_3", "near_something_3"),
    ],
)
def test_metric_names_read_as_words(name, expected):
    assert names.metric_name(name) == expected


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        (evaluated(ROWS, curves={"reliability": LINE, "coverage": LINE}), ["reliability", "coverage"]),
        (
            evaluated(
                [row("a", 0.9, quality=0.8), row("b", None, quality=0.1)],
                curves=dict.fromkeys(("reliability", "plain_reliability", "bound_outer_1", "risk_coverage_best"), LINE),
            ),
            ["reliability", "guarantees", "risk_coverage", "quality"],
        ),
        (
            of_structures(
                [case_of("a", unit(0, true_volume=90, dice=0.8), unit(1, true_volume=0, dice=0))], ["x", "y"]
            ),
            ["volumes", "quality"],
        ),
        (inferred([row("a", 0.9), row("b", 0.9)]), ["expected_quality"]),
        (evaluated(ROWS, curves={"reliability": {"x": [], "y": []}}), []),
    ],
)
def test_figures_are_those_that_there_is_data_for(tmp_path, findings, expected):
    paths = write_figures(tmp_path / "figures", findings)
    assert [(path.stem, Image.open(path).format) for path in paths] == [(name, "PNG") for name in expected]
