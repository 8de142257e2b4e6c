"""Empirical Bayes ridge regression of many locations on one design.

Each location's coefficients are a shared component plus a location-specific deviation. Each
group of columns has one prior variance for the shared part and one for the deviations.
"""

from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Floats, compiled, compiled_helper
from fda_lib.core.linalg import invert_in_place

MAX_ITERATIONS = 12
# Iteration stops when each group's degrees of freedom change by less than TOLERANCE.
TOLERANCE = 0.02
MIN_PRECISION, MAX_PRECISION = 1e-4, 1e6
JITTER = 1e-8  # added to the diagonal, so that a singular Gram matrix is invertible
# The weak penalty is at most WEAK_PENALTY_FRACTION times the default penalty, and gives each group
# a prior variance of at least the residual variance. Heuristic.
WEAK_PENALTY_FRACTION = 0.1


class HierarchicalPrior(NamedTuple):
    """The shared coefficients, and the ridge penalties on each location's deviation from them.

    Penalties are (column, column) prior precisions, times the residual variance.
    """

    shared: Floats
    unshrunk: Floats  # the least squares estimate of `shared`, which deviations are measured from
    shared_penalty: Floats
    penalty: Floats
    weak_penalty: Floats  # for an atypical location, as at a focal effect
    log_determinant_ratio: float  # of the weak penalty to the default one


def invert_penalized_gram(gram: Floats, penalty: Floats) -> Floats:
    """Invert ``gram + penalty``, which may be singular."""
    inverse = np.add(gram, penalty, order="C")
    inverse.flat[:: len(gram) + 1] += JITTER
    invert_in_place(inverse[None])
    return inverse


def select_precisions(
    columns: Floats, responses: Floats, penalties: Floats, n_subjects: float, sparsity: float
) -> Floats:
    """Maximise the marginal likelihood over each penalty's multiple (MacKay, 1992).

    ``responses`` is (row, response). ``sparsity`` is a number of degrees of freedom subtracted
    from each group, so that groups with weak evidence are shrunk to 0.
    """
    cross_products, sum_of_squares = columns.T @ responses, float((responses**2).sum())
    if not len(penalties) or sum_of_squares < 1e-12:
        return np.full(len(penalties), MAX_PRECISION)
    gram, ranks = columns.T @ columns, _count_penalized_columns(penalties)
    precisions, products = np.ones(len(penalties)), cross_products @ cross_products.T
    _iterate_precisions(
        precisions, gram, products, sum_of_squares, penalties, ranks, n_subjects, sparsity
    )
    return precisions


@compiled
def _iterate_precisions(
    precisions: Floats,
    gram: Floats,
    products: Floats,
    sum_of_squares: float,
    penalties: Floats,
    ranks: Floats,
    n_subjects: float,
    sparsity: float,
) -> None:
    """Update ``precisions`` in place."""
    n_groups, size, _ = penalties.shape
    matrices, previous_df = np.empty((3, size, size)), np.empty(n_groups)
    inverse, half_products, coefficient_products = matrices[0], matrices[1], matrices[2]
    for iteration in range(MAX_ITERATIONS):
        for j in range(size):
            for k in range(size):
                penalty = JITTER if j == k else 0.0
                for group in range(n_groups):
                    penalty += precisions[group] * penalties[group, j, k]
                inverse[j, k] = gram[j, k] + penalty
        invert_in_place(matrices[:1])
        np.dot(inverse, products, half_products)
        np.dot(half_products, inverse, coefficient_products)
        residual_sum_of_squares = (
            sum_of_squares
            - 2 * _trace_product(inverse, products)
            + _trace_product(gram, coefficient_products)
        )
        variance = max(residual_sum_of_squares, 1e-12 * sum_of_squares) / max(
            n_subjects - _trace_product(inverse, gram), 1.0
        )
        has_converged = iteration > 0
        for group in range(n_groups):
            penalized_df = precisions[group] * _trace_product(penalties[group], inverse)
            degrees_of_freedom = max(ranks[group] - penalized_df, 1e-9)
            squared_norm = _trace_product(penalties[group], coefficient_products) + 1e-100
            precision = (degrees_of_freedom + sparsity) * variance / squared_norm
            precisions[group] = min(max(precision, MIN_PRECISION), MAX_PRECISION)
            has_converged &= abs(degrees_of_freedom - previous_df[group]) < TOLERANCE
            previous_df[group] = degrees_of_freedom
        if has_converged:
            break


@compiled_helper
def _trace_product(first: Floats, second: Floats) -> float:
    """Compute the trace of the product of two symmetric matrices."""
    total = 0.0
    for j in range(len(first)):
        for k in range(len(first)):
            total += first[j, k] * second[j, k]
    return total


def _count_penalized_columns(penalties: Floats) -> Floats:
    return np.asarray((np.diagonal(penalties, axis1=1, axis2=2) > 0).sum(axis=1))


def fit_hierarchical_prior(
    columns: Floats,
    responses: Floats,
    penalties: Floats,
    n_subjects: float,
    sparsity: tuple[float, float] = (0.0, 0.0),
    max_precisions: Floats | float = np.inf,
) -> HierarchicalPrior:
    """Fit the prior to (row, location) ``responses``. Rows are weighted already.

    ``sparsity`` is passed to ``select_precisions``: for the shared component, then the deviations.
    ``max_precisions`` limits each group's precision for the deviations.
    """
    mean, gram = responses.mean(axis=1, keepdims=True), columns.T @ columns
    shared_precisions, deviation_precisions = (
        select_precisions(columns, component, penalties, n_subjects, group_sparsity)
        for component, group_sparsity in zip((mean, responses - mean), sparsity, strict=True)
    )
    deviation_precisions = np.minimum(deviation_precisions, max_precisions)
    cross_products = columns.T @ mean[:, 0]
    weak_precisions = np.minimum(WEAK_PENALTY_FRACTION * deviation_precisions, 1)
    shared_penalty, penalty, weak_penalty = np.einsum(
        "pg,gjk->pjk", [shared_precisions, deviation_precisions, weak_precisions], penalties
    )
    return HierarchicalPrior(
        shared=invert_penalized_gram(gram, shared_penalty) @ cross_products,
        unshrunk=invert_penalized_gram(gram, 1e-3 * weak_penalty) @ cross_products,
        shared_penalty=shared_penalty,
        penalty=penalty,
        weak_penalty=weak_penalty,
        log_determinant_ratio=float(
            _count_penalized_columns(penalties) @ np.log(weak_precisions / deviation_precisions)
        ),
    )
