"""Small cases and findings."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from tests.predictions import categorical
from uqmed.calibration.shift import BatchShift
from uqmed.calibration.triage import Triage, TriageRule
from uqmed.inferers.as_stored import AsStoredInferer, StoredOutputs
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.metrics.observation import Observation
from uqmed.metrics.overlap import annotation_of
from uqmed.report import Previews
from uqmed.structures import Annotation, Mask, Structures
from uqmed.structures.rows import STRUCTURES
from uqmed.structures.shapes import Space
from uqmed.summary import Findings, Promise
from uqmed.tasks.base import Bounds

LINE = {"x": [0.1, 0.5, 0.9], "y": [0.1, 0.45, 0.8]}


_PIXEL = """(canvas, [down, across]) =>
    [...canvas.getContext("2d").getImageData(across * canvas.width, down * canvas.height, 1, 1).data].slice(0, 3)"""


def previews_of(observation, affine=None, bounds=None, case_id="a", units=()):
    previews = Previews()
    previews.add(case_id, observation, bounds or Bounds(), affine, review=True, expected_quality=0.1, units=units)
    return previews


def pixels(uri):
    return np.array(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


def colour(page, panel, down, across):
    page.wait_for_selector("#panels[aria-busy=false]")
    return page.get_by_role("img", name=panel).evaluate(_PIXEL, [down, across])


def regression(image, label=None, std=None):
    """The prediction is the image itself."""
    std = torch.full_like(image, 0.1) if std is None else std
    prediction = ContinuousPrediction(features=torch.zeros(1, 1), mean=image, std=std, beta=torch.ones_like(image))
    return Observation(prediction, image, label)


def segmentation(image, logits, label=None):
    prediction = categorical(logits)
    annotation = None if label is None else annotation_of(label, logits.shape, prediction.exclusive)
    return Observation(prediction, image, annotation)


def stored(size, *masks, labels=None, folds=(), image=None):
    """Hard masks in a volume, each as from ``block``. A label may be ``None``."""

    def tight(each):
        return [None if mask is None else Mask.of(mask[0, 0].bool().numpy()) for mask in each]

    outputs = StoredOutputs(tight(masks), Space.of(size, np.eye(4)), range(len(masks)), folds=list(map(tight, folds)))
    shown = torch.zeros(1, 1, *size) if image is None else image
    annotation = None if labels is None else Annotation(tight(labels), size)
    return Observation(AsStoredInferer().of_stored(outputs), shown, annotation, has_image=image is not None)


def unit(index, expected=0.9, finding="", **cells):
    """A row of structures.csv."""
    decision = "review" if finding or expected < 0.7 else "accept"
    return {
        "structure": f"s{index}",
        "_index": index,
        "_finding": finding,
        "decision": decision,
        "reason": finding or f"The reason to {decision} s{index}.",
        "expected_dice": None if finding else expected,
        "volume": 100.0,
    } | cells


def case_of(case_id, *units, **cells):
    decision = "review" if any(one["decision"] == "review" for one in units) else "accept"
    expected = np.mean([one["expected_dice"] or 0 for one in units])
    return row(case_id, expected, decision=decision, volume_unit="mm3", **{STRUCTURES: list(units)}, **cells)


def of_structures(rows, names, **changes):
    fields = {"structures": Structures.numbered(len(names), names), "triage": triage(of_structures=True)}
    return inferred(rows, **fields | changes)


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
