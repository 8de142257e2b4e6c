import numpy as np
import xarray as xr

import fda_lib as fda
from builders import make_cohort
from fda_lib.metrics import batches


def test_metrics_do_not_depend_on_the_batch_size(monkeypatch):
    X, Y = make_cohort(n=30, m=11)
    Y = Y.where(np.random.default_rng(0).random(Y.shape) > 0.1)
    Y = Y.assign_coords(part=("s", list("aaabbbbbccc")), weight=("subject", np.arange(30)))
    model = fda.LinearRegression().fit(X, Y)

    def compute_metrics():
        return [
            fda.metrics.prediction_error(Y, model.predict(X).T[:, ::-1]),
            fda.metrics.prediction_error(Y, Y.mean("subject")),
            fda.metrics.band_width(xr.Dataset({"lower": Y.mean("subject"), "upper": Y})),
            fda.metrics.region_means(Y, "part"),
            fda.metrics.evaluate_normative_model(model, X, Y, by=X.iloc[:, 0].rank() > 15),
        ]

    expected_results = compute_metrics()
    monkeypatch.setattr(batches, "BATCH_VALUES", 90)
    for actual, expected in zip(compute_metrics(), expected_results, strict=True):
        xr.testing.assert_allclose(actual, expected, rtol=1e-12)
