"""What runs a bundle's stages."""

from uqmed.data.structures import spread
from uqmed.workflow.hook import initialize
from uqmed.workflow.job import Job
from uqmed.workflow.names import class_names
from uqmed.workflow.stages import run


def __getattr__(name: str) -> None:
    if name == "current_job":
        raise SystemExit(
            "Error: An earlier uqmed made this bundle's configs. Make them again with `uqmed new` or `uqmed wrap`, "
            "and pass your model folder with --ckpt_dir: it opens unchanged."
        )
    raise AttributeError(name)
