"""The error reduction from smoothing, on 100 simulated hippocampus cohorts of 798 subjects.

Run with ``python -m benchmarks.hippocampus``.
"""

import pandas as pd

import fda_lib as fda
from benchmarks.common import map_processes, write_results

N_COHORTS = 100


def compute_squared_errors(seed):
    study, squared_errors = fda.simulate.hippocampus_cohort(random_state=seed), {}
    for name, penalty in {"unsmoothed": 0, "default": "risk"}.items():
        coef = (
            fda.CopulaRegression(domain=study.domain, penalty=penalty).fit(study.X, study.Y).coef_
        )
        term_errors = fda.metrics.rmise(coef, study.truth["coef"], study.domain).to_series() ** 2
        squared_errors[name] = pd.Series({**term_errors, "sum": term_errors.sum()})
    return pd.concat(squared_errors)


if __name__ == "__main__":
    runs = pd.DataFrame(
        map_processes(compute_squared_errors, [(seed,) for seed in range(N_COHORTS)])
    )
    table = runs.mean().unstack(0).rename_axis("term")
    table["ratio"] = table["default"] / table["unsmoothed"]
    linearized_residuals = runs["default"] - table["ratio"] * runs["unsmoothed"]
    write_results(
        "hippocampus", table.assign(standard_error=linearized_residuals.sem() / table["unsmoothed"])
    )
