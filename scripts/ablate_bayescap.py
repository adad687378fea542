"""The ablations of Upadhyay et al. on IXI, with the narrow network and one seed.

python scripts/ablate_bayescap.py DATA/ixi OUT

It reuses the runs of `uqmed compare mri_t1_t2_bayescap --overlay narrow` in OUT, and replaces that command's table.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

from uqmed.comparison.compare import Comparison
from uqmed.comparison.plan import Variants
from uqmed.inferers import BayesCapInferer, ContinuousPrediction
from uqmed.inferers.base import FrozenMaps
from uqmed.metrics.observation import Observation
from uqmed.metrics.statistics import Statistics, total
from uqmed.regrid import Regrid
from uqmed.workflow.opening import open_job

BUNDLE, OVERLAYS = "mri_t1_t2_bayescap", ["narrow"]
KAPPAS = (0.0, 0.02, 0.05, 0.1, 0.15)
COLUMNS = ["psnr", "correlation", "nll", "unscaled_nll", "uce_over_mse", "unscaled_uce_over_mse", "fit_cpu_seconds"]


def variants() -> Variants:
    found: Variants = {
        "bayescap": {"method": "bayescap"},
        "no_identity": {"method": "bayescap", "identity_weight": 0.0},
        "no_features": {"method": "bayescap", "use_features": False},
        "scratch_gaussian": {"method": "scratch_gaussian"},
    }
    for method in ("bayescap", "scratch_gaussian"):
        for step in (2, 8):
            found[f"{method}_1_in_{step}"] = {
                "method": method,
                "train::dataset::data": f"$@job.training_cases[::{step}]",
            }
    return found


@torch.no_grad()
def degraded_identity(data: Path, run: Path) -> pd.DataFrame:
    """The cap reads the frozen output with noise κ, while its variance is still judged on that output's own error."""
    job = open_job(BUNDLE, "evaluate", OVERLAYS, dataset_dir=str(data), output_dir=str(run))
    model = job.ready_model()
    cap, metrics, samples = model.inferer, model.task.metrics({}), list(job.get("dataset"))
    assert isinstance(cap, BayesCapInferer)
    rows, generator = {}, torch.Generator().manual_seed(0)
    for kappa in KAPPAS:
        identity, calibration = list[Statistics](), list[Statistics]()
        for sample in samples:
            image, output, *features = cap.frozen_maps(model.placed(sample.inputs[..., 0]), model.network)
            noisy = output + kappa * torch.randn(output.shape, generator=generator).to(output)
            found = cap.training_output(FrozenMaps((image, noisy, *features)), model.network)  # type: ignore[arg-type]
            regrid = Regrid(sample.network_grid, sample.own_grid)
            frozen, copy, std, beta = map(regrid, (output, found.mean, found.log_std.exp(), found.shape))
            for sums, mean, reference in ((identity, copy, frozen), (calibration, frozen, sample.label)):
                prediction = ContinuousPrediction(mean=mean, std=std, beta=beta, features=torch.empty(1, 0))
                observation = Observation(prediction.scaled(cap.scale, cap.power), sample.image, reference.to(mean))
                sums.append(metrics.measure(observation))
        figures = metrics.summarise(total(calibration))
        rows[kappa] = {"identity_ssim": metrics.summarise(total(identity))["ssim"]}
        rows[kappa] |= {name: figures[name] for name in ("correlation", "uce_over_mse")}
    return pd.DataFrame(rows).T.rename_axis("kappa")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    places = {"dataset_dir": str(options.data.absolute()), "output_dir": str(options.output.absolute())}
    table = Comparison(BUNDLE, OVERLAYS, seeds=1, corruptions="none", **places).run(variants()).set_index("method")
    print(table[COLUMNS].to_string(float_format="{:.3f}".format))
    run = options.output / table.loc["bayescap", "folder"]
    print(degraded_identity(options.data, run).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
