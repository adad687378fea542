"""Make a bundle's shipped weights, and print what each stage cost.

python scripts/train_shipped.py DATA mri_t1_t2_bayescap
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from uqmed.bundle_folders import BUNDLES

DATA_SETS = {"mri_t1_t2_bayescap": "ixi", "lidc_nodule_vvl": "lidc", "isic_lesion_vvl": "isic"}
SETTINGS = {"mri_t1_t2_bayescap": ["--fit_views", "null"]}  # slower, and a little better on val
STAGES = ("train", "fit", "calibrate", "evaluate")


def run_measured(command: list[str]) -> str:
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit(os.waitstatus_to_exitcode(status))
    cpu = usage.ru_utime + usage.ru_stime
    return f"{time.monotonic() - started:.0f} s on the clock, {cpu:.0f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GB"


def start_from_shipped(bundle: str, data: Path, output: Path) -> None:
    """With the split that training made."""
    from uqmed.data import assign_splits, find_cases

    assign_splits(find_cases(data, labelled=True), purpose="train", seed=0, saved=output / "splits.json")
    shutil.copytree(BUNDLES / bundle / "models", output / "models")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ixi, lidc and isic")
    parser.add_argument("bundle", choices=DATA_SETS)
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=STAGES,
        help="to go on from an earlier run, or the shipped weights",
    )
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    options = parser.parse_args()
    output = options.runs / options.bundle
    places = ["--dataset_dir", str(options.data / DATA_SETS[options.bundle]), "--output_dir", str(output)]
    if options.stages[0] != "train" and not (output / "models").exists():
        start_from_shipped(options.bundle, options.data / DATA_SETS[options.bundle], output)
    for stage in options.stages:
        command = [sys.executable, "-m", "uqmed", "run", options.bundle, stage, *places, "--overwrite", "true"]
        command += SETTINGS.get(options.bundle, [])
        print(f"{stage}: {run_measured(command)}", flush=True)
    if "calibrate" in options.stages:
        for name in ("model.pt", "uncertainty.pt", "uqmed.json", "calibration.json"):
            shutil.copyfile(output / "models" / name, BUNDLES / options.bundle / "models" / name)


if __name__ == "__main__":
    main()
