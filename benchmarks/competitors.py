"""The four level-set forecasters of Kuenzer (2021), tuned by the same cross-validation.

They are not in the library, because only this comparison uses them.
"""

from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression

import fda_lib as fda

EVENTS = {
    f"{label} over {threshold}": fda.events.LevelSet(threshold, fraction)
    for (label, fraction), threshold in product(
        {"0": 0, "1/3": 1 / 3, "2/3": 2 / 3}.items(), (30, 40, 50, 60, 70)
    )
}
COMPONENT_COUNTS = (13, 20, 30, 50, 80)
N_FOLDS = 4


def compute_outcomes(Y):
    names = pd.Index(EVENTS, name="event")
    return xr.concat([event(Y) for event in EVENTS.values()], names).T


def _compute_component_scores(X, Y, X_new):
    """Compute the truncated estimator's component scores, so all methods use the same inputs."""
    model = fda.FunctionOnFunction("truncated", n_components=max(COMPONENT_COUNTS)).fit(X, Y)
    return model.design_.transform(X), model.design_.transform(X_new)


def forecast_default(X, Y, X_new):
    """Forecast with the default model, which selects its penalty internally."""
    distribution = fda.ConditionalDistribution(fda.FunctionOnFunction()).fit(X, Y)
    return {"none": distribution.probability(X_new, EVENTS).to_numpy()}


def forecast_truncated(X, Y, X_new):
    forecasts = {}
    for n_components in (None, *COMPONENT_COUNTS):
        model = fda.FunctionOnFunction("truncated", n_components=n_components)
        distribution = fda.ConditionalDistribution(model, scaled=False).fit(X, Y)
        name = f"{n_components} components" if n_components else "eigenvalue rule"
        forecasts[name] = distribution.probability(X_new, EVENTS).to_numpy()
    return forecasts


def forecast_logistic(X, Y, X_new):
    train_scores, test_scores = _compute_component_scores(X, Y, X_new)
    outcomes, forecasts = compute_outcomes(Y).to_numpy().T, {}
    for n_components, alpha in product(COMPONENT_COUNTS[::2], (3, 1, 0.3, 0.1)):
        fit = LogisticRegression(alpha=alpha, solver="newton-cholesky").fit
        train, test = train_scores[:, :n_components], test_scores[:, :n_components]
        forecasts[f"{n_components} components, alpha = {alpha}"] = np.column_stack(
            [
                fit(train, y).predict_proba(test)[:, 1]
                if 0 < y.mean() < 1
                else np.full(len(test_scores), y.mean())
                for y in outcomes
            ]
        )
    return forecasts


def forecast_nadaraya_watson(X, Y, X_new):
    train_scores, test_scores = _compute_component_scores(X, Y, X_new)
    outcomes, forecasts = compute_outcomes(Y).to_numpy(), {}
    for n_components, bandwidth in product(
        (5, *COMPONENT_COUNTS[::2]), (0.35, 0.5, 0.6, 0.7, 0.85, 1.0)
    ):
        squared_distances = cdist(
            test_scores[:, :n_components], train_scores[:, :n_components], "sqeuclidean"
        )
        weights = np.exp(
            (squared_distances.min(axis=1, keepdims=True) - squared_distances) / (2 * bandwidth**2)
        )
        probabilities = weights @ outcomes / weights.sum(axis=1, keepdims=True)
        forecasts[f"{n_components} components, bandwidth {bandwidth}"] = probabilities.clip(0, 1)
    return forecasts


METHODS = {
    "default": forecast_default,
    "talk's estimator": forecast_truncated,
    "logistic regression": forecast_logistic,
    "Nadaraya-Watson": forecast_nadaraya_watson,
}


def tune_and_forecast(method, X, Y, is_test):
    """Return the setting with the lowest loss on held-out months, and its test forecasts."""

    def forecast_split(train, test):
        outcomes = compute_outcomes(Y[test])
        probabilities = method(X.isel(time=train), Y[train], X.isel(time=test))
        return outcomes, {name: outcomes.copy(data=p) for name, p in probabilities.items()}

    _, candidates = forecast_split(~is_test, is_test)
    months = Y["time"].dt.month.to_numpy()
    folds = np.searchsorted(np.unique(months[~is_test]), months) % N_FOLDS
    losses = dict.fromkeys(candidates, 0.0)
    for fold in range(N_FOLDS if len(candidates) > 1 else 0):
        outcomes, held_out = forecast_split(~is_test & (folds != fold), ~is_test & (folds == fold))
        for name, p in held_out.items():
            losses[name] += float(fda.metrics.cross_entropy(outcomes, p).sum())
    best_setting = min(losses, key=losses.get)
    return best_setting, candidates[best_setting]
