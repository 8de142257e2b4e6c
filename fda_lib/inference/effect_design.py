"""The design of a copula model's effect: a changed covariate enters in its own units too.

A covariate's normal scores are a noisy function of its values. A spline of them approximates even
a straight line poorly, which biases the difference between two values by several percent.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from fda_lib.core.arrays import Floats
from fda_lib.design.matrix import Design
from fda_lib.design.splines import MIN_SINGULAR_VALUE, NaturalSplineBasis, standardize_columns
from fda_lib.inputs.sample import FunctionalSample

# Heuristic: the spline has n_subjects**KNOT_GROWTH_EXPONENT inner knots, the usual rate for a
# smooth function.
KNOT_GROWTH_EXPONENT = 0.2
# Heuristic: with fewer than MIN_SUBJECTS_PER_COLUMN subjects per column, the bias that an
# additional column could remove is far below the standard error.
MIN_SUBJECTS_PER_COLUMN = 5
# A ranked column is added only if it multiplies the effect's variance by at most
# MAX_VARIANCE_INFLATION. Heuristic: the factor is about 1.4 between interior values of a uniform
# covariate, and over 5 between its extremes, whose normal scores depend on the sample size.
MAX_VARIANCE_INFLATION = 4.0


type Change = Mapping[str, tuple[Any, Any]]


def build_effect_matrices(design: Design, change: Change, sample: FunctionalSample) -> Floats:
    """Return the (3, row, column) design of the sample, and of the two settings of ``change``.

    Ranked factors of the changed variables become linear, with splines in their own units.
    Their ranked terms follow as nuisance columns, so that the model's own effect is represented.
    """
    n_subjects = sample.n_subjects
    factor_names = {
        name
        for name, factor in design.factors.items()
        if factor.scores is not None and name in design.find_factors(change)
        if not _is_adjusted_by_level(design.nuisance_splines.get(name), factor.scores)
    }
    rank_matrices = matrices = _transform_settings(design, change, sample, warn=True)
    if factor_names:
        linearized_design = _linearize_factors(design, factor_names, n_subjects)
        matrices = _transform_settings(linearized_design, change, sample, warn=False)
    if not factor_names or not _has_full_rank(matrices[0]):
        return rank_matrices
    for index, term in enumerate(design.terms.values()):
        if factor_names.isdisjoint(name for name, _ in term):
            continue
        augmented_matrices = np.dstack([matrices, rank_matrices[..., index]])
        if (
            n_subjects >= MIN_SUBJECTS_PER_COLUMN * augmented_matrices.shape[2]
            and _has_full_rank(augmented_matrices[0])
            and _compute_variance(augmented_matrices)
            <= MAX_VARIANCE_INFLATION * _compute_variance(matrices)
        ):
            matrices = augmented_matrices
    return matrices


def _is_adjusted_by_level(spline: NaturalSplineBasis | None, score_table: Floats) -> bool:
    """Return whether the spline spans every value, or lacks columns that other terms span."""
    if spline is None:
        return False
    n_knots, n_columns = spline.rotation.shape
    return bool(n_knots == score_table.shape[1] or n_columns < n_knots - 2)


def _transform_settings(
    design: Design, change: Change, sample: FunctionalSample, warn: bool
) -> Floats:
    settings = [{}, *({key: values[k] for key, values in change.items()} for k in (0, 1))]
    transform = partial(design.transform_counterfactual, sample.X, sample.subject_codes, warn=warn)
    matrices = np.stack([transform(setting) for setting in settings])
    return np.asarray(matrices - matrices[0].mean(axis=0))


def _linearize_factors(design: Design, names: Collection[str], n_subjects: int) -> Design:
    """Replace each factor's score table by its chord, and its spline by one over all values."""
    factors, splines = dict(design.factors), dict(design.nuisance_splines)
    for name in names:
        score_table = factors[name].scores
        assert score_table is not None
        chord = score_table[:, [0, -1]]
        factors[name] = replace(factors[name], scores=chord)
        if spline := splines.get(name):
            linear_scores = np.interp(score_table[0], chord[0], chord[1])
            n_inner_knots = min(spline.rotation.shape[1], int(n_subjects**KNOT_GROWTH_EXPONENT))
            probabilities = np.r_[0, (np.arange(n_inner_knots) + 0.5) / n_inner_knots, 1]
            knots = np.unique(
                np.interp(special.ndtri(probabilities), score_table[1], linear_scores)
            )
            splines[name] = NaturalSplineBasis.from_knots(np.r_[linear_scores, knots], knots)
    return replace(design, factors=factors, nuisance_splines=splines, means=np.zeros(1))


def _has_full_rank(matrix: Floats) -> bool:
    return bool(np.linalg.svdvals(standardize_columns(matrix))[-1] > MIN_SINGULAR_VALUE)


def _compute_variance(matrices: Floats) -> float:
    """Return the variance of the mean effect by least squares, for noise of unit variance."""
    weights = (matrices[2] - matrices[1]).mean(axis=0) @ np.linalg.pinv(matrices[0])
    return float(weights @ weights)
