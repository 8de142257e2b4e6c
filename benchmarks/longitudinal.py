"""Error rates, power and coverage with repeat visits, all with plain formulas.

Run with ``python -m benchmarks.longitudinal [errors] [power] [coverage]``. By default, all.
"""

import sys

import numpy as np
import pandas as pd

import fda_lib as fda
from benchmarks.common import map_processes, write_results
from benchmarks.error_rates import ALPHA, TEST_OUTPUTS, is_covered
from benchmarks.longitudinal_designs import NULL_DESIGNS, POWER_DESIGNS, sample_linear_decline
from benchmarks.longitudinal_peers import run_mixed_model_test, run_within_subject_test

N_DATA_SETS = 1000
ESTIMATORS = {"copula": fda.CopulaRegression, "linear": fda.LinearRegression}


def run_null_trial(name, estimator, seed):
    X, Y, formula, term = NULL_DESIGNS[name](np.random.default_rng([seed, len(name)]))
    test = fda.permutation_test(ESTIMATORS[estimator](formula), X, Y, term, 399, random_state=seed)
    return {key: bool(test[output].min() <= ALPHA) for key, output in TEST_OUTPUTS.items()}


def run_power_trial(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    X, Y, formula, term = POWER_DESIGNS[name](rng)
    p_values = {
        key: fda.permutation_test(
            estimator(formula), X, Y, term, 999, tfce=False, random_state=seed
        )["p_global"].item()
        for key, estimator in ESTIMATORS.items()
    }
    x = (X[term] == "b" if term == "condition" else X[term]).to_numpy(float)
    arguments = Y["subject"].to_numpy(), x, Y.to_numpy(), rng
    p_values["within-subject test"] = run_within_subject_test(*arguments)
    p_values["mixed model"] = run_mixed_model_test(*arguments)
    return {key: p_value <= ALPHA for key, p_value in p_values.items()}


def run_coverage_trial(estimator, year, seed):
    X, Y = sample_linear_decline(np.random.default_rng(seed))
    change = {"years": (year - 1, year)}
    band = fda.effect(ESTIMATORS[estimator]("years"), X, Y, change, random_state=seed)
    return {"mean estimate": band["estimate"].mean().item(), "coverage": is_covered(band, -0.05)}


def run_study(name, function, cases, index_names):
    rows = {}
    for case in cases:
        trials = map_processes(function, [(*case, seed) for seed in range(N_DATA_SETS)])
        rows[case] = {"data sets": N_DATA_SETS, **pd.DataFrame(trials).mean()}
        print(case, rows[case], flush=True)
    write_results(f"longitudinal_{name}", pd.DataFrame(rows).T.rename_axis(index_names))


STUDIES = {
    "errors": (
        run_null_trial,
        [
            *((name, "copula") for name in NULL_DESIGNS),
            *((name, "linear") for name in ("dropout by level", "MS, dropout by level")),
        ],
        ["case", "model"],
    ),
    "power": (run_power_trial, [(name,) for name in POWER_DESIGNS], ["case"]),
    "coverage": (
        run_coverage_trial,
        [(estimator, year) for estimator in ESTIMATORS for year in (1, 2, 3)],
        ["model", "year"],
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        run_study(name, *STUDIES[name])
