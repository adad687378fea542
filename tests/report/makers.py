"""Small cases and findings."""

import numpy as np
import torch

from tests.predictions import categorical
from uqmed.calibration.shift import BatchShift
from uqmed.calibration.triage import Triage, TriageRule
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.metrics.observation import Observation
from uqmed.summary import Findings, Promise

LINE = {"x": [0.1, 0.5, 0.9], "y": [0.1, 0.45, 0.8]}


def regression(image, label=None, std=None):
    """The prediction is the image itself."""
    std = torch.full_like(image, 0.1) if std is None else std
    prediction = ContinuousPrediction(features=torch.zeros(1, 1), mean=image, std=std, beta=torch.ones_like(image))
    return Observation(prediction, image, label)


def segmentation(image, logits, label=None):
    return Observation(categorical(logits), image, label)


def noise(*shape):
    return torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))


def block(size, *spans):
    mask = torch.zeros(1, 1, *size)
    mask[0, 0][tuple(slice(*span) for span in spans)] = 1
    return mask


def row(case_id, expected=0.8, **cells):
    decision = "accept" if expected is not None and expected >= 0.7 else "review"
    return {
        "case_id": case_id,
        "patient_id": case_id,
        "status": "ok",
        "message": "",
        "uncertainty": np.float32(0.01),
        "expected_quality": expected,
        "shift_p": 0.5,
        "decision": decision,
        "guarantee": "valid",
        "reason": f"The reason to {decision}.",
    } | cells


def triage(**changes):
    return Triage(**{"rule": TriageRule(failure_threshold=0.5), "accept_from": 0.7, "failed_share": 0.2} | changes)


def inferred(rows, **changes):
    fields = {
        "stage": "infer",
        "facts": {"bundle": "a_bundle", "device": "cpu"},
        "quality_name": "Dice",
        "rows": rows,
        "promises": [Promise("outer", "At most 10% of the object lies outside the outer mask.", 50, left_out=0.085)],
        "triage": triage(),
        "origin": "50 patients of cohort",
        "batch_shift": BatchShift(patients=40, far=2, expected=1.6, p_value=0.45),
    }
    return Findings(**fields | changes)


def evaluated(rows, **changes):
    metrics = {
        "dice": 0.71234,
        "near_ece": 0.031,
        "loss_outer": 0.093,
        "failure_expected_quality_auroc": 0.83,
        "failure_expected_quality_uaupr": 0.74,
        "failure_expected_quality_aurc": 0.17,
        "failure_mean_entropy_auroc": 0.46,
        "failure_base_rate": 0.41,
        "failure_aurc_random": 0.41,
        "failure_aurc_best": 0.1,
        "triage_accepted_share": 0.55,
        "triage_failure_rate": 0.07,
        "triage_overall_failure_rate": 0.21,
        "triage_escape_rate": 0.04,
        "shift_flagged": 0.04,
    }
    promise = Promise("outer", "At most 10% …", 50, 0.085, 0.093, "mean loss over 40 patients", (0.06, 0.13))
    fields = {
        "stage": "evaluate",
        "promises": [promise],
        "headline": ["dice", "near_ece"],
        "metrics": metrics,
        "intervals": {"dice": (0.68, 0.74), "triage_failure_rate": (0.02, 0.19)},
        "sites": {"North": {"patients": 25, "dice": 0.73}, "South": {"patients": 15, "dice": 0.66}},
    }
    return inferred(rows, **fields | changes)
