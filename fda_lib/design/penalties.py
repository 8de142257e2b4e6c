"""The quadratic penalties on the columns of the prediction design.

Each penalty is scaled so that, as a prior precision, it gives its group of columns' contribution a
variance of about 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fda_lib.core.arrays import Bools, Floats
from fda_lib.design.matrix import Design

MIN_SHRUNK_LEVELS = 4  # shrinkage reduces risk only if n_levels >= 4 (James and Stein, 1961)
# The prior variance of the trend of a factor's offsets in a standardised covariate that the factor
# determines, divided by the offsets' variance about that trend. Heuristic: it is large, so that
# such a covariate's effect is estimated within levels.
TREND_VARIANCE_RATIO = 100.0
# An interaction is shrunk if some combination of its coefficients has a sampling variance above
# MAX_INTERACTION_VARIANCE prior variances. Heuristic: the slope of a group of about 10 subjects.
MAX_INTERACTION_VARIANCE = 0.05
# Its prior precision is at most that of one subject. Otherwise null locations would shrink a focal
# interaction so far that the robust fit would treat the group as outliers.
MAX_INTERACTION_PRECISION = 1.0

type _Block = tuple[list[int], Floats]  # column indices, and their penalty


class Predictor(NamedTuple):
    """A linear predictor: an intercept, then the design matrix times ``basis``."""

    basis: Floats  # (design column, predictor column)
    columns: Floats  # (row, column)
    penalties: Floats  # (group, column, column)
    max_precisions: Floats  # (group,): the largest multiple of each penalty at a location


def build_predictors(
    design: Design,
    matrix: Floats,
    is_within: Bools,
    spline_groups: Sequence[list[int]],
    step_indices: list[int],
) -> tuple[Predictor, Predictor]:
    """Build the predictors of the location and of the log scale from the centred ``matrix``.

    The location has the between-subject columns, and penalises splines, many-level factors and
    imprecise interactions. The log scale also has the steps and the within-subject terms, and
    penalises every column. Neither depends on the factors' reference levels.
    """
    variances = np.vecdot(matrix.T, matrix.T) / len(matrix)
    location_blocks = [
        (indices, np.eye(len(indices)) * variances[indices].sum()) for indices in spline_groups
    ]
    scale_blocks = location_blocks + [([k], np.diag(variances[[k]])) for k in step_indices]
    terms: dict[tuple[str, ...], list[int]] = {}
    for index, column in enumerate(design.terms.values()):
        terms.setdefault(tuple(name for name, _ in column), []).append(index)
    shrunk_factors = {
        name for name, factor in design.factors.items() if len(factor.levels) >= MIN_SHRUNK_LEVELS
    }
    covariate_indices = [
        index
        for names, indices in terms.items()
        for index in indices
        if shrunk_factors.isdisjoint(names) and not is_within[index]
    ]
    covariates = matrix[:, covariate_indices] / np.sqrt(variances[covariate_indices])
    interaction_blocks: list[_Block] = []
    scale_basis = _orthogonalize_interactions(design, matrix)
    for names, indices in terms.items():
        if len(names) == 1 and not design.factors[names[0]].levels:
            scale_blocks.append((indices, np.diag(variances[indices])))
            continue
        penalty, columns = _penalize_levels(design, indices), matrix @ scale_basis[:, indices]
        variance = np.trace(np.linalg.solve(penalty, columns.T @ columns)) / len(matrix)
        scale_blocks.append((indices, variance * penalty))
        if is_within[indices[0]]:
            continue
        if len(names) > 1 and _is_imprecise(design, matrix, indices, penalty):
            interaction_blocks.append((indices, penalty))
        elif len(names) == 1 and names[0] in shrunk_factors:
            indicators = matrix[:, indices] + design.means[indices]
            location_blocks.append((indices, variance * _penalize_offsets(indicators, covariates)))
    is_term, is_location = np.arange(len(is_within)) < len(design.terms), ~is_within
    is_location[step_indices] = False
    return (
        _build_predictor(
            matrix, np.eye(len(is_within)), is_location, location_blocks, interaction_blocks
        ),
        _build_predictor(matrix, scale_basis, ~is_within | is_term, scale_blocks),
    )


def _orthogonalize_interactions(design: Design, matrix: Floats) -> Floats:
    """Return the change of basis that makes interactions orthogonal to the terms of lower order.

    The coefficient of a main effect is then its average over levels, not its reference level's.
    """
    orders, basis = np.array([*map(len, design.terms.values())], int), np.eye(matrix.shape[1])
    for order in range(2, orders.max(initial=0) + 1):
        lower, current = np.flatnonzero(orders < order), np.flatnonzero(orders == order)
        basis[np.ix_(lower, current)] = -np.linalg.lstsq(matrix[:, lower], matrix[:, current])[0]
    return basis


def _penalize_levels(design: Design, indices: list[int]) -> Floats:
    """Return the precision of a term's coefficients, if its levels have independent unit priors."""
    all_columns, penalty = list(design.terms.values()), np.ones((len(indices), len(indices)))
    for position, (name, _) in enumerate(all_columns[indices[0]]):
        levels = np.array([all_columns[index][position][1] for index in indices])
        factor = design.factors[name]
        penalty *= (levels == levels[:, None]) - bool(factor.levels) / (len(set(levels)) + 1)
        if factor.scores is not None and factor.is_binary:
            penalty *= np.ptp(factor.scores[1]) ** 2 / 2
    return penalty


def _is_imprecise(design: Design, matrix: Floats, indices: list[int], penalty: Floats) -> bool:
    """Return whether a term rests on too few subjects, relative to the prior ``penalty``."""
    term_matrix = matrix[:, : len(design.terms)]
    covariance = np.linalg.pinv(term_matrix.T @ term_matrix, hermitian=True)
    variances = np.linalg.eigvals(covariance[np.ix_(indices, indices)] @ penalty).real
    return bool(variances.max() > MAX_INTERACTION_VARIANCE)


def _penalize_offsets(indicators: Floats, covariates: Floats) -> Floats:
    """Return the prior precision of a factor's offsets from its first level.

    The offsets may have a trend in the levels' mean ``covariates`` (Mundlak, 1978). Otherwise
    shrinkage would move that trend into the covariates' effects. A trend's prior variance is
    proportional to the factor's adjusted R² for the covariate.
    """
    indicators = np.column_stack([1 - indicators.sum(axis=1), indicators])
    counts, (n_rows, n_levels) = indicators.sum(axis=0), indicators.shape
    level_means = indicators.T @ covariates / counts[:, None]
    unexplained = (n_rows - counts @ level_means**2) / max(n_rows - n_levels, 1)
    trend_variances = TREND_VARIANCE_RATIO * np.maximum(1 - unexplained, 0)
    differences = level_means[1:] - level_means[0]
    covariance = np.eye(n_levels - 1) + 1 + (differences * trend_variances) @ differences.T
    return np.asarray(np.linalg.inv(covariance))


def _build_predictor(
    matrix: Floats,
    basis: Floats,
    is_used: Bools,
    blocks: Sequence[_Block],
    weak_blocks: Sequence[_Block] = (),
) -> Predictor:
    max_precisions = np.repeat([np.inf, MAX_INTERACTION_PRECISION], [len(blocks), len(weak_blocks)])
    blocks = [*blocks, *weak_blocks]
    positions, n_columns = np.cumsum(is_used), np.count_nonzero(is_used) + 1
    penalties = np.zeros((len(blocks), n_columns, n_columns))
    for penalty, (indices, block) in zip(penalties, blocks, strict=True):
        penalty[positions[indices, None], positions[indices]] = block
    columns = np.column_stack([np.ones(len(matrix)), matrix @ basis[:, is_used]])
    return Predictor(basis[:, is_used], columns, penalties, max_precisions)
