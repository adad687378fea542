"""Measuring a case into its row, and summarising the rows.

A column whose name starts with ``_`` is for ``summarise``, and is not shown.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from uqmed.metrics.statistics import total
from uqmed.model import UncertaintyModel
from uqmed.model.assessment import Assessment, Row
from uqmed.structures.rows import LESIONS
from uqmed.summary import estimates, guarantees, structures
from uqmed.summary.findings import Findings

_OF_SEVERAL = ("dice", "surface_dice", "hd95_mm", "triage_accepted_share", "structure_auroc")


def measure(model: UncertaintyModel, case: Assessment) -> Row:
    """What a label adds to a case's row: its own metrics, and the sums that add up over cases."""
    if case.sample.label is None:
        return {}
    metrics = model.task.metrics(model.calibration.scales)
    sums = metrics.measure(case.observation)
    return metrics.summarise(sums) | {
        "_sums": sums,
        "_content": case.sample.content,
        "_losses": guarantees.losses_by_alpha(model, case.observation),
        "_classes": estimates.class_outcomes(case) if model.task.labels == "class" else None,
    }


def summarise(
    model: UncertaintyModel,
    rows: Sequence[Row],
    *,
    bootstrap: bool = True,
    scores: Mapping[str, int] | None = None,
    usual_quality: float | None = None,
) -> Findings:
    """Test the rows as a batch for shift, and estimate all metrics. It changes none of its arguments.

    Args:
        bootstrap: Whether to resample patients for 95% intervals, without which no promise is judged.
        scores: The columns to try as detectors of failures, with 1 or −1 as in ``Task.detectors``, in place of those.
        usual_quality: For these detectors a case has failed below it, in place of the task's own rule.

    Example:
        >>> cases = (assess(model, sample) for sample in samples)
        >>> summarise(model, [case.row | measure(model, case) for case in cases]).metrics["dice"]
    """
    task, thresholds = model.task, model.calibration.thresholds
    rows, shift = guarantees.tested_as_batch(thresholds.shift if thresholds else None, rows)
    good = [row for row in rows if row["status"] == "ok"]
    table = pd.DataFrame(good).dropna(axis=1, how="all")
    metric_set, contents = task.metrics(model.calibration.scales), list(table.get("_content", ()))

    parts = [estimates.task_metrics(metric_set, table)] if "_sums" in table else []
    if "_classes" in table:
        parts.append(estimates.class_metrics(table))
    if "quality" in table:
        failed = task.failed if usual_quality is None else lambda quality: quality < usual_quality
        signs = {**(scores or task.detectors), "expected_quality": -1}
        parts += estimates.failure_detection(table.dropna(subset="quality"), signs, failed)
    if good:
        parts.append(estimates.patient_means(table))
    units, is_several = structures.table_of(good), len(task.structures or ()) > 1
    if len(units):
        parts.append(structures.overall(units, is_several=is_several))
    judge, triage = model.calibration.structure_model, thresholds and thresholds.triage
    if skill := structures.skill(units, judge, triage.rule.failure_threshold if triage else task.failure_level):
        both = {"structure_auroc": skill.auroc, "structure_auroc_usual": skill.usual_auroc} if "dice" in units else {}
        parts.append(estimates.Estimate({name: value for name, value in both.items() if value is not None}, dict))
    metrics = {name: value for part in parts for name, value in part.values.items()}
    curves = {name: curve for part in parts for name, curve in part.curves.items()}

    sites = {}
    for site, cases in table.groupby("site") if "site" in table else ():
        own = metric_set.summarise(total(cases["_sums"].dropna())) if "_sums" in table else {}
        sites[str(site)] = own | estimates.patient_means(cases).values
        if len(units):
            local = units[units["case_id"].isin(cases["case_id"])]
            sites[str(site)] |= structures.overall(local, is_several=is_several).values

    valid = [row for row in good if row["guarantee"] == "valid"]
    covered = structures.table_of(valid) if is_several else pd.DataFrame(valid)
    # The patients who set a threshold keep to it by construction. Leaving each out in turn tells more.
    is_judged = bootstrap and not covered.empty and not set(contents) <= set(model.manifest.calibrated_on)
    return Findings(
        stage="evaluate" if contents else "infer",
        facts={"Task": task.name, "Method": model.inferer.name},
        quality_name=task.quality_name,
        rows=rows,
        warnings=[
            *_reuse_warnings(model, contents),
            *_messages(good),
            *(thresholds.warnings if thresholds else ()),
        ],
        promises=[] if covered.empty else guarantees.promises(model, covered if is_judged else None),
        triage=thresholds.triage if thresholds else None,
        origin=thresholds.origin if thresholds else "",
        batch_shift=shift,
        structures=task.structures,
        by_structure=structures.by_structure(units, structures.table_of(good, LESIONS)),
        skill=skill,
        lesion_notes=guarantees.lesion_notes(model) if valid else [],
        headline=[name for name in (_OF_SEVERAL if is_several else task.headline) if name in metrics],
        metrics=metrics | ({"shift_batch_p": shift.p_value} if shift else {}),
        intervals={name: ends for part in parts if bootstrap for name, ends in part.intervals().items()},
        sites=sites,
        curves=curves | (guarantees.loss_curves(thresholds, good) if thresholds and is_judged else {}),
    )


def _messages(rows: Sequence[Row]) -> list[str]:
    """One that only some cases have says so, or it would be read as being about the run."""
    counts = Counter(row["message"] for row in rows if row["message"])
    return [
        text if count == len(rows) else f"{count:,} of {len(rows):,} cases: {text}" for text, count in counts.items()
    ]


def _reuse_warnings(model: UncertaintyModel, contents: Sequence[str]) -> list[str]:
    used = dict.fromkeys(model.manifest.calibrated_on, "calibrated") | dict.fromkeys(model.manifest.fitted_on, "fitted")
    return [
        f"The model was {how} on {count:,} of these cases, so the observed figures flatter it."
        for how, count in Counter(used[content] for content in contents if content in used).items()
    ]
