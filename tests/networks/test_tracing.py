import pytest
import torch
from monai.networks import nets
from torch import nn

from uqmed.errors import InputError
from uqmed.networks import VariationalNetwork
from uqmed.networks.tracing import adds_to_output, first_layers, last_layer, trace

# For each network: how to build it, the layers that read its input, and the layer that gives its output.
NETWORKS = {
    "UNet": (lambda: nets.UNet(2, 1, 2, (4, 8), (2,)), ["model.0.conv"], "model.2.conv"),
    "residual UNet": (
        lambda: nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=2),
        ["model.0.residual", "model.0.conv.unit0.conv"],
        "model.2.1.conv.unit0.conv",
    ),
    "DynUNet": (
        lambda: nets.DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[4] * 4, deep_supervision=True),
        ["input_block.conv1.conv"],
        "output_block.conv.conv",
    ),
    "BasicUNet": (lambda: nets.BasicUNet(2, 1, 2, [4] * 6), ["conv_0.conv_0.conv"], "final_conv"),
    "SegResNet": (
        lambda: nets.SegResNet(2, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)),
        ["convInit.conv"],
        "conv_final.2.conv",
    ),
    "UNETR": (
        lambda: nets.UNETR(1, 2, 32, feature_size=2, hidden_size=8, mlp_dim=8, num_heads=2, spatial_dims=2),
        ["vit.patch_embedding.patch_embeddings", "encoder1.layer.conv1.conv", "encoder1.layer.conv3.conv"],
        "out.conv.conv",
    ),
    "DenseNet": (lambda: nets.DenseNet(2, 1, 2, 4, 2, (1, 1)), ["features.conv0"], "class_layers.out"),
    "ResNet": (lambda: nets.ResNet("basic", [1] * 4, [4] * 4, 2, 1, num_classes=2), ["conv1"], "fc"),
}


def frozen(network):
    return network.eval().requires_grad_(False)


@pytest.fixture(params=NETWORKS)
def known(request):
    build, first, last = NETWORKS[request.param]
    return frozen(build()), first, last


@pytest.fixture
def image():
    return torch.randn(2, 1, 32, 32)


def test_tracing_finds_the_first_and_last_layers(known, image):
    network, first, last = known
    layers = trace(network, image)
    assert (first_layers(layers), last_layer(layers)) == (first, last)


def test_with_sigma_at_zero_the_converted_network_equals_the_original(known, image):
    network, first, last = known
    converted = VariationalNetwork(network, [*first, last])
    converted.draw()
    assert not torch.allclose(converted(image), network(image))
    with torch.no_grad():
        for _, gaussian in converted.gaussians():
            gaussian.log_sigma.fill_(-torch.inf)
        assert torch.equal(converted(image), network(image))


def test_the_last_layer_gives_the_logits_and_the_first_does_not(known, image):
    network, first, last = known
    assert adds_to_output(network, last, image)
    assert not adds_to_output(network, first[0], image)


def test_a_trainable_backbone_gives_the_logits_alone_while_it_trains(known, image):
    network, _, last = known
    assert VariationalNetwork(network, [last], train_backbone=True).train()(image).shape == network(image).shape


class Scrambled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.side, self.stem = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), nn.Conv2d(1, 2, 1)

    def forward(self, image):
        hidden = self.stem(image).relu_()
        output = self.head(hidden)
        self.side(hidden)
        return output


def test_neither_registration_order_nor_an_unused_head_misleads_tracing(image):
    layers = trace(frozen(Scrambled()), image)
    assert (first_layers(layers), last_layer(layers)) == (["stem"], "head")


def test_a_layer_before_an_activation_does_not_give_the_logits(image):
    assert not adds_to_output(frozen(nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh())), "0", image)


def test_a_network_with_several_outputs_is_refused():
    with pytest.raises(InputError, match="returns a tuple"):
        trace(frozen(nn.GRU(2, 2)), torch.zeros(1, 3, 2))
