"""One model of each kind. Run this module to record them in the current format.

It writes only the files that are missing: a released file is never regenerated.
"""

from functools import cache
from pathlib import Path

import numpy as np
import xarray as xr
from sklearn.base import clone

import fda_lib as fda
from builders import make_cohort, make_flat_mesh, make_thesis_model, repeat_as_scans
from fda_lib.io.model_schema import FORMAT_VERSION

SAVED_DIRECTORY = Path(__file__).parent / "io" / "saved"
X, Y = make_cohort(n=50, m=6)
FORMULA = "bs(age, df=3) + np.log(age):C(group, reference='patient')"
Y_ON_MESH = Y.rename(s="vertex").assign_coords(vertex=range(6))
MASK = fda.MaskedVolume(
    np.ones((1, 2, 3)), np.eye(4), space_codes=(4, 1), qform=np.diag([-1, 1, 1, 1])
)
SCANS = repeat_as_scans(Y, 3) + np.sin(np.arange(900) ** 2).reshape(150, 6) / 3
VISITS = X.loc[SCANS["subject"].values].set_axis(SCANS["scan"].values)
VISITS["years"] = np.arange(150) // 50 * (1 + np.cos(np.arange(150)) / 5)
# Each group has its own age curve, and the spread of these responses jumps at the median age.
LARGE_X, LARGE_Y = make_cohort(n=200, m=6)
IS_OLD = (LARGE_X["age"] > LARGE_X["age"].median()).to_numpy()[:, None]
STEP_Y = LARGE_Y.copy(data=np.sin(np.arange(1200) ** 2).reshape(200, 6) * (1 + 4 * IS_OLD))
MODELS = {
    "step": (fda.CopulaRegression("age * group"), LARGE_X, STEP_Y),
    "longitudinal": (fda.CopulaRegression("group * years + age"), VISITS, SCANS),
    "copula": (fda.CopulaRegression(FORMULA), X, Y),
    "thesis": (make_thesis_model(formula="age", periodic="s"), X, Y),
    "linear": (fda.LinearRegression(domain=make_flat_mesh(3, 2)), X, Y_ON_MESH),
    "volume": (fda.CopulaRegression(domain=MASK), X, Y_ON_MESH.rename(vertex="voxel")),
    "sparse": (fda.SparseCopulaRegression(), X, Y),
    "split": (fda.SplitConformal(fda.CopulaRegression(), 0.8, "latent", groups="group"), X, Y),
    "cross": (fda.CrossConformal(fda.LinearRegression(), n_folds=2), X, Y),
    "empirical": (fda.ConditionalDistribution(fda.CopulaRegression()), X, Y),
    "gaussian": (
        fda.ConditionalDistribution(fda.FunctionOnFunction(), "gaussian", n_draws=50),
        xr.Dataset({"curve": Y**0.5, **X}),
        Y,
    ),
}


@cache
def fit_model(name):
    model, covariates, responses = MODELS[name]
    return clone(model).fit(covariates, responses)


def compute_predictions(model, covariates):
    if hasattr(model, "predict_band"):
        return model.predict_band(covariates).to_dataarray()
    return model.predict_quantile(covariates, 0.9)


if __name__ == "__main__":
    directory = SAVED_DIRECTORY / str(FORMAT_VERSION)
    directory.mkdir(exist_ok=True)
    predictions_path = directory / "predictions.npz"
    predictions = dict(np.load(predictions_path)) if predictions_path.exists() else {}
    for name in MODELS.keys() - predictions.keys():
        fda.save(fit_model(name), directory / f"{name}.nc", include_subjects=True)
        predictions[name] = compute_predictions(fit_model(name), MODELS[name][1])
    np.savez(predictions_path, **predictions)
