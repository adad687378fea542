"""Time ``predict``, with bounds, case scores and a decision, against the bare network and against bayesian-torch.

pip install --no-deps --target PEERS bayesian-torch
PYTHONPATH=PEERS OMP_NUM_THREADS=1 python scripts/benchmark_predict.py [--device cuda]
"""

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec

import torch
from benchmarking import options, ratio, say_hardware, seconds
from monai.networks.nets import BasicUNet, SegResNet
from torch import Tensor, nn

import uqmed
from uqmed.api import Model
from uqmed.networks import PaperCap, SmallCap

SAMPLES = 5
# For each network: how to build it for a number of outputs, the size that is timed, and a small one to calibrate on.
NETWORKS: dict[str, tuple[Callable[[int], nn.Module], tuple[int, ...], tuple[int, ...]]] = {
    "BasicUNet": (lambda outputs: BasicUNet(2, 1, outputs), (256, 256), (32, 32)),
    "SegResNet": (lambda outputs: SegResNet(3, 8, 1, outputs), (64, 64, 64), (16, 16, 16)),
}


def calibrated(network: nn.Module, method: str, size: tuple[int, ...], device: torch.device, **settings: int) -> Model:
    task = "regression" if method == "bayescap" else "segmentation"

    def batches(cases: int) -> list[tuple[Tensor, Tensor]]:
        images = torch.rand(cases, 1, *size, device=device)
        return [(images, images.square() if task == "regression" else (images > 0.5).long())]

    model = uqmed.attach(network, task=task, method=method, example=batches(1)[0][0], **settings)  # type: ignore[arg-type]
    model.fit(batches(2), validation=batches(4), max_epochs=1).calibrate(batches(12))
    result = model.predict(batches(1)[0][0])
    assert result.upper is not None and result.shift_p is not None
    return model


def bayesian_torch(network: nn.Module, layers: list[str]) -> Callable[[Tensor], Tensor]:
    """The mean probabilities of five samples, with the same layers variational as in ours."""
    from bayesian_torch.models.dnn_to_bnn import bnn_conv_layer

    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0, "posterior_rho_init": -4.0}
    settings = prior | {"type": "Reparameterization", "moped_enable": False}
    peer = deepcopy(network)
    for name in layers:
        peer.set_submodule(name, bnn_conv_layer(settings, peer.get_submodule(name)))
    peer.to(next(network.parameters()).device).eval()
    return lambda images: torch.stack([peer(images).softmax(1) for _ in range(SAMPLES)]).mean(0)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    device, rounds = arguments.device, arguments.rounds
    say_hardware(device, "Inputs are noise and weights are random.")
    has_peer = find_spec("bayesian_torch") is not None
    if not has_peer:
        print("bayesian-torch is not installed, so its ratios are left out.")

    logging.disable()
    torch.manual_seed(0)
    for title, (build, size, small) in NETWORKS.items():
        images = torch.rand(1, 1, *size, device=device)
        print(f"{title}, {'×'.join(map(str, size))}")
        for method in ("bayescap", "last_layer", "vvl"):
            network = build(1 if method == "bayescap" else 2).to(device).eval()
            model = calibrated(network, method, small, device)
            predict = partial(_maps, model, images)
            if method != "vvl":
                print(f"  {method} ÷ the bare network: {ratio(predict, partial(network, images), device, rounds)}")
            if has_peer and method != "bayescap":
                peer = partial(bayesian_torch(network, model.inferer.variational.layers), images)  # type: ignore[union-attr, arg-type]
                above, below = (predict, peer) if method == "vvl" else (peer, predict)
                words = "vvl ÷ bayesian-torch" if method == "vvl" else "bayesian-torch ÷ last_layer"
                print(f"  {words}: {ratio(above, below, device, rounds // 3)}", flush=True)

    maps = [torch.rand(8, channels, 64, 64, device=device) for channels in (1, 1, 16)]
    paper, default = (partial(cap(2, 1, 1, 16).to(device).eval(), *maps) for cap in (PaperCap, SmallCap))
    print(f"The paper's cap ÷ the default cap, 8 slices of 64×64: {ratio(paper, default, device, 3)}")
    if device.type == "cuda":
        _whole_volume(device)


def _maps(model: Model, images: Tensor) -> object:
    """Maps are computed when they are first asked for."""
    result = model.predict(images)
    return result.prediction, result.uncertainty, result.lower, result.upper


def _whole_volume(device: torch.device) -> None:
    build, _, small = NETWORKS["SegResNet"]
    volume = torch.rand(1, 1, 240, 240, 155, device=device)
    for method in ("bayescap", "last_layer", "vvl"):
        model = calibrated(build(1 if method == "bayescap" else 2).to(device), method, small, device, roi_size=128)
        times = [seconds(partial(_maps, model, volume), device) for _ in range(3)]
        print(f"{method}, SegResNet on 240×240×155 in windows of 128: {times[-1]:.2f} s")


if __name__ == "__main__":
    main()
