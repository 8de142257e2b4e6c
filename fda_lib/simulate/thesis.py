"""The simulation designs of Xie (2021), chapter 3."""

from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr

from fda_lib.core.arrays import Seed
from fda_lib.datasets.study import Study
from fda_lib.simulate.random_fields import make_subject_index

# The AR(1) covariance of the latent covariates in Xie (2021).
COVARIANCE = 0.7 ** np.abs(np.subtract.outer(np.arange(3), np.arange(3)))


def thesis_design(
    n: int = 100,
    m: int = 50,
    response: Literal["exponential", "equal", "unequal"] = "exponential",
    missing: float = 0.0,
    noise_variance: float = 0.1,
    random_state: Seed = None,
) -> Study:
    """Simulate the designs of Xie (2021), chapter 3, with three transformed covariates.

    Parameters
    ----------
    n : int, default=100
        The number of subjects.
    m : int, default=50
        The number of equally spaced locations in [0, 1].
    response : {"exponential", "equal", "unequal"}, default="exponential"
        The response transformation: ``"exponential"`` for Tables 3.1 and 3.2, ``"equal"``
        variability for Table 3.3, and ``"unequal"`` for Table 3.4.
    missing : float, default=0.0
        The fraction of each curve that is set to NaN. Table 3.2 uses 0.2.
    noise_variance : float, default=0.1
        The variance of the latent noise. The thesis writes N(0, 0.1), which we read as a variance.
    random_state : int or numpy.random.Generator, optional
        The seed or generator of the random draws.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, s)``. ``truth`` has the generating ``beta`` as
        ``(term, s)``, the ``latent_sd`` of the untransformed response along ``s``, and their ratio
        ``coef``, which is identifiable from ranks.

    Examples
    --------
    >>> fda.simulate.thesis_design(n=100, m=50, random_state=0).Y.shape
    (100, 50)
    """
    if response not in ("exponential", "equal", "unequal"):
        raise ValueError(f"response must be 'exponential', 'equal' or 'unequal'; got {response!r}.")
    if not 0 <= missing < 1:
        raise ValueError(f"missing must be in [0, 1); got {missing!r}.")
    rng = np.random.default_rng(random_state)
    s, location_indices = np.linspace(0, 1, m), np.arange(m)
    beta = np.stack([np.exp(-(s**2)), 4 * s * (1 - s), np.sin(s) + s**3])
    x = rng.standard_normal((n, 3)) @ np.linalg.cholesky(COVARIANCE).T
    latent_response = x @ beta + rng.normal(0, np.sqrt(noise_variance), (n, m))
    if response == "exponential":
        values = np.where(location_indices < m // 2, 3**latent_response, np.exp(latent_response))
    else:
        is_high_variance = (
            (location_indices >= m // 5) & (location_indices < 4 * m // 5) & (response == "unequal")
        )
        values = np.where(is_high_variance, 2 * ndtr(latent_response) - 0.5, ndtr(latent_response))
    if missing:
        values[rng.permuted(np.tile(location_indices, (n, 1)), axis=1) < round(missing * m)] = (
            np.nan
        )
    X = pd.DataFrame(
        {"x1": x[:, 0] ** 5 - 2, "x2": x[:, 1] ** 5 - 2, "x3": 3 * x[:, 2] ** 3 + 5},
        make_subject_index(n),
    )
    latent_sd = np.sqrt((beta * (COVARIANCE @ beta)).sum(axis=0) + noise_variance)
    truth = xr.Dataset(
        {
            "beta": (("term", "s"), beta),
            "latent_sd": ("s", latent_sd),
            "coef": (("term", "s"), beta / latent_sd),
        },
        {"term": list(X), "s": s},
    )
    Y = xr.DataArray(values, {"subject": X.index.to_numpy(), "s": s}, name="simulated response")
    return Study(X, Y, "Simulated, after Xie (2021), sections 3.1 and 3.2.", truth=truth)
