"""A simulated functional autoregression."""

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Seed
from fda_lib.datasets.study import Study
from fda_lib.simulate.random_fields import evaluate_gaussian

# The number of discarded initial steps. The operator's norm is 0.8, so the initial state decays by
# a factor of 0.8 ** BURN_IN, about 1e-5.
BURN_IN = 50


def far_series(n: int = 200, m: int = 24, random_state: Seed = None) -> Study:
    r"""Simulate the functional autoregression :math:`Y_k = \varrho Y_{k-1} + \varepsilon_k`.

    The noise is a stationary Gaussian process with unit variance.

    Parameters
    ----------
    n : int, default=200
        The number of daily curves.
    m : int, default=24
        The number of equally spaced locations in [0, 1].
    random_state : int or numpy.random.Generator, optional
        The seed or generator of the random draws.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(time, s)``. ``truth`` has the ``(time, s)`` conditional ``mean`` of
        each curve given the previous one, and the ``(s, t)`` noise ``covariance``. ``X`` has no
        columns: :func:`~fda_lib.lagged` builds the covariates.

    References
    ----------
    Bosq (2000). Linear Processes in Function Spaces, chapter 3.

    Examples
    --------
    >>> fda.simulate.far_series(n=50, random_state=0).Y.shape
    (50, 24)
    """
    rng, s = np.random.default_rng(random_state), np.linspace(0, 1, m)
    covariance = np.exp(-np.abs(s[:, None] - s) / 0.3)
    operator = evaluate_gaussian(s[:, None] - s, 0.1, 0.2)
    operator *= 0.8 / np.linalg.norm(operator, 2)
    values = rng.standard_normal((BURN_IN + n, m)) @ np.linalg.cholesky(covariance).T
    for k in range(1, len(values)):
        values[k] += operator @ values[k - 1]
    times = pd.date_range("2000-01-01", periods=n, name="time")
    Y = xr.DataArray(values[BURN_IN:], {"time": times, "s": s}, name="simulated response")
    mean = Y.copy(data=values[BURN_IN - 1 : -1] @ operator.T)
    truth = xr.Dataset({"mean": mean, "covariance": (("s", "t"), covariance)})
    return Study(pd.DataFrame(index=times), Y, "Simulated.", truth=truth)
