"""The results of a service, which takes one case at a time for months."""

import shutil
from pathlib import Path

from uqmed.files import digest_of, flush_to_disk, writing
from uqmed.results.earlier import EARLIER, free, move
from uqmed.results.folder import CASES_FILE, INFER, TABLE_FILES, UNIT_TABLES, Results
from uqmed.results.maps import move_in
from uqmed.results.records import CaseRecord, Row, each_record
from uqmed.results.table import added_lines, append


class LiveResults(Results):
    """The folder that ``infer`` writes, in a time for each case that does not grow with it.

    Only the ids stay in memory, and a new case is added at the tables' ends. They are written whole only where a row
    changes, a column is new, or someone else has saved them.
    """

    def __init__(self, output_dir: Path, model: str) -> None:
        super().__init__(output_dir, INFER, model)

    def open(self, *, replace: bool = False) -> None:
        super().open(replace=replace)
        self._as_left: list[object] = []
        self.start_case()

    def start_case(self) -> None:
        """Forget the last one, with any maps that did not become a result."""
        self.records, self.keys, self.origins, self._inputs, self._folders, self._listed = {}, {}, {}, {}, {}, set()
        self.ids.start_run()
        shutil.rmtree(self._waiting, ignore_errors=True)

    def record(self, case_id: str) -> CaseRecord | None:
        if case_id not in self.records and (path := self._file(case_id)).exists() and path.stat().st_size:
            self.records[case_id] = CaseRecord.read(path)
        return self.records.get(case_id)

    def add(self, row: Row) -> None:
        """Take a case whose maps are all written, and whose decision is final."""
        if record := self._new_record(row):
            self._commit(record.model_copy(update={"settled": True}))

    def retract(self, case_id: str, row: Row) -> None:
        """Put an error row in place of a result. That moves to ``earlier``, and the next one may take its id."""
        if (earlier := self.record(case_id)) is None or not earlier.is_ok:
            return
        with writing(self.output_dir):
            folder = self.output_dir / earlier.row["folder"]
            move(folder, target := free(self.output_dir / EARLIER / "replaced" / folder.name))
            earlier.write(target / "row.json")
        row = self._completed(row | {"replaces": target.relative_to(self.output_dir).as_posix()}, None)
        self._commit(CaseRecord(input=earlier.input, row=row, settled=True))

    def withdraw(self, case_id: str) -> None:
        """Remove an error row whose files have since become part of another case."""
        if (record := self.record(case_id)) and not record.is_ok:
            self._write_whole(record)

    def _commit(self, record: CaseRecord) -> None:
        earlier, workspace = self.records.get(record.case_id), self.workspace(record.case_id)
        self._submit(record)
        waiting = self._waiting / self._file(record.case_id).name
        with writing(self._own):
            flush_to_disk(*workspace.rglob("*"), waiting)
        if earlier or self._state() != self._as_left or (lines := self._lines(record)) is None:
            self._write_whole()
        else:
            with writing(self.output_dir):
                if record.files:
                    move_in(workspace, self.output_dir / record.row["folder"], {})
                for path, added in lines.items():
                    append(path, added)
                flush_to_disk(*lines)
                waiting.replace(self._file(record.case_id))
            self.records[record.case_id], self._as_left = record, self._state()
        self.ids.update(earlier, record)

    def _lines(self, record: CaseRecord) -> dict[Path, bytes] | None:
        """``cases.csv`` comes last, so that whoever reads a row there finds all else."""
        rows = {name: record.units(key) for key, (name, _) in UNIT_TABLES.items() if key in record.row}
        found = {}
        for name, own in (rows | {CASES_FILE: [record.shown]}).items():
            if not (path := self.path(name)).exists() or (lines := added_lines(path, own)) is None:
                return None
            found[path] = lines
        return found

    def _write_whole(self, *withdrawn: CaseRecord) -> None:
        own = self.records
        if self._as_left and self._state() != self._as_left:  # a spreadsheet saves without the rows that came meanwhile
            self.records = {record.case_id: record for _, record in each_record(self._own)}
        self.publish(withdrawn=withdrawn)
        self.records = {case_id: self.records[case_id] for case_id in {*own, *self._inputs} & self.records.keys()}
        self._as_left = self._state()

    def _state(self) -> list[object]:
        found = (path.stat() for path in map(self.path, TABLE_FILES) if path.exists())
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in found]

    def _file(self, case_id: str) -> Path:
        return self._own / f"{digest_of(case_id)}.json"
