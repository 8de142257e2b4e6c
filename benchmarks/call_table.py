"""The arguments with which ``benchmarks.calls`` times each public callable.

A key is the callable's name under ``fda_lib``, optionally followed by a comma and a variant. Its
value maps ``i``, a :class:`CallInputs`, to the arguments, which are built outside the timing.
Keyword arguments come last, as a :class:`Keywords`.
"""

import inspect
import tempfile

import numpy as np

import fda_lib as fda
from benchmarks.cohorts import THESIS_MODEL

REGRESSIONS = ("CopulaRegression", "LinearRegression", "SparseCopulaRegression")
LEVEL_SET = fda.events.LevelSet(1.0, fraction=0.16)
# Only the library calls these protocol methods. The rows of fits and events include their time.
PROTOCOL_METHODS = {
    "build_grid_smoother",
    "build_predicate",
    "build_smoother",
    "compute_spectral_density",
}


class Keywords(dict):
    """Keyword arguments, as distinct from a positional mapping."""


class NewDirectory:
    """A path that names another empty directory each time that it is used."""

    def __init__(self, parent):
        self.parent = parent

    def __fspath__(self):
        return tempfile.mkdtemp(dir=self.parent)


def build_method_calls(class_name, **methods):
    """Map each method to a function of ``(X, Y)`` that returns its arguments after ``self``."""

    def bind_estimator(get_arguments):
        def get_all_arguments(inputs):
            estimator, X, Y = inputs.get_fitted(class_name)
            return estimator, *get_arguments(X, Y)

        return get_all_arguments

    return {
        f"{class_name}.fit": lambda inputs: inputs.get_estimator(class_name),
        **{f"{class_name}.{name}": bind_estimator(get) for name, get in methods.items()},
    }


def get_covariates(X, _):
    return (X,)


def get_data(X, Y):
    return X, Y


PREDICTION_METHODS = {
    "predict": get_covariates,
    "predict_mean": get_covariates,
    "predict_quantile": lambda X, _: (X, [0.05, 0.95]),
    "residuals": get_data,
    "score_samples": get_data,
    "adapt_to_site": get_data,
}
COEFFICIENT_METHODS = {
    "coef_at": lambda _, Y: ({"u": Y["u"].to_numpy()[1:] - 0.5},),
    "contrast": lambda *_: ("age",),
    "summary": lambda *_: (),
}
CONFORMAL_METHODS = {"predict_band": get_covariates, "p_value": get_data, "assess": get_data}

CALLS = {}
for name in REGRESSIONS:
    CALLS |= build_method_calls(name, **PREDICTION_METHODS, **COEFFICIENT_METHODS)
CALLS |= {
    "CopulaRegression.fit, Kendall's tau": lambda i: (THESIS_MODEL, i.X, i.Y),
    "CopulaRegression.fit, repeat visits": lambda i: (fda.CopulaRegression(), *i.visits),
    "CopulaRegression.fit, mesh": lambda i: (
        fda.CopulaRegression(domain=i.mesh),
        i.X,
        i.surfaces,
    ),
    **build_method_calls("FunctionOnFunction", **PREDICTION_METHODS),
    "FunctionOnFunction.fit, low-rank operator": lambda i: (fda.FunctionOnFunction(), *i.low_rank),
    "FunctionOnFunction.predict, low-rank operator": lambda i: (i.low_rank_model, i.low_rank[0]),
    **build_method_calls("SplitConformal", **CONFORMAL_METHODS, recalibrate=get_data),
    **build_method_calls("CrossConformal", **CONFORMAL_METHODS),
    **build_method_calls(
        "ConditionalDistribution",
        predict_band=get_covariates,
        # Each row is compared with each residual curve, so the number of rows is limited.
        probability=lambda X, _: (X[:400], LEVEL_SET),
        quantile=lambda X, _: (X, 0.9),
        sample=get_covariates,
    ),
    "permutation_test": lambda i: (i.model, i.X, i.Y, "score"),
    "permutation_test, max-T alone": lambda i: (i.model, i.X, i.Y, "score", Keywords(tfce=False)),
    "find_clusters": lambda i: (i.test,),
    "confidence_band": lambda i: (i.model, i.X, i.Y),
    "effect": lambda i: (i.model, i.X, i.Y, {"age": (-1, 1)}),
    "check_copula": lambda i: (i.model, i.X, i.Y),
    "compare_copulas": lambda i: (i.X, i.Y),
    "describe_methods": lambda i: (i.model, i.test),
    "harmonize_sites": lambda i: i.site_fit,
    "align": lambda i: (i.X[::-1], i.Y),
    "audit": lambda i: (i.X, i.Y),
    "compute_change": lambda i: (*i.visits, "years"),
    "lagged": lambda i: (i.series,),
    "Study": lambda i: (i.X, i.Y, "Simulated."),
    "Mesh": lambda i: (i.mesh.vertices, i.mesh.faces),
    "Mesh.join": lambda i: (i.mesh, i.mesh),
    "MaskedVolume": lambda i: (i.volume.mask, i.volume.affine),
    "MaskedVolume.to_image": lambda i: (i.volume, i.values[0]),
    "Gaussian.__call__": lambda i: (fda.Gaussian(0.2), abs(i.values[0])),
    "Matern.__call__": lambda i: (fda.Matern(0.2), abs(i.values[0])),
    "set_options": lambda _: (),
    "events.Band.__call__": lambda i: (fda.events.Band(-5, 5), i.curves),
    "events.ContrastSet.__call__": lambda i: (
        fda.events.ContrastSet(np.sin(i.curves["node"])),
        i.curves,
    ),
    "events.Event.__call__": lambda i: (LEVEL_SET & ~fda.events.ExtremalSet(5), i.curves),
    "events.ExcursionSet.__call__": lambda i: (fda.events.ExcursionSet(0, 0.1), i.curves),
    "events.ExtremalSet.__call__": lambda i: (fda.events.ExtremalSet(5), i.curves),
    "events.LevelSet.__call__": lambda i: (LEVEL_SET, i.curves),
    "events.Where.__call__": lambda i: (fda.events.Where(lambda y: y.mean("node") > 0), i.curves),
    "metrics.band_width": lambda i: (i.band,),
    "metrics.brier_score": lambda i: i.forecasts,
    "metrics.coverage": lambda i: (i.Y, i.band),
    "metrics.covered": lambda i: (i.Y, i.band),
    "metrics.cross_entropy": lambda i: i.forecasts,
    "metrics.evaluate_normative_model": lambda i: i.get_fitted(),
    "metrics.prediction_error": lambda i: (i.Y, i.band["center"]),
    "metrics.region_means": lambda i: (i.Y, i.regions),
    "metrics.rmise": lambda i: (i.band["center"], i.Y),
    "save": lambda i: (i.model, i.directory / "output.nc"),
    "load": lambda i: (i.write_model(),),
    "io.check_no_overwrite": lambda i: (i.write_model(), i.write_surface_files() / "*.gii"),
    "io.read_covariates": lambda i: (i.write_wide_table("x{}_{}"),),
    "io.read_hippunfold": lambda i: (i.write_surface_files(),),
    "io.read_labels": lambda i: (i.write_annotation(),),
    "io.read_mesh": lambda i: (i.write_surface_files() / "*.surf.gii",),
    "io.read_observations": lambda i: (i.write_long_table(), "y", "node"),
    "io.read_region_table": lambda i: (i.write_wide_table("lh_area{}x{}_thickness"),),
    "io.read_surfaces": lambda i: (i.write_surface_files() / "*.shape.gii",),
    "io.read_tract_profiles": lambda i: (i.write_wide_table("tract{}x_{}"),),
    "io.read_volumes": lambda i: (i.write_volume_stack(), i.volume, i.X.index),
    "io.write_cifti": lambda i: (
        i.surfaces,
        i.directory / "output.dscalar.nii",
        i.write_cifti_template(),
    ),
    "io.write_surface": lambda i: (i.surfaces[::10], i.directory / "output.shape.gii"),
    "io.write_table": lambda i: (i.test, i.directory / "output.csv"),
    "io.write_volume": lambda i: (i.volumes[::10], i.directory / "output.nii.gz", i.volume),
    "plot.band": lambda i: (i.curve_band, i.curves[0]),
    "plot.centiles": lambda i: (*i.get_fitted(), "age", Keywords(u=0, v=0)),
    "plot.coefficients": lambda i: (i.curves[:2].rename(subject="term"),),
    "plot.curves": lambda i: (i.curves[:, ::10], i.X["age"]),
    "plot.image": lambda i: (i.Y[0],),
    "plot.interactive_surface": lambda i: (i.surfaces[0], i.mesh),
    "plot.lasso_path": lambda i: (i.get_fitted("SparseCopulaRegression")[0].path_,),
    "plot.reliability": lambda i: i.forecasts,
    "plot.residuals": lambda i: (i.Y, i.X["age"]),
    "plot.slices": lambda i: (i.volumes[0], i.volume),
    "plot.subject_report": lambda i: (i.curve_predictor, i.X[:1], i.curves[:1]),
    "plot.surface": lambda i: (i.surfaces[0], i.mesh),
    "plot.surface_views": lambda i: (i.surfaces[0], i.mesh, i.surfaces[0] > 2),
    "plot.unfolded": lambda i: (i.surfaces[0], i.mesh),
    "simulate.dti_cohort": lambda i: (i.n_subjects, i.n_locations, 0),
    "simulate.far_series": lambda i: (i.n_subjects, i.n_locations // 30, 0),
    "simulate.hippocampus_cohort": lambda i: (
        i.n_subjects,
        {100: "2mm", 3000: "1mm", 30000: "15k"}[i.n_locations],
        0,
    ),
    "simulate.longitudinal_cohort": lambda i: (i.n_subjects, Keywords(random_state=0)),
    "simulate.skeleton_cohort": lambda i: (i.n_subjects, round((i.n_locations / 2) ** 0.5), 0),
    "simulate.sobolev_design": lambda i: (
        i.n_subjects,
        i.n_locations // 30,
        Keywords(random_state=0),
    ),
    "simulate.thesis_design": lambda i: (
        i.n_subjects,
        i.n_locations // 10,
        Keywords(random_state=0),
    ),
    "simulate.write_adni_study": lambda i: (NewDirectory(i.directory), i.n_subjects // 20, 0),
    **{f"datasets.{name}": lambda _: () for name in fda.datasets.__all__},
}


def list_public_names(module=fda, prefix=""):
    """Yield each public function and method, and each class that has no public method."""
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from list_public_names(member, f"{name}.")
        elif module is fda or name not in fda.__all__:
            methods = [
                f"{prefix}{name}.{key}"
                for key, method in inspect.getmembers(member, callable)
                if (key == "__call__" or not key.startswith("_"))
                and key not in PROTOCOL_METHODS
                and (getattr(method, "__module__", None) or "").startswith("fda_lib")
            ]
            yield from methods or [prefix + name]


def find_untimed_names():
    return sorted(set(list_public_names()) - {key.split(",")[0] for key in CALLS})
