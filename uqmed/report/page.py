"""The page: one file that asks the network for nothing."""

import base64
import hashlib
from importlib import resources
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import colormaps

from uqmed import __version__
from uqmed.calibration.shift import BATCH_LEVEL, SHIFT_LEVEL
from uqmed.data.wording import counted
from uqmed.files import whole_file
from uqmed.report import cases, names, tables
from uqmed.report.content import Findings
from uqmed.report.encoding import data_uri
from uqmed.report.plots import plots
from uqmed.report.previews import Previews

_SCRIPTS = ("common.js", "drawing.js", "viewer.js", "table.js", "start.js")


def write_report(path: Path, findings: Findings, previews: Previews) -> None:
    """Write the whole page or nothing."""
    page = _render(findings, previews)
    with whole_file(path) as partial:
        # Bytes, since translated line ends would not match the policy's hashes. An id may hold undecodable ones.
        partial.write_bytes(page.encode(errors="replace"))


def _render(findings: Findings, previews: Previews) -> str:
    rows = cases.by_urgency(findings)
    pictures = {
        index: preview
        for index, row in enumerate(rows)
        if cases.decision(row) != "error" and (preview := previews.export(str(row["case_id"]))) is not None
    }
    colours = colormaps["inferno"](range(256), bytes=True)[:, :3].tolist()
    style, script = _asset("report.css"), "\n".join(_asset(name) for name in _SCRIPTS)
    return (
        _environment()
        .get_template("report.html.j2")
        .render(
            findings=findings,
            version=__version__,
            shift_level=SHIFT_LEVEL,
            batch_level=BATCH_LEVEL,
            rows=rows,
            tally=cases.tally(findings),
            pictured=len(pictures),
            plots=list(plots(findings)),
            data=cases.table(findings) | {"pictures": pictures, "colours": colours},
            style=Markup(style),
            script=Markup(script),
            policy=(
                f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}; "
                "base-uri 'none'; form-action 'none'"
            ),
        )
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(cases=cases, names=names, tables=tables, data_uri=data_uri)
    environment.filters.update(number=names.number, share=names.share, counted=counted)
    return environment


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
