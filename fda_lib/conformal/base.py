"""The base class of split and cross-conformal bands."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fda_lib.conformal.assessment import (
    build_report,
    compute_deviations,
    compute_z_scores,
    count_unscored_values,
    get_region_labels,
    measure_exceedance,
)
from fda_lib.conformal.fitted_score import FittedScore
from fda_lib.conformal.regions import Partition
from fda_lib.conformal.score import SIGNS, LimitFunction, Side
from fda_lib.conformal.score_selection import SCORES
from fda_lib.core.arrays import Floats
from fda_lib.core.parallel import fill_blocks, is_lazy
from fda_lib.core.progress import report_progress, track_progress
from fda_lib.core.validation import check_choice, check_open_unit_interval, format_labels, warn
from fda_lib.inputs.alignment import align_covariates
from fda_lib.inputs.observations import is_irregular
from fda_lib.inputs.rows import Covariates
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.regression.model import (
    BaseRegression,
    build_prediction_target,
    build_sample_target,
    build_test_sample,
    check_regression,
)
from fda_lib.regression.prediction_target import PredictionTarget

# Multiplies the threshold, so that a curve whose score equals it is inside the band despite
# rounding error.
THRESHOLD_FACTOR = 1 + 1e-9

type TargetFactory = Callable[[BaseRegression, bool], PredictionTarget]  # from (model, warn)


class Limits(NamedTuple):
    """``prepare(*by_location)`` gives the limits of a block of locations."""

    target: PredictionTarget
    prepare: Callable[..., LimitFunction]
    by_location: tuple[Any, ...]


class BaseConformal(BaseEstimator, ABC):  # type: ignore[misc]
    model: BaseRegression
    level: float
    score: str
    side: Side
    model_: BaseRegression

    @abstractmethod
    def _get_fitted_scores(self) -> Sequence[FittedScore]: ...

    @abstractmethod
    def _prepare_limits(self, X: Covariates, build_target: TargetFactory) -> Limits: ...

    @abstractmethod
    def _rank_flag_scores(
        self, name: str, sample: FunctionalSample, scores_by_fold: Sequence[Floats]
    ) -> Floats:
        """Return the p-values of ``scores_by_fold``: a (subject, column) array for each fold."""

    @abstractmethod
    def _test_focal_change(
        self, sample: FunctionalSample, partition: Partition | None
    ) -> tuple[Floats, list[Floats]]:
        """Return the band's p-values, and each fold's result of ``reduce_focal_scores``."""

    @abstractmethod
    def _get_attrs(self) -> dict[str, str]: ...

    def _check_parameters(self) -> None:
        check_regression(self.model)
        check_open_unit_interval("level", self.level)
        check_choice("score", self.score, SCORES)
        check_choice("side", self.side, SIGNS)

    def _check_calibration_size(self, size: int, min_size: int, hint: str, group: str = "") -> None:
        if size < min_size:
            raise ValueError(
                f"A {100 * self.level:g}% band needs at least {min_size} calibration subjects, but "
                f"there are {size}{f' in {format_labels([group])}' if group else ''}. {hint}."
            )

    @report_progress
    def predict_band(self, X: Covariates, at: Any = None) -> xr.Dataset:
        """Predict the band for each row of ``X``.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        at : array_like, mapping or xarray.DataArray, optional
            Other locations, as in the model's ``predict``. The guarantee is for locations like
            those that were calibrated on.

        Returns
        -------
        xarray.Dataset
            ``lower``, ``center`` and ``upper``, as ``(subject, *locations)``. The open side of a
            one-sided band is infinite.
        """
        check_is_fitted(self)
        target, prepare_limits, by_location = self._prepare_limits(
            align_covariates(X, at).X if is_irregular(at) else X,
            lambda model, warn: build_prediction_target(model, X, at, warn),
        )
        signs, n_rows = (0, *SIGNS[self.side]), len(target.design)
        stacked_limits = fill_blocks(
            partial(_stack_limits, prepare_limits, signs),
            (len(signs) * n_rows, target.n_locations),
            *by_location,
            lazy=target.lazy,
        )
        limits = {
            sign: target.restore_labels(stacked_limits[k * n_rows : (k + 1) * n_rows])
            for k, sign in enumerate(signs)
        }
        band = {
            name: limits[sign] if sign in limits else xr.full_like(limits[0], sign * np.inf)
            for name, sign in {"lower": -1, "center": 0, "upper": 1}.items()
        }
        return xr.Dataset(band, attrs={"level": self.level, **self._get_attrs()})

    @report_progress
    def p_value(self, X: Covariates, Y: xr.DataArray) -> xr.DataArray:
        """Compute each subject's conformal p-value.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        Y : xarray.DataArray
            Responses on the fitted locations, or with an ``observation`` dimension.

        Returns
        -------
        xarray.DataArray
            ``(subject,)``. It is at most ``1 - level`` for a subject with a value outside the band.
        """
        check_is_fitted(self)
        sample = build_test_sample(self.model_, X, Y)
        return sample.label_subjects(self._test_focal_change(sample, None)[0]).rename("p_value")

    @report_progress
    def assess(
        self, X: Covariates, Y: xr.DataArray, regions: str | xr.DataArray | None = None
    ) -> xr.Dataset:
        """Measure how unusual each subject is, and where.

        Each p-value has the guarantee of the band: a healthy subject's is at most 0.1 with a
        probability of about 0.1, or less. With repeat visits it is for all of a subject's scans.
        Choose one before looking at the results; ``p_overall`` if the kind of change is unknown.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, in the form that they had in the fit.
        Y : xarray.DataArray
            Responses on the fitted locations, or with an ``observation`` dimension.
        regions : str or xarray.DataArray, optional
            A label for each location, or the name of such a coordinate of ``Y``. Diffuse change
            is tested in the panels, and in the regions of each text or Boolean coordinate that
            ``Y`` had in the fit. Other regions are tested for focal change, and for diffuse
            change in any of those that they contain.

        Returns
        -------
        xarray.Dataset
            For each row of ``Y``:

            - ``p_value``, for focal change. It is at most ``1 - level`` if a value is outside the
              band.
            - ``p_diffuse``, for a shift in the mean z-score of a panel, a region or the whole.
            - ``p_overall``, for either kind of change.
            - ``share_outside``, the fraction of the observed length, area or volume that is
              outside the band.
            - ``n_unscored``, the number of values at locations with no band, which are ignored.

            For each row and location:

            - ``z``, the model's z-score. A cross-conformal one is the mean over the folds.
            - ``deviation``: 0 at the band's centre, −1 at its lower limit and 1 at its upper.

            With ``regions``, for each row and ``region``:

            - ``region_p_value``, which is ``p_overall`` from that region's values alone. It is
              corrected for the family-wise error over all regions.
            - ``region_share_outside``.

            A coordinate of ``Y`` that is named ``z``, as in a volume, becomes ``z_coordinate``.
            So does ``region`` become ``region_coordinate``, if it differs from ``regions``.

        Examples
        --------
        >>> study = fda.datasets.load_lifespan_tracts()
        >>> X, Y = study.X, study.Y
        >>> bands = fda.SplitConformal(fda.CopulaRegression("age")).fit(X[1:], Y[1:])
        >>> patient = Y[:1] - 0.15 * (Y["tract"] == "Left Arcuate")
        >>> report = bands.assess(X[:1], patient, regions="tract")
        >>> report["region_p_value"].idxmin("region").item()
        'Left Arcuate'
        """
        check_is_fitted(self)
        sample, folds = build_test_sample(self.model_, X, Y), self._get_fitted_scores()
        layout, row_dim, codes = self.model_.layout_, sample.row_dim, sample.subject_codes
        _, prepare_limits, by_location = self._prepare_limits(
            sample.X, lambda model, _: build_sample_target(model, sample, warn=False)
        )
        deviation = compute_deviations(sample, prepare_limits, by_location)
        labels = None if regions is None else get_region_labels(regions, deviation, Y)
        fractions = measure_exceedance(deviation, self.side, labels, layout.geometry)
        partition = None if labels is None else Partition.from_labels(labels, layout)
        p_values, focal_scores = self._test_focal_change(sample, partition)
        # The flags compute each z-score. Only a response in memory can collect them on the way.
        is_collected = folds[0].flag_score is not None and not is_lazy(sample.values)
        z_sums = np.zeros(sample.values.shape).T if is_collected else None
        p_diffuse, p_overall = self._compute_flag_p_values(sample, partition, focal_scores, z_sums)
        arrays = {
            "p_value": xr.DataArray(p_values[codes], dims=row_dim),
            "p_diffuse": xr.DataArray(p_diffuse[codes, 0], dims=row_dim),
            "p_overall": xr.DataArray(p_overall[codes, 0], dims=row_dim),
            "z": compute_z_scores([fold.model for fold in folds], sample, z_sums),
            "deviation": deviation,
            "n_unscored": xr.DataArray(count_unscored_values(folds[0], sample), dims=row_dim),
            **fractions,
        }
        if partition is not None:
            arrays["region_p_value"] = partition.restore_labels(p_overall[codes, 1:], row_dim)
        return build_report(arrays).assign_attrs(level=self.level, **self._get_attrs())

    def _compute_flag_p_values(
        self,
        sample: FunctionalSample,
        partition: Partition | None,
        focal_scores: Sequence[Floats],
        z_sums: Floats | None,
    ) -> tuple[Floats, Floats]:
        """Return the p-values of the diffuse and overall scores of ``FittedScore.score_flags``."""
        folds = self._get_fitted_scores()
        if folds[0].flag_score is None:
            warn(
                "p_diffuse, p_overall and region_p_value are NaN: these bands come from a format 1 "
                "file, which has no calibration scores for them. Fit the bands again."
            )
            nan_p_values = np.full(focal_scores[0].shape, np.nan)
            return nan_p_values, nan_p_values
        scores = [
            fold.score_flags(
                sample, self.side, partition, focal_scores=focal_scores[k], z_sums=z_sums
            )
            for k, fold in enumerate(track_progress(folds, "Folds"))
        ]
        p_diffuse, p_overall = (
            self._rank_flag_scores(name, sample, [by_name[name] for by_name in scores])
            for name in ("diffuse", "overall")
        )
        return p_diffuse, p_overall


def _stack_limits(
    prepare: Callable[..., LimitFunction], signs: Sequence[int], *by_location: Any
) -> Floats:
    return np.vstack(list(map(prepare(*by_location), signs)))
