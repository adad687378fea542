"""What becomes of a delivery: each of its cases is waited for, passed over, or computed."""

import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from time import monotonic

from uqmed.data import Case, Cohort
from uqmed.datasets.cases import failure_text
from uqmed.files import stops_the_run, writing
from uqmed.service.candidate import Candidate
from uqmed.service.inbox import Inbox
from uqmed.service.ledger import Delivery, Entry, Ledger
from uqmed.service.listing import Lister
from uqmed.service.outbox import Outbox
from uqmed.service.settings import ServiceSettings
from uqmed.service.worker import Outcome, Worker
from uqmed.structures.rows import Row

logger = logging.getLogger(__name__)

_PARTNER_WAIT = 1800  # times ``settle``
_MOST_ATTEMPTS = 3
_NO_PREDICTION = "No stored prediction with this case's name has arrived. Put it into --prediction_dir."
_HALF_REPLACED = (
    "Of an image and a stored prediction with these names, only one has been replaced. Deliver both, under a new name."
)
_FATAL = (
    f"The service was killed {_MOST_ATTEMPTS} times while it worked on this case, perhaps for lack of memory. "
    "Deliver it anew to try again."
)


class Intake:
    """A case counts as done only after its row is written. After a kill between the two, that row is found again."""

    def __init__(
        self,
        inbox: Inbox,
        ledger: Ledger,
        worker: Worker,
        outbox: Outbox | None,
        settings: ServiceSettings,
        attempts: Path,
    ) -> None:
        self._inbox, self._ledger, self._worker, self._outbox = inbox, ledger, worker, outbox
        self._settings, self._attempts = settings, attempts
        self._lister = Lister(worker.job, inbox, ledger)
        self.counts = Counter[str]()

    def take(self, delivery: Delivery, stop: Event) -> None:
        inbox, ledger = self._inbox, self._ledger
        if delivery.kind in ("prediction", "own result"):
            for partner in ledger.partners(delivery):
                inbox.wake(partner)
            return inbox.done(delivery)
        changed, cohort = inbox.last_change(delivery) or 0, self._lister.cohort(delivery)
        self._worker.job.pseudonyms.save()
        waits, known = [], set()
        for listed in cohort.cases:
            if stop.is_set():
                return None
            try:
                outcome = self._take_case(self._candidate(listed, cohort, delivery), delivery, changed)
            except Exception as error:
                if stops_the_run(error) or isinstance(error, sqlite3.Error):
                    raise
                failed = replace(listed, problem=failure_text(error))
                outcome = self._take_case(Candidate(failed, ()), delivery, changed)
            if isinstance(outcome, str):
                known.add(outcome)
            else:
                waits.append(outcome)
        if inbox.last_change(delivery) != changed:
            return None
        if waits:
            return inbox.postpone(delivery, min(waits))
        self._withdraw_failures(delivery, known)
        return inbox.done(delivery)

    def _candidate(self, listed: Case, cohort: Cohort, delivery: Delivery) -> Candidate:
        case = self._lister.paired(listed, delivery)
        candidate = Candidate.of(case or listed, cohort, self._ledger, self._settings)
        return candidate if case else self._without_partner(candidate, _NO_PREDICTION)

    def _without_partner(self, candidate: Candidate, problem: str) -> Candidate:
        case = replace(candidate.case, problem=problem)
        return replace(candidate, case=case, wait=_PARTNER_WAIT * self._settings.settle)

    def _take_case(self, candidate: Candidate, delivery: Delivery, changed: float) -> str | float:
        """Gives the case's id, or else for how long its files have to be unchanged before it is taken."""
        ledger, stamp = self._ledger, candidate.stamp()
        if same := ledger.entries("stamp", stamp):
            return same[0].case_id
        for entry in filter(candidate.has_outgrown, ledger.entries("subject", candidate.subject)):
            self._retract(entry)
        earlier = ledger.entries("subject", candidate.subject)
        if whole := next(filter(candidate.is_part_of, earlier), None):
            return whole.case_id
        candidate = candidate.after(earlier)
        is_paired = self._inbox.folders.pairs and candidate.case.prediction and not candidate.case.position
        last_pair = ledger.entries("prediction", candidate.prediction_place)[:1] if is_paired else []
        if any(map(candidate.is_half_replaced, last_pair)):
            candidate = self._without_partner(candidate, _HALF_REPLACED)
            logger.info("Only the image or the prediction of %s is new. Waiting for both.", last_pair[0].case_id)
        if monotonic() - changed < candidate.wait:
            return candidate.wait
        if (outcome := self._run(candidate, earlier, delivery, changed)) is None:
            return monotonic() - changed + self._settings.settle
        entry = self._concluded(candidate, outcome)
        ledger.put_entry(entry, delivery, candidate.subject, stamp, candidate.prediction_place if entry.is_ok else "")
        ledger.commit()
        return entry.case_id

    def _run(self, candidate: Candidate, earlier: list[Entry], delivery: Delivery, changed: float) -> Outcome | None:
        """None if its files have changed meanwhile."""
        inbox, ledger, stamp = self._inbox, self._ledger, candidate.stamp()

        def may_write(row: Row) -> bool:
            inbox.look()
            is_quiet = delivery.kind == "data set" or inbox.last_change(delivery) == changed
            if not is_quiet or candidate.stamp() != stamp:
                return False
            if row["status"] == "ok":  # so that a row is withdrawn, even if more files come after a kill
                entry = candidate.entry(row["case_id"], is_ok=True)._replace(is_noted=False, is_queued=True)
                ledger.put_entry(entry, delivery, candidate.subject, "", "")
                ledger.commit()
            return True

        with self._attempt(stamp) as is_fatal:
            case = replace(candidate.case, problem=_FATAL) if is_fatal else candidate.case
            return self._worker.run(replace(candidate, case=case), earlier, may_write)

    def _concluded(self, candidate: Candidate, outcome: Outcome) -> Entry:
        """Send a new result, and say what became of the case."""
        row, voxels, is_new = outcome
        entry = candidate.entry(row["case_id"], is_ok=row["status"] == "ok")
        known = next(iter(self._ledger.entries("case_id", entry.case_id)), None)
        if not is_new and known and known.is_ok and known.is_noted:
            logger.info("%s has arrived again, and keeps its row.", entry.case_id)
            return known if candidate.case.problem else known._replace(parts=entry.parts)
        is_queued = entry.is_ok and not candidate.is_incomplete and self._outbox and self._outbox.add(row)
        decision, why = (row["decision"], row["reason"]) if entry.is_ok else ("error", row["message"])
        self.counts[decision] += 1
        logger.info("%s: %s. %s", entry.case_id, decision, why)
        contents = candidate.contents if candidate.case.prediction and entry.is_ok else []
        return entry._replace(voxels=voxels, contents=contents, is_queued=bool(is_queued))

    def _retract(self, entry: Entry) -> None:
        """At once, though the case may yet have to wait for more."""
        if row := self._worker.row(entry.case_id):
            if self._outbox and entry.is_queued and row["status"] == "ok":
                self._outbox.recall(row)
            self._worker.retract(row)
            logger.warning("More of %s has arrived, so its result is withdrawn.", entry.case_id)
        self._ledger.retract(entry)
        self._ledger.commit()

    def _withdraw_failures(self, delivery: Delivery, known: set[str]) -> None:
        """A file that has become part of another case needs no error row. One that is gone keeps it."""
        for entry in self._ledger.failures(delivery):
            if entry.case_id not in known and os.path.exists(entry.path):  # noqa: PTH110
                self._worker.withdraw(entry.case_id)
                self._ledger.remove_entry(entry)

    @contextmanager
    def _attempt(self, stamp: str) -> Iterator[bool]:
        """Whether the case has ended the process too often. Only a kill leaves the marks behind."""
        marks = [self._attempts / f"{stamp}-{number}" for number in range(_MOST_ATTEMPTS)]
        free = next((mark for mark in marks if not mark.exists()), None)
        if free:
            with writing(free):
                free.touch()
        try:
            yield free is None
        finally:
            for mark in marks:
                mark.unlink(missing_ok=True)
