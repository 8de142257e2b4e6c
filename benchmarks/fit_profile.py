"""The percentage of a fit's time in each stage, on one thread, on simulated data.

Run with ``python -m benchmarks.fit_profile``. cProfile inflates stages that make many Python calls.
"""

import cProfile
import pstats
from functools import partial

import pandas as pd

import fda_lib as fda
from benchmarks.cohorts import CURVE_SIZE, IMAGE_SIZE, build_autoregression, simulate_study
from benchmarks.common import configure_timing, write_results


def profile_fit(model, X, Y, n_repeats):
    """Return a function that gives the percentage of the time in a module's function."""
    with cProfile.Profile() as profile:
        for _ in range(n_repeats):
            model.fit(X, Y)
    return partial(get_cumulative_percentage, pstats.Stats(profile))


def get_cumulative_percentage(statistics, module, function):
    (seconds,) = (
        cumulative_seconds
        for (path, _, name), (*_, cumulative_seconds, _) in statistics.stats.items()
        if name == function and path.endswith(f"{module}.py")
    )
    return 100 * seconds / statistics.total_tt


def profile_default_fit(size, n_repeats):
    X, Y, _ = simulate_study(*size)
    get_percentage = profile_fit(fda.CopulaRegression().fit(X, Y), X, Y, n_repeats)
    location_pass = get_percentage("location_scale", "fit_block")
    stages = {
        "ranks and coefficients": get_percentage("estimates", "fit_pointwise"),
        "smoothing": get_percentage("estimate", "smooth_panels"),
        "location-scale model: design and priors": (
            get_percentage("location_scale", "fit_location_scale") - location_pass
        ),
        "location-scale model: each location": location_pass,
    }
    return stages | {"validation, formula and labels": 100 - sum(stages.values())}


def profile_operator_fit(n_subjects, n_repeats):
    X, Y = fda.lagged(build_autoregression(simulate_study(n_subjects, 50, 60)[1]))
    get_percentage = profile_fit(fda.FunctionOnFunction(), X, Y, n_repeats)
    stages = {
        "Gram matrices and their eigendecompositions": (
            get_percentage("arrays", "compute_principal_axes")
        ),
        "ridge fits and their held-out errors": get_percentage("ridge", "fit"),
    }
    return stages | {"scores, nonlinear features and screening": 100 - sum(stages.values())}


if __name__ == "__main__":
    configure_timing()
    fda.set_options(n_threads=1)
    columns = {
        "214 × 83": profile_default_fit(CURVE_SIZE, 50),
        "798 × 30,000": profile_default_fit(IMAGE_SIZE, 3),
    }
    write_results("fit_profile", pd.DataFrame(columns).rename_axis("stage"))
    columns = {
        "400 × 3,000": profile_operator_fit(400, 10),
        "4,000 × 3,000": profile_operator_fit(4000, 1),
    }
    write_results("operator_profile", pd.DataFrame(columns).rename_axis("stage"))
