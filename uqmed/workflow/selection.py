"""Which cases each stage gets."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from uqmed.data import Case, Cohort, assign_splits, content_hash, load_case
from uqmed.data.split_sizes import Purpose
from uqmed.data.wording import counted
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.model.folder import Manifest
from uqmed.progress import tracked

logger = logging.getLogger(__name__)

_PURPOSES: dict[str, Purpose] = {"train": "train", "fit": "fit"}


class Selection:
    """A cohort divided for some stages.

    Args:
        split: The user's choice of rows for a single stage: a split's name, or ``"all"``.
        saved: The file that keeps a split that had to be made.
        model: That of the model which the job starts from.
    """

    def __init__(
        self,
        cohort: Cohort,
        stages: Sequence[str],
        *,
        split: str | None,
        seed: int,
        saved: Path,
        model: Manifest,
        limits: Limits,
    ) -> None:
        if split and list(stages) not in (["calibrate"], ["evaluate"], ["infer"]):
            raise InputError(
                "--split chooses the rows for one stage: calibrate, evaluate or infer. Run that stage alone."
            )
        self._split, self._trains = split, "train" in stages
        self._fits = self._trains or "fit" in stages
        self.notes: list[str] = []
        stage, is_split = stages[0], saved.exists() or any(case.split for case in cohort.cases)
        if split == "all" or (stage == "infer" and not split):
            self._split = "all"
        elif stage == "evaluate" and not is_split and not split:
            self._split = "all"
            self.notes.append("The data gives no split, so every patient who is new to the model is evaluated.")
            cohort = self._without(cohort, {*model.fitted_on, *model.calibrated_on}, limits)
        else:
            if stage in ("fit", "calibrate") and not is_split:
                cohort = self._without(cohort, set(model.fitted_on), limits)
            cohort = assign_splits(cohort, purpose=_PURPOSES.get(stage, "adapt"), seed=seed, saved=saved)
        self.cohort = cohort
        self.notes = [*cohort.notes, *self.notes]

    def cases(self, role: str) -> Sequence[Case]:
        """The cases for ``"train"``, ``"val"``, ``"calibration"``, ``"test"`` or ``"new"``."""
        if role == "val" and self._fits and not self.cohort.select("val"):
            raise InputError("The data has no val patients, and too few others to spare any. Add patients.")
        if self._split and role in ("train", "val"):
            return ()
        chosen = self._split or role
        cases = self.cohort.cases if chosen == "all" else self.cohort.select(chosen)
        if not cases and role == "test" and not self._split and (cases := self.cohort.select("calibration")):
            self._note(
                "There are no test patients, so the figures come from the calibration patients. "
                "For the bounds, read the loss with each patient left out."
            )
        if not cases and role not in ("train", "val"):
            raise InputError(
                f"The data has no case in the split {chosen!r}. Mark some in the column split, or pass --split all."
            )
        return cases

    def training_cases(self) -> Sequence[Case]:
        """Those who bring a network need no training patients: its method is then fitted on ``val``."""
        cases = self.cases("train") or (() if self._trains else self.cases("val"))
        if not cases:
            raise InputError(
                "The data has no patient to train on. Mark some as train or val in the column split, "
                "or remove that column."
            )
        return cases

    def _without(self, cohort: Cohort, hashes: set[str], limits: Limits) -> Cohort:
        seen = set()
        for case in tracked(cohort.cases if hashes else (), "Looking for images that the model knows"):
            # An unreadable case is named by the stage that runs it.
            with suppress(InputError):
                if (
                    case.patient_id not in seen
                    and content_hash(load_case(case, labels=None, limits=limits).image) in hashes
                ):
                    seen.add(case.patient_id)
        kept = tuple(case for case in cohort.cases if case.patient_id not in seen)
        if not kept:
            raise InputError("The model was fitted or calibrated on every one of these patients. Give it new ones.")
        if seen:
            self.notes.append(f"Left out, as the model has seen their images: {counted(len(seen), 'patient')}.")
        return replace(cohort, cases=kept)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            logger.info(note)
