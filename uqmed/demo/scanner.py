"""Simulated MR acquisition: contrast, bias field, noise and motion."""

from dataclasses import dataclass

import numpy as np

from uqmed.demo.anatomy import smooth_field


@dataclass(frozen=True)
class Scanner:
    """A site's scanner.

    Args:
        site: Its name in ``dataset.csv``.
        gain: The stored value of the brightest tissue.
        gamma: The typical exponent of its contrast curve.
        noise: The lowest and highest standard deviation of its noise, as fractions of ``gain``.
    """

    site: str
    gain: float
    gamma: float
    noise: tuple[float, float]

    def draw_noise_level(self, rng: np.random.Generator) -> float:
        """Draw one patient's noise. Both contrasts share it, so that a T1 shows how hard its T2 is to predict."""
        return float(np.exp(rng.uniform(*np.log(self.noise))))

    def acquire(self, tissue: np.ndarray, noise_level: float, rng: np.random.Generator) -> np.ndarray:
        """Return a magnitude image of ``tissue``, whose noise is therefore Rician."""
        contrast = tissue ** (self.gamma * rng.uniform(0.96, 1.04))
        bias = np.exp(0.03 * smooth_field(rng, len(tissue), knots=3))
        real, imaginary = rng.normal(scale=noise_level, size=(2, *tissue.shape))
        return self.gain * np.hypot(contrast * bias + real, imaginary)


def add_ghosts(image: np.ndarray) -> np.ndarray:
    """Weaken every fourth line of k-space, as periodic motion does, which repeats the head along one axis."""
    spectrum = np.fft.fft2(image)
    spectrum[:, 1::4] *= 0.1
    return np.abs(np.fft.ifft2(spectrum))
