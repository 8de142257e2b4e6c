"""Designs on the boundary of a Sobolev class, for checking rates of convergence."""

from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Seed
from fda_lib.core.validation import check_choice
from fda_lib.datasets.study import Study
from fda_lib.simulate.random_fields import make_subject_index

# The true coefficient is evaluated on FINE_GRID, with two points per element of FREQUENCIES.
FINE_GRID = np.linspace(0, 1, 2001)
FREQUENCIES = np.arange(1, 1001)


def sobolev_design(
    n: int = 100,
    m: int = 10,
    alpha: float = 1.0,
    design: Literal["fixed", "random"] = "fixed",
    shared_noise: float = 0.5,
    random_state: Seed = None,
) -> Study:
    r"""Simulate curves whose coefficient function has Sobolev smoothness ``alpha``.

    :math:`\log Y(s) = x \beta(s) + \varepsilon(s)` has unit variance, and :math:`x` is standard
    normal. The :math:`k`-th cosine of :math:`\beta` has a random sign and an amplitude proportional
    to :math:`k^{-\alpha - 1/2}`, so :math:`\beta` is no smoother than its class.

    Parameters
    ----------
    n : int, default=100
        The number of subjects.
    m : int, default=10
        The number of observations of each subject, in [0, 1].
    alpha : float, default=1.0
        The smoothness :math:`\alpha`.
    design : {"fixed", "random"}, default="fixed"
        A common equally spaced grid, or independent uniform locations for each subject.
    shared_noise : float, default=0.5
        The fraction of the noise variance that is constant along a curve.
    random_state : int or numpy.random.Generator, optional
        The seed or generator of the random draws.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, s)`` for a fixed design, and ``observation`` for a random
        one. ``truth["coef"]`` has dimensions ``(term, s)``, on 2,001 points.

    Examples
    --------
    >>> fda.simulate.sobolev_design(n=50, m=3, design="random").Y.sizes["observation"]
    150
    """
    check_choice("design", design, ["fixed", "random"])
    if not 0 <= shared_noise <= 1:
        raise ValueError(f"shared_noise must be from 0 to 1; got {shared_noise!r}.")
    rng = np.random.default_rng(random_state)
    amplitudes = FREQUENCIES ** -(alpha + 0.5)
    cosine_coefficients = np.r_[
        0, rng.choice([-1, 1], len(amplitudes)) * amplitudes * 0.9 / amplitudes.sum()
    ]
    coef = np.fft.irfft(cosine_coefficients, 2 * (len(FINE_GRID) - 1))[: len(FINE_GRID)] * (
        len(FINE_GRID) - 1
    )
    s = np.linspace(0, 1, m) if design == "fixed" else rng.uniform(size=(n, m))
    beta, x = np.interp(s, FINE_GRID, coef), rng.standard_normal((n, 1))
    noise = shared_noise**0.5 * rng.standard_normal((n, 1))
    noise = noise + (1 - shared_noise) ** 0.5 * rng.standard_normal((n, m))
    values = np.exp(x * beta + np.sqrt(1 - beta**2) * noise)
    X = pd.DataFrame({"x": x[:, 0]}, make_subject_index(n))
    if design == "fixed":
        Y = xr.DataArray(values, {"subject": X.index.to_numpy(), "s": s})
    else:
        coords = {
            "subject": ("observation", X.index.to_numpy().repeat(m)),
            "s": ("observation", s.ravel()),
        }
        Y = xr.DataArray(values.ravel(), coords, "observation")
    truth = xr.Dataset({"coef": (("term", "s"), coef[None])}, {"term": ["x"], "s": FINE_GRID})
    return Study(X, Y.rename("simulated response"), "Simulated.", truth=truth)
