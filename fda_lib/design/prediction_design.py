"""The prediction design: smooth in each numeric covariate, with no subject-level values.

Coefficients use each covariate's exact normal scores, which are non-smooth and store the training
values. Predictions use the covariate itself, its logarithm, or coarsened normal scores.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from fda_lib.core.arrays import Bools, Floats, Ints
from fda_lib.design.change_points import ChangePointDetector
from fda_lib.design.factors import Factor
from fda_lib.design.longitudinal import SubjectDecomposition
from fda_lib.design.matrix import Design, get_spline_key
from fda_lib.design.penalties import Predictor, build_predictors
from fda_lib.design.prediction_splines import build_spline, get_unit_spline
from fda_lib.design.terms import Column, multiply_columns

MIN_GROUP_SUBJECTS = 3  # the minimum number of subjects averaged into a stored covariate value
MAX_GROUPS = 128
LOG_OFFSET = 0.1  # added before the logarithm, as a fraction of the covariate's range
# The maximum column count of one spline, and of all main effects' or one interaction's splines.
MAX_SPLINE_COLUMNS, MAX_TOTAL_SPLINE_COLUMNS = 5, 30
# Heuristic: normal scores give non-smooth predictions, so they are selected only if they reduce the
# log residual variance by at least NORMAL_SCORE_MARGIN + 4 / n_subjects.
NORMAL_SCORE_MARGIN = 0.03
# The prior precision of the spline with which covariate scales are compared. It corresponds to
# nonlinear effects of about 0.2 residual sds.
SELECTION_PRECISION = 30.0


class PilotFit(NamedTuple):
    """The rank-based fit to a subsample of locations, from which the design is selected."""

    design: Design
    matrix: Floats
    subject_codes: Ints
    responses: Floats  # (location, row): on the latent scale, minus the within-subject effects
    missing: Bools  # where `responses` is imputed


class PredictionDesign(NamedTuple):
    """A design, with its centred training matrix as for new scans."""

    design: Design
    matrix: Floats
    is_within: Bools  # (column,)
    location: Predictor
    scale: Predictor


def _average_groups(factor: Factor, values: Floats, subject_codes: Ints) -> Floats:
    """Tabulate the factor's scores at the means of groups of consecutive order statistics."""
    sorted_x = np.sort(values)
    scores = factor.compute_scores(sorted_x)
    group_size = (MIN_GROUP_SUBJECTS - 1) * int(np.bincount(subject_codes).max()) + 1
    n_groups = max(len(values) // group_size, 2)
    group_starts = np.arange(n_groups) * len(values) // n_groups
    if n_groups > MAX_GROUPS:  # evenly spaced in score, so that the tails keep small groups
        target_scores = np.linspace(scores[0], scores[group_starts[-1]], MAX_GROUPS)
        group_starts = group_starts[
            np.unique(np.searchsorted(scores[group_starts], target_scores).clip(max=n_groups - 1))
        ]
    score_table = np.add.reduceat([sorted_x, scores], group_starts, axis=1) / np.diff(
        [*group_starts, len(values)]
    )
    is_distinct = np.r_[True, np.diff(score_table[1]) > 1e-9]
    return np.asarray(score_table[:, is_distinct])


def _tabulate_smooth_scales(coarsened: Floats, values: Floats) -> list[Floats]:
    """Return standardised linear and logarithmic score tables over the range of ``coarsened``."""
    fractions = np.linspace(0, 1, MAX_GROUPS)
    knots, score_tables = coarsened[0, 0] + fractions * np.ptp(coarsened[0]), []
    for scores in (fractions, np.log(fractions + LOG_OFFSET)):
        observed_scores = np.interp(values, knots, scores)
        score_tables.append(
            np.stack([knots, (scores - observed_scores.mean()) / observed_scores.std()])
        )
    return score_tables


def _get_ranked_covariates(design: Design, columns: Mapping[str, pd.Series]) -> dict[str, Floats]:
    """Return the raw values of each ranked factor with more than two values."""
    return {
        name: replace(factor, scores=None).encode(columns)[:, 0]
        for name, factor in design.factors.items()
        if factor.scores is not None and factor.scores.shape[1] > 2
    }


def _replace_scores(factor: Factor, table: Floats) -> Factor:
    """Replace ``factor.scores`` with ``table``, preserving the extrapolation tolerance."""
    slope = factor.normal_tail_slope or float(factor.compute_tail_slopes().min())
    return replace(factor, scores=table, normal_tail_slope=slope)


def coarsen_design(design: Design, X: pd.DataFrame, subject_codes: Ints) -> Design:
    """Return ``design`` with score tables of group means, which store no subject-level value."""
    factors = dict(design.factors)
    for name, values in _get_ranked_covariates(design, design._select_columns(X)).items():
        score_table = _average_groups(factors[name], values, subject_codes)
        factors[name] = _replace_scores(factors[name], score_table)
    return replace(design, factors=factors)


def find_within_columns(design: Design) -> Bools:
    """Find the within-subject terms, and the nuisance columns of the time-varying covariates."""
    splines = [
        np.full(spline.rotation.shape[1], design._is_within(name))
        for name, spline in design.nuisance_splines.items()
    ]
    return np.concatenate([design.is_within, *splines, np.ones(len(design.nuisance_columns), bool)])


def select_prediction_design(pilot: PilotFit, X: pd.DataFrame) -> PredictionDesign:
    """Select each ranked covariate's scale, and add its splines.

    The within-subject columns keep their order.
    """
    design, subject_codes = pilot.design, pilot.subject_codes
    columns, factors = design._select_columns(X), dict(design.factors)
    covariates = _get_ranked_covariates(design, columns)
    encodings = {
        name: factor.compute_scores(covariates[name])[:, None]
        if name in covariates
        else factor.encode(columns)
        for name, factor in factors.items()
    }
    selector = _ScaleSelector(pilot, design.decomposition.apply(encodings, subject_codes))
    detector = ChangePointDetector(
        selector.columns.T,
        1 + int((~design.is_within).sum()),
        selector.responses,
        pilot.missing,
    )
    main_effects = [name for name in covariates if ((name, 0),) in design.terms.values()]
    max_columns = min(MAX_SPLINE_COLUMNS, MAX_TOTAL_SPLINE_COLUMNS // max(len(main_effects), 1))
    splines = {
        name: spline for name, spline in design.nuisance_splines.items() if design._is_within(name)
    }
    start_index = len(design.terms) + sum(spline.rotation.shape[1] for spline in splines.values())
    spline_groups, step_indices, interactions = [], [], []
    for name, values in covariates.items():
        n_columns = min(max_columns, len(np.unique(values)) - 2) if name in main_effects else 0
        table = selector.select_table(name, values, n_columns)
        factors[name] = _replace_scores(factors[name], table)
        scores = factors[name].compute_scores(values)
        encodings[name] = scores[:, None]
        if n_columns:
            spline = build_spline(table[1, 0], table[1, -1], scores, n_columns)
            splines[name] = detector.append_step(spline, scores)
            spline_groups.append(list(range(start_index, start_index + n_columns)))
            start_index += splines[name].rotation.shape[1]
            if splines[name] is not spline:
                step_indices.append(start_index - 1)
            interactions += _list_spline_interactions(design, name, n_columns)

    decomposition = SubjectDecomposition.fit(design.decomposition.roles, encodings, subject_codes)
    design = replace(design, factors=factors, nuisance_splines=splines, decomposition=decomposition)
    is_within, nuisance_columns = find_within_columns(design), design.nuisance_columns
    for interaction in interactions:
        spline_groups.append(list(range(len(is_within), len(is_within) + len(interaction))))
        is_within = np.append(is_within, np.zeros(len(interaction), bool))
        nuisance_columns += interaction
    design = replace(design, nuisance_columns=nuisance_columns)
    matrix = design._assemble_matrix(decomposition.apply(encodings, None), len(X))
    design = replace(design, means=matrix.mean(axis=0))
    matrix -= design.means
    location, scale = build_predictors(design, matrix, is_within, spline_groups, step_indices)
    return PredictionDesign(design, matrix, is_within, location, scale)


def _list_spline_interactions(
    design: Design, name: str, n_columns: int
) -> list[tuple[Column, ...]]:
    """List the columns of each level's own curve, for each factor that interacts with ``name``.

    Every level has them, so that the fit does not depend on the reference level. A numeric factor
    with two values counts as categorical.
    """
    terms = {frozenset(factor for factor, _ in column) for column in design.terms.values()}
    interactions: list[tuple[Column, ...]] = []
    for other, factor in design.factors.items():
        n_levels = len(factor.levels) or int(factor.is_binary)
        if n_levels and frozenset((name, other)) in terms and not design._is_within(other):
            n_curves = min(n_columns, max(MAX_TOTAL_SPLINE_COLUMNS // n_levels, 1))
            interactions.append(
                tuple(
                    ((get_spline_key(name), column), (other, level))
                    for level in range(n_levels)
                    for column in range(n_curves)
                )
            )
    return interactions


class _ScaleSelector:
    """Compares a covariate's scales, with the other covariates as in the pilot fit."""

    def __init__(self, pilot: PilotFit, encodings: Mapping[str, Floats]) -> None:
        design, codes = pilot.design, pilot.subject_codes
        self.design, self.subject_codes, self.encodings = design, codes, encodings
        self.sqrt_weights = np.bincount(codes)[codes] ** -0.5
        self.responses = pilot.responses * self.sqrt_weights
        self.total_squares = np.vecdot(self.responses, self.responses)
        is_between = ~find_within_columns(design)
        self.columns = np.vstack([np.ones(len(codes)), pilot.matrix.T[is_between]])
        self.columns *= self.sqrt_weights
        splines = [
            ((name, column),)
            for name, spline in design.nuisance_splines.items()
            for column in range(spline.rotation.shape[1])
        ]
        all_columns = [*design.terms.values(), *splines]
        self.column_factors = [{}, *(dict(all_columns[k]) for k in np.flatnonzero(is_between))]

    def select_table(self, name: str, values: Floats, n_columns: int) -> Floats:
        """Return the score table of ``name``: coarsened normal scores, or a smooth scale."""
        factor, n_subjects = self.design.factors[name], self.subject_codes.max() + 1
        ranked_table = _average_groups(factor, values, self.subject_codes)
        linear_table, log_table = _tabulate_smooth_scales(ranked_table, values)
        ranked_loss, linear_loss, log_loss = self._compute_losses(
            name, values, [ranked_table, linear_table, log_table], n_columns
        )
        if ranked_loss + NORMAL_SCORE_MARGIN + 4 / n_subjects <= min(linear_loss, log_loss):
            return ranked_table
        # Average the two scales by likelihood, so that the result is continuous in the data.
        log_scale_weight = expit((linear_loss - log_loss) * n_subjects / 2)
        return np.asarray(linear_table + log_scale_weight * (log_table - linear_table))

    def _compute_losses(
        self, name: str, values: Floats, tables: list[Floats], n_columns: int
    ) -> Floats:
        """Compute the mean log residual variance with each of the score ``tables``."""
        factor, n_rows = self.design.factors[name], len(values)
        scores = np.array([replace(factor, scores=t).compute_scores(values) for t in tables])
        terms = [
            tuple(item for item in column if item[0] != name)
            for column, is_within in zip(
                self.design.terms.values(), self.design.is_within, strict=True
            )
            if name in dict(column) and not is_within
        ]
        cofactors = [
            multiply_columns([term], self.encodings, n_rows)[:, 0] if term else np.ones(n_rows)
            for term in terms
        ]
        columns = scores[:, None] * np.reshape(cofactors, (-1, n_rows))
        if n_columns:
            lows, highs = np.array([table[1, [0, -1]] for table in tables]).T[..., None]
            splines = get_unit_spline(n_columns)(((scores - lows) / (highs - lows)).ravel())
            splines = np.ascontiguousarray(splines.reshape(len(tables), n_rows, -1).mT)
            centered = scores - scores.mean(axis=1, keepdims=True)
            splines -= splines.mean(axis=2, keepdims=True)
            slopes = np.matvec(splines, centered) / np.vecdot(centered, centered)[:, None]
            splines -= slopes[..., None] * centered[:, None]
            variances = np.vecdot(splines, splines).sum(axis=1) / n_rows
            splines /= np.sqrt(variances)[:, None, None]
            columns = np.concatenate([columns, splines], axis=1)
        others = self.columns[[name not in factors for factors in self.column_factors]]
        columns = np.concatenate(
            [np.broadcast_to(others, (len(tables), *others.shape)), columns * self.sqrt_weights],
            axis=1,
        )
        precisions = np.repeat(
            [1e-8, SELECTION_PRECISION], [columns.shape[1] - n_columns, n_columns]
        )
        cross_products = columns @ self.responses.T
        coefficients = np.linalg.inv(columns @ columns.mT + np.diag(precisions)) @ cross_products
        residual_squares = self.total_squares - (cross_products * coefficients).sum(axis=1)
        return np.asarray(np.log(np.maximum(residual_squares, 1e-12)).mean(axis=1))
