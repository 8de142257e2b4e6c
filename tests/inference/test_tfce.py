from itertools import pairwise

import numpy as np
import pytest
import xarray as xr
from scipy import sparse
from scipy.sparse import csgraph

import fda_lib as fda
from builders import make_flat_mesh, make_inputs
from fda_lib.inference.tfce import WeightedGraph, compute_tfce, compute_tfce_maxima


def compute_reference_tfce(statistic, adjacency, weights):
    """Label the clusters at every distinct height, and integrate between the heights."""
    tfce, adjacency = np.where(np.isnan(statistic), np.nan, 0), sparse.csr_array(adjacency)
    for sign in (1, -1):
        heights = np.unique(np.r_[0, statistic[sign * statistic > 0] * sign])
        for lower, upper in pairwise(heights):
            (suprathreshold_indices,) = np.nonzero(sign * statistic >= upper)
            labels = csgraph.connected_components(
                adjacency[suprathreshold_indices][:, suprathreshold_indices]
            )[1]
            extents = np.bincount(labels, weights[suprathreshold_indices])[labels]
            tfce[suprathreshold_indices] += sign * np.sqrt(extents) * (upper**3 - lower**3) / 3
    return tfce


@pytest.mark.parametrize("seed", range(12))
def test_tfce_equals_the_reference_on_random_graphs_with_ties_and_missing_values(seed):
    rng = np.random.default_rng(seed)
    edges = np.triu(rng.random((80, 80)) < rng.choice([0.02, 0.05, 0.3]), 1)
    adjacency, weights = sparse.csr_array(edges | edges.T), rng.uniform(0, 3, 80)
    statistic = rng.normal(seed % 2, 2, 80).round(seed % 3)
    statistic[rng.random(80) < 0.1] = np.nan
    graph = WeightedGraph.from_adjacency(adjacency, weights)
    expected = compute_reference_tfce(statistic, adjacency, weights)
    np.testing.assert_allclose(compute_tfce(statistic, graph), expected, rtol=1e-5)
    maxima = compute_tfce_maxima(np.nan_to_num([statistic, -2 * statistic]), graph)
    np.testing.assert_allclose(maxima, np.nanmax(abs(expected)) * np.array([1, 8]), rtol=1e-5)


def make_geometry(kind):
    """Return coordinates, model options, and an adjacency and weights derived independently."""
    if kind == "mesh":
        hemisphere_meshes = make_flat_mesh(4, 3), make_flat_mesh(3, 3)
        mesh, adjacency = fda.Mesh.join(*hemisphere_meshes), np.zeros((21, 21), bool)
        adjacency[mesh.faces, np.roll(mesh.faces, 1, axis=1)] = True
        return mesh.coords, {"domain": mesh}, adjacency, np.bincount(mesh.faces.ravel()) / 6
    if kind == "volume":
        mask = np.random.default_rng(0).random((5, 4, 3)) < 0.3
        volume, voxels = fda.MaskedVolume(mask, np.diag([2.0, 2, 3, 1])), np.argwhere(mask)
        adjacency = abs(voxels[:, None] - voxels).max(axis=2) == 1
        return {"voxel": np.arange(len(voxels))}, {"domain": volume}, adjacency, 12.0
    rows, columns = np.indices((6, 3)).reshape(2, -1)
    row_steps, column_steps = abs(rows[:, None] - rows), abs(columns[:, None] - columns)
    if kind == "image":
        axes = {"u": np.arange(6) * 0.5, "v": np.arange(3) * 3.0}
        return axes, {}, row_steps + column_steps == 1, 1.5
    axes = {"node": np.arange(6) * 2.0, "tract": list("abc")}
    if kind == "periodic":
        return axes, {"periodic": "node"}, np.isin(row_steps, [1, 5]) & (column_steps == 0), 2.0
    return axes, {}, (row_steps == 1) & (column_steps == 0), 2.0


@pytest.mark.parametrize("kind", ["curves", "periodic", "image", "mesh", "volume"])
@pytest.mark.parametrize("term", ["age", "group"])
def test_tfce_of_a_test_equals_the_reference_on_each_domain(kind, term):
    axes, options, adjacency, weights = make_geometry(kind)
    rng, group = np.random.default_rng(0), np.arange(30) % 3
    age, shape = rng.normal(size=30), [len(axis) for axis in axes.values()]
    values = (rng.normal(size=(30, *shape)).T + 0.2 * age + 0.3 * group).T
    X, Y = make_inputs(values, axes, age=age, group=np.array(list("abc"))[group])
    test = fda.permutation_test(fda.CopulaRegression(**options), X, Y, term, 19)
    heights = test["statistic"].to_numpy().ravel()
    if term == "group":  # a chi-square with 2 degrees of freedom
        heights = np.maximum(np.sqrt(2 * heights) - np.sqrt(3), 0)
    expected = compute_reference_tfce(heights, adjacency, weights * np.ones(len(heights)))
    np.testing.assert_allclose(test["tfce"].to_numpy().ravel(), expected, rtol=1e-5)


def test_tfce_does_not_join_adjacent_hemispheres():
    age = np.linspace(-1, 1, 20)
    X, Y = make_inputs(np.random.default_rng(0).normal(size=(20, 8)) + age[:, None], age=age)
    Y = Y.assign_coords(hemisphere=("s", ["left"] * 4 + ["right"] * 4))
    bilateral_test, left_test = (
        fda.permutation_test(fda.CopulaRegression(), X, y, "age", 9) for y in (Y, Y[:, :4])
    )
    xr.testing.assert_allclose(bilateral_test["tfce"][:4], left_test["tfce"])
