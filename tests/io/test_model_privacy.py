"""Attempts to recover a training subject from a saved file, by someone who has only the file."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.base import clone

import fda_lib as fda
from builders import make_cohort, make_inputs, repeat_as_scans
from fda_lib.io.model_schema import decode_model
from saved_models import SAVED_DIRECTORY

N_SUBJECTS, N_LOCATIONS = 40, 120
X, Y = make_cohort(N_SUBJECTS, N_LOCATIONS)
TOLERANCE = 1e-6
NONMEMBERS = make_cohort(N_SUBJECTS, N_LOCATIONS, seed=1)[1]


def list_curves(tree):
    """Return each array of the file that lies along the locations, as (curve, location)."""
    variables = [v for node in tree.subtree for v in node.data_vars.values()]
    return [
        variable.transpose(..., "s").to_numpy().reshape(-1, N_LOCATIONS).astype(float)
        for variable in variables
        if variable.sizes.get("s") == N_LOCATIONS and variable.size
    ]


def compute_span_distances(curves, candidates):
    """Return each candidate's relative distance from the span of ``curves``."""
    curves = curves[np.isfinite(curves).all(axis=1) & curves.any(axis=1)]
    curves = curves / np.linalg.norm(curves, axis=1, keepdims=True)
    projections = np.linalg.lstsq(curves.T, candidates.T, rcond=1e-10)[0].T @ curves
    return np.linalg.norm(candidates - projections, axis=1) / np.linalg.norm(candidates, axis=1)


def find_recovered_rows(path, candidates, nonmembers=NONMEMBERS):
    """Return the rows that are a linear combination of the file's arrays, on some scale.

    The candidate's coefficients then follow from a few of its values, so it is reconstructed, not
    only matched. Nonmembers show that the span is not the whole space.
    """
    model = decode_model(tree := xr.load_datatree(path))
    regression = getattr(model, "model_", model)
    curves, recovered = np.vstack(list_curves(tree)), set()
    for transform in (np.asarray, regression.latent_model_.marginal.to_latent):
        distances = compute_span_distances(curves, transform(candidates.to_numpy()))
        assert (compute_span_distances(curves, transform(nonmembers.to_numpy())) > TOLERANCE).all()
        recovered |= set(np.flatnonzero(distances < TOLERANCE))
    return recovered


LINEAR, COPULA = fda.LinearRegression("age + group"), fda.CopulaRegression("age + group")
ONE_SUBJECT_SITE = X.assign(site=["C", *["A", "B", "B"] * 13])
VISITS = repeat_as_scans(Y, 2)
VISITS = VISITS + np.repeat([-1, 1], N_SUBJECTS)[:, None] * np.random.default_rng(0).normal(
    0, 0.1, (2 * N_SUBJECTS, N_LOCATIONS)
)
VISIT_COVARIATES = pd.DataFrame(
    {"subject": VISITS["subject"], "visit": np.repeat(["first", "second"], N_SUBJECTS)},
    VISITS.get_index("scan"),
)
Y_WITH_OUTLIER = Y.where(Y["subject"] != "p0000", 1.05 * Y.max("subject"))

SHAREABLE_MODELS = {
    "copula": (COPULA, X, Y),
    "linear": (fda.LinearRegression("age * group", penalty=0), X, Y),
    "sparse": (fda.SparseCopulaRegression(), X, Y),
    "scalars to curves": (fda.FunctionOnFunction(nonlinear=False), X, Y),
    "split": (fda.SplitConformal(COPULA, 0.8, "latent", groups="group"), X, Y),
}
DISCLOSING_MODELS = {
    "empirical": (fda.ConditionalDistribution(fda.LinearRegression(penalty=0)), X, Y),
    "gaussian": (fda.ConditionalDistribution(fda.LinearRegression(penalty=0), "gaussian"), X, Y),
    "curves to curves": (fda.FunctionOnFunction(nonlinear=False), Y, np.log(Y)),
    "band on curves": (fda.SplitConformal(fda.FunctionOnFunction(nonlinear=False), 0.8), Y, Y**2),
    "cross": (fda.CrossConformal(fda.LinearRegression("1"), 0.8, "sup", n_folds=5), X[:5], Y[:5]),
    "one-subject site": (fda.LinearRegression("site", penalty=0), ONE_SUBJECT_SITE, Y),
    "one-subject indicator": (
        fda.LinearRegression(penalty=0),
        X.assign(implant=np.arange(N_SUBJECTS) == 0).astype({"implant": int}),
        Y,
    ),
}


@pytest.mark.parametrize("name", SHAREABLE_MODELS)
def test_no_curve_is_recovered_from_a_default_save(tmp_path, name):
    model, covariates, responses = SHAREABLE_MODELS[name]
    fda.save(clone(model).fit(covariates, responses), path := tmp_path / "model.nc")
    assert not find_recovered_rows(path, responses)
    assert b"p00" not in path.read_bytes()


def save_with_subjects(model, directory):
    """Check that the default save writes nothing, and return the path with subject data."""
    with pytest.raises(ValueError, match="include_subjects=True"):
        fda.save(model, path := directory / "model.nc")
    assert not path.exists()
    fda.save(model, path, include_subjects=True)
    return path


@pytest.mark.parametrize("name", DISCLOSING_MODELS)
def test_model_with_a_recoverable_curve_requires_include_subjects(tmp_path, name):
    model, covariates, responses = DISCLOSING_MODELS[name]
    path = save_with_subjects(clone(model).fit(covariates, responses), tmp_path)
    assert find_recovered_rows(
        path, covariates if isinstance(covariates, xr.DataArray) else responses
    )


def test_a_subject_term_is_not_in_the_file(tmp_path):
    model = fda.LinearRegression("visit + subject", penalty=0).fit(VISIT_COVARIATES, VISITS)
    fda.save(model, path := tmp_path / "model.nc")
    assert len(find_recovered_rows(path, VISITS.groupby("subject").mean())) == 0
    assert b"p0039" not in path.read_bytes()


def test_factor_that_identifies_most_subjects_requires_include_subjects(tmp_path):
    X = VISIT_COVARIATES.assign(family=VISIT_COVARIATES["subject"].replace("p0001", "p0000"))
    path = save_with_subjects(fda.LinearRegression("family", penalty=0).fit(X, VISITS), tmp_path)
    assert len(find_recovered_rows(path, VISITS.groupby("subject").mean())) > N_SUBJECTS / 2
    assert b"p0039" in path.read_bytes()


def count_tail_matches(path, candidates):
    """Count the locations at which each candidate has the same upper-tail position.

    A tail that passes through the training maximum does so at the same latent score everywhere.
    """
    table = xr.load_datatree(path)["latent_model/marginal/quantiles/values"].to_numpy()
    positions = (candidates.to_numpy() - table[:, -1]) / (table[:, -1] - table[:, -2])
    return (np.diff(np.sort(positions), axis=1) < 1e-10).sum(axis=1)


@pytest.mark.parametrize("correlation", ["normal_scores", "kendall"])
@pytest.mark.parametrize("responses", [Y, Y_WITH_OUTLIER], ids=["ordinary", "extreme"])
def test_no_subject_is_matched_by_the_tails_of_the_marginals(tmp_path, correlation, responses):
    model = fda.CopulaRegression("age", correlation=correlation).fit(X, responses)
    if model.disclosure_risk_:
        assert count_tail_matches(save_with_subjects(model, tmp_path), responses).any()
    else:
        fda.save(model, path := tmp_path / "model.nc")
        assert not count_tail_matches(path, responses).any()
        assert not find_recovered_rows(path, responses)


def test_a_gaussian_distribution_is_shareable_with_more_subjects_than_locations(tmp_path):
    model = fda.ConditionalDistribution(LINEAR, "gaussian").fit(X, Y[:, :6])
    fda.save(model, tmp_path / "model.nc")
    assert np.linalg.matrix_rank(fda.load(tmp_path / "model.nc").error_curves_) == 6


def test_a_fitted_model_that_is_passed_to_a_band_is_not_saved_with_it(tmp_path):
    model = fda.LinearRegression("site", penalty=0).fit(ONE_SUBJECT_SITE, Y)
    bands = fda.SplitConformal(model, 0.8).fit(ONE_SUBJECT_SITE[1:], Y[1:])
    fda.save(bands, path := tmp_path / "model.nc")
    assert not find_recovered_rows(path, Y)


def test_ids_in_the_metadata_are_omitted(tmp_path):
    responses = Y[:, :6].rename("thickness_minus_P0003")
    responses.attrs = {"long_name": "registered to p0003", "source": "sub-p0003.nii"}
    responses = responses.assign_coords(
        metric="fa",
        reference="p0003",
        participant_id="p0099",
        p0003=1,
        s=responses["s"].assign_attrs(units="lengths of p0003"),
        original=("subject", Y["subject"].to_numpy()),
    )
    bands = fda.SplitConformal(LINEAR, 0.8).fit(X, responses)
    expected_band = bands.predict_band(X).copy(deep=True)
    fda.save(bands, path := tmp_path / "model.nc")
    assert b"p00" not in path.read_bytes().lower()
    assert fda.load(path).predict_band(X)["metric"] == "fa"
    xr.testing.assert_identical(bands.predict_band(X), expected_band)


FAMILIES = X.assign(family=np.repeat(["p0000", "p0020"], 20))


@pytest.mark.parametrize(
    ("model", "covariates", "responses"),
    [
        (fda.LinearRegression("family"), FAMILIES, Y),
        (fda.SplitConformal(LINEAR, 0.8, groups="family"), FAMILIES, Y),
        (fda.LinearRegression(), X.rename(columns={"age": "distance to p0000"}), Y),
        (LINEAR, X, Y[:, :3].assign_coords(s=["p0000", "p0001", "p0002"])),
        (fda.FunctionOnFunction(nonlinear=False), FAMILIES, Y[:, :3]),
    ],
)
def test_save_rejects_a_subject_id_in_a_required_label(tmp_path, model, covariates, responses):
    model = clone(model).fit(covariates, responses)
    with pytest.raises(ValueError, match=r"p0000.*hold subject IDs"):
        fda.save(model, tmp_path / "model.nc")


@pytest.mark.parametrize(
    ("formula", "covariates"), [("family", FAMILIES), ("site", ONE_SUBJECT_SITE)]
)
def test_loaded_band_with_subject_data_requires_include_subjects(tmp_path, formula, covariates):
    bands = fda.SplitConformal(fda.LinearRegression(formula), 0.8).fit(covariates, Y[:, :6])
    loaded = fda.load(save_with_subjects(bands, tmp_path))
    with pytest.raises(ValueError, match="include_subjects=True"):
        fda.save(loaded, tmp_path / "copy.nc")


def test_short_numeric_ids_do_not_match_codes(tmp_path):
    covariates, responses = make_inputs(Y.to_numpy()[:, :6], site=np.arange(N_SUBJECTS) % 4)
    covariates.index = responses["subject"] = pd.RangeIndex(N_SUBJECTS, name="subject")
    fda.save(fda.LinearRegression().fit(covariates, responses), tmp_path / "model.nc")
    assert fda.load(tmp_path / "model.nc").coef_["term"][0] == "site[1]"


@pytest.mark.parametrize(
    ("name", "has_disclosure_risk"),
    [("copula", False), ("split", False), ("empirical", True), ("gaussian", True)],
)
def test_the_risk_of_a_format_1_file_is_derived_from_its_arrays(name, has_disclosure_risk):
    assert (
        bool(fda.load(SAVED_DIRECTORY / "1" / f"{name}.nc").disclosure_risk_) == has_disclosure_risk
    )


def test_a_format_1_file_with_a_one_subject_level_is_not_shareable(tmp_path):
    with h5py.File(path := shutil.copy(SAVED_DIRECTORY / "1/linear.nc", tmp_path), "a") as store:
        store["model.design_.means"][1] = 49 / 50
    assert "format 1" in fda.load(path).disclosure_risk_
    assert fda.load(SAVED_DIRECTORY / "1/linear.nc").disclosure_risk_ is None
