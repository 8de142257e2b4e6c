"""The default band's width relative to the narrower of the thesis's two scores, on the same splits.

Run with ``python -m benchmarks.band_widths``. It requires the downloaded data sets.
"""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import fda_lib as fda
from benchmarks.common import map_processes, write_results

SCORES, N_SPLITS = ("sup", "sd", "auto"), 100
# The thesis's covariates have heavy tails, so extrapolation warnings are expected.
warnings.filterwarnings("ignore", ".*far outside the training range")


def select_complete_cases(study, formula, **selection):
    X = study.X.dropna(subset=formula.split(" + "))
    return X, study.Y.sel(subject=X.index, **selection), formula, study.domain


def load_first_visits(tract):
    study = fda.datasets.fetch_ms_tracts(tract)
    is_first_visit = (study.X["visit"] == 1).to_numpy()
    Y = study.Y[is_first_visit].swap_dims(scan="subject").drop_vars("scan")
    return study.X[is_first_visit].set_axis(Y["subject"].to_numpy()), Y, "group + sex", None


def convert_series_to_study(series):
    """Treat days as subjects, to give a small data set from outside neuroimaging."""
    X = pd.DataFrame({"weekend": series["time"].dt.dayofweek >= 5, "day": np.arange(len(series))})
    return X, series.assign_coords(time=X.index.values).rename(time="subject"), None, None


load_lifespan, load_als = fda.datasets.load_lifespan_tracts, fda.datasets.load_als_tracts
REAL_DATA_LOADERS = {
    "lifespan FA, forceps minor": lambda: select_complete_cases(
        load_lifespan(), "age", tract="Callosum Forceps Minor"
    ),
    "lifespan FA, 20 tracts": lambda: select_complete_cases(load_lifespan(), "age"),
    "lifespan MD, left arcuate": lambda: select_complete_cases(
        load_lifespan("md"), "age", tract="Left Arcuate"
    ),
    "ALS FA, right corticospinal": lambda: select_complete_cases(
        load_als(), "age + group", tract="Right Corticospinal"
    ),
    "MS FA, corpus callosum": lambda: load_first_visits("corpus callosum"),
    "MS FA, right corticospinal": lambda: load_first_visits("right corticospinal"),
    "thalamus": lambda: select_complete_cases(fda.datasets.fetch_thalamus(), "age + group"),
    "Graz PM10": lambda: convert_series_to_study(fda.datasets.fetch_graz_pm10()),
    "Spanish wind, every tenth day": lambda: convert_series_to_study(
        fda.datasets.fetch_spanish_electricity()["wind"][::10]
    ),
}
SIMULATED_DESIGNS = {
    f"simulated, {name}, m = {m}": (response, m)
    for name, response in {
        "Table 3.3": "equal",
        "Table 3.4": "unequal",
        "Table 3.1": "exponential",
    }.items()
    for m in (50, 100)
}


@cache
def load_real_data(name):
    return REAL_DATA_LOADERS[name]()


def evaluate_split(name, seed):
    if name in REAL_DATA_LOADERS:
        X, Y, formula, domain = load_real_data(name)
        is_test = np.random.default_rng(seed).permutation(len(X)) < len(X) // 5
    else:
        study = fda.simulate.thesis_design(
            700, SIMULATED_DESIGNS[name][1], SIMULATED_DESIGNS[name][0], random_state=seed
        )
        X, Y, formula, domain, is_test = study.X, study.Y, None, None, np.arange(700) >= 500
    metrics = {}
    for score in SCORES:
        bands = fda.SplitConformal(
            fda.CopulaRegression(formula, domain=domain), 0.9, score, random_state=seed
        )
        band = bands.fit(X[~is_test], Y[~is_test]).predict_band(X[is_test])
        widths = fda.metrics.band_width(band, domain)
        metrics[score] = float(widths.median() if "3.1" in name else widths.mean())
        metrics[f"{score} coverage"] = float(fda.metrics.covered(Y[is_test], band).mean())
    return metrics


def count_splits(name):
    is_slow = name in ("thalamus", "lifespan FA, 20 tracts", *SIMULATED_DESIGNS)
    return N_SPLITS // 5 if is_slow else N_SPLITS


if __name__ == "__main__":
    names = (*SIMULATED_DESIGNS, *REAL_DATA_LOADERS)
    splits = [(name, seed) for name in names for seed in range(count_splits(name))]
    index = pd.Index([name for name, _ in splits], name="data")
    groups = pd.DataFrame(map_processes(evaluate_split, splits), index).groupby("data", sort=False)
    table = pd.concat([groups.size().rename("splits"), groups.mean()], axis=1)
    write_results(
        "band_widths", table.assign(ratio=table["auto"] / table[["sup", "sd"]].min(axis=1))
    )
