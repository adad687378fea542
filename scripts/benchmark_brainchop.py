"""The cost of ``last_layer`` on a real network of 104 classes, against its plain MONAI bundle.

The network has no references here, so it is fitted on its own outputs, and only its cost means anything.

python scripts/benchmark_brainchop.py DATA WORK
"""

import json
import shutil
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import torch
from benchmarking import cost_of, options, say_hardware
from monai.bundle import ConfigParser

_SIDE = 24  # of the crops that it is fitted on


def write_bundle(source: Path, folder: Path) -> ConfigParser:
    def step(name: str, keys: str = "image", **arguments: object) -> dict[str, object]:
        return {"_target_": name, "keys": keys, **arguments}

    layers = []
    for layer in json.loads((source / "layers.json").read_text()):
        activation = layer.pop("activation")
        layers += [f"torch.nn.Conv3d(**{layer})", *["torch.nn.ReLU(True)"] * bool(activation)]
    before = [step("LoadImaged", ensure_channel_first=True), step("Orientationd", axcodes="LIA", labels=None)]
    before += [step("CropForegroundd", source_key="image"), step("ScaleIntensityd")]
    after = [step("Activationsd", "pred", softmax=True), step("AsDiscreted", "pred", argmax=True)]
    after.append(step("Invertd", "pred", transform="@preprocessing", orig_keys="image"))
    after.append(step("SaveImaged", "pred", output_dir="@output_dir", output_dtype="uint8", resample=False))
    config = {
        "imports": ["$import glob"],
        **dict.fromkeys(("bundle_root", "dataset_dir", "output_dir"), "."),
        "device": "cpu",
        "network_def": f"$torch.nn.Sequential({', '.join(layers)})",
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "data": "$[{'image': path} for path in glob.glob(@dataset_dir + '/*.nii.gz')]",
        "dataset": {"_target_": "Dataset", "data": "@data", "transform": "@preprocessing"},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {"_target_": "Compose", "transforms": after},
        "loader": {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
        | {"load_dict": {"model": "@network"}},
        "evaluator": {"_target_": "SupervisedEvaluator", "val_handlers": ["@loader"]}
        | {"val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"}}
        | {name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")},
        "run": ["$@evaluator.run()"],
    }
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True)
    (folder / "configs/inference.json").write_text(json.dumps(config, indent=1))
    (folder / "configs/metadata.json").write_text(json.dumps({"task": "segmentation"}))
    parser = ConfigParser(config)
    network, weights = parser.get_parsed_content("network_def"), np.load(source / "weights.npz")
    network.load_state_dict({f"{2 * int(name[0])}{name[1:]}": torch.from_numpy(weights[name]) for name in weights})
    torch.save(network.state_dict(), folder / "models/model.pt")
    return parser


@torch.no_grad()
def write_crops(parser: ConfigParser, scan: Path, folder: Path) -> None:
    image = parser.get_parsed_content("preprocessing")({"image": scan})["image"]
    labels, rows = parser.get_parsed_content("network_def")(image.as_tensor()[None]).argmax(1)[0].byte(), []
    folder.mkdir()
    for number, shares in enumerate(product((0.3, 0.45, 0.6), repeat=3)):
        box = tuple(
            slice(int(share * n), int(share * n) + _SIDE) for share, n in zip(shares, labels.shape, strict=True)
        )
        rows.append({name: f"{name}_{number}.nii" for name in ("image", "label")})
        for name, values in (("image", image[0]), ("label", labels)):
            nibabel.Nifti1Image(values[box].numpy(), image.affine.numpy()).to_filename(folder / rows[-1][name])
    pd.DataFrame(rows).to_csv(folder / "dataset.csv", index=False)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds brainchop and upenn_gbm")
    parser.add_argument("work", type=Path, help="a folder for the bundles, which later runs use again")
    arguments = parser.parse_args()
    work, (first, second, *_) = arguments.work.absolute(), sorted(arguments.data.glob("upenn_gbm/*/*_T1.nii.gz"))
    plain, wrapped, fitted, new, output = (work / name for name in ("plain", "wrapped", "fitted", "new", "output"))
    say_hardware(arguments.device, "One T1 scan at 1 mm, cropped to the brain.")
    if not plain.exists():
        write_crops(write_bundle(arguments.data / "brainchop/model21_104class", plain), first, work / "crops")
        new.mkdir()
        shutil.copy(second, new)
    if not wrapped.exists():
        cost_of(["-m", "uqmed", "wrap", plain, wrapped])
    for stage in () if (fitted / "models/calibration.json").exists() else ("fit", "calibrate"):
        places = ["--dataset_dir", work / "crops", "--output_dir", fitted]
        cost_of(["-m", "uqmed", "run", wrapped, stage, *places, "--max_epochs", 1, "--steps_per_epoch", 2])
    commands = {
        "The plain bundle": [
            "monai.bundle",
            "run",
            "--config_file",
            plain / "configs/inference.json",
            "--bundle_root",
            plain,
        ],
        "last_layer": ["uqmed", "run", wrapped, "infer", "--ckpt_dir", fitted / "models"],
    }
    for name, command in commands.items():
        shutil.rmtree(output, ignore_errors=True)
        cost = cost_of(["-m", *command, "--dataset_dir", new, "--output_dir", output, "--device", arguments.device])
        print(f"{name}: {cost}", flush=True)


if __name__ == "__main__":
    main()
