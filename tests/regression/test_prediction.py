import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fda_lib as fda
from builders import make_cohort, make_inputs, make_thesis_model


@pytest.mark.parametrize(
    "model", [fda.CopulaRegression(), make_thesis_model()], ids=["default", "tau"]
)
def test_predictions_match_lognormal_median_mean_and_quantiles(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    model.fit(
        *make_inputs(np.exp(0.6 * x[:, None] + 0.8 * rng.normal(size=(20_000, 6))), dose=x**3)
    )
    X_new = pd.DataFrame({"dose": [-1.0, 0.1, 3.0]})
    truth = stats.lognorm(0.8, scale=np.exp(0.6 * np.cbrt(X_new["dose"].to_numpy())))
    np.testing.assert_allclose(model.predict(X_new).mean("s"), truth.median(), rtol=0.03)
    np.testing.assert_allclose(model.predict_mean(X_new).mean("s"), truth.mean(), rtol=0.03)
    for q in (0.05, 0.9):
        np.testing.assert_allclose(
            model.predict_quantile(X_new, q).mean("s"), truth.ppf(q), rtol=0.03
        )
    assert model.latent_model_.marginal.quantiles.shape[1] < 100


def test_predict_quantile_extrapolates_beyond_the_training_range():
    X, Y = make_cohort(30)
    model = fda.CopulaRegression("1").fit(X, Y)
    moderate_quantile, extreme_quantile = (model.predict_quantile(X, q)[0] for q in (1e-3, 1e-5))
    assert (extreme_quantile < moderate_quantile).all()
    assert (moderate_quantile < Y.min("subject")).mean() > 0.8


def test_predict_quantile_reproduces_a_point_mass():
    values = np.maximum(np.random.default_rng(0).normal(size=(2000, 5)) - 0.84, 0)
    X, Y = make_inputs(values)
    model = fda.CopulaRegression().fit(X, Y)
    assert (model.predict_quantile(X, 0.7) == 0).all()
    assert float(model.predict_quantile(X, 0.9).mean()) == pytest.approx(1.28 - 0.84, abs=0.04)


def test_predict_recovers_a_non_monotone_trend():
    rng = np.random.default_rng(0)
    age = rng.uniform(5, 85, 600)
    X, Y = make_inputs(
        -(((age[:, None] - 45) / 25) ** 2) + 0.3 * rng.normal(size=(600, 8)), age=age
    )
    X_new = pd.DataFrame({"age": [20.0, 45.0, 70.0]})
    for formula in ("age", "bs(age, df=4)", "cr(age, df=3)"):
        predicted = fda.CopulaRegression(formula).fit(X, Y).predict(X_new).mean("s")
        np.testing.assert_allclose(predicted, [-1, 0, -1], atol=0.12)


def test_copula_prediction_is_less_sensitive_to_outliers_than_linear():
    study = fda.simulate.dti_cohort(random_state=0)
    contaminated_Y = study.Y + 3 * (np.arange(214) < 5)[:, None]

    def compute_prediction_shift(model):
        baseline_prediction = model.fit(study.X, study.Y).predict(study.X)
        return float(
            abs(model.fit(study.X, contaminated_Y).predict(study.X) - baseline_prediction).mean()
        )

    assert (
        compute_prediction_shift(fda.CopulaRegression())
        < 0.01
        < 0.05
        < compute_prediction_shift(fda.LinearRegression())
    )
