"""Exact threshold-free cluster enhancement (TFCE) on a weighted graph.

The TFCE of a location with statistic t is the integral of ``extent(h) ** 0.5 * h ** 2`` over h from
0 to ``|t|``. ``extent(h)`` is the total weight of the location's connected component among the
locations that have its sign and a magnitude of at least h. The exponents are those of Smith and
Nichols (2009), NeuroImage 44, 83-98. They sum over a grid of h; here the integral is exact, because
the extent is constant between consecutive nodes of the component tree.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fda_lib.core.arrays import Floats, compiled

# Unsigned indices compile without a check for negative values.
type Indices = NDArray[np.uint32]


class WeightedGraph(NamedTuple):
    """A symmetric adjacency in CSR form, and the length, area or volume of each location."""

    indptr: Indices
    indices: Indices
    weights: Floats

    @classmethod
    def from_adjacency(cls, adjacency: sparse.csr_array, weights: Floats) -> WeightedGraph:
        return cls(
            adjacency.indptr.astype(np.uint32),
            adjacency.indices.astype(np.uint32),
            np.array(weights, dtype=np.float64),
        )


def compute_tfce(statistic: Floats, graph: WeightedGraph) -> Floats:
    """Return the signed TFCE of one map. A NaN location belongs to no cluster and stays NaN."""
    (keys,) = _sort_by_magnitude(np.nan_to_num([statistic]))
    tfce = np.empty(len(keys))
    tfce[(keys & 0xFFFFFFFF) >> 1] = _integrate_component_tree(keys, *graph)
    signed_tfce: Floats = tfce * np.sign(statistic)
    return signed_tfce


def compute_tfce_maxima(maps: Floats, graph: WeightedGraph) -> Floats:
    """Return the maximum absolute TFCE of each row of the finite (map, location) ``maps``."""
    return _integrate_maxima(_sort_by_magnitude(maps), *graph)


def _sort_by_magnitude(maps: Floats) -> NDArray[np.uint64]:
    """Return each map's increasing keys: the float32 magnitude, then the index, then the sign."""
    keys = _pack_keys(np.ascontiguousarray(maps, dtype=np.float32).view(np.uint32))
    keys.sort(axis=1)
    return keys


@compiled
def _pack_keys(bits: Indices) -> NDArray[np.uint64]:
    keys = np.empty(bits.shape, np.uint64)
    for row in range(len(bits)):
        for index in range(bits.shape[1]):
            value = bits[row, index]
            keys[row, index] = ((value & 0x7FFFFFFF) << 32) | (index << 1) | (value >> 31)
    return keys


@compiled
def _integrate_maxima(
    keys: NDArray[np.uint64], indptr: Indices, indices: Indices, weights: Floats
) -> Floats:
    maxima = np.zeros(len(keys))
    for row in range(len(keys)):
        maximum = 0.0
        for value in _integrate_component_tree(keys[row], indptr, indices, weights):
            maximum = max(maximum, value)
        maxima[row] = maximum
    return maxima


@compiled
def _integrate_component_tree(
    keys: NDArray[np.uint64], indptr: Indices, indices: Indices, weights: Floats
) -> Floats:
    """Return the absolute TFCE, in the order of ``keys``."""
    n_nodes = len(keys)
    parents, extents = _build_component_tree(keys, indptr, indices, weights)
    heights = keys.view(np.float32)[1::2]
    # The last entries are the parent of every root, at height 0.
    antiderivatives, tfce = np.zeros(n_nodes + 1), np.zeros(n_nodes + 1)
    for node in range(n_nodes):
        antiderivatives[node] = np.float64(heights[node]) ** 3 * (1 / 3)
        increment = antiderivatives[node] - antiderivatives[parents[node]]
        tfce[node] = tfce[parents[node]] + np.sqrt(extents[node]) * increment
    return tfce[:n_nodes]


@compiled
def _build_component_tree(
    keys: NDArray[np.uint64], indptr: Indices, indices: Indices, weights: Floats
) -> tuple[Indices, Floats]:
    """Return each node's parent and component extent. A node is an index into ``keys``.

    Locations are added in decreasing magnitude. Each local maximum starts a label, and components
    are disjoint sets of labels, with weighted quick-find. A lookup is then two loads and no branch.
    """
    n_nodes = len(keys)
    parents, extents = np.full(n_nodes + 1, n_nodes, np.uint32), np.empty(n_nodes)
    # Indexed by (sign, location). Label 0 marks a location not yet added with that sign.
    labels = np.zeros((2, n_nodes), np.uint32)
    # Indexed by label. `next_labels` links the labels of each component in a cycle.
    roots, next_labels = np.zeros(n_nodes + 1, np.uint32), np.empty(n_nodes + 1, np.uint32)
    label_counts, last_nodes = np.empty(n_nodes + 1, np.uint32), np.empty(n_nodes + 1, np.uint32)
    label_count = 0
    for node in range(n_nodes - 1, -1, -1):
        location, sign = np.uint32(keys[node]) >> np.uint32(1), keys[node] & np.uint64(1)
        start, stop = indptr[location], indptr[location + np.uint32(1)]
        root, min_root = np.uint32(0), np.uint32(0xFFFFFFFF)
        for edge in range(start, stop):
            other_label = roots[labels[sign, indices[edge]]]
            # Subtracting 1 wraps label 0 to the uint32 maximum, so `min` ignores it.
            root, min_root = (
                max(root, other_label),
                min(min_root, np.uint32(other_label - np.uint32(1))),
            )
        extent = weights[location]
        if root == 0:
            label_count += 1
            root = np.uint32(label_count)
            roots[root], next_labels[root], label_counts[root] = root, root, 1
        else:
            parents[last_nodes[root]] = node
            extent += extents[last_nodes[root]]
            if min_root + 1 != root:
                for edge in range(start, stop):
                    other_label = roots[labels[sign, indices[edge]]]
                    if (other_label != 0) & (other_label != root):
                        parents[last_nodes[other_label]] = node
                        extent += extents[last_nodes[other_label]]
                        if label_counts[other_label] > label_counts[root]:
                            root, other_label = other_label, root
                        label_counts[root] += label_counts[other_label]
                        while roots[other_label] != root:
                            roots[other_label] = root
                            other_label = next_labels[other_label]
                        next_labels[root], next_labels[other_label] = (
                            next_labels[other_label],
                            next_labels[root],
                        )
        labels[sign, location], last_nodes[root], extents[node] = root, node, extent
    return parents, extents
