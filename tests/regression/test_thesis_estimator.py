import numpy as np
import pytest

import fda_lib as fda
from builders import (
    compute_gaussian_gram,
    compute_sine_correlations,
    make_cohort,
    make_thesis_model,
    solve_dense_weights,
)


def compute_correlations(study):
    x, y = study.X.to_numpy(), study.Y.to_numpy()
    return compute_sine_correlations(x, x), compute_sine_correlations(x, y)


@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize("penalty", [1e-5, 0.02])
def test_coef_matches_the_dense_kronecker_formula(penalty, missing):
    study = fda.simulate.thesis_design(70, 15, missing=missing, random_state=0)
    s = np.linspace(0, 1, 15) ** 1.5
    model = make_thesis_model(penalty).fit(study.X, study.Y.assign_coords(s=10 + 5 * s))
    weights = solve_dense_weights(*compute_correlations(study), compute_gaussian_gram(s), penalty)
    np.testing.assert_allclose(model.coef_, weights @ compute_gaussian_gram(s), atol=1e-9)
    off_grid = np.array([0.013, 0.4, 0.97])
    expected = weights @ compute_gaussian_gram(s, off_grid)
    np.testing.assert_allclose(model.coef_at(s=10 + 5 * off_grid), expected, atol=1e-6)


def test_gcv_matches_the_thesis_formula_and_selects_its_minimum():
    study = fda.simulate.thesis_design(80, 12, noise_variance=1, random_state=1)
    model = make_thesis_model().fit(study.X, study.Y)
    (xx, xy), gram = compute_correlations(study), compute_gaussian_gram(study.Y["s"].to_numpy())
    for point in model.gcv_[30::15]:
        penalty = float(point["penalty"])
        beta = solve_dense_weights(xx, xy, gram, penalty) @ gram
        loss = 12 - 2 * (beta * xy).sum() + (beta * (xx @ beta)).sum()
        kronecker = np.kron(xx, gram)
        trace = np.trace(kronecker @ np.linalg.inv(kronecker + penalty * 12 * np.eye(36))) / 12
        assert float(point) == pytest.approx(loss / (1 - trace / 80) ** 2)
    best_penalty = float(model.gcv_.idxmin())
    np.testing.assert_allclose(
        model.coef_, make_thesis_model(best_penalty).fit(study.X, study.Y).coef_
    )


def test_gcv_is_positive_when_explained_variance_exceeds_one():
    for seed in range(20):
        study = fda.simulate.thesis_design(15, 10, noise_variance=1e-3, random_state=seed)
        assert (make_thesis_model().fit(study.X, study.Y).gcv_ > 0).all()


@pytest.mark.parametrize("formula", ["age + group", "age + flag", "bs(age, df=3)", "log(age)"])
def test_kendall_estimator_rejects_discrete_and_transformed_terms(formula):
    X, Y = make_cohort()
    with pytest.raises(ValueError, match="normal_scores"):
        make_thesis_model(formula=formula).fit(X.assign(flag=np.arange(60) % 2), Y)


def test_linear_regression_matches_the_dense_kronecker_formula():
    study = fda.simulate.dti_cohort(50, 14, random_state=0)
    x, y = (study.X - study.X.mean()).to_numpy(), study.Y.to_numpy()
    gram = compute_gaussian_gram(np.linspace(0, 1, 14))
    beta = solve_dense_weights(x.T @ x / 50, x.T @ y / 50, gram, 0.3) @ gram
    model = fda.LinearRegression(kernel=fda.Gaussian(0.2), penalty=0.3).fit(study.X, study.Y)
    np.testing.assert_allclose(model.coef_, beta, atol=1e-10)
    np.testing.assert_allclose(model.predict(study.X), y.mean(axis=0) + x @ beta)
