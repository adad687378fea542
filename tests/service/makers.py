"""Simulated patients with two structures, and a service whose clock the test moves."""

import json
import socket
import time

import numpy as np
import pandas as pd

from tests.cohorts import blob, save, table, write_table
from tests.io.makers import write_dicom_series

SHAPE = (14, 14, 10)
SETTLE = 2


def patient(seed):
    """An image, its true labels, and a prediction that differs from them in a few voxels."""
    rng = np.random.default_rng(seed)
    image, label = blob(SHAPE, rng, classes=3)
    prediction = np.where((label == 1) & (rng.random(SHAPE) < 0.03), 0, label).astype(np.uint8)
    return (100 * image + 300).astype(np.int16), label, prediction


def write_labelled(folder, count=45):
    rows = []
    for seed in range(count):
        _, label, prediction = patient(10_000 + seed)
        files = {"label": label, "prediction": prediction}
        rows.append({"case_id": f"k{seed}"} | {k: save(folder / f"{k}/{seed}.nii", one) for k, one in files.items()})
    (folder / "labels.json").write_text(json.dumps({"1": "rind", "2": "core"}))
    return write_table(folder, rows)


def write_mask(path, seed):
    return save(path, patient(seed)[2])


def write_series(folder, seed, **tags):
    return write_dicom_series(folder, patient(seed)[0], np.eye(4), **{"PatientID": f"MRN-{seed:05d}"} | tags)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Driver:
    def __init__(self, service, clock):
        self.service, self._clock, self.out = service, clock, service.job.output_dir

    def wait(self, seconds=SETTLE):
        """Let it notice the files, and then have that time pass. Gives the table."""
        for step in (SETTLE / 2, seconds):
            self._clock[0] += step
            while self.service.step():
                pass
        return self.rows

    @property
    def rows(self):
        if not (self.out / "cases.csv").exists():
            return pd.DataFrame(columns=["status", "decision"])
        return table(self.out).set_index("case_id").sort_index().fillna({"message": ""})
