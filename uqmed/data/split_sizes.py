"""How many patients each split gets."""

from collections import Counter
from typing import Literal

from uqmed.data.case import SPLITS
from uqmed.errors import InputError, counted

# A network is to be trained; one is brought, and its method is to be fitted; a fitted model is to be recalibrated.
Purpose = Literal["train", "fit", "adapt"]

_HELD_OUT_SHARE = 0.15
_ENOUGH_TO_REFIT = 40
_VAL_SHARE = 3 / 8  # 15 of 40 patients, which leaves 25 for the guarantees
_ENOUGH_TO_CALIBRATE = 25
ENOUGH_TO_ACCEPT = 19  # calibration patients, for triage and for the warning of shift
_FEWEST_TO_FIT = 3


def sizes_without_split(new: int, known: Counter[str], purpose: Purpose) -> tuple[dict[str, int], list[str]]:
    """Sizes and notes for data without a split, where ``known`` counts the patients that have a saved one."""
    if purpose != "train":
        return _forty_patient_rule(new + known["val"] + known["calibration"], purpose)
    total = new + known.total()
    if total < len(SPLITS):
        raise InputError(
            f"Training needs at least {len(SPLITS)} patients, one each for train, val, calibration and test, "
            f"and the data has {total}. Add patients."
        )
    calibration = _calibration_beside_training(total)
    each = min(_held_out(total), max((total - calibration) // 4, 1))
    sizes = {"train": total - calibration - 2 * each, "val": each, "calibration": calibration, "test": each}
    return sizes, ["The data gives no split, so a seeded one by patient was made."]


def carving(given: Counter[str], purpose: Purpose) -> tuple[str, dict[str, int], list[str]]:
    """The split to carve a missing val or calibration from ("" for none), the sizes of its parts, and notes."""
    lacking = [split for split in ("val", "calibration") if not given[split]]
    train, other = given["train"], given["val"] + given["calibration"]
    if not lacking or not train + other:
        return "", {}, []
    source = "val" if given["val"] else "calibration"
    missing = f"The data has no {' and no '.join(lacking)} split"
    if not train:
        sizes, notes = _forty_patient_rule(other, purpose)
        return source, sizes, [f"{missing}.", *notes]
    if train > len(lacking) and (train >= other or other < 2 or (source == "calibration" and purpose == "train")):
        sizes = _carved_from_train(train, lacking, purpose)
        notes = [f"{missing}, so patients were taken from train."]
        if purpose != "train" and "calibration" in lacking:
            notes.append(
                "The guarantees hold only if the network was not trained on those patients. "
                "If it was, mark patients that it has not seen as calibration."
            )
        return "train", sizes, notes
    if other >= 2:
        return source, _val_and_calibration(other), [f"{missing}, so patients were taken from {source}."]
    raise InputError(
        f"{missing}, and {counted(train + other, 'patient')} outside test cannot fill train, val and calibration. "
        "Give at least 3."
    )


def _carved_from_train(train: int, lacking: list[str], purpose: Purpose) -> dict[str, int]:
    sizes = dict.fromkeys(lacking, _held_out(train))
    if "calibration" in sizes:
        sizes["calibration"] = _calibration_beside_training(train)
    if purpose != "train" and "calibration" in sizes:
        # No network is trained here, so the guarantees have the first claim on patients.
        claim = min(_ENOUGH_TO_CALIBRATE, int(train * (1 - _VAL_SHARE)), train - 1 - sizes.get("val", 0))
        sizes["calibration"] = max(sizes["calibration"], claim)
    return {"train": train - sum(sizes.values())} | sizes


def _forty_patient_rule(total: int, purpose: Purpose) -> tuple[dict[str, int], list[str]]:
    if total >= _ENOUGH_TO_REFIT:
        note = f"With {_ENOUGH_TO_REFIT} patients or more, 3 in 8 serve val and the others calibration."
        return _val_and_calibration(total), [note]
    if purpose != "fit" or total < 2:
        return {"calibration": total}, [f"With fewer than {_ENOUGH_TO_REFIT} patients, all serve calibration."]
    # Nothing is stored that could be kept, so fitting needs some. Calibration keeps enough to accept a case if it can.
    val = min(_val_and_calibration(total)["val"], max(total - ENOUGH_TO_ACCEPT, _FEWEST_TO_FIT))
    note = (
        f"There are fewer than {_ENOUGH_TO_REFIT} patients and no stored scales, so {val} serve val and the others "
        "calibration. More patients would give tighter bounds."
    )
    return {"val": val, "calibration": total - val}, [note]


def _val_and_calibration(total: int) -> dict[str, int]:
    val = max(1, round(total * _VAL_SHARE))
    if total >= ENOUGH_TO_ACCEPT + _FEWEST_TO_FIT:
        val = min(val, total - ENOUGH_TO_ACCEPT)
    return {"val": val, "calibration": total - val}


def _calibration_beside_training(total: int) -> int:
    """Enough to accept a case, where that leaves half of the patients to the other splits."""
    return max(_held_out(total), ENOUGH_TO_ACCEPT if total >= 2 * ENOUGH_TO_ACCEPT else 0)


def _held_out(total: int) -> int:
    return max(1, round(total * _HELD_OUT_SHARE))
