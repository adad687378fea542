"""The rows of ``structures.csv`` and ``lesions.csv``."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy.special import expit

from uqmed.calibration.bounds import Bound
from uqmed.calibration.examination import Examination
from uqmed.calibration.lesions import found_at
from uqmed.calibration.state import Calibration
from uqmed.errors import counted
from uqmed.io.grids import LPS_TO_RAS
from uqmed.structures.rows import Row
from uqmed.structures.shapes import CUT, columns

_KINDS = {"dice": "Dice", "volume": "volume", "margin": "margins", "inner": "inner mask", "outer": "outer mask"}


@dataclass(frozen=True)
class UnitRows:
    """Of one case, before anything objects to the case as a whole.

    Attributes:
        numbers: The case's volumes and losses, under the names of their bounds.
        affine: To RAS millimetres, where the case has any.
    """

    case: Examination
    calibration: Calibration
    bounds: Mapping[str, Bound]
    numbers: Mapping[str, float]
    voxel_volume: float
    affine: np.ndarray | None
    bounds_the_absent: bool

    @cached_property
    def thresholds(self) -> dict[str, float]:
        return {name: bound.threshold for name, bound in self.bounds.items()}

    def structures(self) -> list[Row]:
        return [self._structure(index) for index in self.case.structures.judged]

    def _structure(self, index: int) -> Row:
        thresholds = self.thresholds
        case, name, suffix = self.case, self.case.structures[index].name, self.case.suffixes[index]
        is_found, truths = case.units.is_found[index], case.units.truths
        status = "found" if is_found else "missing" if case.is_unit[index] else "not_found"
        row: Row = {"structure": name, "status": status}
        doubts = sum(lesion["structure"] == name and lesion["decision"] == "doubt" for lesion in self.lesions)
        row |= self._decided(index, doubts)
        has_range, (inward, outward) = is_found or self.bounds_the_absent, self._in_mm(case.margins(index, thresholds))
        model = self.calibration.structure_model
        numbers = {
            "expected_dice": expit(case.verdicts.logit[index]) if case.verdicts else math.nan,
            "dice_lower": case.dice_lower(index, thresholds),
            "volume": self.numbers["volume" + suffix],
            **{
                f"volume_{end}": self.numbers.get(f"volume{suffix}_{end}") if has_range else None
                for end in ("lower", "upper")
            },
            "margin_in_mm": inward,
            "margin_out_mm": outward,
            "usual_dice": model.usual_dice[index] if model and model.share[index] else None,
        }
        row |= _known(numbers) | {"promise": self._promise(suffix) if has_range else ""}
        row |= {"_index": index, "_finding": case.verdicts.objections[index] if case.verdicts else ""}
        row["truncated"] = int((columns(case.units.shapes[index], *CUT) == 1).any())
        if model and row["status"] == "missing":
            row["_usual_place"] = case.units.space.index_of(model.atlas.usual_places(case.units.shapes)[index]).tolist()
        if truths is None:
            return row
        surface_dice, hd95 = truths.distances[index, :2]
        measured = {"dice": truths.dice[index], "surface_dice": surface_dice, "hd95_mm": self._in_mm(hd95)}
        measured["true_volume"] = truths.voxels[index] * self.voxel_volume
        measured |= {
            key: self.numbers.get(key + suffix) for key in (*(f"loss_{kind}" for kind in _KINDS), "outer_ratio")
        }
        measured |= {"loss_missed": self.numbers.get("loss_missed" + suffix)} if index in case.units.lesions else {}
        return row | {"annotated": int(truths.is_annotated[index])} | _known(measured)

    def _decided(self, index: int, doubtful_lesions: int) -> Row:
        """A model of one structure leaves the threshold to its case."""
        case, name, thresholds = self.case, self.case.structures[index].name, self.calibration.thresholds
        objections = [case.verdicts.objections[index] if case.verdicts else ""]
        triage = thresholds.triage if thresholds and case.verdicts and len(case.structures) > 1 else None
        if triage and triage.accept_from is not None and case.is_unit[index] and not objections[0]:
            model = self.calibration.structure_model
            if model and not model.share[index]:
                objections.append(f"No validation patient had {name} annotated. Leave it out with --structures.")
            else:
                objections.append(triage.objection(case.expected[index], "Dice"))
        objections.append(f"It has {counted(doubtful_lesions, 'doubtful lesion')}." if doubtful_lesions else "")
        if reason := " ".join(filter(None, objections)):
            return {"decision": "review", "reason": reason}
        if not case.is_unit[index]:
            return {"decision": "", "reason": ""}
        reason = triage.approval(case.expected[index], "Dice") if triage and triage.accept_from else ""
        return {"decision": "accept", "reason": reason}

    def _promise(self, suffix: str) -> str:
        given = {words: self.bounds.get(kind + suffix) for kind, words in _KINDS.items()}
        if not any(given.values()):
            return "none"
        lacking = ", ".join(words for words, bound in given.items() if bound is None)
        is_shared = any(bound and bound.is_shared for bound in given.values())
        whose = "shared with other rare structures" if is_shared else "its own"
        return whose + (f"; none for {lacking}" if lacking else "")

    def _in_mm(self, lengths: np.ndarray) -> np.ndarray:
        """Or in pixels. A model that was calibrated on pictures measures by a scan's widest spacing."""
        space = self.case.units.space
        if self.case.units.is_metric:
            return lengths
        widest = 1 if self.affine is None else np.linalg.norm(self.affine[:3, space.long_axes], axis=0).max()
        return lengths / space.spacing[0] * widest

    @cached_property
    def lesions(self) -> list[Row]:
        return [row for index in self.case.units.lesions for row in self._lesions(index)]

    def _lesions(self, index: int) -> Iterator[Row]:
        """All that were predicted, the further candidates that the promise needs, and then the missed ones."""
        found, verdicts, thresholds = self.case.units.lesions[index], self.case.verdicts, self.calibration.thresholds
        logits = verdicts.lesion_logits.get(index) if verdicts else None
        logits = np.full(len(found.voxels), np.nan) if logits is None else logits
        rule = thresholds.lesions.get(index) if thresholds else None
        is_objected = bool(verdicts and verdicts.objections[index])
        keep_from = math.inf if rule is None or rule.keep_from is None or is_objected else rule.keep_from
        is_shown = found.is_predicted | ~(logits < -self.thresholds.get("missed" + self.case.suffixes[index], math.inf))
        name, number = self.case.structures[index].name, 0
        for number, place in enumerate(np.flatnonzero(is_shown), start=1):
            status = "predicted" if found.is_predicted[place] else "proposed"
            row = {"structure": name, "lesion": number, "status": status}
            row["decision"] = "keep" if logits[place] >= keep_from else "doubt"
            row |= _known({"chance": expit(logits[place])}) | self._placed(found.voxels[place], found.places[place])
            yield row | ({} if found.is_true is None else {"is_true": int(found.is_true[place])})
        if found.true_voxels is not None and found.true_places is not None:
            missed = np.flatnonzero(found_at(found, np.where(is_shown, 0, -np.inf)) < 0)
            for further, place in enumerate(missed, start=number + 1):
                row = {"structure": name, "lesion": further, "status": "missed", "decision": "", "chance": None}
                yield row | self._placed(found.true_voxels[place], found.true_places[place]) | {"is_true": 1}

    def _placed(self, voxels: float, index: np.ndarray) -> Row:
        row = {"volume": voxels * self.voxel_volume}
        row.update(zip("ijk", index.round().astype(int).tolist(), strict=False))
        if self.affine is not None:
            place = apply_affine(LPS_TO_RAS @ self.affine, index)
            row.update(zip(("x_mm", "y_mm", "z_mm"), place.tolist(), strict=True))
        return row


def _known(numbers: Mapping[str, float | np.ndarray | None]) -> Row:
    return {name: None if value is None or math.isnan(value) else float(value) for name, value in numbers.items()}
