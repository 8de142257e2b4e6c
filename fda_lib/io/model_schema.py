"""Format 2 of saved models: the mapping between each estimator and an ``xarray.DataTree``.

Each field reads ``key_in_file=("attribute", codec)``. Keys, kinds and dimension names are the
format. Classes and attributes appear in no file, and can be renamed here freely. A new key needs a
new ``FORMAT_VERSION``, and a value in each older format's migration.

Any constant that gives an array its meaning must be a field.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from fda_lib.conditional import ConditionalDistribution
from fda_lib.conformal.calibration import Calibration
from fda_lib.conformal.cross import CrossConformal
from fda_lib.conformal.fitted_score import FittedScore
from fda_lib.conformal.flags import FlagScore
from fda_lib.conformal.regions import RegionFamily
from fda_lib.conformal.score import LatentScoreParameters, NonconformityScore
from fda_lib.conformal.split import SplitConformal
from fda_lib.design.expression import Expression, check_formula_allowlist
from fda_lib.design.factors import Factor
from fda_lib.design.formula import parse_terms
from fda_lib.design.longitudinal import SubjectDecomposition
from fda_lib.design.matrix import Design
from fda_lib.design.pca_encoder import PCAEncoder
from fda_lib.design.splines import NaturalSplineBasis
from fda_lib.domains import Grid, MaskedVolume, Mesh
from fda_lib.inputs.layout import Layout
from fda_lib.io.model_codecs import (
    LOCATION,
    Array,
    ArrayGroup,
    Choice,
    Collection,
    ConvertedCodec,
    Json,
    Labelled,
    Locations,
    Nullable,
    QuantileTable,
    Record,
    Scope,
)
from fda_lib.marginals.marginal import IdentityMarginal, QuantileMarginal
from fda_lib.regression.copula import CopulaRegression
from fda_lib.regression.function_on_function import FunctionalDesign, FunctionOnFunction
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.linear import LinearRegression
from fda_lib.regression.operators import RandomFourierFeatures
from fda_lib.regression.sparse import SparseCopulaRegression
from fda_lib.smoothing.kernels import Gaussian, Matern

FORMAT_VERSION = 2


def _decode_expression(fields: list[Any]) -> Expression:
    expression = Expression(*fields)
    check_formula_allowlist(expression)
    return expression


def _check_formula(model: Any) -> Any:
    """Check the formula that a later call of ``fit`` would evaluate."""
    for term in parse_terms(getattr(model, "formula", None), ()):
        for expression in term:
            check_formula_allowlist(expression)
    return model


JSON = Json()
BY_LOCATION = Array(LOCATION)
# A generator's state is not saved: it was consumed by the fit.
SEED = ConvertedCodec(
    JSON, to_file=lambda seed: seed if isinstance(seed, int | np.integer) else None
)

KERNEL = Choice(
    gaussian=Record(Gaussian, length_scale=("length_scale", JSON)),
    matern=Record(Matern, length_scale=("length_scale", JSON), smoothness=("smoothness", JSON)),
)
DOMAIN = Choice(
    grid=Record(Grid, axes=("axes", JSON), periods=("periods", JSON)),
    mesh=Record(
        Mesh,
        vertices=("vertices", Array("mesh_vertex", "spatial_axis")),
        faces=("faces", Array("mesh_face", "corner")),
    ),
    masked_volume=Record(
        MaskedVolume,
        mask=("mask", Array("voxel_i", "voxel_j", "voxel_k")),
        affine=("affine", Array("affine_row", "affine_column")),
        space_codes=("space_codes", JSON),
        qform=("qform", Array("affine_row", "affine_column")),
    ),
)
LAYOUT = Record(
    Layout,
    locations=("template", Locations("is_location")),
    panel_dims=("panel_dims", JSON),
    space_dims=("space_dims", JSON),
    domain=("domain", DOMAIN),
)

FACTOR = Record(
    Factor,
    expression=("expression", ConvertedCodec(JSON, to_file=list, from_file=_decode_expression)),
    transform_state=("state", JSON),
    levels=("levels", JSON),
    score_table=("scores", Nullable(Array("value_and_score", "score_knot"))),
    tail_chord_width=("tail_chord_width", JSON),
    normal_tail_slope=("normal_tail_slope", JSON),
    level_weights=("level_weights", Nullable(Array("level"))),
    new_level=("new_level", JSON),
)
SPLINE = Record(
    NaturalSplineBasis,
    knots=("knots", Array("spline_knot")),
    rotation=("rotation", Array("spline_knot", "spline_column")),
)
DECOMPOSITION = Record(
    SubjectDecomposition,
    roles=("roles", JSON),
    subject_mean_coefficients=(
        "mean_coefficients",
        Collection(Array("factor_feature", "factor_column")),
    ),
)
DESIGN = Record(
    Design,
    factors=("factors", Collection(FACTOR)),
    terms=("terms", JSON),
    nuisance_splines=("nuisance_splines", Collection(SPLINE)),
    ranges=("ranges", JSON),
    means=("means", Array("design_column")),
    has_repeats=("has_repeats", JSON),
    decomposition=("decomposition", DECOMPOSITION),
    nuisance_columns=("nuisance_columns", JSON),
)
PCA_ENCODER = Record(
    PCAEncoder,
    encoding=("encoding", Choice(scalar=FACTOR, curve=LAYOUT)),
    means=("mean", BY_LOCATION),
    basis=("basis", Array(LOCATION, "component")),
)
FOURIER_FEATURES = Record(
    RandomFourierFeatures,
    linear_map=("linear", Array("component", "linear_feature")),
    frequencies=("frequencies", Array("component", "fourier_feature")),
    means=("means", Array("feature")),
    prior_variance=("prior_variance", JSON),
)
FUNCTIONAL_DESIGN = Record(
    FunctionalDesign,
    covariates=("encoders", Collection(PCA_ENCODER)),
    features=("features", FOURIER_FEATURES),
)


MARGINAL = Choice(
    identity=Record(IdentityMarginal),
    quantile_table=Record(QuantileMarginal, quantiles=("quantiles", QuantileTable())),
)
LATENT_MODEL = Record(
    LatentModel,
    intercept=("intercept", BY_LOCATION),
    slopes=("slopes", Array(LOCATION, "predictor")),
    residual_sd=("residual_sd", BY_LOCATION),
    marginal=("marginal", MARGINAL),
    log_scale_slopes=("log_scale_slopes", Array(LOCATION, "log_scale_predictor")),
    log_scale_limits=("log_scale_limits", Array(LOCATION, "lower_and_upper")),
    tail_weights=("tail_weights", Array(LOCATION, "lower_and_upper")),
)

# The constructor parameters of each regression.
SHARED_PARAMETERS: dict[str, Any] = {
    "domain": ("domain", Nullable(DOMAIN)),
    "panels": ("panels", JSON),
}
SMOOTHING_PARAMETERS: dict[str, Any] = {
    **SHARED_PARAMETERS,
    "kernel": ("kernel", Nullable(KERNEL)),
    "periodic": ("periodic", JSON),
}
LINEAR_REGRESSION = Record(
    LinearRegression, formula=("formula", JSON), penalty=("penalty", JSON), **SMOOTHING_PARAMETERS
)
COPULA = Record(CopulaRegression, correlation=("correlation", JSON), **LINEAR_REGRESSION.fields)
SPARSE_REGRESSION = Record(
    SparseCopulaRegression,
    keep=("keep", JSON),
    n_folds=("n_folds", JSON),
    random_state=("random_state", SEED),
    **SMOOTHING_PARAMETERS,
)
FUNCTION_ON_FUNCTION = Record(
    FunctionOnFunction,
    operator=("operator", JSON),
    n_components=("n_components", JSON),
    nonlinear=("nonlinear", JSON),
    **SHARED_PARAMETERS,
)

# Their fitted attributes. The layout comes first, since it names the others' dimensions.
SHARED_FIT: dict[str, Any] = {
    "layout": ("layout_", LAYOUT),
    "latent_model": ("latent_model_", LATENT_MODEL),
    "indexed_by": ("indexed_by_", JSON),
    "disclosure_risk": ("disclosure_risk_", JSON),
}
SCALAR_FIT: dict[str, Any] = {
    **SHARED_FIT,
    "design": ("design_", DESIGN),
    "n_subjects": ("n_subjects_", JSON),
    "smoothed_slopes": ("slopes_", ArrayGroup(LOCATION, "coefficient_column")),
    "coefficients": ("coef_", Labelled("coefficient")),
    "observation_counts": ("n_observed_", Labelled("n_observed")),
    "smoothing": ("smoothing_", Labelled()),
    "gcv": ("gcv_", Nullable(Labelled("criterion"))),
}
FITTED_REGRESSIONS = {
    "linear_regression": LINEAR_REGRESSION.extend(**SCALAR_FIT),
    "copula_regression": COPULA.extend(**SCALAR_FIT),
    "sparse_copula_regression": SPARSE_REGRESSION.extend(
        **SCALAR_FIT, selected=("selected_", JSON), lasso_path=("path_", Labelled())
    ),
    "function_on_function": FUNCTION_ON_FUNCTION.extend(
        **SHARED_FIT, design=("design_", FUNCTIONAL_DESIGN), rank=("n_components_", JSON)
    ),
}
FITTED_REGRESSION = ConvertedCodec(Choice(**FITTED_REGRESSIONS), from_file=_check_formula)
# Of the model that was given to a band, only the parameters are saved, even if it was fitted.
UNFITTED_REGRESSION = ConvertedCodec(
    Choice(
        linear_regression=LINEAR_REGRESSION,
        copula_regression=COPULA,
        sparse_copula_regression=SPARSE_REGRESSION,
        function_on_function=FUNCTION_ON_FUNCTION,
    ),
    from_file=_check_formula,
)

LATENT_SCORE = Record(
    LatentScoreParameters,
    tail_variance=("tail_variance", BY_LOCATION),
    lower_bound=("lower_bound", BY_LOCATION),
    upper_bound=("upper_bound", BY_LOCATION),
    out_of_support_score=("out_of_support_score", BY_LOCATION),
)
NONCONFORMITY_SCORE = Record(
    NonconformityScore,
    latent_model=("latent_model", LATENT_MODEL),
    scale=("scale", BY_LOCATION),
    site_offset=("site_offset", BY_LOCATION),
    latent_parameters=("latent_parameters", Nullable(LATENT_SCORE)),
)
REGION_FAMILY = Record(
    RegionFamily,
    cell_codes=("cell_codes", BY_LOCATION),
    region_codes=("region_codes", Array("region_cell", "region_partition")),
)
FLAG_SCORE = Record(
    FlagScore,
    region_family=("regions", REGION_FAMILY),
    z_limit=("z_limit", JSON),
    region_means=("means", Array("region_code")),
    region_variances=("variances", Array("region_code")),
    tail_offsets=("tail_offsets", Array("focal_and_diffuse")),
    tail_scales=("tail_scales", Array("focal_and_diffuse")),
)
CALIBRATION = Record(
    Calibration,
    sorted_scores=("scores", Array("calibration_subject")),
    ranks=("ranks", Array("score_interval")),
)
FOLD = Record(
    FittedScore,
    regression=("model", FITTED_REGRESSION),
    selected_score=("name", JSON),
    nonconformity_score=("score", NONCONFORMITY_SCORE),
    flag_score=("flag_score", Nullable(FLAG_SCORE)),
)
FOLD_SCORES = Collection(ArrayGroup("calibration_subject"))
WRAPPER_PARAMETERS: dict[str, Any] = {
    "unfitted_regression": ("model", UNFITTED_REGRESSION),
    "random_state": ("random_state", SEED),
}
CONFORMAL_PARAMETERS: dict[str, Any] = {
    **WRAPPER_PARAMETERS,
    "level": ("level", JSON),
    "score": ("score", JSON),
    "side": ("side", JSON),
}
SPLIT_CONFORMAL = Record(
    SplitConformal,
    **CONFORMAL_PARAMETERS,
    groups=("groups", JSON),
    calibration_fraction=("calibration_share", JSON),
    regression=("model_", FITTED_REGRESSION),
    selected_score=("score_", JSON),
    nonconformity_score=("nonconformity_score_", NONCONFORMITY_SCORE),
    flag_score=("flag_score_", Nullable(FLAG_SCORE)),
    calibrations=("calibrations_", Collection(CALIBRATION)),
    flag_calibrations=("flag_calibrations_", Collection(Collection(CALIBRATION))),
    is_series=("is_series_", JSON),
)
CROSS_CONFORMAL = Record(
    CrossConformal,
    **CONFORMAL_PARAMETERS,
    n_folds=("n_folds", JSON),
    folds=("fitted_scores_", Collection(FOLD)),
    fold_scores=("fold_scores_", FOLD_SCORES),
    calibration=("calibration_", CALIBRATION),
    flag_fold_scores=("flag_fold_scores_", Collection(FOLD_SCORES)),
    flag_calibrations=("flag_calibrations_", Collection(CALIBRATION)),
    n_calibration=("n_calibration_", JSON),
)
CONDITIONAL_DISTRIBUTION = Record(
    ConditionalDistribution,
    **WRAPPER_PARAMETERS,
    method=("method", JSON),
    scaled=("scaled", JSON),
    n_draws=("n_draws", JSON),
    regression=("model_", FITTED_REGRESSION),
    error_curves=("error_curves_", ArrayGroup("error_curve", LOCATION)),
    band_scores=("band_scores_", Nullable(Array("held_out_curve"))),
    log_scale_slopes=("log_scale_coef_", Array("scale_predictor")),
    log_scale_limits=("log_scale_limits_", JSON),
    disclosure_risk=("disclosure_risk_", JSON),
)

ESTIMATORS = Choice(
    **FITTED_REGRESSIONS,
    split_conformal=SPLIT_CONFORMAL,
    cross_conformal=CROSS_CONFORMAL,
    conditional_distribution=CONDITIONAL_DISTRIBUTION,
)


def encode_model(model: Any, redact: Callable[[Any], Any] = lambda array: array) -> xr.DataTree:
    """Return the tree of a fitted estimator, or of a migration's ``Document``."""
    tree = ESTIMATORS.encode(model, Scope(redact))
    tree.attrs["fda_lib_format"] = FORMAT_VERSION
    return tree


def decode_model(tree: xr.DataTree) -> Any:
    return _check_formula(ESTIMATORS.decode(tree))
