"""The results of one stage in an output folder."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from operator import methodcaller
from pathlib import Path

from uqmed import processes
from uqmed.errors import InputError
from uqmed.files import digest_of, file_digest, whole_file, writing
from uqmed.results.earlier import EARLIER, FINISHED, free, move, rows_of_first_release
from uqmed.results.ids import Ids, folder_name
from uqmed.results.maps import digests, move_in
from uqmed.results.records import LASTING, CaseRecord, Input, Row, each_record, read_records
from uqmed.results.table import FORMAT_VERSION, Table, cell, unfinished_line
from uqmed.stored import StoredFile
from uqmed.structures.rows import LESIONS, STRUCTURES

EVALUATE, INFER = "evaluate", "infer"
CASES_FILE, REPORT_FILE, METRICS_FILE = "cases.csv", "report.html", "metrics.json"
# Each further table's file, and the columns that tell its rows apart.
UNIT_TABLES = {
    STRUCTURES: ("structures.csv", ("case_id", "structure")),
    LESIONS: ("lesions.csv", ("case_id", "structure", "lesion")),
}
TABLE_FILES = (*(name for name, _ in UNIT_TABLES.values()), CASES_FILE)

_RECORDS = ".results"
_BESIDE = "evaluation_"
# The table is written whole, so the wait between two writes grows with it, and they take a fixed share of the time.
_WAIT_PER_SECOND_OF_WRITING = 10


class _Written(StoredFile):
    digests: dict[str, str] = {}  # noqa: RUF012 (of the report and the metrics)


class Results:
    """The rows and maps that ``infer``, or ``evaluate``, has made with one model.

    A case's maps and then its record are written to a hidden folder, by any process. One process publishes them: it
    prepares the table, and then only renames. What a kill leaves waiting is published when the folder is next opened.
    """

    def __init__(self, output_dir: Path, stage: str, model: str) -> None:
        self.output_dir = output_dir
        self.stage = stage
        self.model = model
        self.records: dict[str, CaseRecord] = {}
        self.keys: dict[str, str] = {}  # for each of this run's cases, a digest of all that its result depends on
        self.origins: dict[str, Row] = {}  # and where its id is not the one that the data gave, columns that say so
        self._own = output_dir / _RECORDS / stage
        self._waiting = self._own / "waiting"
        self._inputs: dict[str, Input] = {}  # of this run
        self._folders: dict[str, str] = {}
        self._next_publication = 0.0

    def path(self, name: str, stage: str | None = None) -> Path:
        """Of the table, the report or the metrics. Once ``infer`` has run, the plain names are its own."""
        is_beside = (stage or self.stage) == EVALUATE and (self._own.parent / INFER).exists() and name != METRICS_FILE
        return self.output_dir / (_BESIDE + name if is_beside else name)

    def open(self, *, replace: bool = False) -> None:
        """In every process. ``replace`` lets ``infer`` move another model's results aside."""
        with processes.first_before_others():
            if processes.is_first():
                self._make_ready(replace)
        self._load()

    def _make_ready(self, replace: bool) -> None:
        with writing(self.output_dir):
            self._share_with_other_stage()
            self._cut_unfinished_lines()
            self.records = {record.case_id: record for record in read_records(self._own).values()}
            self.publish()
            shutil.rmtree(self._waiting, ignore_errors=True)  # the maps of cases that were cut off
            table = Table(self.path(CASES_FILE))
            models = {cell(case_id): record.row["model"] for case_id, record in self.records.items()}
            listed = dict(zip(table.column("case_id"), table.column("model"), strict=True))
            others = set((listed | models).values()) - {self.model}
            if others and (replace or self.stage == EVALUATE):
                self._set_aside(table)
            elif named := sorted(others - {""}):
                raise InputError(
                    f"{self.output_dir} holds results of another model or calibration ({named[0]}; this one is "
                    f"{self.model}). Choose another --output_dir, or pass --overwrite true to move them to {EARLIER}/."
                )

    def _cut_unfinished_lines(self) -> None:
        """A service adds to the tables' ends, while the case's record still waits."""
        for path in map(self.path, TABLE_FILES) if any(self._waiting.glob("[!.]*.json")) else ():
            if (start := unfinished_line(path)) is not None:
                shutil.copy(path, free(self.output_dir / EARLIER / path.name))  # in case the line is the user's
                os.truncate(path, start)

    def _load(self) -> None:
        self.records = {}  # so as not to hold them twice
        records = read_records(self._own.parent, "*/*.json") | read_records(self._own.parent, "*/waiting/*.json")
        self.records = {record.case_id: record for path, record in records.items() if path.parent == self._own}
        table = Table(self.path(CASES_FILE))
        self._listed = set(table.column("case_id"))
        statuses = zip(table.column("case_id"), table.column("status"), strict=True)
        taken = (case_id.removeprefix("'") for case_id, status in statuses if status != "error")
        folders = (path.name for path in self.output_dir.glob("cases/*"))
        self.ids = Ids(list(records.values()), taken, folders)

    def name(self, inputs: Sequence[Input], names_patient: Sequence[bool]) -> list[str]:
        """The inputs' ids. Every process has to ask for the same inputs."""
        case_ids = self.ids.assign(inputs, names_patient)
        for case_id, one in zip(case_ids, inputs, strict=True):
            earlier = self.record(case_id)
            self._inputs[case_id] = one
            self._folders[case_id] = (earlier and earlier.row.get("folder")) or self.ids.new_folder(case_id)
        return case_ids

    def record(self, case_id: str) -> CaseRecord | None:
        return self.records.get(case_id)

    def finished_row(self, case_id: str) -> Row | None:
        """The row of a case that is complete under its key. A map that the user has changed counts as there."""
        record = self.records.get(case_id)
        if record is None or not record.is_ok or record.key != self.keys[case_id]:
            return None
        if not all((self.output_dir / record.row["folder"] / name).exists() for name in record.files):
            return None
        return record.row | ({"_settled": True} if record.settled else {})

    def rows_left_unsettled(self) -> list[Row]:
        """Those of a run that was cut off, beside this run's inputs. An evaluation's would enter the metrics."""
        return [record.row for record in self._left if record.is_ok and not record.settled and self.stage == INFER]

    @property
    def _left(self) -> list[CaseRecord]:
        return [record for case_id, record in self.records.items() if case_id not in self._inputs]

    def count_beside(self, rows: Sequence[Row]) -> int:
        """How many other rows the table has."""
        return len(self._listed - {cell(row["case_id"]) for row in rows})

    def workspace(self, case_id: str) -> Path:
        """Where a case's maps are to be written."""
        return self._waiting / digest_of(case_id) / folder_name(case_id)

    def attachment(self, case_id: str) -> Path:
        """For what is too large for a record, all of which are read by every run."""
        return self._own / "attachments" / f"{digest_of(case_id)}.json"

    def add(self, row: Row) -> None:
        """Take a case whose maps are all written."""
        if (record := self._new_record(row)) is None:
            return
        self._submit(record)
        if processes.is_first() and (started := time.monotonic()) >= self._next_publication:
            self.publish()
            self._next_publication = started + (time.monotonic() - started) * _WAIT_PER_SECOND_OF_WRITING

    def _new_record(self, row: Row) -> CaseRecord | None:
        """None for a case that has failed and has earlier results, which stay."""
        case_id, earlier, files = row["case_id"], self.records.get(row["case_id"]), {}
        if row["status"] == "ok":
            files = digests(self.workspace(case_id))
            if earlier:  # what this run does not write again, such as DICOM objects, still holds
                folder = self.output_dir / self._folders[case_id]
                files = {name: digest for name, digest in earlier.files.items() if (folder / name).exists()} | files
        elif earlier and earlier.is_ok:
            return None
        row = self._completed(row, self._folders[case_id] if files else None)
        return CaseRecord(input=self._inputs[case_id], row=row, key=self.keys.get(case_id, ""), files=files)

    def settle(self, rows: Sequence[Row], conclude: Callable[[Row, Path, Path], None] | None = None) -> None:
        """End a run with its final rows. ``conclude`` may write a case's files anew, from its folder to another."""
        self.publish()
        for row in rows:
            case_id = row["case_id"]
            earlier = self.records.get(case_id) or CaseRecord(input=self._inputs[case_id], row=row)
            if earlier.is_ok == (row["status"] == "ok"):
                final = {"row": self._completed(row, earlier.row.get("folder")), "settled": True}
                if conclude and earlier.files and not earlier.settled:
                    conclude(row, self.output_dir / earlier.row["folder"], self.workspace(case_id))
                    final["files"] = earlier.files | digests(self.workspace(case_id))
                record = earlier.model_copy(update=final | {"input": self._inputs.get(case_id, earlier.input)})
                if record.text() != earlier.text():
                    self._submit(record)
        # The error rows of files that have been restored, and so have their earlier id again.
        places = {one.place for one in self._inputs.values()} - {""}
        mended = [record for record in self._left if not record.is_ok and record.input.place in places]
        self.publish([row["case_id"] for row in rows], mended)
        shutil.rmtree(self._waiting, ignore_errors=True)

    def publish(self, order: Sequence[str] = (), withdrawn: Sequence[CaseRecord] = ()) -> None:
        """Bring the table and the maps up to date with the records."""
        waiting, cases = read_records(self._waiting), Table(self.path(CASES_FILE))
        # In the order of the cases, so that the order of new columns does not depend on when a table is written.
        places = {case_id: place for place, case_id in enumerate(self._inputs)}
        new = {
            record.case_id: record for record in sorted(waiting.values(), key=lambda one: places.get(one.case_id, -1))
        }
        tables: dict[Table, Callable[[CaseRecord], list[Row]]] = {cases: lambda record: [record.shown]}
        for key, (name, columns) in UNIT_TABLES.items():
            if any(key in record.row for record in (*self.records.values(), *new.values())):
                tables[Table(self.path(name), columns)] = methodcaller("units", key)
        first = rows_of_first_release(self.output_dir) if self.stage == INFER and not self.records else []
        missing = [(cases, row) for row in first if row not in cases]
        for table, rows_of in tables.items():
            listed = set(table.column("case_id"))
            missing += [
                (table, row) for one in self.records.values() if cell(one.case_id) not in listed for row in rows_of(one)
            ]
        if not (waiting or missing or withdrawn):
            return
        for table, row in missing:
            table.put(row, {})
        latest = self.records | new
        unsettled = [
            latest.get(case_id) for case_id in order if not getattr(self.records.get(case_id), "settled", False)
        ]
        for table, rows_of in tables.items():
            for case_id, record in new.items():
                table.replace(rows_of(record), rows_of(self.records[case_id]) if case_id in self.records else [])
            table.replace([], [row for record in withdrawn for row in rows_of(record)])
            table.arrange([row for record in unsettled if record for row in rows_of(record)])
        with ExitStack() as files:
            for table in tables:
                table.write(partial := files.enter_context(whole_file(table.path)))
                if table.path.exists():
                    shutil.copymode(table.path, partial)
                if table.loses_edits:
                    shutil.copy(table.path, free(self.output_dir / EARLIER / table.path.name))
            for record in (record for record in waiting.values() if record.files):
                written = self.records[record.case_id].files if record.case_id in self.records else {}
                move_in(self.workspace(record.case_id), self.output_dir / record.row["folder"], written)
        with writing(self._own):
            for file, record in waiting.items():
                file.replace(self._own / file.name)
                self.records[record.case_id] = record
            for record in withdrawn:  # the record stays, so that its id goes to no other file
                name = f"{digest_of(self.records.pop(record.case_id).case_id)}.json"
                move(self._own / name, self._own.parent / "withdrawn" / name)

    def rewrite(self, name: str, content: bytes, rows: Sequence[Row]) -> Path:
        """Write the report or the metrics. One that was edited, or is about other cases, is kept."""
        path, memo = self.path(name), self._own.with_suffix(".json")
        known = (_Written.read(memo) if memo.exists() else _Written()).digests
        with whole_file(path) as partial:
            partial.write_bytes(content)
            if path.exists() and (self.count_beside(rows) or file_digest(path) != known.get(name)):
                move(path, self.output_dir / EARLIER / path.name)
        _Written(digests=known | {name: file_digest(path)}).write(memo)
        return path

    def _completed(self, row: Row, folder: str | None) -> Row:
        # Of the hidden columns, a later run needs only the further tables' and what the test of its batch reads.
        kept, earlier = ("_sketch", *UNIT_TABLES, *LASTING), self.records.get(row["case_id"])
        row = {name: value for name, value in row.items() if not name.startswith("_") or name in kept}
        row |= {name: value for name, value in (earlier.row if earlier else {}).items() if name in {*LASTING} - {*row}}
        return row | {"model": self.model, "format_version": FORMAT_VERSION} | ({"folder": folder} if folder else {})

    def _submit(self, record: CaseRecord) -> None:
        record.write(self._waiting / f"{digest_of(record.case_id)}.json")

    def _share_with_other_stage(self) -> None:
        inferred, evaluated = self._own.parent / INFER, self._own.parent / EVALUATE
        columns = Table(self.output_dir / CASES_FILE).columns
        if columns and "quality" not in columns and not evaluated.exists():  # a table of infer, without records
            inferred.mkdir(parents=True, exist_ok=True)
        if self.stage == INFER and not inferred.exists() and columns:
            for name in (name for name in (REPORT_FILE, *TABLE_FILES) if (self.output_dir / name).exists()):
                move(beside := self.output_dir / (_BESIDE + name), self.output_dir / EARLIER / beside.name)
                move(self.output_dir / name, beside)
        self._own.mkdir(parents=True, exist_ok=True)

    def _set_aside(self, table: Table) -> None:
        """The records go last, so that the same command goes on with this after a kill."""
        name = f"{self.stage}-{len(list(self._own.parent.glob(f'{self.stage}-*'))) + 1}"
        target = self.output_dir / EARLIER / name
        folders = {*table.column("folder"), *(record.row.get("folder") for record in self.records.values())}
        if self.stage == EVALUATE and self.path(CASES_FILE) != (inferred := self.path(CASES_FILE, INFER)):
            folders -= set(Table(inferred).column("folder"))  # the first release let infer write into these
        for folder in list(self.output_dir.glob("cases/*")):
            if f"cases/{folder.name}" in folders:
                move(folder, target / "cases" / folder.name)
        for file in (FINISHED if self.stage == INFER else METRICS_FILE, REPORT_FILE, *TABLE_FILES):
            move(self.path(file), target / file)
        self._own.rename(self._own.with_name(name))
        self._own.mkdir()
        self.records = {}


def inferred_rows(output_dir: Path) -> Iterator[Row]:
    """With their hidden columns, one at a time. It takes no lock, and changes nothing."""
    return (record.row for _, record in each_record(output_dir / _RECORDS / INFER))


def private_folder(output_dir: Path, name: str, *, of_model: bool) -> Path:
    """For what else is kept beside the records. One that is ``of_model`` is set aside with its model's results."""
    return output_dir / _RECORDS / INFER / name if of_model else output_dir / _RECORDS / name


def names_in_use(output_dir: Path) -> Iterator[str]:
    """Texts that hold every id which the folder has given out."""
    tables = (f"{folder}*{CASES_FILE}" for folder in ("", f"{EARLIER}/*/"))
    for pattern in (*tables, "splits.json", f"{_RECORDS}/*/*.json", f"{_RECORDS}/*/waiting/*.json", f"{FINISHED}/*"):
        yield from (path.read_text(errors="replace") for path in output_dir.glob(pattern) if path.is_file())
    yield from (path.name for path in output_dir.glob("cases/*"))
