"""The conditional distribution of a whole curve, after Hörmann, Kuenzer and Rice (2022)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fda_lib.conditional.band import extend_tied_tails
from fda_lib.conditional.residuals import fit_residual_curves
from fda_lib.core.arrays import Floats, Seed, compute_principal_axes
from fda_lib.core.parallel import (
    CHUNK_VALUES,
    is_lazy,
    join_blocks,
    map_blocks,
    map_threads,
    rechunk_by_location,
    split_blocks,
)
from fda_lib.core.progress import report_progress, track_progress
from fda_lib.core.validation import (
    check_choice,
    check_open_unit_interval,
    check_positive_integer,
    warn,
)
from fda_lib.events.curves import CurveBatch, map_curves
from fda_lib.events.sets import apply_functional, as_event
from fda_lib.inputs.rows import Covariates
from fda_lib.inputs.sample import check_gridded
from fda_lib.regression.disclosure import find_subspace_disclosure
from fda_lib.regression.function_on_function import FunctionOnFunction
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import (
    BaseRegression,
    build_prediction_target,
    build_training_sample,
    check_regression,
    get_prediction_coords,
)
from fda_lib.regression.ridge import RidgeSolver, fit_log_scale

# The rank of the Gaussian curves is computed from RANK_CHECK_DRAWS of them. If those are linearly
# independent, it is taken to be full, which can only overstate the risk of disclosure.
RANK_CHECK_DRAWS = 256
# The rows are predicted again for each block of draws, so blocks are large. Heuristic: 256 MB.
DRAW_BLOCK_VALUES = 2**25


class _Rows(NamedTuple):
    """The rows that a distribution is conditioned on."""

    design: Floats
    scales: Floats  # (row, 1): the relative scale that all locations share
    scaled: bool

    def predict_location_scale(self, model: LatentModel) -> tuple[Floats, Floats]:
        scales = self.scales * (model.predict_relative_scale(self.design) if self.scaled else 1)
        return model.predict_location(self.design), scales

    def add_errors(self, errors: Floats, model: LatentModel) -> Floats:
        """Return the (row, location) responses that have these latent ``errors``."""
        locations, scales = self.predict_location_scale(model)
        return model.marginal.to_response(locations + scales * errors)

    def select_rows(self, indices: Any) -> _Rows:
        return _Rows(self.design[indices], self.scales[indices], self.scaled)


class ConditionalDistribution(BaseEstimator):  # type: ignore[misc]
    r""":math:`P(Y \in A \mid X)`, from a regression's prediction plus its residual curves.

    Over a :class:`CopulaRegression` the curves are drawn on the latent scale and mapped back.
    The residuals are held out, so they are as large as a new subject's: a regression on scalars
    is fitted again without each of 10 folds. Only the truncated operator's are in-sample, as in
    Hörmann, Kuenzer and Rice. For a Dask-backed response they stay lazy, so each call reads it
    again.

    Parameters
    ----------
    model : regression
        Any of the library's regressions. It is copied and not changed.
    method : {"empirical", "gaussian"}
        ``"empirical"`` adds each residual curve in turn. ``"gaussian"`` adds ``n_draws`` Gaussian
        curves that have their covariance.
    scaled : bool
        Model the residual scale as a function of the covariates, if that predicts it better than
        a constant. Hörmann, Kuenzer and Rice use a constant scale.
    n_draws : int
        The number of Gaussian curves.
    random_state : int, numpy.random.Generator or None
        Seeds the folds and the Gaussian curves.

    References
    ----------
    Hörmann, Kuenzer and Rice (2022), Electronic Journal of Statistics 16, 5751-5778.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> distribution = fda.ConditionalDistribution(fda.CopulaRegression()).fit(study.X, study.Y)
    >>> event = fda.events.LevelSet(0.45, fraction=0.2, side="below", at_least=True)
    >>> distribution.probability(study.X.head(3), event).dims
    ('subject',)
    """

    model_: BaseRegression
    error_curves_: Floats
    band_scores_: Floats | None  # None if it was loaded from a format 1 file
    log_scale_coef_: Floats  # nonzero only if the regression's own scale is constant
    disclosure_risk_: str | None

    def __init__(
        self,
        model: BaseRegression,
        method: Literal["empirical", "gaussian"] = "empirical",
        *,
        scaled: bool = True,
        n_draws: int = 2000,
        random_state: Seed = 0,
    ) -> None:
        self.model = model
        self.method = method
        self.scaled = scaled
        self.n_draws = n_draws
        self.random_state = random_state

    @report_progress
    def fit(self, X: Covariates, Y: xr.DataArray) -> Self:
        """Fit the regression, and keep its residual curves.

        Parameters
        ----------
        X : pandas.DataFrame, xarray.DataArray or xarray.Dataset
            Covariates, in the form that the regression takes.
        Y : xarray.DataArray
            Responses, as ``(subject, *locations)`` or ``(time, *locations)``.

        Returns
        -------
        self
            The fitted distribution.
        """
        check_regression(self.model)
        check_choice("method", self.method, ["empirical", "gaussian"])
        check_positive_integer("n_draws", self.n_draws)
        sample = build_training_sample(self.model, X, Y)
        check_gridded(sample)
        model, (row_indices, errors, band_scores) = fit_residual_curves(
            self.model, sample, self.scaled, self.random_state
        )
        design = model.design_.transform(sample.X, warn=False)[row_indices]
        self.model_, self.log_scale_coef_ = model, np.zeros(design.shape[1])
        # FunctionOnFunction has already tested for this scale model.
        has_scale = (
            isinstance(model, FunctionOnFunction) or model.latent_model_.log_scale_slopes.size
        )
        if self.scaled and not has_scale:
            self.log_scale_coef_, scales = fit_log_scale(
                RidgeSolver(design), errors / _compute_rms(errors)
            )
            errors, band_scores = errors / scales[:, None], band_scores / scales
        log_scales = design @ self.log_scale_coef_
        self.log_scale_limits_ = np.array([log_scales.min(), log_scales.max()])
        self.band_scores_ = np.sort(band_scores)
        self.disclosure_risk_ = "It holds every subject's residual curve."
        if self.method == "gaussian":
            rng, max_rank = np.random.default_rng(self.random_state), min(errors.shape)
            errors = rng.normal(0, len(errors) ** -0.5, (self.n_draws, len(errors))) @ errors
            rank = len(compute_principal_axes(np.asarray(errors[:RANK_CHECK_DRAWS]))[1])
            rank = max_rank if rank == min(RANK_CHECK_DRAWS, self.n_draws) else rank
            n_subjects = len(np.unique(sample.subject_codes[row_indices]))
            self.disclosure_risk_ = find_subspace_disclosure(rank, n_subjects)
        self.error_curves_ = errors
        return self

    @report_progress
    def probability(self, X: Covariates, event: Any) -> xr.DataArray:
        """Estimate the probability of an event for each row of ``X``.

        Parameters
        ----------
        X : pandas.DataFrame, xarray.DataArray or xarray.Dataset
            Covariates, in the form that the regression takes.
        event : event, callable, sequence or mapping
            One of :mod:`fda_lib.events`, your own function of curves, or several of these.

        Returns
        -------
        xarray.DataArray
            ``(subject,)``, or ``(subject, event)`` for a sequence or a mapping.
        """
        check_is_fitted(self)
        is_collection = isinstance(event, Mapping | Sequence)
        events = event if is_collection else [event]
        events_by_name = events if isinstance(events, Mapping) else dict(enumerate(events))
        layout = self.model_.layout_
        predicates = [as_event(item).build_predicate(layout) for item in events_by_name.values()]
        probabilities = self._reduce_draws(
            X, lambda curves: np.dstack([predicate(curves) for predicate in predicates]), np.mean
        )
        coords = {**get_prediction_coords(self.model_, X), "event": list(events_by_name)}
        result = xr.DataArray(probabilities, coords, list(coords), "probability")
        return result if is_collection else result.isel(event=0, drop=True)

    @report_progress
    def quantile(
        self, X: Covariates, q: Any, functional: Callable[[xr.DataArray], Any] | None = None
    ) -> xr.DataArray:
        """Estimate conditional quantiles of the curve, or of a functional of it.

        Parameters
        ----------
        X : pandas.DataFrame, xarray.DataArray or xarray.Dataset
            Covariates, in the form that the regression takes.
        q : float or sequence of float
            Probabilities. A sequence adds a leading ``quantile`` dimension.
        functional : callable, optional
            One number for each curve, such as ``lambda y: y.max("hour")``.

        Returns
        -------
        xarray.DataArray
            ``(subject, *locations)``, or ``(subject,)`` with a ``functional``.
        """
        check_is_fitted(self)
        probabilities, layout = np.atleast_1d(q), self.model_.layout_
        for probability in probabilities:
            check_open_unit_interval("q", probability)
        if functional is None:
            (errors,) = join_blocks(
                lambda block: (np.quantile(block, probabilities, 0).T,), self.error_curves_
            )
            curves = self._add_errors(X, errors.T, self.model_.latent_model_)
            result = xr.concat(curves, pd.Index(probabilities, name="quantile"))
        else:
            coords = {"quantile": probabilities, **get_prediction_coords(self.model_, X)}
            values = self._reduce_draws(
                X,
                partial(apply_functional, functional, layout),
                lambda draws, axis: np.quantile(draws, probabilities, axis).T,
            )
            result = xr.DataArray(values.T, coords, list(coords))
        return result if np.ndim(q) else result.squeeze("quantile")

    @report_progress
    def sample(self, X: Covariates, n: int = 1, random_state: Seed = None) -> xr.DataArray:
        """Draw random curves for each row of ``X``.

        Parameters
        ----------
        X : pandas.DataFrame, xarray.DataArray or xarray.Dataset
            Covariates, in the form that the regression takes.
        n : int
            The number of curves for each row.
        random_state : int, numpy.random.Generator or None
            Seeds the draws.

        Returns
        -------
        xarray.DataArray
            ``(subject, draw, *locations)``.
        """
        check_is_fitted(self)
        check_positive_integer("n", n)
        coords = {**get_prediction_coords(self.model_, X), "draw": np.arange(n)}
        rows, rng = (
            self._build_rows(self.model_.design_.transform(X)),
            np.random.default_rng(random_state),
        )
        n_rows, errors = len(rows.design), self.error_curves_
        errors = errors[rng.integers(len(errors), size=n_rows * n)]
        curves = map_blocks(
            rows.select_rows(np.repeat(np.arange(n_rows), n)).add_errors,
            rechunk_by_location(errors) if is_lazy(errors) else errors,
            self.model_.latent_model_,
        )
        return self.model_.layout_.restore_labels(
            curves.reshape(n_rows, n, errors.shape[1]), coords
        )

    @report_progress
    def predict_band(self, X: Covariates, level: float = 0.9) -> xr.Dataset:
        """Predict a band that covers the whole curve with an estimated probability.

        Its width is set by the held-out residual curves, for either ``method``. It suits a series.
        For independent subjects :class:`SplitConformal` has a guarantee.

        Parameters
        ----------
        X : pandas.DataFrame, xarray.DataArray or xarray.Dataset
            Covariates, in the form that the regression takes.
        level : float
            The probability of covering a curve everywhere.

        Returns
        -------
        xarray.Dataset
            ``lower``, ``center`` and ``upper``, as ``(subject, *locations)``.
        """
        check_is_fitted(self)
        check_open_unit_interval("level", level)
        model, scores = self.model_.latent_model_, self.band_scores_
        if scores is None:
            sd = _compute_rms(self.error_curves_)
            threshold = np.quantile(np.abs(self.error_curves_ / sd).max(1), level, method="higher")
        else:
            marginal = extend_tied_tails(model.marginal, self.model_.layout_.panels, model.marginal)
            model, sd = model._replace(marginal=marginal), model.residual_sd
            rank = math.ceil(round(level * (len(scores) + 1), 9))
            if rank > len(scores):
                warn(
                    f"A band from {len(scores)} curves covers at most about "
                    f"{len(scores) / (len(scores) + 1):.3f}, not level={level}. Add curves."
                )
            threshold = scores[min(rank, len(scores)) - 1]
        limits = self._add_errors(X, np.outer([-1, 0, 1], threshold * sd), model)
        band = dict(zip(["lower", "center", "upper"], limits, strict=True))
        return xr.Dataset(band, attrs={"level": level, "guarantee": "none: it trusts the model"})

    def _build_rows(self, design: Floats) -> _Rows:
        log_scales = np.clip(design @ self.log_scale_coef_, *self.log_scale_limits_)
        return _Rows(design, np.exp(log_scales)[:, None], self.scaled)

    def _add_errors(self, X: Covariates, errors: Floats, model: LatentModel) -> list[xr.DataArray]:
        """Add each of the (curve, location) ``errors`` to the predictions for ``X``."""
        target = build_prediction_target(self.model_, X)
        rows = self._build_rows(target.design)
        return [target.evaluate(rows.add_errors, curve, model) for curve in errors]

    def _reduce_draws(
        self, X: Covariates, functional: Callable[[CurveBatch], Any], reduction: Callable[..., Any]
    ) -> Floats:
        """For each row of ``X``, apply ``functional`` to each draw, then ``reduction`` to all."""
        rows, errors = self._build_rows(self.model_.design_.transform(X)), self.error_curves_
        evaluate_draws, results = (
            partial(_evaluate_draws, functional, self.model_.latent_model_),
            [],
        )
        batches = split_blocks(len(rows.design), len(errors), CHUNK_VALUES)
        for batch in track_progress(batches) if len(batches) > 1 else batches:
            values = map_curves(
                partial(evaluate_draws, rows.select_rows(batch)), errors, DRAW_BLOCK_VALUES
            )
            results.append(reduction(values, axis=0))
        return np.concatenate(results)


def _evaluate_draws(
    functional: Callable[[CurveBatch], Any], model: LatentModel, rows: _Rows, errors: Floats
) -> Any:
    """Apply ``functional`` to ``rows`` plus (location, draw) ``errors``, giving (draw, row)."""

    def evaluate_batch(batch: slice) -> Any:
        locations, scales = rows.select_rows(batch).predict_location_scale(model)
        return functional(CurveBatch(errors, locations, scales, model.marginal))

    batches = split_blocks(len(rows.design), max(errors.shape))
    return np.concatenate(map_threads(evaluate_batch, batches)).swapaxes(0, 1)


def _compute_rms(errors: Floats) -> Floats:
    return np.asarray(np.sqrt((errors**2).mean(axis=0)) + 1e-300)
