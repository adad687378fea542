"""The page: one file that asks the network for nothing."""

import base64
import hashlib
from collections import Counter
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import colormaps

from uqmed import __version__
from uqmed.calibration.shift import BATCH_LEVEL, SHIFT_LEVEL
from uqmed.calibration.triage import quality_text
from uqmed.errors import counted
from uqmed.report import cases, names, tables, worklist
from uqmed.report.encoding import data_uri
from uqmed.report.plots import plots
from uqmed.report.previews import Previews
from uqmed.summary import Findings

_SCRIPTS = (
    "common.js",
    "drawing.js",
    "segmentation.js",
    "structure.js",
    "viewer.js",
    "table.js",
    "worklist.js",
    "start.js",
)

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "assets"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_TEMPLATES.globals.update(
    version=__version__, cases=cases, names=names, tables=tables, worklist=worklist, data_uri=data_uri
)
_TEMPLATES.filters.update(number=names.number, share=names.share, counted=counted, quality=quality_text)


def render(template: str, **values: object) -> bytes:
    """Bytes, since translated line ends would not match the policy's hashes. An id may hold undecodable ones."""
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace")


def render_report(findings: Findings, previews: Previews) -> bytes:
    rows = cases.by_urgency(findings)
    pictures = {
        index: preview
        for index, row in enumerate(rows)
        if cases.decision(row) != "error" and (preview := previews.export(str(row["case_id"]))) is not None
    }
    colours = colormaps["inferno"](range(256), bytes=True)[:, :3].tolist()
    style, script = _asset("report.css"), "\n".join(_asset(name) for name in _SCRIPTS)
    sources = f"img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    return render(
        "report.html.j2",
        findings=findings,
        shift_level=SHIFT_LEVEL,
        batch_level=BATCH_LEVEL,
        rows=rows,
        counts=Counter(map(cases.decision, rows)),
        pictured=len(pictures),
        plots=list(plots(findings)),
        data=cases.table(findings) | worklist.data(findings, rows) | {"pictures": pictures, "colours": colours},
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'",
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
