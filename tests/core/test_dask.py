import os
import signal

import dask.array
import numpy as np
import pytest
import xarray as xr
from dask.distributed import Client, LocalCluster

import fda_lib as fda
from builders import make_inputs, make_thesis_model
from fda_lib.conformal import score_selection
from fda_lib.core import parallel

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*Zarr (V3|format 3)")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(host="127.0.0.1", silence_logs=50, **options) as cluster,
        Client(cluster) as dask_client,
    ):
        yield dask_client


@pytest.fixture
def study(monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_VALUES", 8000)
    rng = np.random.default_rng(0)
    age = rng.normal(size=72)
    values = np.exp(age[:, None, None] / 2 + rng.normal(size=(72, 4, 100)))
    values[rng.random(values.shape) < 0.02] = np.nan
    return make_inputs(values, {"tract": list("abcd"), "node": np.arange(100)}, age=age)


def compute_results(X, Y):
    model = fda.CopulaRegression().fit(X, Y)
    bands = fda.SplitConformal(model, 0.8).fit(X, Y)
    return [
        model.coef_,
        model.predict(X),
        make_thesis_model().fit(X, Y).coef_,
        bands.predict_band(X),
        fda.permutation_test(model, X, Y, "age", 100, tfce=False),
        fda.confidence_band(model, X, Y),
    ]


@pytest.mark.parametrize(
    ("store", "chunking"), [("zarr", {"subject": 25, "tract": 1}), ("nc", {"node": 53})]
)
def test_dask_results_match_in_memory_results(client, study, tmp_path, store, chunking):
    X, Y = study
    stored_Y, path = Y.rename("y").transpose("node", ...), tmp_path / f"y.{store}"
    stored_Y.to_zarr(path) if store == "zarr" else stored_Y.to_netcdf(path, engine="h5netcdf")
    with xr.open_dataarray(path, chunks={}) as loaded_Y:
        lazy = compute_results(X, loaded_Y.chunk(chunking))
        assert lazy[1].chunks
        for actual, expected in zip(lazy, compute_results(X, stored_Y), strict=True):
            xr.testing.assert_allclose(actual.compute(), expected, atol=1e-5)


@pytest.fixture
def computed_sizes(monkeypatch):
    """Record the size of each Dask array that is loaded into this process."""
    sizes, postcompute = [], dask.array.Array.__dask_postcompute__

    def record_size(array):
        sizes.append(array.size)
        return postcompute(array)

    monkeypatch.setattr(dask.array.Array, "__dask_postcompute__", record_size)
    return sizes


def fit_site_model(X, Y):
    return fda.CopulaRegression("age + site").fit(X, Y)


def analyze_repeat_visits(X, Y):
    X = X.assign(years=np.tile([0.0, 1.0, 2.5], 24), age=X["age"].to_numpy()[::3].repeat(3))
    X = X.rename_axis("scan")
    Y = Y.rename(subject="scan").assign_coords(subject=("scan", np.arange(72) // 3))
    model = fda.CopulaRegression("age + years").fit(X, Y)
    return [
        model.coef_,
        model.residuals(X, Y),
        fda.permutation_test(model, X, Y, "years", 50),
        fda.effect(model, X, Y, {"years": (0, 1)}),
        fda.compute_change(X[["age", "years"]], Y, "years")[1],
    ]


def run_tfce(X, Y):
    return [fda.permutation_test(fda.CopulaRegression("age"), X, Y, "age", 50, tfce=True)]


def compute_z_scores(X, Y):
    model = fit_site_model(X, Y)
    return [
        model.residuals(X, Y),
        model.score_samples(X, Y),
        fda.metrics.evaluate_normative_model(model, X, Y, by="site"),
    ]


def adapt_to_site(X, Y):
    model = fda.CopulaRegression("age").fit(X, Y).adapt_to_site(X, Y * 1.2)
    return [model.predict_quantile(X, [0.1, 0.9])]


def harmonize_sites(X, Y):
    return [fda.harmonize_sites(fit_site_model(X, Y), X, Y, "site")]


def assess_split(X, Y):
    bands = fda.SplitConformal(fda.CopulaRegression("age"), 0.8).fit(X, Y)
    return [bands.assess(X, Y, regions="tract")]


def assess_cross(X, Y):
    bands = fda.CrossConformal(fda.CopulaRegression("age"), 0.8, n_folds=2).fit(X, Y)
    return [bands.assess(X, Y, regions="tract")]


def run_audit(X, Y):
    return [repr(fda.audit(X, Y.where(Y["subject"] != "p0003", 1000 * Y)))]


def compute_conditional_distribution(X, Y):
    distribution = fda.ConditionalDistribution(fda.CopulaRegression("age")).fit(X, Y)
    return [
        distribution.probability(X[:5], fda.events.LevelSet(2.0, fraction=0.2)),
        distribution.predict_band(X[:5], 0.8),
    ]


@pytest.mark.parametrize(
    "analyze",
    [
        analyze_repeat_visits,
        run_tfce,
        compute_z_scores,
        adapt_to_site,
        harmonize_sites,
        assess_split,
        assess_cross,
        run_audit,
        compute_conditional_distribution,
    ],
)
def test_call_works_in_blocks_and_matches_in_memory_result(
    client, study, computed_sizes, monkeypatch, analyze
):
    # Priors and scores are chosen from subsamples of bounded size, which must be smaller than Y.
    monkeypatch.setattr(score_selection, "SELECTION_VALUES", 1)
    monkeypatch.setattr(score_selection, "MIN_SELECTION_ROWS", 20)
    X, Y = study
    X = X.assign(site=np.repeat(["a", "b"], 36))
    results = analyze(X, Y.chunk(subject=36, node=50))
    assert max(computed_sizes, default=0) < Y.size / 2
    for actual, expected in zip(results, analyze(X, Y), strict=True):
        if isinstance(actual, str):
            assert actual == expected
            continue
        variables = actual.values() if isinstance(actual, xr.Dataset) else [actual]
        assert all(variable.chunks for variable in variables if variable.size >= Y.size)
        xr.testing.assert_allclose(actual.compute(), expected, atol=1e-5)


def test_fit_is_unchanged_by_a_worker_failure(client, study, tmp_path):
    X, Y = study
    marker = tmp_path / "killed"

    def terminate_worker_once(block, block_id):
        if block_id[-1] == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return block

    lazy = Y.chunk(node=20)
    lazy = lazy.copy(data=lazy.data.map_blocks(terminate_worker_once, meta=lazy.data._meta))
    actual, expected = (fda.CopulaRegression().fit(X, y).coef_ for y in (lazy, Y))
    assert marker.exists()
    xr.testing.assert_allclose(actual, expected)
