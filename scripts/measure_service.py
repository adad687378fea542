"""How quick `uqmed serve` is, and how it bears kills and a long life. It needs a system that can fork.

latency: IXI's test slices with the shipped model, one at a time.
kills:   simulated masks, some of them broken, while the service is killed at random moments.
growth:  the time for a case and the memory, early and late, on simulated masks that stay in the inbox.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import psutil
import torch
from benchmarking import say_hardware

import uqmed.service.service
import uqmed.tracking.run  # noqa: F401
from uqmed.cli import main as command

SETTLE, SHAPE, WINDOW = 0.2, (12, 12, 8), 100


def masks(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A ball with a core, and a prediction that lacks a few of its voxels."""
    rng = np.random.default_rng(seed)
    distance = np.linalg.norm(np.indices(SHAPE).T / SHAPE - rng.uniform(0.4, 0.55, 3), axis=-1).T
    radius = rng.uniform(0.25, 0.35)
    label = (distance < radius).astype(np.uint8) + (distance < 0.6 * radius)
    return label, label * ((label == 2) | (rng.random(SHAPE) > 0.03))


def content(array: np.ndarray) -> bytes:
    return nib.Nifti1Image(array, np.eye(4)).to_bytes()


def started(words: list[object], log: Path) -> BaseProcess:
    def run() -> None:
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        sys.exit(command([*map(str, words), "--device=cpu"]))

    (process := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    return process


class Served:
    def __init__(self, folder: Path, bundle: str, model_folder: Path | None = None) -> None:
        self.inbox, self.out, self.log = folder / "inbox", folder / "out", folder / "log.txt"
        self.inbox.mkdir(parents=True, exist_ok=True)
        self._words: list[object] = ["serve", bundle, "--dataset_dir", self.inbox, "--output_dir", self.out]
        self._words += [
            "--settle",
            SETTLE,
            *(self._calibrated(model_folder or folder) if bundle == "stored_predictions" else ()),
        ]
        self._rows = self._read = 0

    def _calibrated(self, folder: Path) -> list[object]:
        if (data := folder / "labelled").exists():
            return ["--ckpt_dir", data / "run"]
        data.mkdir()
        rows = [{"label": f"label{n}.nii", "prediction": f"prediction{n}.nii"} for n in range(60)]
        for number, row in enumerate(rows):
            for name, array in zip(row.values(), masks(10**6 + number), strict=True):
                (data / name).write_bytes(content(array))
        pd.DataFrame(rows).to_csv(data / "dataset.csv", index=False)
        (data / "labels.json").write_text(json.dumps({"1": "rind", "2": "core"}))
        started(
            ["run", "stored_predictions", "all", "--dataset_dir", data, "--output_dir", data / "run"], self.log
        ).join()
        return ["--ckpt_dir", data / "run"]

    def start(self) -> None:
        self.log.touch()
        before, self.process = self.log.read_text().count("Watching"), started(self._words, self.log)
        self.until(lambda: self.log.read_text().count("Watching") > before)

    def until(self, condition: Callable[[], object], pause: float = 0.005) -> None:
        while not condition():
            if not self.process.is_alive():
                raise SystemExit(self.log.read_text()[-2000:])
            time.sleep(pause)

    def rows(self) -> int:
        """Reads only what is new, as a pipeline would. It holds while no line is changed."""
        if (table := self.out / "cases.csv").exists():
            with table.open("rb") as file:
                file.seek(self._read)
                self._rows, self._read = self._rows + file.read().count(b"\n"), file.tell()
        return max(self._rows - 1, 0)

    def fill(self, count: int) -> None:
        """Until it has so many rows, and nothing left to do."""
        for number in range(len(list(self.inbox.iterdir())), count):
            (self.inbox / f"c{number}.nii").write_bytes(content(masks(number)[1]))
            self.until(lambda: self.rows() > number - 200, 0.2)  # noqa: B023
        self.until(lambda: self.rows() >= count, 0.2)
        self.until(lambda: time.time() - self.log.stat().st_mtime > 10, 0.2)

    def timed(self, name: str, data: bytes) -> tuple[float, float]:
        """From a complete file to its row, less the wait for completeness: on the clock, and of the service's CPU."""
        before, cpu = self.rows(), self.cpu()
        (self.inbox / name).write_bytes(data)
        start = time.perf_counter()
        self.until(lambda: self.rows() > before)
        return time.perf_counter() - start - SETTLE, self.cpu() - cpu

    def cpu(self) -> float:
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def stop(self) -> None:
        self.process.terminate()
        self.process.join()
        print(f"SIGTERM gave the exit status {self.process.exitcode}.")


def latency(folder: Path, options: argparse.Namespace) -> None:
    (service := Served(folder, "mri_t1_t2_bayescap")).start()
    paths = [
        options.data / "ixi" / name
        for name in pd.read_csv(options.data / "ixi/dataset.csv").query("split == 'test'")["image"]
    ]
    wall, cpu = np.transpose([service.timed(path.name, path.read_bytes()) for path in paths])
    print(
        f"{len(paths)} files: median {np.median(wall):.2f} s, longest {wall.max():.2f} s, the first {wall[0]:.2f} s; "
        f"{cpu.mean():.2f} s of CPU each."
    )
    service.stop()


def kills(folder: Path, options: argparse.Namespace) -> None:
    service, rng, count = Served(folder, "stored_predictions"), np.random.default_rng(0), options.cases or 1000
    broken, fatal = ({*rng.choice(count, size, replace=False)} for size in (20, 10))
    table = service.out / "cases.csv"

    def listed() -> int:
        return table.read_bytes().count(b"\n") - 1 if table.exists() else 0

    service.start()
    for number in range(count):
        data = content(masks(number)[1])
        (service.inbox / f"c{number}.nii").write_bytes(data[: rng.integers(len(data))] if number in broken else data)
        service.until(lambda: listed() > number - 20, 0.05)  # noqa: B023 (so that it is always at work)
        if number in fatal:
            time.sleep(rng.uniform(0.05, 0.5))
            service.process.kill()
            service.process.join()
            service.start()
    service.until(lambda: listed() >= count, 0.05)
    time.sleep(10 * SETTLE)
    service.stop()
    rows, units = pd.read_csv(table), pd.read_csv(service.out / "structures.csv")
    good = rows.query("status == 'ok'")
    is_own = [
        np.array_equal(nib.load(service.out / place / "prediction.nii.gz").get_fdata(), masks(int(name[1:]))[1])  # type: ignore[attr-defined]
        for name, place in zip(good["case_id"], good["folder"], strict=True)
    ]
    checks = {
        "each case has one row": sorted(rows["case_id"]) == sorted(f"c{number}" for number in range(count)),
        "the errors are the broken files": {*rows["case_id"]} - {*good["case_id"]} == {f"c{n}" for n in broken},
        "each structure has one row": sorted(units["case_id"]) == sorted([*good["case_id"]] * 2),
        "each row has its own maps": all(is_own) and len(os.listdir(service.out / "cases")) == len(good),  # noqa: PTH208
    }
    print(f"{count:,} arrivals, {len(fatal)} kills, {len(broken)} broken files: {checks}")


def growth(folder: Path, options: argparse.Namespace) -> None:
    """Two services take turns, so that other jobs on the machine disturb both alike."""
    old, count = Served(folder / "old", "stored_predictions", folder), options.cases or 10_000
    shutil.rmtree(folder / "young", ignore_errors=True)
    services = {100: Served(folder / "young", "stored_predictions", folder), count: old}
    for middle, service in services.items():
        service.start()
        service.fill(middle - WINDOW // 2)
    turns = [
        [one.timed(f"c{one.rows()}.nii", content(masks(one.rows())[1])) for one in services.values()]
        for _ in range(WINDOW)
    ]
    found = []
    for service, (wall, cpu) in zip(services.values(), np.transpose(turns, (1, 2, 0)), strict=True):
        found.append([np.median(wall), cpu.mean(), psutil.Process(service.process.pid).memory_info().rss / 1e6])
        middle = service.rows() - WINDOW // 2
        print("Around case {:,}: {:.3f} s on the clock, {:.3f} s of CPU, {:.0f} MB.".format(middle, *found[-1]))
        service.stop()
    print("Ratios: {:.2f} on the clock, {:.2f} in CPU, {:.2f} in memory.".format(*np.divide(found[1], found[0])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("latency", "kills", "growth"))
    parser.add_argument("--data", type=Path, default=os.environ.get("UQMED_DATA"), help="holds the folder ixi")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--folder", type=Path, help="is kept, so that growth can go on in it after a restart")
    options = parser.parse_args()
    say_hardware(torch.device("cpu"), "Real slices." if options.what == "latency" else "Simulated masks.")
    folder = options.folder or Path(tempfile.mkdtemp())
    try:
        {"latency": latency, "kills": kills, "growth": growth}[options.what](folder, options)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        if not options.folder:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
