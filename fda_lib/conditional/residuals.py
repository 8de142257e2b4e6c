"""Held-out residual curves. For a Dask-backed response they are Dask arrays too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from fda_lib.conditional.band import extend_tied_tails, remove_false_bounds
from fda_lib.core.arrays import Bools, Floats, Ints, Seed
from fda_lib.core.parallel import map_blocks
from fda_lib.core.progress import track_progress
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.regression.cross_fitting import assign_folds
from fda_lib.regression.function_on_function import FunctionOnFunction
from fda_lib.regression.held_out import HeldOutBlocks
from fda_lib.regression.imputation import impute_missing
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import BaseRegression, fit_clone

# Cross-validation uses N_FOLDS folds, or leave-one-out for up to MAX_LEAVE_ONE_OUT_SUBJECTS
# subjects. Heuristic: holding out 10% of a larger sample barely inflates the residuals.
N_FOLDS, MAX_LEAVE_ONE_OUT_SUBJECTS = 10, 20
# Heuristic: a subject gives at most MAX_RELATIVE_CURVES times the median number of curves.
MAX_RELATIVE_CURVES = 2
# A series is refused if its residuals have a lag-1 autocorrelation above MAX_AUTOCORRELATION, and
# carry the information of under MIN_EFFECTIVE_CURVES independent curves. Heuristic: it separates
# simulated autoregressions whose 90% bands cover over 80% from those that cover under half.
MAX_AUTOCORRELATION, MIN_EFFECTIVE_CURVES = 0.5, 20


class ResidualCurves(NamedTuple):
    """The curves of the rows that have a held-out value, with missing values imputed."""

    row_indices: Ints  # sorted by subject, so that nothing depends on the order of the rows
    errors: Floats  # (curve, location), on the latent scale of the full-sample fit
    band_scores: Floats  # each curve's largest standardised error


class _Fold(NamedTuple):
    row_mask: Bools
    design: Floats


def fit_residual_curves(
    model: BaseRegression, sample: FunctionalSample, scaled: bool, random_state: Seed
) -> tuple[BaseRegression, ResidualCurves]:
    """Fit a clone to all of ``sample``, and return it with the held-out residual curves."""
    if isinstance(model, FunctionOnFunction):  # its held-out residuals have a closed form
        fitted_model = clone(model)
        order, residuals, scales, blocks = fitted_model._fit_sample(sample)
        band_errors = residuals / _compute_held_out_rms(residuals / scales, blocks)
        if scaled:
            residuals, band_errors = residuals / scales, band_errors / scales
    else:
        fitted_model = fit_clone(model, sample)
        latent_model = fitted_model.latent_model_
        fitted_model.latent_model_ = latent_model._replace(
            marginal=remove_false_bounds(latent_model.marginal, sample.layout.panels, sample.values)
        )
        residuals, band_errors = _cross_fit(fitted_model, sample, scaled, random_state)
        order = np.argsort(sample.subject_codes, kind="stable")
        residuals, band_errors = residuals[order], band_errors[order]
    if not (is_observed := np.asarray(~np.isnan(residuals).all(axis=1))).all():
        order, residuals, band_errors = (a[is_observed] for a in (order, residuals, band_errors))
    errors, band_errors = (impute_missing(a, add_noise=True) for a in (residuals, band_errors))
    if sample.row_dim == "time":
        _check_effective_length(errors)
    curves = ResidualCurves(order, errors, np.asarray(abs(band_errors).max(axis=1)))
    return fitted_model, _thin_repeat_visits(curves, sample.subject_codes[order])


def _check_effective_length(errors: Floats) -> None:
    """Raise if a series of residual curves is too short and persistent to estimate their spread."""
    squared_norm, product = (np.nansum(errors[1:] * other) for other in (errors[1:], errors[:-1]))
    correlation = min(float(product / (squared_norm + 1e-300)), 1.0)
    # The effective sample size for the variance of a first-order autoregression.
    n_effective = len(errors) * (1 - correlation**2) / (1 + correlation**2)
    if correlation > MAX_AUTOCORRELATION and n_effective < MIN_EFFECTIVE_CURVES:
        raise ValueError(
            f"A series needs the equivalent of {MIN_EFFECTIVE_CURVES} independent curves, but its "
            f"{len(errors)} residual curves have an autocorrelation of {correlation:.2f}, which "
            f"leaves {n_effective:.0f}. Use a longer series, or model its changes, Y.diff('time')."
        )


def _thin_repeat_visits(curves: ResidualCurves, subject_codes: Ints) -> ResidualCurves:
    """Limit each subject's number of curves, keeping evenly spaced ranks of its band scores."""
    _, starts, counts = np.unique(subject_codes, return_index=True, return_counts=True)
    max_count = int(MAX_RELATIVE_CURVES * np.median(counts))
    if counts.max() <= max_count:
        return curves
    is_retained = np.repeat(counts <= max_count, counts)
    for start, count in zip(starts[counts > max_count], counts[counts > max_count], strict=True):
        ranks = ((np.arange(max_count) + 0.5) * count / max_count).astype(int)
        is_retained[start + np.argsort(curves.band_scores[start : start + count])[ranks]] = True
    return ResidualCurves._make(array[is_retained] for array in curves)


def _cross_fit(
    fitted_model: BaseRegression, sample: FunctionalSample, scaled: bool, random_state: Seed
) -> tuple[Floats, Floats]:
    """Return the (row, location) residuals and band errors, each from a fit without the row."""
    n_subjects = sample.n_subjects
    n_folds = n_subjects if n_subjects <= MAX_LEAVE_ONE_OUT_SUBJECTS else N_FOLDS
    fold_codes = assign_folds(fitted_model, sample, n_folds, random_state)[sample.subject_codes]
    marginal = fitted_model.latent_model_.marginal
    folds, residual_models, band_models = [], [], []
    for code in track_progress(np.unique(fold_codes[fold_codes >= 0]), "Folds"):
        row_mask = fold_codes == code
        fold_fit = fit_clone(fitted_model, sample.select_rows(~row_mask))
        design = fold_fit.design_.transform(sample.select_rows(row_mask).X, warn=False)
        folds.append(_Fold(row_mask, design))
        # The full-sample marginal maps the residuals back to the observed values. The band is
        # scored on the fold's own marginal and residual sd, as a new subject would be.
        latent_model = fold_fit.latent_model_
        residual_models.append(latent_model._replace(marginal=marginal))
        band_marginal = extend_tied_tails(latent_model.marginal, sample.layout.panels, marginal)
        band_models.append(latent_model._replace(marginal=band_marginal))
    evaluate_folds = partial(_evaluate_folds, folds, scaled)
    return (
        map_blocks(
            partial(evaluate_folds, LatentModel.compute_residuals), sample.values, *residual_models
        ),
        map_blocks(partial(evaluate_folds, _compute_band_errors), sample.values, *band_models),
    )


def _evaluate_folds(
    folds: Sequence[_Fold],
    scaled: bool,
    function: Callable[[LatentModel, Floats, Floats], Floats],
    values: Floats,
    *models: LatentModel,
) -> Floats:
    errors = np.full(values.shape, np.nan)
    for (row_mask, design), model in zip(folds, models, strict=True):
        scales = model.predict_relative_scale(design) if scaled else 1
        errors[row_mask] = function(model, design, values[row_mask]) / scales
    return errors


def _compute_band_errors(model: LatentModel, design: Floats, values: Floats) -> Floats:
    return model.compute_residuals(design, values) / (model.residual_sd + 1e-300)


def _compute_held_out_rms(residuals: Floats, blocks: HeldOutBlocks) -> Floats:
    """Return the RMS of the residuals outside each row's block, or NaN if it is 0."""
    squares = blocks.sum_other_rows(np.nan_to_num(residuals**2, copy=False))
    counts = blocks.sum_other_rows(np.isfinite(residuals))
    return np.asarray(np.sqrt(np.where(squares > 0, squares, np.nan) / np.maximum(counts, 1e-9)))
