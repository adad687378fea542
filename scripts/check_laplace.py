"""Check the method laplace against laplace-torch, which requires torchvision and so stays out of uqmed's tests.

Run both steps in one folder, the second in an environment of its own, after `pip install laplace-torch`:

python scripts/check_laplace.py ours laplace.pt
python scripts/check_laplace.py theirs laplace.pt
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 4


def classifier() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, CLASSES)).eval()


def ours(path: Path) -> None:
    import uqmed

    torch.manual_seed(0)
    network, images, labels = classifier(), 3 * torch.randn(96, 1, 8, 8), torch.randint(CLASSES, (96,))
    model = uqmed.attach(network, task="classification", method="laplace", example=images)
    model.inferer.before_fit(model.network, zip(images.split(32), labels.split(32), strict=True))
    gaussians = [gaussian for _, gaussian in model.inferer.variational.gaussians()]  # type: ignore[union-attr, operator]
    sigma = torch.cat([gaussian.log_sigma.detach().exp().flatten() for gaussian in gaussians])
    torch.save([network.state_dict(), images, labels, gaussians[0].unit, sigma], path)


def theirs(path: Path) -> None:
    from laplace import Laplace

    weights, images, labels, unit, sigma = torch.load(path, weights_only=True)
    network = classifier()
    network.load_state_dict(weights)
    oracle = Laplace(network, "classification", "last_layer", "diag", prior_precision=float(unit) ** -2)
    oracle.fit(DataLoader(TensorDataset(images, labels), batch_size=32))
    gap = float((sigma / oracle.posterior_scale - 1).abs().max())
    print(f"The largest relative gap among {len(sigma)} σ, from {sigma.min():.3f} to {sigma.max():.3f}, is {gap:.1e}.")
    raise SystemExit(gap > 1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("ours", "theirs"))
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    (ours if options.step == "ours" else theirs)(options.file)
