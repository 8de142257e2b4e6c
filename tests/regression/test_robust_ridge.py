import numpy as np
import pytest
from scipy import optimize, special

from fda_lib.regression import robust_ridge
from fda_lib.regression.shrinkage import HierarchicalPrior


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_the_fit_minimises_the_penalised_huber_loss(monkeypatch, missing_fraction):
    monkeypatch.setattr(robust_ridge, "MISSING_DATA_PENALTY", 0)
    rng, n_rows = np.random.default_rng(0), 200
    columns = np.column_stack([np.ones(n_rows), rng.normal(size=(n_rows, 2))])
    weights, scales = rng.uniform(0.5, 1, n_rows), rng.uniform(0.5, 2, n_rows)
    errors = rng.normal(size=(6, n_rows)) + 4 * (rng.random((6, n_rows)) < 0.08)
    missing = rng.random(errors.shape) < missing_fraction
    values = np.where(missing, 0, columns @ [1, 2, -1] + errors * scales)
    penalty, zeros = np.diag([0.0, 0, 30]), np.zeros(3)
    prior = HierarchicalPrior(zeros, zeros, penalty, penalty, penalty, 0)
    solver = robust_ridge.RobustRidge(columns, weights, scales, np.full(n_rows, 0.1), prior)
    fit = solver.fit(robust_ridge.LatentRows(values, missing, np.zeros(6, bool)))

    def compute_loss(coefficients, location):
        residuals = (values[location] - columns @ coefficients) / scales
        losses = special.huber(1.5 * fit.sd[location], residuals) * ~missing[location]
        return weights @ losses + coefficients @ penalty @ coefficients / 2

    expected = [optimize.minimize(compute_loss, zeros, (location,)).x for location in range(6)]
    np.testing.assert_allclose(fit.coefficients, expected, atol=0.02)
