"""Run PCNtoolkit and neuroCombat for ``benchmarks.normative``, in an environment of their own.

The argument is a directory with the input tables. The results are written beside them.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from neuroCombat import neuroCombat
from pcntoolkit import BLR, BsplineBasisFunction, NormativeModel, NormData

COVARIATES = ["age", "sex", "site"]


def to_norm_data(table):
    """Make sex a covariate: as a batch effect, it would halve a new site's controls."""
    measures = list(table.columns.drop(COVARIATES))
    return NormData.from_dataframe("data", table, ["age", "sex"], ["site"], measures)


def fit_warped_blr(table, directory):
    """Fit a warped, heteroscedastic Bayesian linear regression with a spline in age."""
    template = BLR(
        basis_function_mean=BsplineBasisFunction(degree=3, nknots=5),
        fixed_effect=True,
        heteroskedastic=True,
        warp_name="warpsinharcsinh",
        warp_reparam=True,
    )
    outputs = dict.fromkeys(("savemodel", "evaluate_model", "saveresults", "saveplots"), False)
    model = NormativeModel(template, save_dir=str(directory / "model"), **outputs)
    model.predict = lambda data: data  # fit also predicts the training data, which is not timed
    model.fit(to_norm_data(table))
    del model.predict
    return model


def compute_z_scores(model, table):
    z = model.compute_zscores(to_norm_data(table))["Z"]
    return z.sel(response_vars=list(table.columns.drop(COVARIATES))).to_numpy()


def run_peers(directory):
    def read_table(name):
        return pd.read_csv(directory / f"{name}.csv")

    results = {}
    for name in ("volume", "thickness"):
        train, test = read_table(f"{name}_train"), read_table(f"{name}_test")
        start = time.process_time()
        model = fit_warped_blr(train, directory)
        results[f"{name}_seconds"] = time.process_time() - start
        results[f"{name}_z"] = compute_z_scores(model, test)
        # Its log density is that of the standardised response.
        measures = list(train.columns.drop(COVARIATES))
        log_density = model.compute_logp(to_norm_data(test))["logp"].sel(response_vars=measures)
        log_sd = np.log(train[measures].to_numpy().std(axis=0))
        results[f"{name}_log_density"] = log_density.to_numpy() - log_sd
    for path in sorted(directory.glob("controls_*.csv")):
        transferred_model = model.transfer(
            to_norm_data(pd.read_csv(path)), str(directory / "transfer")
        )
        test_table = read_table(path.stem.replace("controls", "others"))
        results[path.stem] = compute_z_scores(transferred_model, test_table)
    table = read_table("regions")
    values = table.drop(columns=COVARIATES).T
    results["harmonized"] = neuroCombat(values, table[COVARIATES], "site", ["sex"], ["age"])[
        "data"
    ].T
    np.savez(directory / "results.npz", **results)


if __name__ == "__main__":
    run_peers(Path(sys.argv[1]))
