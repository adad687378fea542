"""Which cases each stage gets."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from uqmed.data import Case, Cohort, assign_splits, case_hash, load_case
from uqmed.data.split_sizes import Purpose
from uqmed.errors import InputError, counted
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
        needs_estimates: Whether a recalibration has to set patients aside for ``val``, however few there are.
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
        needs_estimates: bool = False,
    ) -> None:
        if split and list(stages) not in (["calibrate"], ["evaluate"], ["infer"]):
            raise InputError(
                "--split chooses the rows for one stage: calibrate, evaluate or infer. Run that stage alone."
            )
        self._split, self._trains = split, "train" in stages
        self._fits = self._trains or "fit" in stages
        self.notes: list[str] = []
        stage, gives_split = stages[0], any(case.split for case in cohort.cases)
        if split == "all" or (stage == "infer" and not split):
            self._split = "all"
        elif stage == "evaluate" and not gives_split and not split:
            cohort = self._by_what_is_known(cohort, model, limits)
            self.notes.append("The data gives no split, so the patients who are new to the model are evaluated.")
        else:
            if stage in ("fit", "calibrate") and not gives_split and not saved.exists():
                cohort = self._by_what_is_known(cohort, model, limits)
                cohort = replace(cohort, cases=tuple(replace(case, split=None) for case in cohort.cases))
            cohort = assign_splits(
                cohort, purpose=_PURPOSES.get(stage, "fit" if needs_estimates else "adapt"), seed=seed, saved=saved
            )
        self.cohort = cohort
        self.notes = [*cohort.notes, *self.notes]

    def cases(self, role: str) -> Sequence[Case]:
        """The cases for ``"train"``, ``"val"``, ``"calibration"`` or ``"test"``."""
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

    def _by_what_is_known(self, cohort: Cohort, model: Manifest, limits: Limits) -> Cohort:
        """Leave out the patients that the model was fitted on; of the others, those that it has not met are test."""
        known = dict.fromkeys(model.calibrated_on, "calibration") | dict.fromkeys(model.fitted_on, "fitted")
        roles: dict[str, str] = {}
        for case in tracked(cohort.cases if known else (), "Looking for images that the model knows"):
            # An unreadable case is named by the stage that runs it.
            with suppress(InputError):
                if case.patient_id not in roles:
                    content = case_hash(case, load_case(case, labels=None, limits=limits).image)
                    roles |= {case.patient_id: known[content]} if content in known else {}
        cases = (replace(case, split=roles.get(case.patient_id, "test")) for case in cohort.cases)
        kept = tuple(case for case in cases if case.split != "fitted")
        if not kept:
            raise InputError("The model was fitted on every one of these patients. Give it new ones.")
        if fitted := list(roles.values()).count("fitted"):
            self.notes.append(f"Left out, as the model was fitted on their images: {counted(fitted, 'patient')}.")
        return replace(cohort, cases=kept)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            logger.info(note)


def refuse_inputs_below(results: Path, cohort: Cohort) -> None:
    """Inputs are never changed, and what lies among the results may be."""
    if not results.exists():
        return
    results = results.resolve()
    for case in cohort.cases:
        for source in case.sources:
            if (source if isinstance(source, Path) else source.files[0]).resolve().is_relative_to(results):
                raise InputError(
                    f"Case {case.case_id} lies in {results}, where results go. Choose another --output_dir."
                )
