"""Metrics' names and values in words."""

import math
import re
from numbers import Real

_METRICS = {
    "cases": "Cases",
    "patients": "Patients",
    "psnr": "PSNR (dB)",
    "linear_psnr": "PSNR of the input's best linear map (dB)",
    "ssim": "SSIM",
    "l1": "Mean absolute error",
    "l2": "Mean squared error",
    "nll": "Negative log-likelihood",
    "sharpness": "Mean standard deviation",
    "z2": "Mean squared z-score",
    "uce": "Uncertainty calibration error (UCE)",
    "uce_over_mse": "UCE ÷ MSE",
    "ece": "Calibration error (ECE)",
    "correlation": "Correlation of variance with squared error",
    "coverage": "Coverage of the interval",
    "width": "Width of the interval",
    "dice": "Dice",
    "nonempty_dice": "Dice of the cases with a mask",
    "iou": "IoU",
    "predictive_dice": "Dice of the predictive mean",
    "predictive_iou": "IoU of the predictive mean",
    "accuracy": "Accuracy",
    "predictive_accuracy": "Accuracy of the predictive mean",
    "balanced_accuracy": "Balanced accuracy",
    "exact_match": "Cases with every label right",
    "auc": "Area under the ROC curve (AUC)",
    "recall": "Recall",
    "set_size": "Classes in a set",
    "set_coverage": "Coverage of the set",
    "loss_set": "Loss of the set of classes",
    "loss_labels": "Loss of the set of labels",
    "loss_sure": "Loss of the sure labels",
    "brier": "Brier score",
    "entropy": "Entropy",
    "epistemic": "Epistemic entropy",
    "aleatoric": "Aleatoric entropy",
    "ged": "Generalised energy distance",
    "rater_dice": "Dice between raters",
    "rater_correlation": "Correlation of entropy with the raters' disagreement",
    "outer_ratio": "Outer mask ÷ true size (median)",
    "loss_interval": "Loss of the interval",
    "loss_outer": "Loss of the outer mask",
    "loss_inner": "Loss of the inner mask",
    "loss_volume": "Loss of the volume range",
    "loss_dice": "Loss of the lower bound of Dice",
    "loss_margin": "Loss of the margins",
    "loss_missed": "Lesions that were missed",
    "surface_dice": "Surface Dice at 2 mm or pixels",
    "hd95_mm": "HD95 (mm or pixels)",
    "structure_auroc": "Finding failed structures (AUROC)",
    "structure_auroc_usual": "Finding failed structures by their usual Dice (AUROC)",
    "failure_base_rate": "Base rate of failures",
    "failure_aurc_random": "AURC of a random score",
    "failure_aurc_best": "AURC of a perfect score",
    "shift_batch_p": "p-value of the batch's shift test",
    "shift_flagged": "Flagged for shift",
    "triage_escape_rate": "Failed and yet accepted, mean over patients",
    "triage_accepted_share": "Accepted, mean over patients",
    "triage_failure_rate": "Failures among the accepted",
    "triage_overall_failure_rate": "Failures, mean over patients",
}
_PREFIXES = {
    "patient_": "mean over patients",
    "group_": "per nodule",
    "plain_": "plain network",
    "tempered_": "temperature-scaled plain network",
    "foreground_": "foreground",
    "near_": "near the object",
}
_HINTS = {
    "z2": "1 is calibrated; more is overconfident",
    "linear_psnr": "a model has to beat this",
    "outer_ratio": "closer to 1 is tighter",
    "set_size": "fewer is more useful",
    **dict.fromkeys(("auroc", "auc", "structure_auroc"), "0.5 is chance, 1 is perfect"),
    **dict.fromkeys(("psnr", "ssim", "dice", "surface_dice", "iou", "accuracy", "correlation"), "higher is better"),
    **dict.fromkeys(
        ("hd95_mm", "l1", "l2", "nll", "uce", "uce_over_mse", "ece", "brier", "ged", "aurc"), "lower is better"
    ),
}
_SCORES = {
    "expected_quality": "Expected quality",
    "mean_std": "Mean standard deviation",
    "log_variance": "Mean variance",
    "mean_entropy": "Mean entropy",
    "size": "Predicted size",
    "soft_dice": "Soft Dice",
    "confidence": "Answer's probability",
    "margin": "Answer's lead",
    "agreement": "Agreement of samples",
    "best": "A perfect score",
}
_DETECTORS = {
    "": "Features and appearance together",
    "mahalanobis": "Mahalanobis distance of features",
    "appearance": "Appearance of the raw image",
    "uncertainty": "Mean uncertainty",
    "features": "Network features",
}
_BOUNDS = {
    "interval": "Interval",
    "outer": "Outer mask",
    "inner": "Inner mask",
    "volume": "Volume range",
    "dice": "Lower bound of Dice",
    "margin": "Margins",
    "missed": "Lesions",
    "set": "Set of classes",
    "labels": "Set of labels",
    "sure": "Sure labels",
}
FAILURE_MEASURES = {"auroc": "AUROC", "uaupr": "uAUPR", "aurc": "AURC"}
FAILURE_METRIC = re.compile(r"failure_(?P<score>.+)_(?P<measure>auroc|uaupr|aurc)")
_SHARE = re.compile(r"(^|_)(coverage(_\d+)?$|recall_|loss_|shift_flagged|triage_|base_rate$)")
MISSING = "–"


def metric_name(name: str) -> str:
    """``patient_near_ece`` gives "Calibration error (ECE), near the object, mean over patients"."""
    core, qualifiers = _parse(name)
    if found := FAILURE_METRIC.fullmatch(core):
        score = score_name(found["score"])
        words = f"{FAILURE_MEASURES[found['measure']]} for failures: {score[0].lower()}{score[1:]}"
    elif core.startswith("shift_flagged_"):
        words = f"Flagged for shift: {detector_name(core.removeprefix('shift_flagged_'))}"
    elif core in _METRICS:
        words = _METRICS[core]
    else:
        return name
    return ", ".join([words, *qualifiers])


def metric_hint(name: str) -> str:
    core = _parse(name)[0]
    found = FAILURE_METRIC.fullmatch(core)
    return _HINTS.get(found["measure"] if found else core, "")


def score_name(score: str) -> str:
    return _SCORES.get(score, score)


def detector_name(detector: str) -> str:
    return _DETECTORS.get(detector, detector)


def bound_name(bound: str) -> str:
    kind, structure = without_structure(bound)
    return ", ".join([_BOUNDS.get(kind, kind), *structure])


def without_structure(name: str) -> tuple[str, list[str]]:
    found = re.fullmatch(r"(.+)_(\d+)", name)
    return (found[1], [f"class {found[2]}"]) if found else (name, [])


def _parse(name: str) -> tuple[str, list[str]]:
    core, qualifiers = without_structure(name)
    for prefix, words in _PREFIXES.items():
        if core.startswith(prefix):
            core, qualifiers = core.removeprefix(prefix), [words, *qualifiers]
    return core, qualifiers


def finite(value: object) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def number(value: object) -> str:
    """Three significant digits, and whole numbers in full."""
    if (known := finite(value)) is None:
        return MISSING
    return f"{known:,.0f}" if abs(known) >= 99.95 or known.is_integer() else f"{known:#.3g}"


def share(value: object) -> str:
    if (known := finite(value)) is None:
        return MISSING
    return f"{100 * known:.1f}".removesuffix(".0") + "%"


def metric_value(name: str, value: object) -> str:
    return share(value) if _SHARE.search(name) else number(value)
