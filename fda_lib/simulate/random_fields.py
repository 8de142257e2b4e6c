"""Gaussian random fields, and other components of the simulators."""

import numpy as np
import pandas as pd
from scipy import fft
from scipy.special import ndtr, ndtri

from fda_lib.core.arrays import Floats
from fda_lib.core.parallel import BLOCK_VALUES

# The number of random frequencies per field. Heuristic: the approximation error of a correlation
# has an sd of about 0.05.
N_FOURIER_FEATURES = 192
MIN_BLOCK_ROWS = 8  # the FFT is vectorised over several rows
# The truncated normal distribution of age, in years. Heuristic, in the style of ADNI.
AGE_MEAN, AGE_SD, AGE_RANGE = 73, 7.5, (55, 92)


def make_subject_index(n: int) -> pd.Index:
    return pd.Index([f"sim-{i:0{len(str(n))}d}" for i in range(n)], name="subject")


def split_rows(values: Floats) -> list[Floats]:
    """Return views of blocks of rows, so that temporary arrays fit in the CPU cache."""
    step = max(BLOCK_VALUES // max(values.shape[1], 1), MIN_BLOCK_ROWS)
    return np.vsplit(values, range(step, len(values), step))


def sample_smooth_noise(rng: np.random.Generator, n: int, m: int, width: float) -> Floats:
    """Sample (n, m) unit-variance noise, filtered by a Gaussian with an sd of ``width`` points."""
    padding = int(4 * width + 1)
    offsets = np.arange(-padding, padding + 1.0)
    kernel = evaluate_gaussian(offsets, 0, width) * (abs(offsets) <= int(4 * width + 0.5))
    # The width can be proportional to m, which would make direct convolution quadratic.
    length, noise = fft.next_fast_len(m + 2 * padding, real=True), np.empty((n, m))
    kernel_spectrum = fft.rfft(kernel / np.linalg.norm(kernel), length)
    for rows in split_rows(noise):
        spectrum = fft.rfft(rng.standard_normal((len(rows), m + 2 * padding)), length)
        spectrum *= kernel_spectrum
        rows[:] = fft.irfft(spectrum, length)[:, 2 * padding : 2 * padding + m]
    return noise


def evaluate_gaussian(positions: Floats, center: float, width: float) -> Floats:
    """Evaluate a Gaussian function with height 1 at ``center`` and an sd of ``width``."""
    values: Floats = np.exp(-(((positions - center) / width) ** 2) / 2)
    return values


def sample_smooth_field(
    rng: np.random.Generator, n: int, positions: Floats, width: float
) -> Floats:
    """Sample ``n`` unit-variance fields at ``positions``, with Gaussian length scale ``width``.

    See Rahimi and Recht (2007), "Random features for large-scale kernel machines".
    """
    frequencies = rng.normal(0, 1 / width, (N_FOURIER_FEATURES, positions.shape[1]))
    angles = (frequencies @ positions.T).astype(np.float32)
    features = np.vstack([np.cos(angles), np.sin(angles)]) / np.float32(np.sqrt(N_FOURIER_FEATURES))
    fields: Floats = rng.standard_normal((n, 2 * N_FOURIER_FEATURES), np.float32) @ features
    return fields


def compute_latent_response(x: Floats, correlation: Floats, coef: Floats, noise: Floats) -> Floats:
    """Add unit-variance ``noise`` to ``x @ coef``, scaled so that the sum has variance 1."""
    noise_sd = np.sqrt(1 - (coef * (correlation @ coef)).sum(axis=0))
    latent_response = x.astype(noise.dtype) @ coef.astype(noise.dtype)
    for rows, noise_rows in zip(split_rows(latent_response), split_rows(noise), strict=True):
        rows += noise_rows * noise_sd.astype(noise.dtype)
    return latent_response


def transform_to_age(scores: Floats) -> Floats:
    """Transform standard normal ``scores`` to ages within ``AGE_RANGE``."""
    min_probability, max_probability = ndtr((np.array(AGE_RANGE) - AGE_MEAN) / AGE_SD)
    probabilities = min_probability + ndtr(scores) * (max_probability - min_probability)
    ages: Floats = AGE_MEAN + AGE_SD * ndtri(probabilities)
    return ages.round(1)
