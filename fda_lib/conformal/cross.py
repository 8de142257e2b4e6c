"""Cross-conformal bands (CV+), for cohorts that are too small to split."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Self

import numpy as np
import xarray as xr

from fda_lib.conformal.base import THRESHOLD_FACTOR, BaseConformal, Limits, TargetFactory
from fda_lib.conformal.calibration import Calibration, MaxScores, get_min_calibration_size
from fda_lib.conformal.fitted_score import FittedScore, reduce_focal_scores
from fda_lib.conformal.order_statistics import FoldInverses
from fda_lib.conformal.regions import Partition
from fda_lib.conformal.score import SIGNS, LimitFunction, NonconformityScore, Side, orient_residuals
from fda_lib.core.arrays import Floats, Seed
from fda_lib.core.progress import report_progress, track_progress
from fda_lib.inputs.rows import Covariates
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.regression.cross_fitting import assign_folds
from fda_lib.regression.model import BaseRegression, build_training_sample

ERROR_HINT = "Add subjects or lower the level"


class CrossConformal(BaseConformal):
    r"""Bands for small cohorts, in which every subject both trains and calibrates.

    Each fold is scored by a model fitted on the others. Coverage is close to ``level`` in
    practice, but the guarantee is weaker than :class:`SplitConformal`'s: for ``level``
    :math:`1 - \delta` and :math:`n` subjects, it is :math:`1 - 2\delta - \sqrt{2/n}`.

    Parameters
    ----------
    model : regression
        A regression, which is copied and not changed.
    level : float
        The target probability of covering a new subject everywhere.
    score : {"auto", "latent", "sd", "sup"}
        The nonconformity score, as for :class:`SplitConformal`.
    side : {"both", "lower", "upper"}
        ``"lower"`` or ``"upper"`` for a band with that limit only.
    n_folds : int
        The number of models that are fitted.
    random_state : int, numpy.random.Generator or None
        Seeds the folds.

    References
    ----------
    Barber, Candès, Ramdas and Tibshirani (2021), Annals of Statistics 49, 486-507.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(n=30, random_state=0)
    >>> bands = fda.CrossConformal(fda.CopulaRegression("age"), level=0.95).fit(study.X, study.Y)
    >>> bands.n_calibration_
    30
    """

    fitted_scores_: tuple[FittedScore, ...]
    fold_scores_: tuple[Floats, ...]
    calibration_: Calibration
    flag_fold_scores_: dict[str, tuple[Floats, ...]]
    flag_calibrations_: dict[str, Calibration]
    n_calibration_: int
    disclosure_risk_ = "The differences between its folds' models can reveal a subject's curve."

    def __init__(
        self,
        model: BaseRegression,
        level: float = 0.9,
        score: str = "auto",
        *,
        side: Side = "both",
        n_folds: int = 10,
        random_state: Seed = 0,
    ) -> None:
        self.model = model
        self.level = level
        self.score = score
        self.side = side
        self.n_folds = n_folds
        self.random_state = random_state

    @report_progress
    def fit(self, X: Covariates, Y: xr.DataArray) -> Self:
        """Fit a model without each fold, and score that fold's subjects with it.

        Parameters
        ----------
        X : pandas.DataFrame
            Covariates, indexed by subject or by scan.
        Y : xarray.DataArray
            Responses, as ``(subject, *locations)``, ``(scan, *locations)`` or ``(observation,)``.

        Returns
        -------
        self
            The calibrated bands.
        """
        self._check_parameters()
        if not isinstance(self.n_folds, Integral) or self.n_folds < 2:
            raise ValueError(f"n_folds must be an integer >= 2, not {self.n_folds!r}.")
        sample = build_training_sample(self.model, X, Y)
        if sample.row_dim == "time":
            raise ValueError("Folds would train on a series' future. Use fda.SplitConformal.")
        folds = assign_folds(self.model, sample, self.n_folds, self.random_state)
        min_size = get_min_calibration_size(self.level)
        self._check_calibration_size(int((folds >= 0).sum()), min_size, ERROR_HINT)
        fitted_scores, calibration_scores = [], []
        for fold in track_progress(np.unique(folds[folds >= 0]), "Folds"):
            training = sample.select_subjects(folds != fold)
            fitted_score = FittedScore.fit(self.model, self.score, self.level, self.side, training)
            fitted_scores.append(fitted_score)
            calibration_scores.append(
                fitted_score.calibrate(sample.select_subjects(folds == fold), self.side)
            )
        band_scores, flag_scores, location_masks = zip(*calibration_scores, strict=True)
        calibration, fold_scores = _calibrate_folds(band_scores)
        min_size = calibration.get_min_size(self.level)
        self._check_calibration_size(len(calibration.scores), min_size, ERROR_HINT)
        # Every fold must have a score at a location, or its subjects could not be counted there.
        location_mask = np.all(
            [np.isfinite(fitted_score.score.scale) for fitted_score in fitted_scores], axis=0
        )
        location_mask &= np.any(location_masks, axis=0)
        self.fitted_scores_ = tuple(
            fitted_score.mask_locations(location_mask) for fitted_score in fitted_scores
        )
        self.fold_scores_, self.flag_calibrations_, self.flag_fold_scores_ = fold_scores, {}, {}
        for name in flag_scores[0]:
            self.flag_calibrations_[name], self.flag_fold_scores_[name] = _calibrate_folds(
                [scores[name] for scores in flag_scores]
            )
        self.calibration_, self.n_calibration_ = calibration, len(calibration.scores)
        return self

    @property
    def model_(self) -> BaseRegression:  # type: ignore[override]
        """The first fold's regression."""
        return self.fitted_scores_[0].model

    def _get_attrs(self) -> dict[str, str]:
        score_names = ", ".join(sorted({fitted_score.name for fitted_score in self.fitted_scores_}))
        coverage_bound = max(2 * self.level - 1 - np.sqrt(2 / self.n_calibration_), 0)
        return {
            "score": score_names,
            "side": self.side,
            "guarantee": f"at least {coverage_bound:.2f}",
        }

    def _get_fitted_scores(self) -> tuple[FittedScore, ...]:
        return self.fitted_scores_

    def _prepare_limits(self, X: Covariates, build_target: TargetFactory) -> Limits:
        folds = self.fitted_scores_
        targets = [build_target(fitted_score.model, k == 0) for k, fitted_score in enumerate(folds)]
        designs = [target.design for target in targets]
        scores = [
            fitted_score.score.interpolate_to(targets[k]) for k, fitted_score in enumerate(folds)
        ]
        rank = self.n_calibration_ - self.calibration_.get_threshold_index(self.level)
        thresholds = [THRESHOLD_FACTOR * fold_scores for fold_scores in self.fold_scores_]
        return Limits(targets[0], partial(_prepare_block, designs, thresholds, rank), tuple(scores))

    def _test_focal_change(
        self, sample: FunctionalSample, partition: Partition | None
    ) -> tuple[Floats, list[Floats]]:
        folds = enumerate(self.fitted_scores_)
        inputs = [
            fitted_score.prepare_inputs(sample, warn=fold == 0) for fold, fitted_score in folds
        ]
        designs, scores = zip(*inputs, strict=True)
        score_block = partial(_score_block, designs, self.fold_scores_, self.side)
        counts, *scores_by_fold = reduce_focal_scores(score_block, sample, partition, *scores)
        return self.calibration_.get_p_values(counts[:, 0]), scores_by_fold

    def _rank_flag_scores(
        self, name: str, sample: FunctionalSample, scores_by_fold: Sequence[Floats]
    ) -> Floats:
        exceeded_counts = _count_exceeded(self.flag_fold_scores_[name], scores_by_fold)
        return self.flag_calibrations_[name].get_p_values(exceeded_counts)


def _calibrate_folds(folds: Sequence[MaxScores]) -> tuple[Calibration, tuple[Floats, ...]]:
    """Return the ranks of all folds' subjects together, and each fold's sorted scores."""
    fold_scores = tuple(np.sort(scores[scores > -np.inf]) for scores, _ in folds)
    return Calibration.from_max_scores(MaxScores.merge_folds(folds)), fold_scores


def _count_exceeded(fold_scores: Sequence[Floats], new_scores: Sequence[Floats]) -> Floats:
    """Count the calibration scores below the new score of their own fold; NaN if all are NaN."""
    exceeded_counts, is_missing = np.zeros(new_scores[0].shape), np.ones(new_scores[0].shape, bool)
    for thresholds, scores in zip(fold_scores, new_scores, strict=True):
        exceeded_counts += np.searchsorted(thresholds, np.where(np.isnan(scores), -np.inf, scores))
        is_missing &= np.isnan(scores)
    return np.where(is_missing, np.nan, exceeded_counts)


def _prepare_block(
    designs: Sequence[Floats], thresholds: Sequence[Floats], rank: int, *scores: NonconformityScore
) -> LimitFunction:
    return partial(FoldInverses.from_scores(designs, scores).select_limits, thresholds, rank)


def _score_block(
    designs: Sequence[Floats],
    fold_scores: Sequence[Floats],
    side: Side,
    values: Floats,
    *scores: NonconformityScore,
) -> Floats:
    """Stack the number of calibration subjects whose limits a value exceeds, and its scores."""
    layers = np.empty((1 + len(scores), *values.shape))
    counts, values = np.zeros((2, *values.shape)), np.ascontiguousarray(values, dtype=np.float64)
    is_scored = np.zeros(values.shape, bool)
    for k, (design, score) in enumerate(zip(designs, scores, strict=True)):
        signed_scores = score.compute_scores(design, values)
        layers[k + 1] = oriented_scores = orient_residuals(signed_scores, side)
        is_scored |= ~np.isnan(signed_scores)
        # Few locations exceed any threshold.
        indices = np.flatnonzero(oriented_scores > fold_scores[k].min(initial=np.inf))
        for side_counts, sign in zip(counts, SIGNS[side], strict=False):
            high_scores = sign * signed_scores.ravel()[indices]
            side_counts.ravel()[indices] += np.searchsorted(fold_scores[k], high_scores)
    layers[0] = np.where(is_scored, np.maximum(*counts), np.nan)
    return layers
