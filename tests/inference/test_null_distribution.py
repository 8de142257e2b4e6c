import tracemalloc

import numpy as np
import pytest
import xarray as xr
from scipy import sparse, stats

import fda_lib as fda
from builders import make_inputs
from fda_lib.core import parallel
from fda_lib.inference import null_distribution, problem
from fda_lib.inference.null_distribution import NullDistribution, ScoreMaps, compute_test_results
from fda_lib.inference.tfce import WeightedGraph, compute_tfce

PATH_GRAPH = WeightedGraph.from_adjacency(
    sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(30, 30), format="csr"), np.ones(30)
)


def reduce_maps(observed, resampled):
    """Compute the results for a given map and (location, resample) null maps, in two blocks."""

    def reduce_blocks(function, combine, n_resamples):
        return combine([function(slice(11)), function(slice(11, None))])

    def get_score_maps(block, draws):
        return ScoreMaps(observed[block, None], draws[block, None])

    return compute_test_results(
        NullDistribution(reduce_blocks, get_score_maps, resampled, 1), PATH_GRAPH
    )


def test_p_values_equal_their_definitions():
    rng = np.random.default_rng(0)
    maps = rng.standard_normal((30, 400), np.float32)
    maps[5:15, 0] += 1.5
    results = reduce_maps(maps[:, 0], maps[:, 1:])
    z, tfce = (
        abs(maps),
        abs(np.column_stack([compute_tfce(column, PATH_GRAPH) for column in maps.T])),
    )
    np.testing.assert_allclose(results["p_uncorrected"], (z >= z[:, :1]).mean(axis=1))
    np.testing.assert_allclose(results["p_corrected"], (z.max(axis=0) >= z[:, :1]).mean(axis=1))
    np.testing.assert_allclose(results["p_tfce"], (tfce.max(axis=0) >= tfce[:, :1]).mean(axis=1))
    pooled_p_values = (z.ravel() >= z[:, :1]).mean(axis=1)
    expected = np.maximum(stats.false_discovery_control(pooled_p_values), results["p_uncorrected"])
    np.testing.assert_allclose(results["p_fdr"], expected, rtol=0.05)


def test_global_p_value_is_valid_for_every_choice_of_observed_map():
    maps = np.random.default_rng(0).standard_normal((30, 40), np.float32)
    p_values = np.array(
        [reduce_maps(maps[:, b], np.delete(maps, b, axis=1))["p_global"] for b in range(40)]
    )
    np.testing.assert_allclose(p_values, (p_values <= p_values[:, None]).mean(axis=1))


def make_study(n_locations):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30, n_locations))
    values[rng.random(values.shape) < 0.02] = np.nan
    return make_inputs(
        values, group=np.array(list("abc"))[np.arange(30) % 3], site=np.arange(30) < 4
    )


@pytest.mark.parametrize("term", ["group", "site", "intercept"])
def test_result_is_invariant_to_batches_and_dask_chunks(term, monkeypatch):
    X, Y = make_study(120)
    expected = fda.permutation_test(fda.CopulaRegression(), X, Y, term, 50)
    monkeypatch.setattr(null_distribution, "MAX_BATCH_VALUES", 1)
    monkeypatch.setattr(null_distribution, "MIN_BATCH_RESAMPLES", 20)
    monkeypatch.setattr(parallel, "CHUNK_VALUES", 1500)
    monkeypatch.setattr(parallel, "MAX_GATHERED_RESULTS", 2)
    actual = fda.permutation_test(fda.CopulaRegression(), X, Y.chunk(s=50), term, 50)
    xr.testing.assert_allclose(actual, expected, atol=1e-3)


def test_memory_is_bounded_by_the_batch(monkeypatch):
    X, Y = make_study(1000)
    monkeypatch.setattr(null_distribution, "MAX_BATCH_VALUES", 1)
    monkeypatch.setattr(problem, "RESAMPLE_BLOCK_VALUES", 3000)
    fda.permutation_test(fda.LinearRegression("group"), X, Y, "group[b]", 2)  # compiles
    tracemalloc.start()
    fda.permutation_test(fda.LinearRegression("group"), X, Y, "group[b]", 2000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1000 * 2000 * 4 / 2
