"""Error rates of ``permutation_test``, and coverage of ``confidence_band`` and ``effect``.

Run with ``python -m benchmarks.error_rates [PATTERN ...]``. With patterns, only the designs whose
names contain one are run, and their rows replace those of the saved table.
"""

import sys
import time

import numpy as np
import pandas as pd

import fda_lib as fda
from benchmarks.common import RESULTS_DIRECTORY, map_processes
from benchmarks.error_rate_designs import DESIGNS

ALPHA = 0.05
# Under a complete null, the false discovery rate is the probability of any discovery.
TEST_OUTPUTS = {"global": "p_global", "max-T": "p_corrected", "TFCE": "p_tfce", "FDR": "p_fdr"}
MAX_ERROR_RATE, MIN_COVERAGE = 0.065, 0.93
# A design gets another batch of data sets while a rate is within one standard error of its limit,
# on either side.
BATCH_SIZE, MAX_DATA_SETS = 1000, 4000


def is_covered(band, truth):
    """Return whether ``band`` contains ``truth`` at every location. NaN limits are ignored."""
    lower, upper = band["lower"].to_numpy(), band["upper"].to_numpy()
    return not ((truth < lower) | (upper < truth)).any()


def run_trial(name, seed):
    X, Y, model, null_term, coefficients, effect = DESIGNS[name](
        np.random.default_rng([seed, len(name)])
    )
    start, outcomes = time.process_time(), {}
    if null_term:
        n_permutations = 499 if Y.size < 10_000 else 199
        test = fda.permutation_test(model, X, Y, null_term, n_permutations, random_state=seed)
        outcomes = {key: bool(test[output].min() <= ALPHA) for key, output in TEST_OUTPUTS.items()}
    if null_term not in (None, "intercept"):
        null_terms = test.attrs["terms"].split(", ")
        terms = [*null_terms, *coefficients]
        band = fda.confidence_band(model, X, Y, terms=terms, random_state=seed)
        for term in null_terms:
            outcomes[f"null {term}"] = is_covered(band.sel(term=term), 0)
        for term, truth in coefficients.items():
            outcomes[f"other {term}"] = is_covered(band.sel(term=term), truth)
    if effect:
        change, truth = effect
        outcomes["effect"] = is_covered(fda.effect(model, X, Y, change, random_state=seed), truth)
    return outcomes | {"CPU s": time.process_time() - start}


def summarize_trials(trials):
    rates = pd.DataFrame(trials).mean()
    return pd.Series(
        {
            "data sets": len(trials),
            **rates.reindex(TEST_OUTPUTS),
            "coverage, null term": rates.filter(regex="^null ").min(),
            "coverage, worst other term": rates.filter(regex="^other ").min(),
            "coverage, effect": rates.get("effect", np.nan),
        }
    )


def is_inconclusive(summary):
    rates = summary.drop("data sets")
    limits = np.where(rates.index.isin(TEST_OUTPUTS), MAX_ERROR_RATE, MIN_COVERAGE)
    return (abs(rates - limits) < np.sqrt(limits * (1 - limits) / summary["data sets"])).any()


def run_design(name):
    trials = []
    while not trials or (len(trials) < MAX_DATA_SETS and is_inconclusive(summarize_trials(trials))):
        trials += map_processes(
            run_trial, [(name, len(trials) + index) for index in range(BATCH_SIZE)]
        )
    summary, seconds = summarize_trials(trials), sum(trial["CPU s"] for trial in trials)
    print(f"{name}: {summary.round(3).tolist()} in {seconds:.0f} CPU s", flush=True)
    return summary


def main(patterns):
    """Run the designs in the order of ``patterns``, and save the table after each."""
    path, rows = RESULTS_DIRECTORY / "error_rates.csv", {}
    if patterns and path.exists():
        rows = dict(pd.read_csv(path, index_col="case").iterrows())
    for name in dict.fromkeys(
        name for pattern in patterns or [""] for name in DESIGNS if pattern in name
    ):
        rows[name] = run_design(name)
        table = pd.DataFrame([rows[key].rename(key) for key in DESIGNS if key in rows])
        table.rename_axis("case").to_csv(path, float_format="%.4g")


if __name__ == "__main__":
    main(sys.argv[1:])
