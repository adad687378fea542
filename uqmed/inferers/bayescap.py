"""BayesCap (Upadhyay et al., ECCV 2022)."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from uqmed.errors import choose, require_same_shape
from uqmed.inferers.capped import CapInferer
from uqmed.inferers.predictions import ContinuousPrediction
from uqmed.losses.bayescap import BayesCapLoss, CapOutput
from uqmed.losses.generalized_gaussian import bounded_log_std, bounded_shape
from uqmed.networks.caps import PaperCap, SmallCap, fine_details
from uqmed.networks.tracing import Layer

_CAPS: dict[str, Callable[..., nn.Module]] = {"small": partial(SmallCap, details=True), "paper": PaperCap}


class BayesCapInferer(CapInferer):
    """A cap predicts a generalised Gaussian for the error of each voxel of the frozen network's output.

    Args:
        cap: ``"small"``, ``"paper"``, or a class that is built and called as those two are.
        use_features: Whether the cap also reads the frozen network's last feature maps.

    Example:
        >>> model = uqmed.attach(network, task="regression", method="bayescap", example=images, use_features=False)
    """

    name = "bayescap"
    returns = ContinuousPrediction

    def __init__(
        self,
        *,
        cap: str | Callable[..., nn.Module] = "small",
        use_features: bool = True,
        window: Inferer | None = None,
    ) -> None:
        super().__init__(window, cap=cap, use_features=use_features)
        self._make_cap = choose("cap", cap, _CAPS) if isinstance(cap, str) else cap

    def _build(self, network: nn.Module, example: Tensor, layers: list[Layer]) -> None:
        super()._build(network, example, layers)
        self.error_std: Tensor
        self.data_range: Tensor
        self.register_buffer("error_std", torch.ones(self._out_channels, *[1] * (example.ndim - 2)))
        self.register_buffer("data_range", torch.ones(()))

    def _learn_errors(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for output, label in pairs:
            require_same_shape(output.shape, label.shape)
        self.data_range.copy_(torch.stack([label.max() - label.min() for _, label in pairs]).max().clamp_min(1e-12))
        errors = [(output - label).transpose(0, 1).flatten(1).square().mean(1) for output, label in pairs]
        error_std = torch.stack(errors).mean(0).sqrt().clamp_min(1e-6 * self.data_range)
        self.error_std.copy_(error_std.view_as(self.error_std))

    @property
    def _reads_details(self) -> bool:
        return isinstance(self.cap, SmallCap) and self.cap.details is not None

    def load_added_state(self, state: dict[str, Tensor]) -> None:
        if isinstance(self.cap, SmallCap) and "cap.details.weight" not in state:  # a stored cap that reads none
            self.cap.details = None
        super().load_added_state(state)

    def training_output(self, inputs: Tensor, network: nn.Module) -> CapOutput:
        maps = self.frozen_maps(inputs, network)
        more = {"details": fine_details(maps[0], maps[1], 2 * self.error_std)} if self._reads_details else {}
        mean, deviation, shape = self._heads(maps, **more)
        return CapOutput(
            frozen=maps[1],
            mean=self.standardise[1].undo(mean),  # type: ignore[operator]
            log_std=bounded_log_std(deviation, self.error_std),
            shape=bounded_shape(shape),
            data_range=self.data_range,
        )

    def default_loss(self, likelihood: Callable[[Tensor, Tensor], Tensor]) -> nn.Module:
        return BayesCapLoss(10, 0.1, error_focus=0) if self.options["cap"] == "paper" else BayesCapLoss()

    def _predict(self, inputs: Tensor, network: nn.Module) -> ContinuousPrediction:
        def predictor(window: Tensor) -> Sequence[Tensor]:
            output = self.training_output(window, network)
            return output.frozen, output.log_std.exp(), output.shape

        (mean, std, beta), features = self._plain_maps(inputs, network, predictor)
        return ContinuousPrediction(mean=mean, std=std, beta=beta, features=features)
