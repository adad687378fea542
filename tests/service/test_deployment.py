"""The commands in the manual, the systemd units and the Dockerfile."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from uqmed.cli.main import _parser
from uqmed.cli.run import parse_settings
from uqmed.service.settings import ServiceSettings
from uqmed.workflow.settings import RunSettings

ROOT = Path(__file__).parents[2]
UNITS = sorted(ROOT.glob("deploy/uqmed*"))


def test_each_command_parses_and_the_manual_explains_each_setting():
    text = "\n".join(path.read_text() for path in (*UNITS, ROOT / "README.md", *ROOT.glob("docs/*.md")))
    lines = re.findall(r"(?:^|/bin/| )uqmed ((?:serve|monitor) [^`#\n]+)$", text.replace("\\\n", ""), re.M)
    default = json.loads(re.search(r"CMD (.*)", (ROOT / "Dockerfile").read_text())[1])
    assert len(lines) > 6
    for words in (*map(shlex.split, lines), default):
        options, rest = _parser().parse_known_args(words)
        given = parse_settings(rest)
        ServiceSettings(**{name: value for name, value in given.items() if name not in RunSettings.model_fields})
        assert options.command == "serve" or not given
    assert [name for name in ServiceSettings.model_fields if f"`--{name}" not in text] == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in UNITS:
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/uqmed/bin/uqmed", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0 and "uqmed" not in done.stderr
