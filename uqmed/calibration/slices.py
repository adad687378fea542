"""Pictures that name no patient, and yet are slices of a few."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

_FEWEST = 8
_FAR_PAIRS = 2000
_BY_CHANCE, _OF_SLICES = 0.05, 0.3  # the share of pictures that resemble the one before them


def runs_of_slices(sketches: Sequence[str]) -> np.ndarray | None:
    """A number for each run of pictures that resemble the one before, or ``None`` if their order shows no such runs.

    Among different patients, neighbours in a list are no more alike than pictures that stand far apart in it.
    """
    if (count := len(sketches)) < _FEWEST:
        return None
    bits = np.unpackbits(np.frombuffer(bytes.fromhex("".join(sketches)), np.uint8)).reshape(count, -1)
    rng = np.random.default_rng(0)
    first = rng.integers(count, size=_FAR_PAIRS)
    far = (first + rng.integers(count // 3, count - count // 3 + 1, size=_FAR_PAIRS)) % count
    alike = (bits[1:] == bits[:-1]).sum(1) > np.quantile((bits[first] == bits[far]).sum(1), 1 - _BY_CHANCE)
    if alike.mean() < _OF_SLICES or stats.binom.sf(alike.sum() - 1, len(alike), _BY_CHANCE) > 1e-5:
        return None
    return np.append(0, np.cumsum(~alike))
