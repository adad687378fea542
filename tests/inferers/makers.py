import torch
from torch import nn


def small_network(out_channels=2, spatial_dims=2, in_channels=1):
    conv, norm = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}[spatial_dims]
    return frozen(
        conv(in_channels, 4, 3, padding=1), norm(4), nn.Tanh(), conv(4, 4, 1), nn.Tanh(), conv(4, out_channels, 1)
    )


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def attached(inferer, network, example):
    inferer.attach(network, example[:1])
    return inferer


def train(inferer, network, batches, likelihood=None):
    inferer.before_fit(network, batches)
    optimizer = torch.optim.Adam(inferer.parameter_groups(), inferer.learning_rate)
    loss = inferer.default_loss(likelihood)
    inferer.train()
    for image, label in batches:
        optimizer.zero_grad()
        loss(inferer.training_output(image, network), label).backward()
        optimizer.step()
    return inferer.eval()
