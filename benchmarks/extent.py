"""Power of max-T, TFCE and their combination, for effects added to real thalamus maps.

Run with ``python -m benchmarks.extent``. Each data set has a random half of the subjects as its
patients. Their values are raised by d standard deviations, around a random vertex.
"""

import numpy as np
import pandas as pd
from scipy.sparse import csgraph

import fda_lib as fda
from benchmarks.common import map_processes, write_results
from benchmarks.error_rate_designs import relabel_study
from benchmarks.error_rates import ALPHA, TEST_OUTPUTS

N_DATA_SETS, N_PERMUTATIONS = 400, 499
# The number of vertices, and d. None is a whole connected component.
EFFECTS = {
    "30 vertices, d = 0.7": (30, 0.7),
    "800 vertices, d = 0.4": (800, 0.4),
    "one whole side, d = 0.25": (None, 0.25),
}


def run_trial(name, seed):
    rng, (n_vertices, effect_size) = np.random.default_rng(seed), EFFECTS[name]
    X, Y, model, term, *_ = relabel_study(rng, "fetch_thalamus", "label", (68, 68))
    center = rng.integers(Y.sizes["vertex"])
    affected_vertices = csgraph.breadth_first_order(model.domain.adjacency, center)[0][:n_vertices]
    is_affected = np.isin(np.arange(Y.sizes["vertex"]), affected_vertices)
    Y = Y + np.outer(X[term] == "b", effect_size * Y.std("subject") * is_affected)
    test = fda.permutation_test(model, X, Y, term, N_PERMUTATIONS, random_state=seed)
    power = {
        key: bool(test[TEST_OUTPUTS[key]].min() <= ALPHA) for key in ("max-T", "TFCE", "global")
    }
    return power | {
        f"marked by {key}": float((test[TEST_OUTPUTS[key]][affected_vertices] <= ALPHA).mean())
        for key in ("max-T", "TFCE", "FDR")
    }


if __name__ == "__main__":
    rates = {
        name: pd.DataFrame(
            map_processes(run_trial, [(name, seed) for seed in range(N_DATA_SETS)])
        ).mean()
        for name in EFFECTS
    }
    table = pd.DataFrame(rates).T.rename_axis("effect")
    table.insert(3, "global / better", table["global"] / table[["max-T", "TFCE"]].max(axis=1))
    write_results("extent", table)
