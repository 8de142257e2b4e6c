"""The interface of every domain."""

from abc import abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fda_lib.core.arrays import Floats, Ints


class Domain(Protocol):
    """An immutable set of locations, indexed in the C order of ``shape``."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The number of locations along each dimension."""

    @property
    @abstractmethod
    def weights(self) -> Floats:
        """The ``(location,)`` quadrature weights: lengths, areas or volumes."""

    @property
    @abstractmethod
    def adjacency(self) -> sparse.csr_array:
        """The symmetric boolean ``(location, location)`` adjacency matrix, without self-loops."""

    @cached_property
    def connected_components(self) -> Ints:
        """The ``(location,)`` connected-component labels of ``adjacency``, numbered from 0."""
        labels: Ints = csgraph.connected_components(self.adjacency, directed=False)[1]
        labels.flags.writeable = False
        return labels


def build_adjacency(edges: Ints, n_locations: int) -> sparse.csr_array:
    """Build an adjacency matrix from ``(2, edge)`` indices, ignoring duplicates and self-loops."""
    edges = edges[:, edges[0] != edges[1]]
    rows, columns = np.hstack([edges, edges[::-1]])
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(n_locations,) * 2)
