"""Power of permutation_test beside nilearn's permuted_ols, on the same simulated data.

nilearn's test is max-T, so ``ratio`` compares it with the max-T of ``permutation_test``.

Run with ``uv run --with nilearn python -m benchmarks.power``.
"""

from itertools import product

import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols

import fda_lib as fda
from benchmarks.common import map_processes, write_results
from benchmarks.error_rate_designs import POSITIONS, label_groups, make_curves, sample_noise
from fda_lib.simulate.random_fields import evaluate_gaussian

N_DATA_SETS = 1000
# Each subject's noise is multiplied by one of these.
NOISE_SCALES = {
    "Gaussian": lambda rng, n: np.ones(n),
    "Student's t, 2 degrees of freedom": lambda rng, n: np.sqrt(2 / rng.chisquare(2, n)),
    "10% of curves 10 times as noisy": lambda rng, n: np.where(np.arange(n) < n // 10, 10, 1),
}


def run_trial(noise_name, term, n, seed):
    rng = np.random.default_rng(seed)
    covariates = {"age": rng.standard_normal(n), "group": rng.permutation(n) % 2 * 2.0 - 1}
    nuisance_term = "age" if term == "group" else "group"
    values = np.outer(covariates[term], 3.5 / np.sqrt(n) * evaluate_gaussian(POSITIONS, 0.5, 0.08))
    values += (
        0.3 * covariates[nuisance_term][:, None]
        + sample_noise(rng, n) * NOISE_SCALES[noise_name](rng, n)[:, None]
    )
    X, Y = make_curves(values, age=covariates["age"], group=label_groups(covariates["group"] > 0))
    library_result = fda.permutation_test(
        fda.CopulaRegression(), X, Y, term, 999, random_state=seed
    )
    tested_column, nuisance_column = (covariates[name][:, None] for name in (term, nuisance_term))
    nilearn_result = permuted_ols(
        tested_column, values, nuisance_column, n_perm=999, random_state=seed, verbose=0
    )
    p_values = {
        "global": library_result["p_global"],
        "max-T": library_result["p_corrected"].min(),
        "nilearn": round(10 ** -nilearn_result["logp_max_t"].max(), 9),
    }
    return {name: float(p_value) <= 0.05 for name, p_value in p_values.items()}


if __name__ == "__main__":
    cases = list(product(["Gaussian"], ["group", "age"], [60, 200]))
    cases += product(list(NOISE_SCALES)[1:], ["group"], [200])
    rates = [
        pd.DataFrame(
            map_processes(run_trial, [(*case, seed) for seed in range(N_DATA_SETS)])
        ).mean()
        for case in cases
    ]
    table = pd.DataFrame(rates, pd.MultiIndex.from_tuples(cases, names=["noise", "term", "n"]))
    write_results("power", table.assign(ratio=table["max-T"] / table["nilearn"]))
