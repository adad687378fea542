"""A comparison from its settings to its table and page."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from uqmed.comparison.page import write_page
from uqmed.comparison.plan import CLEAN, Condition, Plan, Variants
from uqmed.comparison.scoring import Scores
from uqmed.comparison.sharing import BoundedSelection
from uqmed.comparison.table import headline, rows_of, write_table
from uqmed.comparison.trials import Numbers, Trial, Trials
from uqmed.data import Case
from uqmed.data.structures import spread
from uqmed.datasets.sample import Sample
from uqmed.engines.predictions import SMALL_BATCH, batches_of
from uqmed.errors import InputError
from uqmed.files import digest_of
from uqmed.model.folder import NETWORK_FILE
from uqmed.progress import tracked
from uqmed.transforms.corruptions import CORRUPTIONS, NotApplicable
from uqmed.workflow import closing
from uqmed.workflow.job import Job
from uqmed.workflow.opening import open_job, open_workflow
from uqmed.workflow.stages import settle_auto_settings
from uqmed.workflow.unfinished import alone_in

logger = logging.getLogger(__name__)

_FITTED_TO_VAL = ("failure_expected_quality", "triage_")
_IN_SAMPLE = (
    "The val patients chose each method's epoch, σ and scale, so these figures flatter all methods a little. "
    "Expected quality was fitted to them, and is left out."
)


class Comparison:
    """Takes ``Plan``'s options and the bundle's settings. ``split="val"`` scores the val patients in place of test."""

    def __init__(self, bundle: str, overlays: Sequence[str] = (), /, *, split: str = "test", **settings: Any) -> None:
        if split not in ("test", "val"):
            raise InputError(f"--split is test or val in a comparison, got {split!r}.")
        options = {name: settings.pop(name) for name in Plan.model_fields if name in settings}
        self._bundle, self._overlays, self._split = bundle, overlays, split
        # Nothing is written to output_dir/models, and the runs' folders are the comparison's own.
        self._settings = settings | {"overwrite": True}
        self.base: Job = open_workflow(bundle, "all", overlays, **self._settings).parser["job"]
        if not self.base.settings.ckpt_dir and (own := self.base.output_dir / "models" / NETWORK_FILE).exists():
            self.base = open_workflow(bundle, "all", overlays, **self._settings | {"ckpt_dir": str(own)}).parser["job"]
        self.plan = Plan.of({**self.base.settings.compare, **options})
        self._notes = {split: _IN_SAMPLE} if split == "val" else {}

    def run(self, variants: Variants | None = None) -> pd.DataFrame:
        """Write ``comparison.csv`` and ``comparison.html``, and give the table."""
        base, variants = self.base, variants or self.plan.variants(self.base.config)
        with alone_in(base.output_dir):
            trials, rows = self._trials(), []
            with base.scrubbed_log(), base.tracker:
                base.tracker.log_settings({"bundle": base.configs.parent.name, "compare": self.plan.model_dump()})
                for seed in self.plan.seeds:
                    rows += self._run_seed(trials, variants, seed)
                    table = write_table(base.output_dir / "comparison.csv", rows, self._split)
                page = base.output_dir / "comparison.html"
                facts = base.facts | {"Model": self._network_words, "Cases": f"the {self._split} split"}
                write_page(page, table, facts, [*base.all_notes, *self._notes.values()])
                base.tracker.log_file(base.output_dir / "comparison.csv", private=True)
                base.tracker.log_file(page, private=True)
        for line in (headline(table), *self._notes.values(), f"Page: {page}", closing.mlflow_line(base.tracker)):
            logger.info(line)
        return table

    @property
    def problems(self) -> str:
        return closing.problem_text(self.base.problems) if self.base.problems else ""

    @property
    def _network_words(self) -> str:
        brought = self.base.models.source
        return f"{self.base.facts['Model']}, for every seed" if brought else "a new network for each seed"

    def _trials(self) -> Trials:
        base = self.base
        base.take_stored_settings()
        base.tracker = base.new_tracker("compare")
        for note in (*base.selection.notes, f"Model: {self._network_words}."):
            logger.info(base.pseudonyms.scrub(note))
        settle_auto_settings(base)
        shared = self._settings | base.network_settings

        def open_run(**settings: Any) -> Job:
            return open_job(self._bundle, "all", self._overlays, **shared | settings)

        return Trials(base, BoundedSelection(base.selection, self.plan.max_cases), open_run)

    def _run_seed(self, trials: Trials, variants: Variants, seed: int) -> list[dict[str, Any]]:
        with ExitStack() as runs:
            made = []
            for method, settings in variants.items():
                made.append(trials.fitted(method, settings, seed))
                runs.push(made[-1].opened)
            planned = self.plan.conditions(seed, len(trials.selection.cases(self._split)))
            conditions = [each for each in planned if self._score(made, each, trials)]
            for trial in made:
                if not trial.failure:
                    _log(trial)
        return [row for trial in made for row in rows_of(trial, conditions, self.base.pseudonyms.scrub)]

    def _score(self, trials: Sequence[Trial], condition: Condition, runs: Trials) -> bool:
        """Run all models that lack this result over one reading of the cases. Tells whether the condition applies."""
        selection = runs.selection
        cases = selection.cases(self._split)
        cases = cases if condition == CLEAN else spread(cases, self.plan.shift_cases or len(cases))
        name = "{}-{}-{}.json".format(*condition, digest_of(selection.digest(self._split), len(cases))[:12])
        files = {trial: trial.folder / "results" / name for trial in trials if not trial.failure}
        try:
            missing = {trial: path for trial, path in files.items() if not path.exists()}
            self._measure(missing, self._samples(runs, cases, condition), runs)
        except NotApplicable as reason:
            self._notes[condition.corruption] = f"Left out: {reason}"
            return False
        for trial, path in files.items():
            if not trial.failure:
                found = Numbers.read(path).values
                unfair = _FITTED_TO_VAL if self._split == "val" else ()
                trial.results[condition] = {name: found[name] for name in found if not name.startswith(unfair)}
        return True

    def _measure(self, files: dict[Trial, Path], samples: Iterator[Sample], runs: Trials) -> None:
        scores: dict[Trial, Scores] = {}
        flagged: list[tuple[str, bool]] = []
        for batch in batches_of(samples, SMALL_BATCH) if files else ():
            for trial in (trial for trial in files if not trial.failure):
                try:
                    if trial not in scores:
                        scores[trial] = Scores(trial.model)
                    scores[trial].add(batch)
                except Exception as error:
                    trial.fail(error)
            flagged += [(one.patient_id, far) for one, far in zip(batch, runs.autoencoder.flags(batch), strict=True)]
        if files and not scores and not all(trial.failure for trial in files):
            raise InputError(f"No {self._split} case can be read.\n{self.problems}")
        for trial, own in scores.items():
            if not trial.failure:
                values = own.summary(trial.results.get(CLEAN, {}).get("quality"))
                values["shift_flagged_autoencoder"] = pd.DataFrame(flagged).groupby(0)[1].mean().mean()
                Numbers(values=values).write(files[trial])

    def _samples(self, runs: Trials, cases: Sequence[Case], condition: Condition) -> Iterator[Sample]:
        reader = runs.reader
        corruption = CORRUPTIONS[condition.corruption](condition.severity) if condition.severity else None
        for case in tracked(cases, "Scoring" if corruption is None else "Scoring {} {}".format(*condition)):
            try:
                yield reader.corrupted(case, corruption) if corruption else reader.sample(case, labelled=True)
            except NotApplicable:
                raise
            except InputError as error:
                self.base.problems[case.case_id] = str(error)


def _log(trial: Trial) -> None:
    """A corruption's severity is the step."""
    trial.tracker.log_metrics(trial.costs)
    for (corruption, severity), values in trial.results.items():
        prefix = "" if corruption == CLEAN.corruption else f"{corruption}/"
        metrics = {prefix + name: value for name, value in values.items()}
        trial.tracker.log_metrics(metrics, step=severity, of_model=not prefix)
