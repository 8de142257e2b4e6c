"""The interface of every regression, for any covariate type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from fda_lib.core.arrays import Bools, Floats
from fda_lib.core.parallel import map_blocks
from fda_lib.core.progress import report_progress
from fda_lib.core.validation import check_open_unit_interval
from fda_lib.inputs.alignment import align_covariates
from fda_lib.inputs.layout import Layout, replace_attrs
from fda_lib.inputs.observations import is_irregular
from fda_lib.inputs.rows import Covariates, get_row_labels
from fda_lib.inputs.sample import FunctionalSample, IrregularSample
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.prediction_target import PredictionTarget
from fda_lib.regression.sites import adapt_latent_model, estimate_common_effect


class FittedDesign(Protocol):
    def transform(self, X: Covariates, warn: bool = True) -> Floats:
        """Return the centred (row, column) matrix that a ``LatentModel`` multiplies."""


class BaseRegression(BaseEstimator, ABC):  # type: ignore[misc]
    """A regression of curves, as conformal bands and conditional distributions use it.

    Subclasses implement the private methods, which the functions of this module call.
    """

    layout_: Layout
    design_: FittedDesign
    latent_model_: LatentModel
    indexed_by_: str
    disclosure_risk_: str | None

    @abstractmethod
    def _build_layout(self, Y: xr.DataArray) -> Layout: ...

    @abstractmethod
    def _fit_sample(self, sample: FunctionalSample) -> Any: ...

    def _encode_levels(self, sample: FunctionalSample) -> Bools:
        return np.empty((len(sample.subject_codes), 0), dtype=bool)

    def _accept_new_site(self, sample: FunctionalSample, site: str | None) -> FittedDesign:
        return self.design_

    @report_progress
    def fit(self, X: Covariates, Y: xr.DataArray) -> Self:
        """Fit the model. The rows of ``X`` and ``Y`` are matched by label.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, indexed by subject or by scan. :class:`FunctionOnFunction` also takes a
            DataArray of curves, or a Dataset.
        Y : xarray.DataArray
            Responses, as ``(subject, *locations)``, ``(scan, *locations)``, ``(time, *locations)``
            or ``(observation,)``.

        Returns
        -------
        self
            The fitted model.
        """
        self._fit_sample(build_training_sample(self, X, Y))
        return self

    @report_progress
    def predict(self, X: Covariates, at: Any = None) -> xr.DataArray:
        """Predict the conditional median, in the response's units.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        at : array_like, mapping or xarray.DataArray, optional
            Other locations: points of a curve, a mapping from axes to points, or a response with
            an ``observation`` dimension, whose rows are each predicted at their own location.

        Returns
        -------
        xarray.DataArray
            ``(subject, *locations)``, with a row for each of ``X``, or ``(observation,)``.
        """
        return self.predict_quantile(X, 0.5, at)

    @report_progress
    def predict_quantile(
        self, X: Covariates, q: float | Sequence[float], at: Any = None
    ) -> xr.DataArray:
        """Predict a centile curve, location by location.

        Centiles rely on the model. For a guarantee on whole curves, see :class:`SplitConformal`.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        q : float or sequence of float
            The fraction of subjects below the curve, such as 0.05. A sequence adds a leading
            ``quantile`` dimension.
        at : array_like, mapping or xarray.DataArray, optional
            Other locations, as in :meth:`predict`.

        Returns
        -------
        xarray.DataArray
            ``(subject, *locations)``, with a row for each of ``X``, or ``(observation,)``.
        """
        probabilities = np.ravel(q).tolist()
        for probability in probabilities or [q]:
            check_open_unit_interval("q", probability)
        target = build_prediction_target(self, X, at)
        model = target.interpolate_model(self.latent_model_)
        curves = [
            target.evaluate(partial(LatentModel.predict_quantile, design=target.design, z=z), model)
            for z in ndtri(probabilities)
        ]
        return (
            xr.concat(curves, pd.Index(probabilities, name="quantile")) if np.ndim(q) else curves[0]
        )

    @report_progress
    def predict_mean(self, X: Covariates, at: Any = None) -> xr.DataArray:
        """Predict the conditional mean, which differs from the median of a skewed response.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        at : array_like, mapping or xarray.DataArray, optional
            Other locations, as in :meth:`predict`.

        Returns
        -------
        xarray.DataArray
            ``(subject, *locations)``, with a row for each of ``X``, or ``(observation,)``.
        """
        target = build_prediction_target(self, X, at)
        predict = partial(LatentModel.predict_mean, design=target.design)
        return target.evaluate(predict, target.interpolate_model(self.latent_model_))

    @report_progress
    def residuals(self, X: Covariates, Y: xr.DataArray) -> xr.DataArray:
        """Compute each value's z-score, which is standard normal if the model holds.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        Y : xarray.DataArray
            Responses on the fitted locations, or with an ``observation`` dimension.

        Returns
        -------
        xarray.DataArray
            The z-scores, with the rows and locations of ``Y``.
        """
        z = evaluate_sample(LatentModel.compute_z_scores, self, build_test_sample(self, X, Y))
        return replace_attrs(z.rename("residual"), {"units": "sd"})

    @report_progress
    def score_samples(self, X: Covariates, Y: xr.DataArray) -> xr.DataArray:
        """Compute the log of each value's conditional density, in the response's units.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        Y : xarray.DataArray
            Responses on the fitted locations, or with an ``observation`` dimension.

        Returns
        -------
        xarray.DataArray
            Log densities, with the rows and locations of ``Y``. A value that many training
            subjects are tied at, such as a floor, has its log probability instead.

        Examples
        --------
        >>> study = fda.simulate.dti_cohort(random_state=0)
        >>> fda.CopulaRegression().fit(study.X, study.Y).score_samples(study.X, study.Y).dims
        ('subject', 'node')
        """
        sample = build_test_sample(self, X, Y)
        log_density = evaluate_sample(LatentModel.compute_log_density, self, sample)
        return replace_attrs(log_density.rename("log_density"), {})

    @report_progress
    def adapt_to_site(self, X: Covariates, Y: xr.DataArray, site: str | None = None) -> Self:
        """Learn a new site's offset and scale at each location from its healthy controls.

        The training data is not needed, so this also works on a loaded model. The scale allows
        for the offset's error. With 10 controls, that error is about 0.3 in z.

        Parameters
        ----------
        X : pandas.DataFrame
            The controls' covariates. If the formula has a site term, it may have a new level.
        Y : xarray.DataArray
            The responses of at least 3 controls, on the fitted locations.
        site : str, optional
            The term that has the new level. By default it is any categorical term of which all
            the controls have the same unknown level.

        Returns
        -------
        self
            A copy whose predictions, centiles and z-scores are for the new site. Its ``coef_`` is
            unchanged, and so is this model.

        Examples
        --------
        >>> study = fda.simulate.dti_cohort(random_state=0)
        >>> X, Y = study.X, study.Y
        >>> model = fda.CopulaRegression().fit(X[:150], Y[:150])
        >>> local = model.adapt_to_site(X[150:180], Y[150:180] + 0.05)
        >>> bool(abs(local.residuals(X[180:], Y[180:] + 0.05).mean()) < 0.3)
        True
        """
        return adapt_regression(self, build_test_sample(self, X, Y), site)


def accept_new_site[Model: BaseRegression](
    model: Model, controls: FunctionalSample, site: str | None
) -> Model:
    """Return a copy of ``model`` that encodes the new level in ``controls`` as the average site."""
    extended_model = copy(model)
    extended_model.design_ = model._accept_new_site(controls, site)
    return extended_model


def adapt_regression[Model: BaseRegression](
    model: Model, controls: FunctionalSample, site: str | None = None
) -> Model:
    """Return a copy of the fitted ``model`` that is adapted to the site of ``controls``."""
    adapted_model, latent_model = accept_new_site(model, controls, site), model.latent_model_
    target, subject_codes = build_sample_target(adapted_model, controls), controls.subject_codes
    if isinstance(controls, IrregularSample):
        effect = estimate_common_effect(
            target.interpolate_model(latent_model), controls.values, subject_codes
        )
        adapted_model.latent_model_ = effect.apply(latent_model)
    else:
        adapted_model.latent_model_ = adapt_latent_model(
            latent_model, target.design, controls.values, subject_codes
        )
    return adapted_model


def check_regression(model: object) -> None:
    if not isinstance(model, BaseRegression):
        raise TypeError(f"model must be one of fda_lib's regressions, not {model!r}.")


def build_training_sample(
    model: BaseRegression, X: Covariates, Y: xr.DataArray
) -> FunctionalSample:
    """Build a sample on the locations of ``Y``, with the model's domain and panels."""
    return FunctionalSample.from_inputs(X, Y, model._build_layout)


def build_test_sample(model: BaseRegression, X: Covariates, Y: xr.DataArray) -> FunctionalSample:
    """Build a sample on the locations that ``model`` was fitted on."""
    check_is_fitted(model)
    return FunctionalSample.from_inputs(X, Y, lambda _: model.layout_)


def fit_clone(model: BaseRegression, sample: FunctionalSample) -> BaseRegression:
    fitted_model: BaseRegression = clone(model)
    fitted_model._fit_sample(sample)
    return fitted_model


def encode_levels(model: BaseRegression, sample: FunctionalSample) -> Bools:
    """Return the (row, level) indicators of the categorical covariates that ``model`` uses."""
    return model._encode_levels(sample)


def get_prediction_coords(model: BaseRegression, X: Covariates) -> dict[str, Any]:
    """Return the row dimension of predictions for ``X``, with its labels."""
    labels = get_row_labels(X)
    dim = labels.name if labels.name in ("subject", "scan", "time") else model.indexed_by_
    return {dim: labels.to_numpy()}


def build_prediction_target(
    model: BaseRegression, X: Covariates, at: Any = None, warn: bool = True
) -> PredictionTarget:
    """Build the target of a prediction for ``X``, at the locations ``at``."""
    check_is_fitted(model)
    if is_irregular(at):
        design = model.design_.transform(align_covariates(X, at).X, warn)
        return PredictionTarget.from_observations(model.layout_, design, at)
    design = model.design_.transform(X, warn)
    return PredictionTarget.from_grid(model.layout_, design, get_prediction_coords(model, X), at)


def build_sample_target(
    model: BaseRegression, sample: FunctionalSample, warn: bool = True
) -> PredictionTarget:
    """Build the target whose predictions are shaped and labelled like ``sample.values``."""
    design, layout = model.design_.transform(sample.X, warn), model.layout_
    if isinstance(sample, IrregularSample):
        return PredictionTarget.from_observations(layout, design, sample.Y)
    return PredictionTarget(design, layout.template.size, sample.restore_labels, lazy=layout.lazy)


def evaluate_sample(
    method: Callable[[LatentModel, Floats, Floats], Floats],
    model: BaseRegression,
    sample: FunctionalSample,
) -> xr.DataArray:
    """Compute ``method(latent_model, design, values)`` in blocks, and label the result."""
    target = build_sample_target(model, sample)
    latent_model = target.interpolate_model(model.latent_model_)
    return target.restore_labels(
        map_blocks(
            lambda values, block: method(block, target.design, values), sample.values, latent_model
        )
    )
