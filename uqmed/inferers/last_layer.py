"""A variational last layer, in one pass of the network."""

import math
from collections.abc import Callable, Sequence

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.func import functional_call

from uqmed.errors import InputError
from uqmed.inferers.features import feature_layers
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.samples import SampleAverage
from uqmed.inferers.vvl import VVLInferer
from uqmed.networks.tracing import Layer, adds_to_output, hooked


class LastLayerInferer(VVLInferer):
    """Gaussian weights in the last layer of a frozen network, which runs once.

    Where that layer gives the logits, their mean is conv(h, μ) and their variance conv(h², σ²), and the probit
    approximation replaces sampling. Otherwise only the layer and what follows it run for each sample.

    Args:
        layer: The layer's name, where tracing finds the wrong one. The other arguments are ``VVLInferer``'s.
    """

    name = "last_layer"
    is_one_pass = True

    def __init__(
        self,
        *,
        layer: str = "last",
        samples: int = 5,
        size: float | None = None,
        use_mean: bool = False,
        activation: str | None = None,
        seed: int = 0,
        window: Inferer | None = None,
    ) -> None:
        super().__init__(
            layers=layer, samples=samples, size=size, use_mean=use_mean, activation=activation, seed=seed, window=window
        )
        del self.options["scheme"], self.options["layers"]
        self.options["layer"] = layer

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        super()._build(network, example, layers)
        if len(self.variational.layers) != 1:
            raise InputError(f"last_layer takes one layer, got {self.variational.layers}. Use vvl for several.")
        self._name = self.variational.layers[0]
        self._closed_form = adds_to_output(network, self._name, example)
        if not self._closed_form:
            # Later layers see the stacked samples, which would mix the cases' features.
            called = [layer.name for layer in layers]
            self._feature_layers = feature_layers(layers[: called.index(self._name) + 1])
            # With one case, a skip connection around the layer would broadcast and pass the check.
            self._check_samples(network, torch.cat([example[:1], example[:1].flip(-1)]))

    @torch.no_grad()
    def _check_samples(self, network: nn.Module, example: Tensor) -> None:
        expected = torch.cat([network(example), *(sample(example) for sample in self._weight_samples())], dim=1)
        try:
            same = torch.allclose(self._sampled(network)(example), expected, atol=1e-3)
        except RuntimeError:
            same = False
        if not same:
            raise InputError(f"What follows the layer {self._name!r} cannot run on a stack of samples. Use vvl.")

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        if not self._closed_form:
            stacked, features = self._plain_pass(inputs, network, self._sampled(network))
            plain, *samples = stacked.chunk(len(self._noise) + 1, dim=1)
            average = SampleAverage(self.exclusive)
            for sample in samples:
                average.add(sample)
            return self._from_samples(average, plain, features)

        stacked, features = self._plain_pass(inputs, network, self._moments(network))
        plain, mean, variance = stacked.chunk(3, dim=1)
        # Two classes have one logit, their difference, whose variance is the sum of both.
        if self.exclusive:
            variance = 2 * variance.mean(1, keepdim=True)
        logits = mean * torch.rsqrt(1 + math.pi / 8 * variance)
        return CategoricalPrediction(
            logits=logits,
            plain_logits=plain,
            exclusive=self.exclusive,
            use_mean=self._use_mean,
            logit_variance=variance,
            features=features,
        )

    def _moments(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        """A predictor of the plain logits and of the variational logits' mean and variance, stacked as channels."""
        layer = network.get_submodule(self._name)
        gaussians = dict(zip(("weight", "bias"), self.variational.gaussians(), strict=False))
        shifts = {kind: mean - getattr(layer, kind) for kind, (mean, _) in gaussians.items()}
        variances = {kind: (2 * gaussian.log_sigma).exp() for kind, (_, gaussian) in gaussians.items()}

        def predictor(window: Tensor) -> Tensor:
            seen: list[Sequence[Tensor]] = []
            with hooked(network, {self._name: lambda module, hidden, output: seen.append(hidden)}):
                plain = network(window)
            hidden, *rest = seen[0]
            shift = functional_call(layer, shifts, (hidden, *rest))
            return torch.cat([plain, plain + shift, functional_call(layer, variances, (hidden.square(), *rest))], dim=1)

        return predictor

    def _sampled(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        """A predictor of the plain logits and of each sample's, stacked as channels."""
        layer = self.variational.network.get_submodule(self._name)

        def stack(module: nn.Module, hidden: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.cat([output, *(layer(*hidden) for _ in self._weight_samples())])

        def predictor(window: Tensor) -> Tensor:
            with hooked(network, {self._name: stack}):
                return torch.cat(network(window).split(len(window)), dim=1)

        return predictor
