"""Time the methods against what they are compared with, alternating the two sides in one run.

python scripts/benchmark_methods.py
"""

import argparse
import platform
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from monai.networks.nets import BasicUNet

import uqmed
from uqmed.networks import PaperCap, SmallCap
from uqmed.workflow.opening import open_job


def ratio(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    """The median over rounds, after one to warm up."""

    def seconds(run: Callable[[], object]) -> float:
        started = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    with torch.no_grad():
        return float(np.median([seconds(first) / seconds(second) for _ in range(rounds + 1)][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)
    name = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    print(f"torch {torch.__version__} on {name}. The inputs are noise.")

    maps = [torch.rand(8, channels, 64, 64, device=device) for channels in (1, 1, 16)]
    paper, small = (partial(cap(2, 1, 1, 16).to(device).eval(), *maps) for cap in (PaperCap, SmallCap))
    print(f"The paper's cap ÷ the default cap, 8 slices of 64×64: {ratio(paper, small, 7):.0f}")

    networks = {
        bundle: (open_job(bundle, "infer", device=str(device)).ready_model().plain, shape)
        for bundle, shape in (("lidc_nodule_vvl", (16, 1, 64, 64)), ("isic_lesion_vvl", (16, 3, 96, 128)))
    }
    networks["BasicUNet"] = (BasicUNet(2, 1, 2).to(device).eval(), (1, 1, 256, 256))
    for title, (network, shape) in networks.items():
        images = torch.randn(shape, device=device)
        for method in ("last_layer", "vvl"):
            model = uqmed.attach(network, task="segmentation", method=method, example=images)
            plain = partial(network, images)
            alone = ratio(partial(model.inferer, images, model.network), plain, 15)
            whole = ratio(partial(model.predict, images), plain, 15)
            print(f"{title} {shape}, {method} ÷ the plain network: {alone:.2f}; with case scores: {whole:.2f}")


if __name__ == "__main__":
    main()
