"""Which structures a job's model has."""

from collections.abc import Mapping, Sequence
from typing import Any

from uqmed.data import Case
from uqmed.data.structures import find_structures, naming_of, require_annotated
from uqmed.errors import InputError
from uqmed.io.scan import Limits
from uqmed.structures import Structures
from uqmed.workflow.names import class_names
from uqmed.workflow.settings import RunSettings


def choose_structures(
    stored: Structures | None,
    config: Mapping[str, Any],
    settings: RunSettings,
    stages: Sequence[str],
    cases: Sequence[Case],
    limits: Limits,
) -> Structures:
    """The model folder's, else the config's or the data's. Numbered ones take their names from the data."""
    judged, lesions = settings.structures, settings.lesions
    found = (stored or _new(config, judged, stages, cases, limits)).named_by(naming_of(cases))
    chosen = found.choosing(judged, lesions)
    if chosen != found and stages[0] in ("evaluate", "infer"):
        raise InputError(
            "--structures and --lesions take effect in the stage calibrate. Run that with them, or leave them out."
        )
    if stages[0] != "infer" and config.get("task") != "regression":
        require_annotated(cases, chosen, limits)
    return chosen


def _new(
    config: Mapping[str, Any],
    judged: Sequence[str] | None,
    stages: Sequence[str],
    cases: Sequence[Case],
    limits: Limits,
) -> Structures:
    if "regions" in config:
        return Structures.of(class_names(config.get("structure_names") or "auto"), config["regions"])
    if config.get("task") == "regression":
        return Structures.numbered(1)
    if (classes := config["classes"]) == "auto":
        return find_structures(cases, limits) if cases else Structures.numbered(1)
    naming = naming_of(cases)
    if "train" in stages and cases and judged:  # a new network learns these alone
        every = find_structures(cases, limits).choosing(judged, None)
        naming = every.model_copy(update={"members": tuple(every[index] for index in every.judged)})
    # The numbers of a network that exists already are fixed.
    is_open = "train" in stages or ("predictions" in config and "fit" in stages)
    return naming if is_open and naming and len(naming) == classes - 1 else Structures.numbered(classes - 1)
