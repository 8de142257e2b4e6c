"""Tests of a term at each location, with the error rate controlled over all locations."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Floats, Ints, Seed
from fda_lib.core.parallel import reduce_blocks
from fda_lib.core.progress import report_progress
from fda_lib.core.validation import check_positive_integer, format_labels, warn
from fda_lib.design.contrasts import Terms, parse_contrasts
from fda_lib.inference.censoring import CensoredContrasts
from fda_lib.inference.clusters import build_layout_adjacency, describe_layout
from fda_lib.inference.label_permutations import (
    SubjectBases,
    draw_permutations,
    resample_by_permutation,
)
from fda_lib.inference.null_distribution import NullDistribution, compute_test_results
from fda_lib.inference.one_sample import build_intercept_design, resample_intercept
from fda_lib.inference.problem import (
    MAX_RESAMPLED_VALUES,
    RESAMPLE_BLOCK_VALUES,
    build_inference_problem,
    find_scale_dependent,
    reduce_latent_fits,
)
from fda_lib.inference.sign_flips import CurvatureColumns, draw_signs, resample_by_sign_flips
from fda_lib.inference.small_groups import (
    MIN_SIGN_FLIP_SUBJECTS,
    find_small_group,
    label_uncompared_groups,
)
from fda_lib.inference.tfce import WeightedGraph
from fda_lib.inputs.covariates import format_level, select_columns
from fda_lib.regression.base import FunctionOnScalarRegression
from fda_lib.regression.problem import RegressionProblem

SIGN_FLIP_ATTRS = {
    "resampling": "sign flips",
    "hypothesis": "The coefficients are zero; the variance may differ between subjects.",
}
ONE_SAMPLE_ATTRS = {
    "resampling": "sign flips",
    "hypothesis": "The response is symmetric about zero, at the mean of the covariates.",
}
PERMUTATION_ATTRS = {
    "resampling": "permutation",
    "hypothesis": "The compared subjects are exchangeable: no difference, including in variance.",
}


@report_progress
def permutation_test(
    model: FunctionOnScalarRegression,
    X: pd.DataFrame,
    Y: xr.DataArray,
    term: Terms,
    n_permutations: int = 1000,
    *,
    tfce: bool = True,
    within: str | None = None,
    random_state: Seed = 0,
) -> xr.Dataset:
    """Test a term at every location, adjusted for the model's other terms.

    Each resample flips the signs of whole subjects' residuals under the null. Unlike permuting
    labels, this stays valid when groups differ in variance, and with unbalanced repeat visits.
    A tested group of two to five subjects has too few sign patterns, so its labels are permuted,
    which tests for any difference, variance included. The test is of the unsmoothed estimates.
    Where the response has a floor or a ceiling, a copula model tests an interaction with an ordinal
    probit model, so that censoring alone does not create one. Where the groups differ in variance,
    the interaction must also be significant in a probit model with a variance for each group.

    Parameters
    ----------
    model : CopulaRegression or LinearRegression
        The model, fitted or not.
    X : pandas.DataFrame
        Covariates, indexed by subject or by scan.
    Y : xarray.DataArray
        Responses, as ``(subject, *locations)`` or ``(scan, *locations)``.
    term : str, sequence or mapping
        A term (``"age"``), a factor with all its levels (``"group"``), an interaction
        (``"age:group"``) or a contrast (``"group[AD] - group[MCI]"``). A list is tested jointly.
        ``"intercept"`` tests whether ``Y``, such as a difference map, is symmetric about zero at
        the mean of the covariates. A copula model does so with signed ranks.
    n_permutations : int
        The number of resamples.
    tfce : bool
        Whether to add threshold-free cluster enhancement, which finds weak, extended effects.
        It is omitted if no two locations are adjacent, as with regions.
    within : str, optional
        A column of ``X``, such as the site. Subjects are then permuted within its levels, which
        are also adjusted for. This assumes equal variance within a level, and one scan each.
    random_state : int, numpy.random.Generator or None
        Seeds the resamples.

    Returns
    -------
    xarray.Dataset
        Over ``(*locations)``: the ``statistic`` (a signed z, or a chi-square for several terms),
        ``p_corrected`` (max-T), ``tfce``, ``p_tfce``, ``p_fdr`` and ``p_uncorrected``. They are NaN
        where the term is not estimable. ``p_corrected`` and ``p_tfce`` are family-wise, over all
        locations and panels. The scalar ``p_global`` combines those two, for an effect anywhere.
        The attributes ``resampling`` and ``hypothesis`` say which null hypothesis was tested.

    Raises
    ------
    ValueError
        If a tested group has one subject. Use a conformal band's ``assess`` for that subject.

    See Also
    --------
    find_clusters : Tabulate the significant clusters.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> test = fda.permutation_test(fda.CopulaRegression(), study.X, study.Y, "age")
    >>> bool(test["p_global"] < 0.01)
    True
    """
    check_positive_integer("n_permutations", n_permutations)
    problem, rng = build_inference_problem(model, X, Y), np.random.default_rng(random_state)
    winsorized_null, term_names = None, [term] if isinstance(term, str) else list(term or ())
    if "intercept" in term_names and "intercept" not in problem.design.terms:
        if len(term_names) > 1:
            raise ValueError(f"'intercept' must be tested alone; got {format_labels(term_names)}.")
        if within is not None:
            raise ValueError(
                f"A test of the intercept cannot permute within {within!r}. "
                "Add it to the formula instead, and omit within."
            )
        names, attrs = ["intercept"], ONE_SAMPLE_ATTRS
        null_distribution = _build_one_sample_null(problem, n_permutations, rng)
    else:
        names, contrasts = parse_contrasts(problem.design, term)
        if not names or (rank := np.linalg.matrix_rank(contrasts)) < len(names):
            raise ValueError(
                f"term must contain linearly independent contrasts; got {format_labels(names)} "
                f"with rank {rank if names else 0}."
            )
        needs_permutation = _check_group_sizes(problem, contrasts, names)
        if needs_permutation or within is not None:
            attrs = PERMUTATION_ATTRS
            null_distribution = _build_permutation_null(
                problem, contrasts, within, n_permutations, rng
            )
        else:
            attrs = SIGN_FLIP_ATTRS
            null_distribution = build_sign_flip_null(problem, contrasts, n_permutations, rng)
            if find_scale_dependent(problem, contrasts).any():
                winsorized_problem = replace(problem, method="winsorized")
                winsorized_null = build_sign_flip_null(
                    winsorized_problem, contrasts, n_permutations, rng
                )
        joint_contrast = abs(contrasts).sum(axis=0, keepdims=True)
        comparison = problem.design.build_comparison_coords(joint_contrast)
        attrs = attrs | {name: str(labels[0]) for name, (_, labels) in comparison.items()}
    layout, graph = problem.sample.layout, None
    if tfce and (adjacency := build_layout_adjacency(layout)).nnz:
        graph = WeightedGraph.from_adjacency(adjacency, layout.weights)
    maps = compute_test_results(null_distribution, graph)
    for name, values in (
        compute_test_results(winsorized_null, graph).items() if winsorized_null else ()
    ):
        if name.startswith("p_"):
            maps[name] = np.maximum(maps[name], values)
    p_global = maps.pop("p_global")
    labelled_maps = {name: layout.restore_labels(values, units="") for name, values in maps.items()}
    return xr.Dataset({**labelled_maps, "p_global": p_global}).assign_attrs(
        terms=", ".join(names),
        n_permutations=n_permutations,
        **attrs,
        **describe_layout(layout),
    )


def build_sign_flip_null(
    problem: RegressionProblem, contrasts: Floats, n_resamples: int, rng: np.random.Generator
) -> NullDistribution:
    """Resample under the hypothesis that ``contrasts`` of the design's columns are all zero."""
    design, curvature = problem.standardized, CurvatureColumns.from_problem(problem, contrasts)
    is_within = set(contrasts.nonzero()[1]) <= set(np.flatnonzero(problem.design.is_within))
    censored_contrasts = CensoredContrasts.from_problem(problem, contrasts)
    contrasts = design.standardize_contrasts(contrasts)
    # The corrections use subject means, on which a within-subject score does not depend.
    nuisance_basis = None if is_within else SubjectBases.from_design(design, contrasts).nuisance
    resample = partial(resample_by_sign_flips, design, contrasts, nuisance_basis, curvature)
    if censored_contrasts:
        resample = partial(censored_contrasts.resample, resample)
    return NullDistribution(
        partial(reduce_latent_fits, problem, null_contrasts=contrasts),
        resample,
        draw_signs(design, n_resamples, rng),
        len(contrasts),
    )


def _build_permutation_null(
    problem: RegressionProblem,
    contrasts: Floats,
    within: str | None,
    n_resamples: int,
    rng: np.random.Generator,
) -> NullDistribution:
    strata = label_uncompared_groups(problem, contrasts)
    if within is not None:
        problem, contrasts, level_codes = _add_strata(problem, contrasts, within)
        strata = strata * (level_codes.max() + 1) + level_codes
    design = problem.standardized
    if design.has_repeats:
        strata = strata[np.unique(design.subject_codes, return_index=True)[1]]
    censored_contrasts = CensoredContrasts.from_problem(problem, contrasts)
    contrasts = design.standardize_contrasts(contrasts)
    bases = SubjectBases.from_design(design, contrasts)
    resample = partial(resample_by_permutation, design, contrasts, bases, strata)
    if censored_contrasts:
        resample = partial(censored_contrasts.limit_scores, resample)
    return NullDistribution(
        partial(reduce_latent_fits, problem, null_contrasts=contrasts),
        resample,
        draw_permutations(design, bases, strata, n_resamples, rng),
        len(contrasts),
    )


def _build_one_sample_null(
    problem: RegressionProblem, n_resamples: int, rng: np.random.Generator
) -> NullDistribution:
    design = build_intercept_design(problem)
    if design.n_subjects < MIN_SIGN_FLIP_SUBJECTS:
        _warn_low_resolution("intercept", design.n_subjects)

    def reduce_responses(function: Any, combine: Any, n_resamples: int) -> Any:
        block_size = min(
            RESAMPLE_BLOCK_VALUES, MAX_RESAMPLED_VALUES * len(design.matrix) // n_resamples
        )
        values = problem.sample.values
        return reduce_blocks(function, combine, values, size=block_size, progress="Resampling")

    resample = partial(resample_intercept, design, problem.method != "linear")
    return NullDistribution(reduce_responses, resample, draw_signs(design, n_resamples, rng), 1)


def _check_group_sizes(problem: RegressionProblem, contrasts: Floats, names: list[str]) -> bool:
    """Reject a tested group of one, and return whether a small group must be permuted."""
    group = find_small_group(problem, contrasts)
    if group is None:
        return False
    if len(group.subjects) == 1:
        raise ValueError(
            f"Each group that {format_labels(names)} compares needs at least 2 subjects, but "
            f"{format_labels(group.subjects)} is the only subject of a group. To compare one "
            "subject with controls, fit SplitConformal or CrossConformal to the controls and call "
            "its assess method. To test the other groups, name their contrasts."
        )
    if not group.is_between_subjects:
        _warn_low_resolution(", ".join(names), len(group.subjects))
    return group.is_between_subjects


def _warn_low_resolution(term: str, n_subjects: int) -> None:
    warn(
        f"The test of {term!r} flips the signs of a group of {n_subjects} subjects, so its "
        f"p-values cannot be much below {2 / 2**n_subjects:.2g}, however large the effect. "
        f"Significance at 0.05 needs {MIN_SIGN_FLIP_SUBJECTS} subjects."
    )


def _add_strata(
    problem: RegressionProblem, contrasts: Floats, name: str
) -> tuple[RegressionProblem, Floats, Ints]:
    """Add the levels of ``name`` as nuisance columns, and return their codes too."""
    matrix = problem.matrix
    if problem.standardized.has_repeats:
        raise ValueError(
            f"Subjects with repeat visits cannot be permuted within {name!r}. "
            "Add it to the formula instead, and omit within."
        )
    column = select_columns(problem.sample.X, [name])[name]
    strata = pd.factorize(column.map(format_level).astype(str), sort=True)[0]
    dummies = np.eye(strata.max() + 1)[strata]
    dummies -= dummies.mean(axis=0)
    nuisance = matrix - matrix @ np.linalg.pinv(contrasts) @ contrasts
    rank = np.linalg.matrix_rank
    if rank(np.hstack([matrix, dummies])) < rank(np.hstack([nuisance, dummies])) + len(contrasts):
        raise ValueError(f"The term must vary within the levels of {name!r}, but does not.")
    for dummy in dummies.T:
        if rank(augmented_matrix := np.column_stack([matrix, dummy])) > matrix.shape[1]:
            matrix = augmented_matrix
    padded_contrasts = np.pad(contrasts, ((0, 0), (0, matrix.shape[1] - contrasts.shape[1])))
    return replace(problem, matrix=matrix), padded_contrasts, strata
