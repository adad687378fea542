"""Measure what each source of evidence adds to the verdicts, on the folds that train_folds.py made.

The first fold's masks are judged in every row. Each method is fitted and scaled on that fold's own patients, so the
patients that are divided again and again are new to everything.

python scripts/measure_evidence.py DATA/openkbp folds/openkbp
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import pandas as pd
import torch
from measure_structures import RESPLITS, SETS
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import DivisiblePad
from monai.utils import convert_to_tensor
from resplitting import resplit
from train_folds import FOLDS, network_for, read

import uqmed
from uqmed.calibration.records import CaseRecord
from uqmed.calibration.state import Calibration
from uqmed.datasets.sample import samples_of
from uqmed.engines.calibrator import record_of
from uqmed.inferers import Windows
from uqmed.model.observing import observe
from uqmed.structures import Mask
from uqmed.structures.masks import whole

Batch = dict[str, Any]
_PROBABILITIES = ("soft_dice", "doubt", "entropy")
_KEYS = ("image", "label")
_FOLDS = ("fold_dice", "fold_lowest", "fold_volumes")
_SHOWN = ("AUROC for failures", "the same without features", "accepted", "failed", "failed and accepted")


class Padded(Inferer):
    """Runs the network on the whole volume, padded to a size that it takes."""

    def __init__(self, spatial_dims: int) -> None:
        self.windows, self.pad = (
            Windows(spatial_dims),
            DivisiblePad((8, 8, 1) if spatial_dims == 2 else 4, method="end"),
        )

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if inputs.ndim == 4:
            return network(inputs)
        padded = torch.stack([convert_to_tensor(self.pad(image)) for image in inputs])
        return self.windows(padded, network)[:, :, *whole(inputs.shape[2:])]


def batches(data: Path, table: pd.DataFrame, pad: Callable[[Any], Any] = lambda image: image) -> Iterator[Batch]:
    for row in table.to_dict("records"):
        image, label = (torch.tensor(pad(read(data / row[key], is_image=key == "image")).numpy()) for key in _KEYS)
        affine = nibabel.load(data / row["image"]).affine  # type: ignore[attr-defined]
        image = MetaTensor(image[None], affine=torch.from_numpy(affine))
        yield {"image": image, "label": label[None], "patient_id": row["patient_id"]}


def as_slices(batch: Batch) -> Batch:
    return batch | {key: torch.tensor(batch[key].numpy())[0].movedim(-1, 0) for key in _KEYS}


@torch.no_grad()
def fold_masks(batch: Batch, networks: Sequence[torch.nn.Module], window: Inferer, count: int) -> list[list[Mask]]:
    maps = (window(batch["image"].as_tensor(), network).argmax(1)[0].numpy() for network in networks)
    return [[Mask.of(labels == value + 1) for value in range(count)] for labels in maps]


def records_of(model: uqmed.Model, unseen: Sequence[Batch], folds: Sequence[Any]) -> Iterator[CaseRecord]:
    model.calibration = Calibration(scales=model.calibration.scales)
    for (sample,), members in zip(map(samples_of, unseen), folds, strict=True):
        case, signals = observe(model, sample)
        yield record_of(model, sample, replace(case, prediction=replace(case.prediction, folds=members)), signals)


def with_only(record: CaseRecord, names: Sequence[str]) -> CaseRecord:
    case = record.examination
    assert case is not None
    evidence = {name: values for name, values in case.units.evidence.items() if name in names}
    return replace(record, examination=replace(case, units=replace(case.units, evidence=evidence)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="openkbp or acdc")
    parser.add_argument("folds", type=Path)
    parser.add_argument("--methods", nargs="+", default=["plain", "last_layer", "laplace", "vvl"])
    options = parser.parse_args()
    data, (_, fitting, calibration) = options.data, SETS[options.data.name]
    networks = [network_for(data).eval() for _ in range(FOLDS)]
    for fold, network in enumerate(networks):
        network.load_state_dict(torch.load(options.folds / f"fold_{fold}.pt", weights_only=True))
    window, count = Padded(networks[0].dimensions), len(json.loads((data / "labels.json").read_text())) - 1
    table, predicted = pd.read_csv(data / "dataset.csv"), pd.read_csv(data / "predicted.csv")
    table = table[~table["patient_id"].isin(predicted["patient_id"])]
    is_held_out = pd.factorize(table["patient_id"])[0] % FOLDS == 0
    training, validation = (list(batches(data, table[rows][:16], window.pad)) for rows in (~is_held_out, is_held_out))
    if networks[0].dimensions == 2:
        training, validation = ([as_slices(batch) for batch in some] for some in (training, validation))
    unseen = list(batches(data, predicted))
    folds = [fold_masks(batch, networks, window, count) for batch in unseen]
    rows: dict[str, dict[str, tuple[str, ...]]] = {
        "plain": {"masks": (), "probabilities": _PROBABILITIES, "three folds": _FOLDS},
        "last_layer": {"last_layer": (*_PROBABILITIES, "agreement")},
        "laplace": {"laplace": _PROBABILITIES},
        "vvl": {"vvl": (*_PROBABILITIES, "agreement")},
    }
    rows["plain"]["three folds and probabilities"] = _PROBABILITIES + _FOLDS
    print("| Evidence |", " | ".join(_SHOWN), "|")
    for method in options.methods:
        model = uqmed.attach(networks[0], task="segmentation", method=method, example=training[0], window=window)
        records = list(records_of(model.fit(training, validation=validation, max_epochs=3), unseen, folds))
        for title, names in rows[method].items():
            figures = resplit(model, [with_only(one, names) for one in records], calibration, fitting, (), RESPLITS)
            print(f"| {title} |", " | ".join(figures[name] for name in _SHOWN), "|", flush=True)


if __name__ == "__main__":
    main()
