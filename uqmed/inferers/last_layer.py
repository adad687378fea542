"""A variational last layer, in one pass of the network."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.func import functional_call

from uqmed.errors import InputError
from uqmed.inferers.blocks import blocks
from uqmed.inferers.features import feature_layers
from uqmed.inferers.predictions import CategoricalPrediction
from uqmed.inferers.samples import SampleAverage, agreements
from uqmed.inferers.slabs import Several
from uqmed.inferers.vvl import VVLInferer
from uqmed.networks.convolutions import quick_convolutions
from uqmed.networks.tracing import Layer, adds_to_output, hooked

_STACK = 8  # samples for each pass of the network, which bounds the memory

# From a window to its maps, and from the stitched maps and the features to their prediction.
_Steps = tuple[Several, Callable[[Sequence[Tensor], Tensor], CategoricalPrediction]]


class LastLayerInferer(VVLInferer):
    """Gaussian weights in the last layer of a frozen network, which runs once.

    Where that layer gives the logits, their mean is conv(h, μ) and their variance conv(h², σ²), and the probit
    approximation replaces sampling. Otherwise only the layer and what follows it run for each sample,
    and the layers before it once for every eight.

    Args:
        layer: The layer's name, where tracing finds the wrong one. The other arguments are ``VVLInferer``'s.

    Example:
        >>> model = uqmed.attach(network, task="segmentation", method="last_layer", example=images)
    """

    name = "last_layer"
    is_one_pass = True

    def __init__(
        self,
        *,
        layer: str = "last",
        samples: int = 5,
        sigma: float | None = None,
        use_mean: bool = False,
        activation: str | None = None,
        seed: int = 0,
        window: Inferer | None = None,
    ) -> None:
        shared: dict[str, Any] = {"samples": samples, "sigma": sigma, "use_mean": use_mean, "activation": activation}
        super().__init__(layers=layer, **shared, seed=seed, window=window)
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
        expected = torch.cat([network(example), *(sample(example) for sample in self._weight_samples())])
        tolerance = 1e-3 + 5e-3 * float(expected.abs().max())  # a GPU's TF32 varies with the batch's size
        try:
            same = torch.allclose(torch.cat(list(self._sampled(example, network))), expected, atol=tolerance)
        except RuntimeError:
            same = False
        if not same:
            raise InputError(f"What follows the layer {self._name!r} cannot run on a stack of samples. Use vvl.")

    def _predict(self, inputs: Tensor, network: nn.Module) -> CategoricalPrediction:
        predictor, prediction = self._moments(network) if self._closed_form else self._stacks(network, len(inputs))
        return prediction(*self._plain_maps(inputs, network, predictor))

    def _predict_slabs(self, inputs: Tensor, network: nn.Module) -> Iterator[CategoricalPrediction]:
        predictor, prediction = self._moments(network, late=True) if self._closed_form else self._stacks(network, 1)
        return starmap(prediction, self._plain_slabs(inputs, network, predictor))

    def _logits(self, images: Tensor, network: nn.Module) -> Tensor:
        return self._predict(images, network).logits

    def _prediction(self, **maps: Any) -> CategoricalPrediction:
        return CategoricalPrediction(exclusive=self.exclusive, use_mean=self._use_mean, **maps)

    def _moments(self, network: nn.Module, *, late: bool = False) -> _Steps:
        """From the variational logits' mean and variance.

        With ``late``, a layer that widens each voxel by itself has its input stitched, and gives the mean afterwards.
        """
        layer = network.get_submodule(self._name)
        gaussians = dict(zip(("weight", "bias"), self.variational.gaussians(), strict=False))
        shifts = {kind: mean - getattr(layer, kind) for kind, (mean, _) in gaussians.items()}
        variances = {kind: (2 * gaussian.log_sigma).exp() for kind, (_, gaussian) in gaussians.items()}
        is_plain = type(layer) in (nn.Conv2d, nn.Conv3d) and bool(layer.groups == 1)
        late = late and is_plain and _widens_each_voxel(layer)

        if self.exclusive and is_plain and self._name not in self._feature_layers:
            # Only the classes' mean is used, which one channel gives.
            variances = {kind: values.mean(0, keepdim=True) for kind, values in variances.items()}

        def predictor(window: Tensor) -> Sequence[Tensor]:
            seen: list[Sequence[Tensor]] = []
            with hooked(network, {self._name: lambda module, hidden, output: seen.append(hidden)}):
                plain = network(window)
            hidden, *rest = seen[0]
            with quick_convolutions(hidden):
                mean = hidden if late else functional_call(layer, shifts, (hidden, *rest)).add_(plain)
                variance = functional_call(layer, variances, (hidden.square(), *rest))
            # Two classes have one logit, their difference, whose variance is the sum of both.
            return plain, mean, 2 * variance.mean(1, keepdim=True) if self.exclusive else variance

        def prediction(maps: Sequence[Tensor], features: Tensor) -> CategoricalPrediction:
            plain, logits, variance = maps
            if late:
                shift = {kind: values.to(plain) for kind, values in shifts.items()}
                logits = (shift["weight"].flatten(1) @ logits.flatten(2)).view(plain.shape).add_(plain)
                logits += shift["bias"].view(-1, 1, 1, 1) if "bias" in shift else 0
            for mean, spread in blocks(logits, variance):
                mean.mul_(torch.rsqrt(1 + math.pi / 8 * spread))
            return self._prediction(logits=logits, plain_logits=plain, logit_variance=variance, features=features)

        return predictor, prediction

    def _stacks(self, network: nn.Module, cases: int) -> _Steps:
        """Each window's samples are averaged at once, so no sample of a whole volume is ever held."""
        overlaps: list[Tensor] = []

        def predictor(window: Tensor) -> Sequence[Tensor]:
            outputs, average = self._sampled(window, network), SampleAverage(self.exclusive)
            plain = next(outputs).clone()
            for sample in outputs:
                average.add(sample)
            overlaps[:] = [sum(overlaps, average.overlaps.unflatten(0, (cases, -1)).sum(1))]
            return plain, average.logits, average.mutual_information

        def prediction(maps: Sequence[Tensor], features: Tensor) -> CategoricalPrediction:
            named = dict(zip(("plain_logits", "logits", "mutual_information"), maps, strict=True))
            return self._prediction(features=features, **named, **agreements(overlaps[0]))

        return predictor, prediction

    def _sampled(self, window: Tensor, network: nn.Module) -> Iterator[Tensor]:
        """The plain logits and then each sample's. What follows the layer runs on a stack of several samples."""
        layer = self.variational.network.get_submodule(self._name)

        def stack(which: slice, module: nn.Module, hidden: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.cat([output, *(layer(*hidden) for _ in self._weight_samples(which))])

        for start in range(0, len(self._noise), _STACK):
            with hooked(network, {self._name: partial(stack, slice(start, start + _STACK))}):
                outputs = network(window).split(len(window))
            yield from outputs[bool(start) :]


def _widens_each_voxel(layer: Any) -> bool:
    is_pointwise = {*layer.kernel_size, *layer.stride} == {1} and set(layer.padding) == {0}
    return is_pointwise and layer.in_channels < layer.out_channels
