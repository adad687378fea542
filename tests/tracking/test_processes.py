import json
import os
import subprocess
import sys

import pytest

from uqmed.tracking import Tracker

pytestmark = pytest.mark.slow

WAITING_JOB = """
import sys
from pathlib import Path
from uqmed.tracking import Tracker

with Tracker(Path(sys.argv[1]), run_name=sys.argv[2]):
    print("started", flush=True)
    sys.stdin.read()
"""

# The hook stops any connection before it is made, so this sends nothing even if telemetry is on.
WATCHED_JOB = """
import json, sys
from pathlib import Path

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("tried to connect", file=sys.stderr)
        raise OSError("no network in this test")

sys.addaudithook(refuse_network)
import mlflow  # first, as in a program that uses MLflow itself
from mlflow.telemetry.utils import is_telemetry_disabled
from uqmed.tracking import Tracker

before = is_telemetry_disabled()
with Tracker(Path(sys.argv[1]), run_name="job") as tracker:
    tracker.log_metrics({"loss": 1.0})
print(json.dumps({"off before": before, "off after": is_telemetry_disabled(), "torch": "torch" in sys.modules}))
"""


def test_two_jobs_share_a_new_folder_and_only_the_killed_one_fails(tmp_path, read_store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", WAITING_JOB, tmp_path, "killed"], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", WAITING_JOB, tmp_path, "alive"], **pipes) as alive,
    ):
        # Being the first line, this also shows that MLflow printed nothing while it made the database.
        assert killed.stdout.readline() == alive.stdout.readline() == "started\n"
        killed.kill()
        killed.wait()
        with Tracker(tmp_path, run_name="next"):
            pass
        assert read_store(tmp_path).statuses == [("alive", "RUNNING"), ("killed", "FAILED"), ("next", "FINISHED")]
        assert alive.communicate()[0] == ""

    assert ("alive", "FINISHED") in read_store(tmp_path).statuses


def test_telemetry_is_off_in_a_users_environment(output_dir, tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.defpath, "PYTHONPATH": os.pathsep.join(sys.path)}
    job = subprocess.run(
        [sys.executable, "-c", WATCHED_JOB, output_dir], env=environment, cwd=tmp_path, capture_output=True, text=True
    )

    assert job.stderr == ""
    assert json.loads(job.stdout) == {"off before": False, "off after": True, "torch": False}
