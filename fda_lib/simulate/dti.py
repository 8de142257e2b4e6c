"""A simulated cohort in the style of the thesis's ADNI tract data."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, logit

from fda_lib.core.arrays import Seed
from fda_lib.core.progress import report_progress
from fda_lib.datasets.study import Study
from fda_lib.simulate.random_fields import (
    compute_latent_response,
    evaluate_gaussian,
    make_subject_index,
    sample_smooth_noise,
    split_rows,
    transform_to_age,
)

# The latent correlation of age, education and adas. It and the coefficients and noise variances in
# dti_cohort are illustrative.
CORRELATION = np.array([[1.0, -0.05, 0.15], [-0.05, 1.0, -0.2], [0.15, -0.2, 1.0]])


@report_progress
def dti_cohort(n: int = 214, m: int = 83, random_state: Seed = None) -> Study:
    """Simulate fractional anisotropy (FA) along the corpus callosum. No value is from ADNI.

    ``age`` lowers FA smoothly along the tract, ``education`` has no effect, and ``adas`` (a
    cognitive score, higher when worse) lowers it in one short interval. The noise is correlated
    along the tract, and FA is left-skewed.

    Parameters
    ----------
    n : int, default=214
        The number of subjects.
    m : int, default=83
        The number of nodes.
    random_state : int or numpy.random.Generator, optional
        The seed or generator of the random draws.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, node)``, and ``truth["coef"]`` has ``(term, node)``.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> study.Y.shape, list(study.X)
    ((214, 83), ['age', 'education', 'adas'])
    """
    rng = np.random.default_rng(random_state)
    s = np.linspace(0, 1, m)
    coef = np.stack(
        [-0.25 - 0.12 * np.cos(2 * np.pi * s), np.zeros(m), -0.4 * evaluate_gaussian(s, 0.75, 0.04)]
    )
    x = rng.standard_normal((n, 3)) @ np.linalg.cholesky(CORRELATION).T
    noise = sample_smooth_noise(rng, n, m, 0.15 * m)
    noise *= np.sqrt(0.2)
    noise += np.sqrt(0.6) * sample_smooth_noise(rng, n, m, 0.03 * m)
    for rows in split_rows(noise):
        rows += np.sqrt(0.2) * rng.standard_normal(rows.shape)
    values = compute_latent_response(x, CORRELATION, coef, noise)
    median_fa = (
        0.5
        + 0.14 * evaluate_gaussian(s, 0.1, 0.08)
        + 0.04 * evaluate_gaussian(s, 0.45, 0.1)
        + 0.2 * evaluate_gaussian(s, 0.9, 0.07)
    )
    for rows in split_rows(values):
        rows[:] = expit(logit(median_fa) + 0.33 * (1 - np.exp(-0.12 * rows)) / 0.12)
    X = pd.DataFrame(
        {
            "age": transform_to_age(x[:, 0]),
            "education": (16 + 2.7 * x[:, 1]).clip(6, 20).round().astype(int),
            "adas": np.exp(2.2 + 0.6 * x[:, 2]).clip(max=70).round(1),
        },
        make_subject_index(n),
    )
    nodes = np.arange(m)
    Y = xr.DataArray(values, {"subject": X.index.to_numpy(), "node": nodes}, name="simulated FA")
    truth = xr.Dataset({"coef": (("term", "node"), coef)}, {"term": list(X), "node": nodes})
    return Study(X, Y, "Simulated in the style of ADNI. It holds no ADNI data.", truth=truth)
