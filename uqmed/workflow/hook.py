"""What a config's ``initialize`` calls."""

import traceback

from monai.bundle import ConfigWorkflow

from uqmed.errors import InputError
from uqmed.terminal import print_anywhere
from uqmed.workflow.failures import stopped_with_a_message
from uqmed.workflow.job import Job
from uqmed.workflow.settings import STAGES


def initialize() -> None:
    """Check the settings before any work, and give the config its ``job``.

    MONAI takes any option, misspelt or not, and shows a config none that it does not name. So this alone looks up the
    workflow that is calling it.
    """
    print_anywhere()
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    with stopped_with_a_message():
        if (workflow := next((one for one in callers if isinstance(one, ConfigWorkflow)), None)) is None:
            raise InputError(
                "This config runs in a workflow. Use `uqmed run`, `monai.bundle run` or `create_workflow`."
            )
        if workflow.run_id in ("train", "fit"):
            raise InputError(f"--run_id {workflow.run_id} names a section. Pass --stages {workflow.run_id} instead.")
        if workflow.run_id in STAGES:
            workflow.parser["stages"] = [workflow.run_id]
        workflow.parser["job"] = Job(workflow.parser, workflow.config_root_path.absolute())
