"""The range that a band is clipped to, estimated from the training values."""

import numpy as np

from fda_lib.core.arrays import Floats, Ints, compute_group_maxima

# Heuristics. A minimum or maximum that MIN_BOUND_SUBJECTS subjects attain is a bound. So is a power
# of ten, such as 1 or 100, if that many subjects' maxima are within the fraction MAX_BOUND_GAP.
MIN_BOUND_SUBJECTS, MAX_BOUND_GAP = 3, 0.02


def estimate_bounds(
    values: Floats, subject_codes: Ints, minimum: float, maximum: float
) -> tuple[float, float]:
    """Return the lower and upper bound of a panel, which may be infinite.

    ``values`` is a (row, location) subsample, and ``minimum`` and ``maximum`` are those of all
    training rows.
    """
    minima = -compute_group_maxima(-np.fmin.reduce(values, axis=1), subject_codes)
    maxima = compute_group_maxima(np.fmax.reduce(values, axis=1), subject_codes)
    lower_bound = 0.0 if minimum >= 0 else -np.inf
    if np.count_nonzero(minima == minimum) >= MIN_BOUND_SUBJECTS:
        lower_bound = minimum
    if np.count_nonzero(maxima == maximum) >= MIN_BOUND_SUBJECTS:
        return lower_bound, maximum
    power_of_ten = 10.0 ** np.ceil(np.log10(maximum)) if minimum >= 0 < maximum else np.inf
    n_subjects_at_bound = np.count_nonzero(maxima >= (1 - MAX_BOUND_GAP) * power_of_ten)
    return (
        lower_bound,
        power_of_ten
        if maximum == power_of_ten or n_subjects_at_bound >= MIN_BOUND_SUBJECTS
        else np.inf,
    )
