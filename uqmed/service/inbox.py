"""Noticing new files, and waiting until they have stopped changing."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread
from time import monotonic

import watchfiles

from uqmed.service.ledger import Delivery, Ledger
from uqmed.service.sorting import Folders, signature

logger = logging.getLogger(__name__)

_SWEEP_STEP = 0.01  # seconds
_REST_PER_SECOND_OF_SWEEPING = 50
_LONGEST_COPY = 30  # times ``settle``, for which a busy folder holds back its files


@dataclass
class _Wait:
    changed: float
    due: float
    top: Path | None = None  # the folder in the inbox that it came in


class Inbox:
    """Gives each delivery once none of its files has changed for ``settle`` seconds.

    The system reports changes on a local disk at once. Those on a network share, and any that it has missed, are found
    by sweeps through all folders, which take a fixed share of the time.
    """

    def __init__(self, folders: Folders, ledger: Ledger, settle: float) -> None:
        self.folders, self._ledger, self._settle = folders, ledger, settle
        self._events: SimpleQueue[Path] = SimpleQueue()
        self._closed = Event()
        self._watcher = Thread(target=self._watch, name="uqmed-inbox", daemon=True)
        self._waits: dict[Delivery, _Wait] = {}
        self._busy: dict[Path | None, float] = {}
        self._ready: list[Delivery] = []

    def open(self) -> None:
        self._watcher.start()
        for delivery in self._ledger.pending:
            self._changed(delivery)
        for _ in self._sweep():
            pass
        self._sweeping, self._next_step = self._sweep(), monotonic()

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        options = {"debounce": 50, "step": 25, "raise_interrupt": False, "ignore_permission_denied": True}
        try:
            for changes in watchfiles.watch(*self.folders.roots, watch_filter=None, stop_event=self._closed, **options):  # type: ignore[arg-type]
                for name in {name for _, name in changes}:
                    self._events.put(Path(name))
        except Exception as error:
            logger.warning("The system reports no more changes (%s), so files are found later.", type(error).__name__)

    def _sweep(self) -> Iterator[None]:
        for root in self.folders.roots:
            for path in self.folders.files_below(root):
                self._note(path)
                yield

    def look(self, wait: float = 0) -> None:
        """Take in what has changed, after waiting so long for the first change."""
        paths = set()
        with suppress(Empty):
            paths.add(self._events.get(timeout=wait))
            while True:
                paths.add(self._events.get_nowait())
        for path in filter(self.folders.is_watched, paths):
            for file in self.folders.files_below(path) if os.path.isdir(path) else [path]:  # noqa: PTH112
                self._note(file)
        if (started := monotonic()) >= self._next_step:
            rest = 0.0
            for _ in self._sweeping:
                if monotonic() - started > _SWEEP_STEP:
                    break
            else:
                self._sweeping, rest = self._sweep(), self._settle / 2
            self._next_step = monotonic() + max(rest, (monotonic() - started) * _REST_PER_SECOND_OF_SWEEPING)
        self._ledger.commit()

    def _note(self, path: Path, *, sort_anew: bool = False) -> None:
        known, now = self._ledger.file(path), signature(path)
        if now is None:
            for delivery in filter(
                self._ledger.failures, self._ledger.remove_files(path)
            ):  # it may have been the cause
                self._changed(delivery)
        elif sort_anew or known is None or known[0] != now:
            delivery, name, is_dicom = self.folders.sort(path)
            self._ledger.put_file(path, now, delivery, name, is_dicom)
            for changed in {delivery, known[1] if known else delivery}:
                self._changed(changed, self.folders.top(path))

    def _changed(self, delivery: Delivery, top: Path | None = None) -> None:
        if delivery not in self._waits:
            self._ledger.set_pending(delivery, True)
        now = monotonic()
        self._waits[delivery] = _Wait(now, now + self._settle, top)
        if top:
            self._busy[top] = now + self._settle

    def _is_due(self, delivery: Delivery) -> bool:
        """A folder that is still being copied may bring a table, or more of a series."""
        wait, now = self._waits[delivery], monotonic()
        is_alone = now >= self._busy.get(wait.top, 0) or now >= wait.changed + _LONGEST_COPY * self._settle
        return now >= wait.due and is_alone

    def next(self) -> Delivery | None:
        """Those that are ready together come in random order, as the test for drift must not get them by name."""
        if not self._ready:
            self._busy = {top: until for top, until in self._busy.items() if until > monotonic()}
            self._ready = list(filter(self._is_due, self._waits))
            random.SystemRandom().shuffle(self._ready)
        while self._ready:
            if self._is_due(delivery := self._ready.pop()):
                self.check(delivery)
                if self._is_due(delivery):
                    return delivery
        return None

    def check(self, delivery: Delivery) -> None:
        """Look at its files and their folders, whatever the system has reported."""
        files = self._ledger.files(delivery)
        is_loose = delivery.kind not in ("data set", "prediction")
        has_table = is_loose and any(self.folders.data_set_of(path) for path in files[:1])
        for path in files:
            self._note(path, sort_anew=has_table)
        for folder in {path.parent for path in files} if delivery.kind != "file" else ():
            if folder not in self.folders.roots or delivery.kind in ("series", "unsorted"):
                for path in self.folders.files_below(folder, deep=False):
                    self._note(path)

    def last_change(self, delivery: Delivery) -> float | None:
        """On the monotonic clock. None for one that has been dealt with."""
        return self._waits[delivery].changed if delivery in self._waits else None

    def postpone(self, delivery: Delivery, quiet: float) -> None:
        """Until it has been unchanged for so long."""
        self._waits[delivery].due = self._waits[delivery].changed + quiet

    def wake(self, delivery: Delivery) -> None:
        self._ledger.set_pending(delivery, True)
        wait = self._waits.setdefault(delivery, _Wait(monotonic() - self._settle, 0))
        wait.due = wait.changed + self._settle

    def done(self, delivery: Delivery) -> None:
        del self._waits[delivery]
        self._ledger.set_pending(delivery, False)
        self._ledger.commit()
