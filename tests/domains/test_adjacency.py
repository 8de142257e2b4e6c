"""Adjacency and connected components, compared with brute force."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import ndimage, sparse

import fda_lib as fda
from fda_lib.domains import Grid


def assert_graph_equal(domain, expected):
    adjacency = domain.adjacency
    assert isinstance(adjacency, sparse.csr_array)
    assert adjacency is domain.adjacency
    assert adjacency.nnz == expected.sum()  # no explicit zeros or duplicates
    np.testing.assert_array_equal(adjacency.toarray(), expected, strict=True)
    reachable = np.linalg.matrix_power(expected | np.eye(len(expected), dtype=bool), len(expected))
    labels = domain.connected_components
    np.testing.assert_array_equal(labels[:, None] == labels, reachable)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (7,), (4, 5), (3, 1, 2), (2, 3, 4)])
def test_grid_adjacency_links_consecutive_coordinates(shape):
    rng = np.random.default_rng(0)
    for periods in product([None, 1.0], repeat=len(shape)):
        axes = tuple(rng.random(size) for size in shape)
        ranks = list(product(*((axis[:, None] > axis).sum(axis=1) for axis in axes)))
        expected = np.zeros((len(ranks), len(ranks)), bool)
        for (i, first_ranks), (j, second_ranks) in product(enumerate(ranks), repeat=2):
            distances = [
                min(abs(a - b), size - abs(a - b)) if period else abs(a - b)
                for a, b, size, period in zip(
                    first_ranks, second_ranks, shape, periods, strict=True
                )
            ]
            expected[i, j] = sum(distances) == 1
        assert_graph_equal(Grid(axes, periods), expected)


@pytest.mark.parametrize("seed", range(5))
def test_mesh_adjacency_contains_every_triangle_edge(seed):
    rng = np.random.default_rng(seed)
    faces = np.vstack([rng.integers(0, 30, (12, 3)), [3, 3, 4]])
    mesh, expected = fda.Mesh(rng.normal(size=(32, 3)), faces), np.zeros((32, 32), bool)
    for face in faces:
        for i, j in combinations(face, 2):
            expected[i, j] = expected[j, i] = i != j
    assert np.count_nonzero(mesh.laplacian_weights.toarray()) < expected.sum()
    assert_graph_equal(mesh, expected)


@pytest.mark.parametrize("density", [0.01, 0.1, 0.5, 1.0])
def test_volume_adjacency_is_26_connectivity(density):
    mask = np.random.default_rng(0).random((5, 4, 6)) < density
    volume, voxels = fda.MaskedVolume(mask, np.diag([-0.5, 1.0, 7.0, 1.0])), np.argwhere(mask)
    assert_graph_equal(volume, np.abs(voxels[:, None] - voxels).max(axis=2) == 1)
    assert volume.connected_components.max() + 1 == ndimage.label(mask, np.ones((3, 3, 3)))[1]
