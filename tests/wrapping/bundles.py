"""Small bundles in the forms that the model zoo has."""

import json
import sys
import warnings

import torch
import yaml
from monai.bundle import ConfigParser, ConfigWorkflow

NETWORK_CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Conv3d(inputs, 4, 3, padding=1), nn.Tanh(), nn.Conv3d(4, outputs, 3, padding=1), {ending})
"""


def step(name, keys="image", **arguments):
    return {"_target_": name, "keys": keys, **arguments}


def on(key, formula):
    return step("Lambdad", key, func=f"$lambda x: {formula}")


def unet(dims, inputs, outputs):
    return {
        "_target_": "UNet",
        "spatial_dims": dims,
        "in_channels": inputs,
        "out_channels": outputs,
        "channels": [4, 4],
        "strides": [2],
    }


LOAD = [step("LoadImaged"), step("EnsureChannelFirstd")]
INVERT = step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False)
ARGMAX = step("AsDiscreted", "pred", argmax=True)
WINDOWS = {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8], "sw_batch_size": "@sizes#batch", "overlap": 0.25}
RESAMPLE = [step("Orientationd", axcodes="RAS"), step("Spacingd", pixdim=[1.5, 1.5, 2.0]), step("NormalizeIntensityd")]
MERGE = "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, torch.where(x[[1]] > 0, 2, 0)))"

FORMS = {
    "inverted probabilities": {
        "network_def": unet(3, 1, 2),
        "before": [*LOAD, step("CropForegroundd", source_key="image"), *RESAMPLE],
        "inferer": WINDOWS,
        "after": [step("Activationsd", "pred", softmax=True), INVERT, ARGMAX],
    },
    "largest component in yaml": {
        "network_def": unet(3, 1, 3),
        "before": [*LOAD, *RESAMPLE[:2], step("DivisiblePadd", k=2)],
        "after": [ARGMAX, step("KeepLargestConnectedComponentd", "pred"), INVERT | {"nearest_interp": True}],
        "ending": "yaml",
        "key": "state_dict",
    },
    "overlapping labels from scripts": {
        "network_def": {"_target_": "scripts.nets.Net", "inputs": 2, "outputs": 3},
        "before": [step("LoadImaged"), step("NormalizeIntensityd", channel_wise=True)],
        "inferer": WINDOWS,
        "after": [
            step("Activationsd", "pred", sigmoid=True),
            step("AsDiscreted", "pred", threshold=0.5),
            step("Lambdad", "pred", func=MERGE),
        ],
        "training": [step("ConvertToMultiChannelBasedOnBratsClassesd", "label")],
        "key": "model",
    },
    "softmax inside, not inverted": {
        "network_def": {"_target_": "scripts.nets.Net", "inputs": 1, "outputs": 2},
        "code_ending": "nn.Softmax(1)",
        "before": [*LOAD, step("Orientationd", axcodes="LPS"), step("NormalizeIntensityd")],
        "inferer": WINDOWS,
        "after": [ARGMAX],
    },
    "slices": {
        "network_def": unet(2, 1, 2),
        "before": [*LOAD, step("NormalizeIntensityd")],
        "inferer": {"_target_": "SliceInferer", "roi_size": [8, 8], "spatial_dim": 1},
        "after": [ARGMAX],
    },
    "pictures": {
        "network_def": unet(2, 1, 2),
        "before": [*LOAD, step("Resized", spatial_size=[24, 16], mode="bilinear"), step("NormalizeIntensityd")],
        "after": [INVERT, ARGMAX | {"to_onehot": 2}, step("Lambdad", "pred", func="$lambda x: x[1:]")],
        "saved_as": {"output_ext": ".png", "output_dtype": "uint8"},
    },
    "synthesis": {
        "network_def": unet(3, 1, 1),
        "before": [*LOAD, *RESAMPLE[:2]],
        "inferer": WINDOWS,
        "after": [INVERT],
        "training": [step("ScaleIntensityd", ["image", "label"])],
        "metadata": {"task": "MR synthesis"},
    },
}


def forget_scripts(folder):
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
        del sys.modules[name]


def write_bundle(folder, form):
    save = step(
        "SaveImaged", "pred", output_dir="@output_dir", output_postfix="", separate_folder=False, print_log=False
    )
    key = form.get("key")
    config = {
        "bundle_root": "/somewhere/else",
        "output_dir": "$@bundle_root + '/eval'",
        "sizes": {"batch": 2},
        "data": "$open('/somewhere/else/list.json')",
        "device": "cpu",
        "network_def": form["network_def"],
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": form["before"]},
        "dataset": {"_target_": "Dataset", "data": "@data", "transform": "@preprocessing"},
        "inferer": form.get("inferer", {"_target_": "SimpleInferer"}),
        "postprocessing": {"_target_": "Compose", "transforms": [*form["after"], save | form.get("saved_as", {})]},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            **{name: f"@{name}" for name in ("network", "inferer", "postprocessing")},
            "val_handlers": [
                {
                    "_target_": "CheckpointLoader",
                    "load_path": "$@bundle_root + '/models/best.pt'",
                    "load_dict": {key or "model": "@network"},
                }
            ],
            **form.get("evaluator", {}),
        },
        "run": ["$@evaluator.run()"],
        **form.get("config", {}),
    }
    for name in ("configs", "models", "scripts"):
        (folder / name).mkdir(parents=True)
    ending = form.get("ending", "json")
    (folder / f"configs/inference.{ending}").write_text((json.dumps if ending == "json" else yaml.safe_dump)(config))
    (folder / "configs/train.json").write_text(json.dumps({"transforms": form.get("training", [])}))
    (folder / "configs/metadata.json").write_text(json.dumps(form.get("metadata", {})))
    (folder / "scripts/__init__.py").touch()
    (folder / "scripts/steps.py").write_text(form.get("steps_code", ""))
    for name, content in form.get("further_files", {}).items():
        torch.save(content, folder / "models" / name)
    (folder / "scripts/nets.py").write_text(NETWORK_CODE.format(ending=form.get("code_ending", "")))
    forget_scripts(folder)
    sys.path.insert(0, str(folder))
    torch.manual_seed(0)
    weights = ConfigParser(config | {"bundle_root": str(folder)}).get_parsed_content("network_def").state_dict()
    forget_scripts(folder)
    torch.save({key: weights, "epoch": 3} if key else weights, folder / "models/best.pt")
    return folder


def run_with_monai(folder, images, output):
    """The bundle as its authors run it."""
    forget_scripts(folder)
    sys.path.insert(0, str(folder))
    data = [
        paths if isinstance(paths, dict) else {"image": [*map(str, paths)] if len(paths) > 1 else str(paths[0])}
        for paths in images
    ]
    with warnings.catch_warnings(action="ignore"):
        config = str(next(folder.glob("configs/inference.*")))
        workflow = ConfigWorkflow(
            config, workflow_type="infer", bundle_root=str(folder), data=data, output_dir=str(output)
        )
        workflow.initialize()
        workflow.run()
    forget_scripts(folder)
