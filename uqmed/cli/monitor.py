"""``uqmed monitor``."""

from pathlib import Path
from typing import Any

from uqmed.cli.serve import log_to_terminal
from uqmed.errors import InputError, counted


def monitor(output_dir: Path, corrections: Path | None = None, **tracking: Any) -> None:
    from uqmed.service.monitor import PAGE_FILE, RECALIBRATION, assess_folder, publish
    from uqmed.service.status import latest
    from uqmed.tracking import Tracker
    from uqmed.workflow.failures import stopped_with_a_message

    log_to_terminal()
    output_dir = output_dir.expanduser().absolute()
    with stopped_with_a_message():
        tracker = Tracker(output_dir, run_name="monitor", **tracking)
        status, problems = assess_folder(output_dir, corrections and corrections.expanduser().absolute())
        publish(status, output_dir, tracker)
    print(f"{counted(len(status.rows), 'new patient')}, with the model {status.model}.")
    if status.drift:
        start, alarm = (arrival["number"] for arrival in status.drift)
        print(f"Drift: ALARM at patient {alarm}. The change probably began with patient {start}.")
    elif status.is_drift_tested:
        print(f"Drift: no alarm. The evidence is {latest(status.drift_evidence):.2g}, and the alarm is at 20.")
    else:
        print("Drift: not tested, as the model has no check for shift.")
    verdict = "ALARM" if status.audit_alarm else "no alarm"
    print(f"Audit: {verdict}. {len(status.drawn) - len(status.due)} of {len(status.drawn)} drawn cases are corrected.")
    for name, promise in status.promises.items():
        if promise.observed is not None:
            figures = (
                f"{promise.observed:.1%} observed, {promise.allowed:.1%} allowed, at most {promise.upper_bound:.1%}"
            )
            print(f"  {name}: {figures}; {promise.verdict}.")
    if status.volunteered:
        print(f"Not counted, as their cases were not drawn: {counted(status.volunteered, 'correction')}.")
    if status.since and status.to_recalibrate:
        print(
            f"To recalibrate on: {output_dir / RECALIBRATION}, with {counted(len(status.to_recalibrate), 'patient')}."
        )
    print(f"Page: {output_dir / PAGE_FILE}")
    if problems:
        raise InputError("\n".join([f"{counted(len(problems), 'correction')} could not be used.", *problems[:10]]))
