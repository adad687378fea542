"""Opening a bundle from Python."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigWorkflow

from uqmed.bundle_folders import find_bundle
from uqmed.errors import InputError
from uqmed.workflow.job import Job


def open_workflow(bundle: str, stage: str, overlays: Sequence[str] = (), /, **settings: Any) -> ConfigWorkflow:
    """The bundle's workflow for a stage, with its settings checked."""
    configs = find_bundle(bundle) / "configs"
    files = [configs / ("inference.yaml" if stage == "infer" else "train.yaml")]
    for overlay in overlays:
        found = list(filter(os.path.isfile, (Path(overlay), configs / overlay, configs / f"{overlay}.yaml")))
        if not found:
            raise InputError(f"The overlay {overlay!r} is no file, and is not in {configs}.")
        files.append(found[0])

    kind = "infer" if stage == "infer" else "train"
    settings |= {} if stage == "all" else {"stages": [stage]}
    try:
        workflow = ConfigWorkflow([str(file) for file in files], workflow_type=kind, **settings)
    except (KeyError, IndexError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The config cannot be read, or a setting names no item in it: {error}") from None
    workflow.initialize()
    if not isinstance(workflow.parser.get("job"), Job):
        raise InputError(f"{bundle} is no bundle of uqmed's. Make one from it with `uqmed wrap`.")
    return workflow


def open_job(bundle: str, stage: str, overlays: Sequence[str] = (), /, **settings: Any) -> Job:
    """A job that has its model and runs no stage. The caller's logging stays as it is, and errors are exceptions."""
    monai_log = logging.getLogger("monai.bundle.workflows")  # which would warn that no logging file is applied
    was_disabled, monai_log.disabled = monai_log.disabled, True
    try:
        workflow = open_workflow(bundle, stage, overlays, **{"logging_file": False, **settings})
    except SystemExit as stop:
        raise InputError(str(stop).removeprefix("Error: ")) from None
    finally:
        monai_log.disabled = was_disabled
    job: Job = workflow.parser["job"]
    job.take_stored_settings()
    return job
