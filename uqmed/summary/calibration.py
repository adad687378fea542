"""What a calibration shows by itself, before any test patient."""

import numpy as np

from uqmed.model import UncertaintyModel
from uqmed.summary.findings import Findings
from uqmed.summary.guarantees import promises


def calibration_findings(model: UncertaintyModel) -> Findings:
    """The rows are the validation patients' cases or structures, each as estimated without its own patient."""
    estimates, thresholds = model.calibration.estimates, model.calibration.thresholds
    assert thresholds is not None
    triage, pairs = thresholds.triage, np.empty((0, 2))
    if triage and triage.of_structures and estimates and estimates.structures:
        pairs = np.column_stack([estimates.structures.held_out, estimates.structures.true_dice])
    elif estimates:
        pairs = np.column_stack([estimates.held_out, estimates.true_quality])
    least = triage.accept_from if triage and triage.accept_from is not None else np.inf
    rows = [
        {"expected_quality": expected, "quality": true, "decision": "accept" if expected >= least else "review"}
        for expected, true in pairs.tolist()
    ]
    return Findings(
        stage="calibrate",
        facts={},
        quality_name=model.task.quality_name,
        rows=rows,
        promises=promises(model),
        triage=triage,
        metrics={"alpha": thresholds.guarantee.alpha},
    )
