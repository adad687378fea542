"""Metrics on an engine of the user's. Any handler of cases brings them all; these three write no files."""

from uqmed.handlers.recorder import CaseHandler


class UncertaintyMetrics(CaseHandler):
    """The task's metrics in ``engine.state.metrics``: pooled, and as means over patients under ``patient_``.

    Example:
        >>> UncertaintyMetrics(model).attach(evaluator)  # evaluator.state.metrics["dice"]
    """


class FailureDetection(CaseHandler):
    """How well each case score finds the failures, which are below-average qualities or wrong answers.

    Example:
        >>> FailureDetection(model).attach(evaluator)  # evaluator.state.metrics["failure_expected_quality_auroc"]
    """


class GuaranteeCheck(CaseHandler):
    """What the bounds, triage and the tests for shift did, as means over patients.

    Example:
        >>> GuaranteeCheck(model).attach(evaluator)  # evaluator.state.metrics["loss_outer"]
    """
