"""Reading of format 1 into the format 2 tree.

Format 1 is a JSON attribute that lists class and field names of that release, and refers to
variables for its numeric arrays. Those names, and the constants that it left implicit, are frozen
here, and must not follow a change in the library.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from fda_lib.io.model_codecs import Document
from fda_lib.io.model_schema import encode_model
from fda_lib.regression.disclosure import MIN_CURVE_LENGTH, MIN_SUBJECTS_PER_DIMENSION

LATENT_GRID = np.linspace(-6.0, 6.0, 61)
FOURIER_PRIOR_VARIANCE = 0.6
TAIL_CHORD_WIDTH = 1.0
SPACE_CODES = (2, 0)  # the NIfTI sform and qform codes that its images were written with
UNCHECKED_RISK = (
    "It was loaded from a format 1 file, whose arrays may hold a subject's curve. "
    "Fit it again to have that checked."
)

# For each class: its kind in format 2, and the keys that differ from its field names.
REGRESSION_KEYS = {
    "predictor_": "latent_model",
    "coef_": "coefficients",
    "n_observed_": "observation_counts",
    "path_": "lasso_path",
    "n_components_": "rank",
}
WRAPPER_KEYS = {
    "model": "unfitted_regression",
    "model_": "regression",
    "score_": "selected_score",
    "ruler_": "nonconformity_score",
    "calibration_share": "calibration_fraction",
    "scorers_": "folds",
    "scores_": "fold_scores",
    "errors_": "error_curves",
    "spread_slopes_": "log_scale_slopes",
    "spread_limits_": "log_scale_limits",
}
CLASSES: dict[str, tuple[str | None, dict[str, str]]] = {
    "LinearRegression": ("linear_regression", REGRESSION_KEYS),
    "CopulaRegression": ("copula_regression", REGRESSION_KEYS),
    "SparseCopulaRegression": ("sparse_copula_regression", REGRESSION_KEYS),
    "FunctionOnFunction": ("function_on_function", REGRESSION_KEYS),
    "SplitConformal": ("split_conformal", WRAPPER_KEYS),
    "CrossConformal": ("cross_conformal", WRAPPER_KEYS),
    "ConditionalDistribution": ("conditional_distribution", WRAPPER_KEYS),
    "Gaussian": ("gaussian", {}),
    "Matern": ("matern", {}),
    "Grid": ("grid", {}),
    "Mesh": ("mesh", {}),
    "MaskedVolume": ("masked_volume", {}),
    "Layout": ("curve", {"template": "locations"}),
    "Factor": ("scalar", {"state": "transform_state", "scores": "score_table"}),
    "Curvature": (None, {}),
    "Design": (None, {"curvatures": "nuisance_splines"}),
    "Encoder": (None, {"reader": "encoding", "mean": "means"}),
    "Features": (None, {"linear": "linear_map"}),
    "Predictor": (None, {"center": "intercept"}),
    "LatentScale": (
        None,
        {"low": "lower_bound", "high": "upper_bound", "release": "out_of_support_score"},
    ),
    "Ruler": (
        None,
        {
            "predictor": "latent_model",
            "unit": "scale",
            "shift": "site_offset",
            "latent": "latent_parameters",
        },
    ),
    "Scorer": (
        None,
        {"model": "regression", "score": "selected_score", "ruler": "nonconformity_score"},
    ),
    "Calibration": (None, {"scores": "sorted_scores"}),
}
VALUE_TYPES: dict[str, Callable[..., Any]] = {
    "Variable": xr.Variable,
    "DataArray": xr.DataArray,
    "Dataset": xr.Dataset,
    "Expression": lambda text, variables: (text, variables),
}


def migrate_format_1(store: Any) -> xr.DataTree:
    """Return the format 2 tree of an open ``h5netcdf.File`` in format 1."""
    return encode_model(_read_node(json.loads(store.attrs["structure"]), store))


def _read_node(node: Any, store: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "variable" in node:
        return store[node["variable"]][...].view(node["dtype"]).reshape(node["shape"])
    if "items" in node:
        items = np.fromiter((_read_node(item, store) for item in node["items"]), object)
        return items.astype(node["dtype"]).reshape(node["shape"])
    if "class" not in node:
        ((container, items),) = node.items()
        members = (_read_node(item, store) for item in items)
        return {"dict": dict, "list": list, "tuple": tuple}[container](members)
    class_name = node["class"]
    fields = {name: _read_node(value, store) for name, value in node["fields"].items()}
    if class_name in VALUE_TYPES:
        return VALUE_TYPES[class_name](**fields)
    kind, keys = CLASSES[class_name]
    document = Document({keys.get(name, name.rstrip("_")): v for name, v in fields.items()})
    return Document(document, kind=kind, **_derive_fields(class_name, document))


def _derive_fields(class_name: str, document: Document) -> dict[str, Any]:
    """Return the fields of format 2 that format 1 lacks."""
    match class_name, document:
        case "MaskedVolume", {"affine": affine}:
            return {"space_codes": SPACE_CODES, "qform": affine}
        case "Factor", _:
            return {"tail_chord_width": TAIL_CHORD_WIDTH} | dict.fromkeys(
                ("normal_tail_slope", "level_weights", "new_level")
            )
        case "SplitConformal" | "CrossConformal" | "Scorer", _:
            return {"flag_score": None, "flag_calibrations": {}, "flag_fold_scores": {}}
        case "Design", _:  # repeat visits were pooled
            decomposition = Document(roles={}, subject_mean_coefficients={})
            return {"has_repeats": False, "decomposition": decomposition, "nuisance_columns": ()}
        case "Features", _:
            return {"prior_variance": FOURIER_PRIOR_VARIANCE}
        case "Predictor", {"table": table}:
            quantiles = Document(quantiles=table, latent=LATENT_GRID)
            kind = "quantile_table" if table.size else "identity"
            zeros = np.zeros((len(table), 2))
            return {
                "marginal": Document(kind=kind, quantiles=quantiles),
                "log_scale_slopes": zeros[:, :0],
                "log_scale_limits": zeros,
                "tail_weights": zeros,
            }
        case "FunctionOnFunction", {"encoders": encoders, "features": features}:
            # The file does not record the number of subjects to compare its rank with.
            design = Document(covariates=encoders, features=features)
            return {"design": design, "disclosure_risk": UNCHECKED_RISK}
        case _, {"coefficients": _, "latent_model": latent_model}:
            # The tails of its quantiles pass through each location's extreme training values.
            has_extremes = len(table := latent_model["table"]) >= MIN_CURVE_LENGTH and table.size
            risk = UNCHECKED_RISK if has_extremes or _may_isolate_subject(document) else None
            return {"smoothed_slopes": latent_model["slopes"], "disclosure_risk": risk}
        case "ConditionalDistribution", {"method": method, "regression": regression}:
            n_locations = document["error_curves"].shape[1]
            is_safe = (
                method == "gaussian"
                and regression.get("n_subjects", 0) >= MIN_SUBJECTS_PER_DIMENSION * n_locations
            )
            return {"band_scores": None, "disclosure_risk": None if is_safe else UNCHECKED_RISK}
    return {}


def _may_isolate_subject(regression: Document) -> bool:
    """Whether, in the worst case, some level has only one subject at some location."""
    design, n_subjects = regression["design"], regression["n_subjects"]
    counts = regression["observation_counts"].to_numpy().ravel()
    counts = counts[np.isfinite(regression["latent_model"]["intercept"])]
    n_rows = max(counts.max(), n_subjects)
    max_rows_of_one_subject = (n_rows - n_subjects + 1) + (n_rows - counts.min())
    # The mean of a product of indicators is the fraction of the rows in that cell.
    cells: dict[tuple[str, ...], list[float]] = {}
    for column, mean in zip(design["terms"].values(), design["means"], strict=False):
        if all(design["factors"][name]["levels"] for name, _ in column):
            cells.setdefault(tuple(name for name, _ in column), []).append(mean)
    fractions = [f for means in cells.values() for f in (*means, 1 - sum(means)) if f > 1e-9]
    return any(round(fraction * n_rows) <= max_rows_of_one_subject for fraction in fractions)
