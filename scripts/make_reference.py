"""Write the manual's reference pages from the code: its parsers, its settings' classes and its docstrings.

python scripts/make_reference.py docs
"""

import argparse
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from textwrap import dedent
from typing import Any

from pydantic import BaseModel

import uqmed
from uqmed import handlers, tracking
from uqmed.bundle_folders import BUNDLES, bundle_names
from uqmed.calibration import Guarantee, TriageRule
from uqmed.cli.main import _parser
from uqmed.engines.fitting import TrainingSettings
from uqmed.inferers import METHODS
from uqmed.service.settings import ServiceSettings
from uqmed.tasks import TASKS
from uqmed.workflow.settings import BundleSettings, MethodSettings, RunSettings

_MADE = "<!-- Written by scripts/make_reference.py. Change the code's own words, and run it again. -->"
_SETTINGS: dict[str, Sequence[type[BaseModel]]] = {
    "Data, folders and limits": [RunSettings],
    "Promises": [Guarantee, TriageRule],
    "Methods": [MethodSettings],
    "Training": [TrainingSettings],
    "Where a bundle has them": [BundleSettings],
    "The service": [ServiceSettings],
}
_HANDLERS = ("UncertaintyMetrics", "FailureDetection", "GuaranteeCheck", "MapWriter", "TableWriter", "ReportWriter")
_PRIVATE = ("distribution", "maps")
_MEMBERS = {
    "Model": ("fit", "calibrate", "predict", "save", "export", "to"),
    "Pipeline": ("__call__",),
    "Tracker": ("log_settings", "log_metrics", "log_file", "ui_command"),
}


def pages() -> dict[str, str]:
    written = {"commands.md": commands(), "settings.md": settings(), "python.md": python()}
    return {name: "\n\n".join([_MADE, *filter(None, parts)]) + "\n" for name, parts in written.items()}


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "The exit status is 0 on success, 1 after bad input or a failed case, and 2 for a line that cannot be parsed."
    (group,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for entry in group._choices_actions:
        parser = group.choices[entry.dest]
        actions = [action for action in parser._actions if action.dest != "help"]
        yield f"## uqmed {entry.dest}"
        usage = " ".join([parser.prog, *(one.dest.upper() for one in actions if not one.option_strings)])
        yield f"`{usage}`: {entry.help}."
        yield _table(("Argument", "Meaning"), map(_argument, actions))
        yield "It also takes [settings](settings.md)." if parser.epilog else ""


def _argument(action: argparse.Action) -> tuple[str, str]:
    choices = f"one of {', '.join(f'`{choice}`' for choice in action.choices)}" if action.choices else ""
    name = action.option_strings[0] if action.option_strings else action.dest.upper()
    return f"`{name}`", "; ".join(filter(None, [action.help, choices]))


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Give a setting as an option of `uqmed run`, as in `--alpha 0.05`, or as a key in a config or an overlay. A "
        "misspelt name or a bad value is refused before any work. [Running a bundle](running.md) says more."
    )
    meanings = {"method": "One of the [methods](methods.md)."}
    for title, kinds in _SETTINGS.items():
        rows = {}
        for kind in kinds:
            words = dict(_entries(_sections(kind)["Args"]))
            for name in (name for name in kind.__annotations__ if name in kind.model_fields and name not in rows):
                meanings[name], field = words[name], kind.model_fields[name]
                if not field.is_required():
                    rows[name] = f"`--{name}`", _value(field.default), words[name]
        yield f"## {title}"
        yield _table(("Setting", "Default", "Meaning"), rows.values())
    yield "## Each bundle's own"
    yield "These stand at the top of its `train.yaml`, and replace the defaults above."
    for bundle in bundle_names():
        top = (BUNDLES / bundle / "configs/train.yaml").read_text(encoding="utf-8").partition("\ninitialize:")[0]
        keys = re.findall(r"^(\w+): (.*?)(?: +# (.*))?$", top, re.MULTILINE)
        lines = (
            (f"`--{name}`", f"`{value}`", note or meanings[name]) for name, value, note in keys if name != "methods"
        )
        yield f"### {bundle}"
        yield _table(("Setting", "Default", "Meaning"), lines)


def _value(default: object) -> str:
    return "" if default in (None, "", [], {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"


def python() -> Iterator[str]:
    yield "# Python"
    yield "[A PyTorch module](pytorch.md) and [One scan at a time](pipeline.md) show these at work."
    for name in ("attach", "load", "Model", "Result", "Pipeline", "CaseResult", "InputError"):
        yield from _described(
            f"## uqmed.{name}", getattr(uqmed, name), is_called=name in ("attach", "load", "Pipeline")
        )
    yield "## The options of attach"
    yield "Beside its own arguments, `attach` takes those of its task and of its method."
    for name, task in TASKS.items():
        yield from _described(f'### task="{name}"', task, is_called=False)
    for name in ("last_layer", "vvl", "laplace", "error_cap", "bayescap", "plain"):
        yield from _described(f'### method="{name}"', METHODS[name], is_called=False)
    yield "## uqmed.handlers"
    for name in (*_HANDLERS, "Progress", "MLFlowHandler"):
        yield from _described(f"### {name}", getattr(handlers, name))
    yield from _described("## uqmed.tracking.Tracker", tracking.Tracker)


def _described(heading: str, thing: Any, *, is_called: bool = True) -> Iterator[str]:
    yield heading
    if is_called and callable(thing):
        own = [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in own])
        yield f"`{heading.split()[-1]}{bare}`"
    for title, text in _sections(thing).items():
        if title in ("Args", "Attributes"):
            rows = ((f"`{name}`", words) for name, words in _entries(text) if name not in _PRIVATE)
            yield _table(("Argument" if title == "Args" else "Attribute", "Meaning"), rows)
        elif title != "Example" or thing not in TASKS.values():  # whose classes are private
            yield f"```pycon\n{text}\n```" if title == "Example" else text.replace("``", "`")
    for name in _MEMBERS.get(getattr(thing, "__name__", ""), ()):
        title = "Calling a pipeline" if name == "__call__" else f"{thing.__name__}.{name}"
        yield from _described(f"### {title}", getattr(thing, name))
    if thing is uqmed.Result:
        found = (
            (name, part) for name, part in vars(thing).items() if isinstance(part, property) and name not in _PRIVATE
        )
        yield _table(("Property", "Meaning"), ((f"`{name}`", inspect.getdoc(part) or "") for name, part in found))


def _sections(thing: Any) -> dict[str, str]:
    """Of a docstring. Its opening has no title."""
    opening, *rest = re.split(r"^(Args|Attributes|Example):\n", inspect.getdoc(thing) or "", flags=re.MULTILINE)
    return {"": opening.strip()} | {
        title: dedent(text).strip() for title, text in zip(rest[::2], rest[1::2], strict=True)
    }


def _entries(text: str) -> Iterator[tuple[str, str]]:
    return ((name, words) for name, _, words in (entry.partition(": ") for entry in re.split(r"\n(?=\w)", text)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("``", "`").replace("|", r"\|") for cell in cells) + " |"

    lines = [*map(line, rows)]
    return "\n".join([line(header), "|---" * len(header) + "|", *lines]) if lines else ""


if __name__ == "__main__":
    for file, page in pages().items():
        Path(sys.argv[1], file).write_text(page, encoding="utf-8")
