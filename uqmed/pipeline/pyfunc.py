"""What ``mlflow.pyfunc.load_model`` opens a logged model with."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import pandas as pd
from mlflow.exceptions import BAD_REQUEST, MlflowException

from uqmed.data import Case, Pseudonyms, find_cases
from uqmed.datasets import CaseSet
from uqmed.engines import CaseEvaluator
from uqmed.errors import InputError, choose
from uqmed.handlers.recorder import model_digest
from uqmed.model.assessment import FIRST_COLUMNS
from uqmed.results import FORMAT_VERSION
from uqmed.structures.rows import LESIONS, STRUCTURES, visible
from uqmed.workflow.opening import open_job

_IDS = ("case_id", "patient_id")
_TABLES = {"cases": None, "structures": STRUCTURES, "lesions": LESIONS}


class _Refusal(MlflowException, InputError):
    """A server tells its caller the message of no other kind of error."""


class TableModel:
    """From the rows of a ``dataset.csv`` to those that the stage infer gives them, as one batch. It writes no maps."""

    def __init__(self, bundle: str, device: str) -> None:
        job = open_job(bundle, "infer", ckpt_dir="shipped", device=device)
        self._model, self._reader = job.ready_model(), job.get("reader")
        self._shared = {"model": model_digest(self._model), "format_version": FORMAT_VERSION}
        self._lock = Lock()  # a server calls from several threads, and methods keep state during a pass

    def predict(self, inputs: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        try:
            return self._table(inputs, params)
        except InputError as error:
            raise _Refusal(str(error), BAD_REQUEST) from None

    def _table(self, inputs: pd.DataFrame, params: Mapping[str, Any] | None) -> pd.DataFrame:
        key = choose("table", (params or {}).get("table", "cases"), _TABLES)
        pseudonyms, rows = Pseudonyms(), []
        if len(inputs):
            dataset = CaseSet(self._cases(inputs, pseudonyms), self._reader, labelled=False)
            with self._lock:
                (evaluator := CaseEvaluator(self._model, dataset, scrub=pseudonyms.scrub)).run()
            rows = evaluator.summary.rows
        if key:
            rows = [{name: row[name] for name in _IDS} | unit for row in rows for unit in row.get(key, ())]
        if not rows:
            return pd.DataFrame(columns=_IDS if key else FIRST_COLUMNS)
        # In these types a server sends a missing number as null, where NaN would be no JSON.
        return pd.DataFrame([visible(row) | self._shared for row in rows]).convert_dtypes(convert_integer=False)

    def _cases(self, inputs: pd.DataFrame, pseudonyms: Pseudonyms) -> tuple[Case, ...]:
        """Through a file, so that ids, DICOM series and faults are treated as in any other table."""
        table = inputs.astype(object).where(inputs.notna(), "")
        files = [name for name in table if name.startswith(("image", "prediction"))]
        table[files] = table[files].map(lambda cell: cell.strip() and str(Path(cell.strip()).absolute()))
        if (is_blank := (table[files] == "").all(axis=1).to_numpy()).any():
            raise InputError(
                f"Row {is_blank.argmax() + 1} names no file. Give its path in {' or '.join(files) or 'image'}."
            )
        table = table.loc[:, (table != "").any()]
        with TemporaryDirectory(prefix="uqmed-") as folder:
            table.to_csv(path := Path(folder) / "dataset.csv", index=False)
            return find_cases(path, labelled=False, limits=self._reader.limits, pseudonyms=pseudonyms).cases


def _load_pyfunc(path: str, model_config: Mapping[str, str]) -> TableModel:
    return TableModel(path, model_config["device"])
