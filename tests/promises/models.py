"""The networks behind the stored model folders, and the outputs that are compared. Never change them."""

import numpy as np
from torch import nn

_OUTPUTS = ("prediction", "uncertainty", "lower", "upper", "probability", "expected_quality", "shift_p")


def network_for(task):
    first = [nn.Conv2d(1, 4, 3, padding=1), nn.Tanh()]
    if task == "classification":
        return nn.Sequential(*first, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    return nn.Sequential(*first, nn.Conv2d(4, 1 if task == "regression" else 2, 3, padding=1))


def network_of_two_modalities():
    return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1))


def outputs(result):
    found = {name: getattr(result, name) for name in _OUTPUTS} | {"accept": np.equal(result.decision, "accept")}
    return {name: np.asarray(value.tolist(), np.float32) for name, value in found.items() if value is not None}
