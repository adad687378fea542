"""A job's last lines on the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence

from uqmed.calibration.triage import Triage, quality_text
from uqmed.errors import counted
from uqmed.structures.rows import STRUCTURES
from uqmed.summary import Findings, Promise
from uqmed.tracking import Tracker

_PROBLEMS_SHOWN = 10


def mlflow_line(tracker: Tracker) -> str:
    model = f"The model is logged as {tracker.model_uri}\n" if tracker.model_uri else ""
    # The UI opens in a view for language models, which shows no runs.
    return f'{model}MLflow, in its view "Model training": {tracker.ui_command}'


def calibration_lines(promises: Sequence[Promise], triage: Triage | None, quality_name: str, origin: str) -> list[str]:
    lines = [_promise_line(promise) for promise in promises]
    if triage and triage.accept_from is not None:
        threshold = f"Triage accepts from an expected {quality_name} of {quality_text(triage.accept_from)}."
        lines.append(f"{triage.sentence(quality_name)} {threshold}")
    if lines:
        lines.insert(0, f"Calibrated on {origin}, and only for patients like them:")
    return [*lines, f"No case is accepted. {triage.refusal}"] if triage and triage.refusal else lines


def result_lines(findings: Findings) -> list[str]:
    counts = Counter(row["decision"] if row["status"] == "ok" else "error" for row in findings.rows)
    headline = "   ".join(f"{name} {findings.metrics[name]:.4g}" for name in findings.headline)
    promised = calibration_lines(findings.promises, findings.triage, findings.quality_name, findings.origin)
    return [
        *([headline] if headline and findings.stage == "evaluate" else ()),
        *((*promised, *findings.lesion_notes) if findings.covered else ()),
        *_structure_lines(findings),
        *filter(None, [findings.exceptions]),
        f"{counted(len(findings.rows), 'case')}: {counts['accept']:,} accepted, {counts['review']:,} to review, "
        f"{counts['error']:,} with errors.",
    ]


def _structure_lines(findings: Findings) -> list[str]:
    if len(findings.by_structure) < 2:
        return []
    counts = Counter(unit["decision"] for row in findings.rows for unit in row.get(STRUCTURES, ()))
    return [
        f"{counted(counts['accept'] + counts['review'], 'structure')}: {counts['accept']:,} accepted, "
        f"{counts['review']:,} to review."
    ]


def problem_text(problems: Mapping[str, str]) -> str:
    lines = [f"Case {case}: {cause}" for case, cause in list(problems.items())[:_PROBLEMS_SHOWN]]
    shown = "" if len(lines) == len(problems) else f" The first {len(lines)}:"
    return "\n".join([f"{counted(len(problems), 'case')} could not be processed.{shown}", *lines])


def _promise_line(promise: Promise) -> str:
    if promise.observed is not None:
        return f"{promise.sentence} Observed: {promise.observed:.1%} ({promise.observed_words})."
    if promise.left_out is not None:
        return f"{promise.sentence} With each calibration patient left out: {promise.left_out:.1%}."
    return promise.sentence
