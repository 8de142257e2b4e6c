"""Small labelled inputs, and the dense formulas that tests compare with."""

import numpy as np
import pandas as pd
import xarray as xr

import fda_lib as fda


def make_inputs(values, axes=None, **covariates):
    """Return X and Y for a (subject, ...) array. By default it is a curve on [0, 1]."""
    subjects = [f"p{i:04d}" for i in range(len(values))]
    axes = axes or {"s": np.linspace(0, 1, values.shape[1])}
    X = pd.DataFrame(covariates, pd.Index(subjects, name="subject"))
    return X, xr.DataArray(values, {"subject": subjects, **axes})


def make_cohort(n=60, m=20, seed=0):
    """Return X and Y for n log-normal curves of m points that depend on ``age`` and ``group``."""
    rng = np.random.default_rng(seed)
    age, is_patient = rng.uniform(20, 80, n), np.arange(n) % 2
    latent = np.outer(age / 30, np.sin(np.linspace(0, 3, m))) + 0.5 * is_patient[:, None]
    values = np.exp(0.4 * (latent + rng.normal(size=(n, m))))
    return make_inputs(values, age=age, group=np.where(is_patient, "patient", "control"))


def repeat_as_scans(Y, copies):
    """Return Y on a ``scan`` dimension, with each curve repeated ``copies`` times."""
    scans = Y.isel(subject=np.tile(np.arange(Y.sizes["subject"]), copies))
    subjects = scans["subject"].to_numpy()
    scan_ids = [f"v{k}" for k in range(len(subjects))]
    scans = scans.rename(subject="scan").assign_coords(scan=scan_ids)
    return scans.assign_coords(subject=("scan", subjects))


def make_thesis_model(penalty="gcv", **options):
    """Return the thesis's estimator: Kendall's tau and a Gaussian kernel."""
    kernel = fda.Gaussian(0.2)
    return fda.CopulaRegression(correlation="kendall", kernel=kernel, penalty=penalty, **options)


def compute_pairwise_tau(x, y):
    """Return Kendall's tau-a from all pairs of rows in which y is observed."""
    observed = ~np.isnan(y)
    x, y = x[observed], y[observed]
    return (np.sign(x[:, None] - x) * np.sign(y[:, None] - y)).sum() / (len(x) * (len(x) - 1))


def compute_sine_correlations(a, b):
    """Return sin(π τ / 2) for each column of a with each column of b."""
    return np.sin(np.pi / 2 * np.array([[compute_pairwise_tau(x, y) for y in b.T] for x in a.T]))


def compute_gaussian_gram(points, other_points=None):
    """Return the Gram matrix of the Gaussian kernel with bandwidth 0.2."""
    other_points = points if other_points is None else other_points
    squared_distances = (
        ((points[:, None] - other_points) ** 2)
        .reshape(len(points), len(other_points), -1)
        .sum(axis=2)
    )
    return np.exp(-squared_distances / (2 * 0.2**2))


def solve_dense_weights(xx, xy, gram, penalty):
    """Return the thesis's closed form, vec(W) = (Σxx ⊗ K + λm I)⁻¹ vec(Σyx): (term, location)."""
    system = np.kron(xx, gram) + penalty * len(gram) * np.eye(xy.size)
    return np.linalg.solve(system, xy.ravel()).reshape(xy.shape)


def make_flat_mesh(length, width):
    """Return a triangulated length x width grid with unit spacing."""
    points = np.indices((length, width)).reshape(2, -1).T
    corners = np.arange(length * width).reshape(length, width)[:-1, :-1].reshape(-1, 1)
    triangles = np.array([[0, 1, width], [1, width + 1, width]])
    return fda.Mesh(points, np.vstack([corners + offsets for offsets in triangles]))
