"""What a job tells MLflow of the data that went in and the model that came out."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import pandas as pd

from uqmed import processes
from uqmed.data import Case
from uqmed.data.identity import content_digest
from uqmed.datasets import StoredReader
from uqmed.errors import listed
from uqmed.files import digest_of
from uqmed.handlers.recorder import model_digest
from uqmed.io.scan import whole_source
from uqmed.model import UncertaintyModel
from uqmed.summary import Findings
from uqmed.tracking.entities import DIGEST, Column, DataSet, PackedModel
from uqmed.workflow.job import Job
from uqmed.workflow.packing import objects_in, pack, paths_in, without_people
from uqmed.workflow.settings import MethodSettings

logger = logging.getLogger(__name__)

_LOADER = "uqmed.pipeline.pyfunc"  # logged models name it, so it has to stay
_PINNED = ("uqmed", "torch", "monai", "pytorch-ignite", "mlflow")
_OF_TRIAGE = ("triage_accepted_share", "triage_escape_rate")
_LOSSES_SHOWN = 6
_OUTPUTS = (
    *(Column(name, required=True) for name in ("case_id", "patient_id", "status")),
    Column("message"),
    *(Column(name, "double") for name in ("uncertainty", "expected_quality", "shift_p")),
    *(Column(name, required=True) for name in ("decision", "reason", "model")),
)


def log_data(job: Job, use: str, cases: Sequence[Case]) -> DataSet | None:
    """The digest is of the files' content alone, so that the same data has the same one anywhere."""
    if not cases or job.parent or not processes.is_first():  # each run of a comparison would read them all again
        return None
    content = cache(content_digest)  # thousands of cases can share one file

    def described(case: Case) -> str:
        files = [(content(whole_source(source)), getattr(source, "index", None)) for source in case.sources]
        return digest_of(files, case.position, case.classes)

    counts = {"cases": len(cases), "patients": len({case.patient_id for case in cases})}
    # So that figures from the calibration patients do not pass for those of a test.
    part = "calibration" if use == "evaluation" and {case.split for case in cases} == {"calibration"} else use
    data = DataSet(f"{job.data_name} {part}".strip(), digest_of(sorted(map(described, cases)))[:8], use, counts)
    job.tracker.log_data(data)
    return data


def model_settings(job: Job) -> dict[str, Any]:
    """As the model has them: with what was taken from the data, and its method's own defaults."""
    if job.models.current is None:
        return {}
    manifest = job.models.current.manifest
    options = manifest.method.options if manifest.method else {}
    settings: dict[str, Any] = {**manifest.settings, **job.calibrated_settings}
    settings |= {name: options[name] for name in MethodSettings.model_fields if name in options}
    if manifest.task and manifest.method:
        settings = {"task": manifest.task.name, "method": manifest.method.name} | settings
    if structures := manifest.structures:
        settings["structures"] = ", ".join(structures[index].name for index in structures.judged)
        settings["lesions"] = ", ".join(member.name for member in structures.members if member.is_lesion) or None
    return {name: value for name, value in settings.items() if value is not None}


def log_model(job: Job, model: UncertaintyModel, promises: Sequence[str]) -> None:
    if objects := objects_in(job.portable):
        logger.warning("MLflow gets no model, as no config file can hold the objects given for %s.", listed(objects))
        return
    window = job.get("window") if "window" in job.config else None
    if job.is_discreet and (paths := paths_in(job.portable, window)):
        cure = "Put the file into the bundle and name it from @bundle_root, or pass --share_private true."
        logger.warning("The server gets no model, as there is a path in the config's %s. %s", listed(paths), cure)
        return
    stored = without_people(model.stored()) if job.is_discreet else model.stored()
    inputs = _inputs(job, model)
    needed = [column.name for column in inputs if column.required]
    packed = PackedModel(
        digest=(digest := model_digest(model)),
        description=[f"{digest}, for research only.", *promises],
        settings={"bundle": job.configs.parent.name, **model_settings(job)},
        write=partial(pack, model=stored, config=job.portable, root=job.root, window=window),
        loader=_LOADER,
        inputs=inputs,
        outputs=_OUTPUTS,
        example={name: f"{name}.nii.gz" for name in needed or ["image"]},
        options={"table": "cases"},
        loading_options={"device": "auto"},
        requirements=_requirements(job),
    )
    job.tracker.log_settings({DIGEST: digest})
    job.tracker.log_model(packed)


def link_model(job: Job, model: UncertaintyModel) -> None:
    job.tracker.log_settings({DIGEST: (digest := model_digest(model))})
    job.tracker.use_model(digest, job.models.fetched.id if job.models.fetched else None)
    if len(job.stages) == 1:  # the list of runs shows only the models that a run has made
        job.tracker.rename(job.run_name(f"{job.stages[0]} {digest}"))


def log_metrics(job: Job, metrics: Mapping[str, float], findings: Findings | None) -> None:
    """An evaluation's model gets the few by which one is chosen: the headline, and what triage and the bounds did."""
    is_evaluation = "infer" not in job.stages
    data, chosen = log_data(job, "evaluation" if is_evaluation else "inference", job.cases("test")), {}
    if findings and is_evaluation:
        losses = [f"loss_{promise.bound}" for promise in findings.promises][:_LOSSES_SHOWN]
        chosen = {name: metrics[name] for name in (*findings.headline, *_OF_TRIAGE, *losses) if name in metrics}
    job.tracker.log_metrics(chosen, of_model=True, data=data)
    job.tracker.log_metrics({name: value for name, value in metrics.items() if name not in chosen}, data=data)


def for_store(job: Job, findings: Findings) -> Findings:
    """A model that was calibrated away from this server names its data's folder."""
    return replace(findings, origin=findings.origin.partition(" of ")[0]) if job.is_discreet else findings


def log_structures(job: Job, findings: Findings) -> None:
    if findings.by_structure:
        table = pd.DataFrame.from_dict(dict(findings.by_structure), orient="index").round(3)
        first = [name for name in ("dice", "expected_dice", *_OF_TRIAGE) if name in table]  # the UI shows five
        table = table[[*first, *table.columns.drop(first)]]
        job.tracker.log_table("by_structure", table.reset_index(names="structure"))


def _inputs(job: Job, model: UncertaintyModel) -> list[Column]:
    """Those of a ``dataset.csv``. MLflow drops any other, so modalities and folds may count from 0 or from 1."""
    reader = job.get("own_reader" if job.parent else "reader")
    is_stored = isinstance(reader, StoredReader)
    channels = reader.in_channels if is_stored else model.manifest.input_shape[0]
    folds = max(len(case.folds) for case in job.cases("calibration")) if is_stored else 0
    return [
        *([Column("prediction", required=True)] if is_stored else []),
        Column("image", required=channels == 1 and reader.needs_image),
        *(Column(f"image_{number}") for number in range(channels + 1) if channels > 1),
        *(Column(f"prediction_{number}") for number in range(folds + 1) if folds),
        *map(Column, ("case_id", "patient_id", "site", "group")),
        *(Column(f"{axis}_mm", "double") for axis in "xyz"),
    ]


def _requirements(job: Job) -> list[str]:
    """The versions at hand, without a build's suffix such as ``+cpu``, which no index has."""
    named = job.config.get("_meta_", {}).get("required_packages_version", {})
    pins = []
    for package in dict.fromkeys([*_PINNED, *named]):
        with suppress(PackageNotFoundError):  # a wrapped bundle names those of its training too
            pins.append(f"{package}=={re.sub(r'[+].*', '', version(package))}")
    return pins
