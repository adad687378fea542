"""Make a bundle's shipped weights, and print what each stage cost.

python scripts/train_shipped.py DATA mri_t1_t2_bayescap

The ISIC network starts from ImageNet weights, which you fetch yourself:

pip install huggingface_hub safetensors
hf download timm/mobilenetv4_conv_small.e2400_r224_in1k model.safetensors --local-dir imagenet
python scripts/train_shipped.py DATA isic_lesion_vvl --imagenet imagenet/model.safetensors
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from uqmed.bundle_folders import BUNDLES

DATA_SETS = {"mri_t1_t2_bayescap": "ixi", "lidc_nodule_vvl": "lidc", "isic_lesion_vvl": "isic"}
SETTINGS = {"mri_t1_t2_bayescap": ["--fit_views", "null"]}  # slower, and a little better on val
FINE_TUNING = ["--filters", "null", "--image_size", "[128,160]", "--learning_rate", "0.002", "--max_epochs", "40"]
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


def start_from_imagenet(published: Path, start: Path) -> None:
    """The file sorts its tensors by name, and the encoder has them in the order in which they run."""
    import torch
    from safetensors.torch import load_file

    from uqmed.networks import MobileUNet

    weights = load_file(published)
    parts = ["conv", "bn1", *map(".".join, product(("dw_start", "pw_exp", "dw_mid", "pw_proj"), ("conv", "bn")))]
    layers = ["conv_stem", "bn1", *("blocks.{}.{}.{}".format(*path) for path in product(range(4), range(6), parts))]
    kinds = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    tensors = (weights[name] for name in map(".".join, product(layers, kinds)) if name in weights)
    torch.manual_seed(0)
    network = MobileUNet(in_channels=3, out_channels=2)
    network.encoder.load_state_dict(dict(zip(network.encoder.state_dict(), tensors, strict=False)))
    start.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), start)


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
    parser.add_argument("--imagenet", type=Path, help="MobileNetV4's model.safetensors, to train isic_lesion_vvl")
    options = parser.parse_args()
    output = options.runs / options.bundle
    places = ["--dataset_dir", str(options.data / DATA_SETS[options.bundle]), "--output_dir", str(output)]
    if options.stages[0] != "train" and not (output / "models").exists():
        start_from_shipped(options.bundle, options.data / DATA_SETS[options.bundle], output)
    for stage in options.stages:
        command = [sys.executable, "-m", "uqmed", "run", options.bundle, stage, *places, "--overwrite", "true"]
        command += SETTINGS.get(options.bundle, [])
        if (options.bundle, stage) == ("isic_lesion_vvl", "train"):
            if not options.imagenet:
                parser.error("isic_lesion_vvl is trained from the weights in --imagenet")
            start_from_imagenet(options.imagenet, start := options.runs / "imagenet.pt")
            command += ["--ckpt_dir", str(start), *FINE_TUNING]
        print(f"{stage}: {run_measured(command)}", flush=True)
    if "calibrate" in options.stages:
        for name in ("model.pt", "uncertainty.pt", "uqmed.json", "calibration.json"):
            shutil.copyfile(output / "models" / name, BUNDLES / options.bundle / "models" / name)


if __name__ == "__main__":
    main()
