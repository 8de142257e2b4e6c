"""Two reference tests of a slope within subjects, written from their dense formulas.

Both use the library's correction: the maximum over locations, under sign flips of whole subjects.
"""

import numpy as np

ICC_GRID = np.linspace(0, 0.99, 34)


def compute_max_t_p_value(contributions, variances, rng):
    """``contributions`` is (subject, location): the terms of a score with these ``variances``."""
    standardized = contributions / np.sqrt(variances)
    signs = rng.choice([-1.0, 1.0], (999, len(contributions)))
    maxima = np.abs(signs @ standardized).max(axis=1)
    return (1 + (maxima >= np.abs(standardized.sum(axis=0)).max() - 1e-9).sum()) / 1000


def split_strata(subjects, x, values):
    """Return the indicators of subjects, and for x and y their sizes, means and deviations."""
    indicators, observed = np.eye(subjects.max() + 1)[subjects].T, ~np.isnan(values)
    sizes = indicators @ observed
    arrays = np.where(observed, x[:, None], 0), np.nan_to_num(values)
    means = [indicators @ array / np.maximum(sizes, 1) for array in arrays]
    deviations = [(a - m[subjects]) * observed for a, m in zip(arrays, means, strict=True)]
    return indicators, sizes, means, deviations


def run_within_subject_test(subjects, x, values, rng):
    """Least squares with a fixed intercept for each subject."""
    indicators, sizes, _, (dx, dy) = split_strata(subjects, x, values)
    variances = (dx**2).sum(axis=0) * (dy**2).sum(axis=0) / np.maximum(sizes - 1, 0).sum(axis=0)
    return compute_max_t_p_value(indicators @ (dx * dy), variances, rng)


def run_mixed_model_test(subjects, x, values, rng):
    """The score test of ``y ~ x + (1 | subject)``, by maximum likelihood at each location."""
    indicators, sizes, (mean_x, mean_y), (dx, dy) = split_strata(subjects, x, values)
    variance_ratios = (ICC_GRID / (1 - ICC_GRID))[:, None, None]
    weights = sizes / (1 + sizes * variance_ratios)

    def center_means(means):
        return means - (weights * means).sum(1, keepdims=True) / weights.sum(1, keepdims=True)

    mean_x, mean_y = center_means(mean_x), center_means(mean_y)
    variances = ((dy**2).sum(axis=0) + (weights * mean_y**2).sum(axis=1)) / sizes.sum(axis=0)
    deviances = sizes.sum(axis=0) * np.log(variances) + np.log1p(sizes * variance_ratios).sum(
        axis=1
    )
    best_indices, locations = deviances.argmin(axis=0), np.arange(values.shape[1])
    contributions = (
        indicators @ (dx * dy) + (weights * mean_x * mean_y)[best_indices, :, locations].T
    )
    information = (dx**2).sum(axis=0) + (weights * mean_x**2).sum(axis=1)
    return compute_max_t_p_value(
        contributions, (variances * information)[best_indices, locations], rng
    )
