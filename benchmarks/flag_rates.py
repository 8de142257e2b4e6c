"""How often each p-value of ``assess`` flags real patients, simulated lesions and controls.

Run with ``python -m benchmarks.flag_rates``. Every band is a lower ``CrossConformal`` at the 90%
level. Controls are held out from the bands that score them.
"""

from functools import cache
from operator import call

import numpy as np
import pandas as pd

import fda_lib as fda
from benchmarks.band_widths import load_first_visits
from benchmarks.common import map_processes, write_results

P_VALUES = ["p_value", "p_diffuse", "p_overall"]
N_SEEDS, N_HOLDOUT_FOLDS = 10, 10
# The length in nodes, of 100, and the depth in residual sd. Each is injected into one of 20 tracts.
LESIONS = {
    "whole tract, 2 sd": (100, 2),
    "25 nodes, 3 sd": (25, 3),
    "5 nodes, 4 sd": (5, 4),
    "3 nodes, 5 sd": (3, 5),
}


@cache
def load_cohort(name):
    """Return X, Y, the formula and a mask of the controls."""
    if name == "MS":
        X, Y, *_ = load_first_visits("corpus callosum")
        return X, Y, "sex", (X["group"] == "control").to_numpy()
    study = fda.datasets.load_als_tracts()
    Y = study.Y.sel(tract=["Left Corticospinal", "Right Corticospinal"])
    return study.X, Y, "age", (study.X["group"] == "CTRL").to_numpy()


def fit_bands(formula, X, Y, seed):
    model = fda.CopulaRegression(formula)
    return fda.CrossConformal(model, 0.9, side="lower", random_state=seed).fit(X, Y)


def compute_flags(bands, X, Y, data, cases):
    flags = (bands.assess(X, Y)[P_VALUES] <= 0.1).to_dataframe()[P_VALUES]
    return flags.assign(data=data, cases=cases).reset_index()


def flag_patients(name, seed):
    X, Y, formula, is_control = load_cohort(name)
    bands = fit_bands(formula, X[is_control], Y[is_control], seed)
    return compute_flags(bands, X[~is_control], Y[~is_control], name, "patients")


def flag_controls(name, fold):
    X, Y, formula, is_control = load_cohort(name)
    is_held_out = is_control & (is_control.cumsum() % N_HOLDOUT_FOLDS == fold)
    is_reference = is_control & ~is_held_out
    bands = fit_bands(formula, X[is_reference], Y[is_reference], fold)
    return compute_flags(bands, X[is_held_out], Y[is_held_out], name, "controls")


def flag_lesions(data, fold):
    study, rng = fda.datasets.load_lifespan_tracts(), np.random.default_rng(fold)
    X, Y = study.X, study.Y
    sd = (Y - fda.LinearRegression("bs(age, df=4)").fit(X, Y).predict(X)).std("subject").values
    is_held_out = np.random.default_rng(0).permutation(len(X)) % N_HOLDOUT_FOLDS == fold
    bands = fit_bands("age", X[~is_held_out], Y[~is_held_out], fold)
    X, Y = X[is_held_out], Y[is_held_out]
    flags = [compute_flags(bands, X, Y, data, "controls")]
    for name, (length, depth) in list(LESIONS.items()) * 3:
        lesioned = Y.copy()
        for curves in lesioned.values:
            start = rng.integers(Y.sizes["node"] - length + 1)
            lesion = rng.integers(Y.sizes["tract"]), slice(start, start + length)
            curves[lesion] -= depth * sd[lesion]
        flags.append(compute_flags(bands, X, lesioned, data, name))
    return pd.concat(flags)


if __name__ == "__main__":
    tasks = []
    for name in ("ALS", "MS"):
        tasks += [(flag_controls, name, fold) for fold in range(N_HOLDOUT_FOLDS)]
        tasks += [(flag_patients, name, seed) for seed in range(N_SEEDS)]
    tasks += [(flag_lesions, "lifespan", fold) for fold in range(N_HOLDOUT_FOLDS)]
    groups = pd.concat(map_processes(call, tasks)).groupby(["data", "cases"], sort=False)
    write_results(
        "flag_rates", groups[P_VALUES].mean().assign(subjects=groups["subject"].nunique())
    )
