"""The nuisance columns of a design with time-varying covariates."""

from collections.abc import Collection, Mapping

import numpy as np

from fda_lib.core.arrays import Floats, Ints
from fda_lib.design.longitudinal import Role, compute_deviations, get_deviation_key, get_mean_key
from fda_lib.design.splines import MIN_SINGULAR_VALUE, NaturalSplineBasis, standardize_columns
from fda_lib.design.terms import Column, multiply_columns

# Heuristic: a covariate is collinear with the terms if they explain more than
# MAX_EXPLAINED_FRACTION of its within-subject variance, as for integer age and elapsed years.
MAX_EXPLAINED_FRACTION = 0.8
# Heuristic: a within-subject spline has one column per MIN_SCANS_PER_SPLINE_COLUMN repeat scans, up
# to MAX_SPLINE_COLUMNS.
MIN_SCANS_PER_SPLINE_COLUMN, MAX_SPLINE_COLUMNS = 30, 2


def find_nuisance_columns(
    terms: Collection[Column],
    roles: Mapping[str, Role],
    encodings: Mapping[str, Floats],
    raw_values: Mapping[str, Floats],
    subject_codes: Ints,
) -> tuple[Column, ...]:
    """Return the other stratum of each time-varying term, where the terms do not span it.

    ``raw_values`` holds the unranked variables of the numeric factors.
    """
    matrix = multiply_columns(terms, encodings, len(subject_codes))
    deviations = compute_deviations(matrix, subject_codes)
    deviations = deviations[:, deviations.any(axis=0)]
    mean_keys = {name: get_mean_key(name) for name, role in roles.items() if role == "within"}
    between_candidates: list[Column] = [
        tuple((mean_keys.get(name, name), k) for name, k in column)
        for column in terms
        if any(name in mean_keys for name, _ in column)
    ]
    within_candidates: list[Column] = [
        ((get_deviation_key(name), k),)
        for name, role in roles.items()
        if role == "between"
        if name not in raw_values
        or not is_explained_within_subjects(raw_values[name], deviations, subject_codes)
        for k in range(encodings[name].shape[1])
    ]
    selected_columns: list[Column] = []
    # The solver adjusts for subject means, so a within-subject column must differ in deviations.
    for candidates, existing_columns in (
        (between_candidates, matrix),
        (within_candidates, deviations),
    ):
        values = multiply_columns(candidates, encodings, len(matrix))
        selected_columns += [
            candidates[k] for k in select_independent_columns(values, existing_columns)
        ]
    return tuple(selected_columns)


def is_explained_within_subjects(
    values: Floats, within_columns: Floats, subject_codes: Ints
) -> bool:
    """Return whether the within-subject R² of ``values`` exceeds MAX_EXPLAINED_FRACTION."""
    targets, regressors = (compute_deviations(a, subject_codes) for a in (values, within_columns))
    residuals = targets - regressors @ np.linalg.lstsq(regressors, targets)[0]
    return bool((residuals**2).sum() < (1 - MAX_EXPLAINED_FRACTION) * (targets**2).sum())


def select_independent_columns(candidates: Floats, matrix: Floats) -> list[int]:
    """Return the indices of the ``candidates`` that each raise the rank of centred ``matrix``."""
    basis: Floats = np.linalg.qr(standardize_columns(matrix))[0]
    selected_indices = []
    is_constant = np.ptp(candidates, axis=0) <= 1e-12 * np.abs(candidates).max(axis=0)
    for k, column in enumerate(standardize_columns(candidates).T):
        residual = column - basis @ (basis.T @ column)
        if not is_constant[k] and (norm := np.linalg.norm(residual)) > MIN_SINGULAR_VALUE:
            basis = np.column_stack([basis, residual / norm])
            selected_indices.append(k)
    return selected_indices


def fit_within_spline(x: Floats, matrix: Floats, subject_codes: Ints) -> NaturalSplineBasis | None:
    """Fit a nuisance spline uncorrelated with ``x`` within subjects, or return None."""
    max_columns = (len(x) - subject_codes.max() - 1) // MIN_SCANS_PER_SPLINE_COLUMN
    deviations = compute_deviations(np.column_stack([x, matrix]), subject_codes)
    term_deviations = deviations[:, 1:][:, deviations[:, 1:].any(axis=0)]
    for n_columns in range(min(max_columns, MAX_SPLINE_COLUMNS), 0, -1):
        spline = NaturalSplineBasis.fit(x, n_columns)
        spline_deviations = compute_deviations(spline(x), subject_codes)
        if spline_deviations.size and not any(
            is_explained_within_subjects(v[:, None], term_deviations, subject_codes)
            for v in spline_deviations.T
        ):
            rotation = spline.rotation.copy()
            rotation[1] -= np.linalg.lstsq(deviations[:, :1], spline_deviations)[0][0]
            return spline._replace(rotation=rotation)
    return None
