import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_cohort, repeat_as_scans


def fit_coef(X, Y, formula="age + group"):
    return fda.CopulaRegression(formula).fit(X, Y).coef_


def make_numbered_cohort(first_id):
    X, Y = make_cohort()
    ids = np.arange(60) + first_id
    return X.set_axis(pd.Index(ids, name="subject")), Y.assign_coords(subject=ids)


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("formula", [None, "age + group"])
def test_subject_column_overrides_default_index(first_id, formula):
    X, Y = make_numbered_cohort(first_id)
    table = X.sample(frac=1, random_state=0).reset_index()
    model = fda.CopulaRegression(formula).fit(table, Y)
    xr.testing.assert_allclose(model.coef_, fit_coef(X, Y))
    xr.testing.assert_allclose(model.predict(table).sortby("subject"), model.predict(X))
    with pytest.warns(UserWarning, match=f"only in Y: '{table['subject'][0]}'"):
        aligned, _ = fda.align(table[1:], Y)
    np.testing.assert_array_equal(aligned["age"], X["age"][aligned.index])


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("function", [fit_coef, fda.align])
def test_id_column_with_another_name_raises(first_id, function):
    X, Y = make_numbered_cohort(first_id)
    table = X.sample(frac=1, random_state=0).rename_axis("record").reset_index()
    with pytest.raises(ValueError, match=r"X.set_index\('record'\)"):
        function(table, Y)
    xr.testing.assert_allclose(fit_coef(table.set_index("record"), Y), fit_coef(X, Y))


@pytest.mark.parametrize("function", [fit_coef, fda.align])
def test_row_numbers_are_not_partly_matched_with_ids(function):
    X, Y = make_numbered_cohort(1)
    with pytest.raises(ValueError, match="X has a default index"):
        function(X.reset_index(drop=True), Y)
    for table in (X, X.reset_index()):
        with pytest.raises(ValueError, match="labels of Y are row numbers"):
            function(table, Y.drop_vars("subject"))


def test_align_matches_row_numbers_after_dropna():
    X, Y = make_cohort()
    with pytest.warns(UserWarning, match="only in Y: '0'"):
        aligned = fda.align(X.reset_index(drop=True)[1:], Y.drop_vars("subject"))
    xr.testing.assert_allclose(fit_coef(*aligned), fit_coef(X[1:], Y[1:]))


@pytest.mark.parametrize("column", ["subject", "participant_id", "RID"])
def test_scans_in_subject_dimension_raise_until_aligned(column):
    X, Y = make_cohort()
    scans = repeat_as_scans(Y, 3)
    table = X.loc[scans["subject"].values].reset_index(names=column).set_axis(scans["scan"].values)
    mislabelled_Y = scans.drop_vars("subject").rename(scan="subject")
    model = fda.CopulaRegression("age + group")
    with pytest.raises(ValueError, match=rf"'{column}' of X repeats.*fda.align"):
        fda.permutation_test(model, table, mislabelled_Y, "group")
    actual = fda.permutation_test(model, *fda.align(table[::-1], mislabelled_Y), "group")
    xr.testing.assert_allclose(actual, fda.permutation_test(model, X, scans, "group"))


def test_scan_with_different_subjects_in_x_and_y_raises():
    X, Y = make_cohort()
    scans = repeat_as_scans(Y, 2)
    table = X.loc[scans["subject"].values].reset_index().set_axis(scans["scan"].values)
    table.loc[table.index[3], "subject"] = "p0000"
    with pytest.raises(ValueError, match=f"disagree for the scans '{table.index[3]}'"):
        fit_coef(table, scans)


def test_covariates_from_another_session_raise():
    X, Y = make_cohort()
    Y = Y.assign_coords(session=("subject", ["1"] * 59 + ["2"]))
    X.attrs["sessions"] = dict.fromkeys(X.index, "1")
    with pytest.raises(ValueError, match="p0059: 1 in X, 2 in Y"):
        fit_coef(X, Y)


def test_single_scans_are_matched_to_their_own_sessions():
    X, Y = make_cohort()
    sessions = np.where(np.arange(60) % 3, "1", "2")
    visits = pd.concat(
        X.assign(age=X["age"].where(sessions == session, 0), subject=X.index).rename(
            index=f"sub-{{}}_ses-{session}".format
        )
        for session in "12"
    )
    with pytest.warns(UserWarning, match="only in X"):
        aligned = fda.align(visits, Y.assign_coords(session=("subject", sessions)))
    xr.testing.assert_allclose(fit_coef(*aligned), fit_coef(X, Y))
    with pytest.raises(ValueError, match="X has several rows for 'p0000'"):
        fda.align(visits, Y)


def test_adni_labels_match_their_bids_conversion():
    X = pd.DataFrame({"age": [70, 71]}, ["002_S_0295_bl", "002_S_0295_m12"]).rename_axis("scan")
    scans = ["sub-ADNI002S0295_M012", "sub-ADNI002S0295_M000"]
    Y = xr.DataArray([0, 0], {"scan": scans, "subject": ("scan", ["sub-ADNI002S0295"] * 2)}, "scan")
    assert fda.align(X.assign(subject="002_S_0295"), Y)[0]["age"].tolist() == [71, 70]


def make_visits():
    """Return a long table, and scans whose value is the age in their own row of it."""
    subjects, sessions = np.repeat(np.arange(1, 11), 2), np.tile(["bl", "m12"], 10)
    age = np.random.default_rng(0).uniform(20, 80, 20)
    table = pd.DataFrame({"subject": subjects, "session": sessions, "age": age})
    coords = {"subject": ("scan", subjects), "session": ("scan", sessions)}
    scans = [f"{subject}_{session}" for subject, session in zip(subjects, sessions, strict=True)]
    return table, xr.DataArray(age, {"scan": scans, **coords}, "scan")


def assert_rows_aligned(X, Y, n_subjects=10):
    model = fda.LinearRegression("age").fit(X, Y + 0.01 * np.cos(Y))
    assert model.n_subjects_ == n_subjects
    X, Y = fda.align(X, Y)
    np.testing.assert_allclose(model.predict(X), Y, atol=0.1)
    assert fda.metrics.prediction_error(Y, model.predict(X)).max() < 0.01


@pytest.mark.parametrize("levels", [["subject", "session"], ["session", "subject"]])
@pytest.mark.parametrize(
    "relabel",
    [
        lambda Y: Y,
        lambda Y: Y.drop_vars("session"),
        lambda Y: Y.assign_coords(scan=np.arange(20) + 500),
        lambda Y: Y.drop_vars("scan").set_index(scan=["subject", "session"]).reset_index("scan"),
    ],
)
def test_multiindex_of_subject_and_session_matches_scans(levels, relabel):
    table, Y = make_visits()
    assert_rows_aligned(table.sample(frac=1, random_state=0).set_index(levels), relabel(Y))


def test_multiindex_errors_give_the_conversion():
    table, Y = make_visits()
    with pytest.raises(ValueError, match="needs a level named 'subject' or 'scan'"):
        fda.align(table.set_index(["subject", "session"]).rename_axis(["RID", "VISCODE"]), Y)
    with pytest.raises(ValueError, match=r"Y.reset_index\('scan'\)"):
        fda.align(table, Y.drop_vars("scan").set_index(scan=["subject", "session"]))


def test_scans_from_other_sessions_than_their_rows_raise():
    table, Y = make_visits()
    table, Y = (
        table[::-1].sort_values("subject", kind="stable", ignore_index=True),
        Y.drop_vars("scan"),
    )
    with pytest.raises(ValueError, match=r"different sessions.*\['subject', 'session'\]"):
        fda.align(table, Y)
    assert_rows_aligned(table.set_index(["subject", "session"]), Y)


@pytest.mark.parametrize("source", ["coordinate", "labels", "index level", "scan dimension"])
def test_repeated_subjects_are_detected_in_each_source(source):
    table, scans = make_visits()
    X, Y = table[["age"]].set_axis(scans["scan"].values), scans.reset_coords(drop=True)
    if source == "scan dimension":
        X, Y = X.assign(RID=scans["subject"].values), Y.assign_coords(subject=("scan", X.index))
    else:
        Y = Y.rename(scan="subject")
    if source == "coordinate":
        Y = Y.assign_coords(participant_id=("subject", scans["subject"].values))
    elif source == "labels":
        Y = Y.assign_coords(subject="sub-" + X.index.str.replace("_", "_ses-"))
    elif source == "index level":
        X = table.set_index(["subject", "session"])
    with pytest.raises(ValueError, match=r"repeats.*identify scans.*fda.align"):
        fda.LinearRegression("age").fit(X[::-1], Y)
    assert_rows_aligned(*fda.align(X[::-1], Y))


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(1, 61, name="Unnamed: 0"), np.arange(1, 61).astype(str), np.arange(1.0, 61)],
)
def test_row_names_that_contradict_an_id_column_raise(index):
    X, Y = make_numbered_cohort(1)
    table = X.sample(frac=1, random_state=0).reset_index(names="record_id").set_axis(index)
    with pytest.raises(ValueError, match=r"X.set_index\('record_id'\)"):
        fda.align(table, Y)


def test_ids_are_not_matched_with_the_positions_of_y():
    X, Y = make_numbered_cohort(0)
    with pytest.raises(ValueError, match="labels of Y are row numbers"):
        fda.align(X[::-1].reset_index(), Y[::-1].drop_vars("subject"))
    with pytest.raises(ValueError, match="labels of Y are row numbers"):
        fda.align(X.set_axis(X.index + 1), Y)


def test_missing_subject_labels_raise():
    table, Y = make_visits()
    Y = Y.assign_coords(subject=Y["subject"].where(Y["subject"] > 2))
    with pytest.raises(ValueError, match="positions '0', '1', '2', '3' have none"):
        fda.align(table[["age"]].set_axis(Y["scan"].values), Y)


def test_unmatched_labels_that_differ_in_padding_are_reported():
    X, Y = make_numbered_cohort(1)
    with pytest.warns(UserWarning, match="differ only in leading zeros"):
        fda.align(X, Y.assign_coords(subject=[f"sub-{k:02d}" for k in X.index]))


def test_a_session_dimension_defines_panels():
    X, Y = make_cohort()
    coef = fit_coef(X, Y.expand_dims(session=["1", "2"]))
    xr.testing.assert_allclose(coef.isel(session=1, drop=True), fit_coef(X, Y))


def test_times_are_matched_across_time_zones():
    X, Y = make_cohort()
    times = pd.date_range("2020", periods=60, tz="UTC")
    series = Y.rename(subject="time").assign_coords(time=times.tz_convert("CET"))
    xr.testing.assert_allclose(fit_coef(X.set_axis(times)[::-1], series), fit_coef(X, Y))


def test_metrics_reject_predictions_by_scan_for_a_response_by_subject():
    table, scans = make_visits()
    X, Y = table[::2].set_index(["subject", "session"]), scans[::2].swap_dims(scan="subject")
    predicted = fda.LinearRegression("age").fit(X, Y + np.cos(Y)).predict(X)
    with pytest.raises(ValueError, match="labelled by scan"):
        fda.metrics.prediction_error(Y, predicted)
    assert_rows_aligned(X, Y)
