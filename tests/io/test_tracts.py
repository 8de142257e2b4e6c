import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda


@pytest.fixture
def profiles():
    coords = {
        "subject": ["sub-01", "sub-02", "sub-03", "sub-10"],
        "tract": ["CST_L", "CST_R", "UF"],
        "node": range(6),
    }
    return xr.DataArray(np.random.default_rng(0).uniform(0.2, 0.7, (4, 3, 6)), coords)


def make_long_table(Y):
    names = {"subject": "subjectID", "tract": "tractID", "node": "nodeID"}
    return Y.rename(names).to_dataframe("dti_fa").assign(dti_md=1.0).reset_index()


def make_wide_table(Y, column="{tract}_{node}"):
    table = Y.stack(location=["tract", "node"]).to_pandas()
    return table.set_axis([column.format(tract=t, node=k) for t, k in table.columns], axis=1)


def make_tractseg_text(curves, index=False):
    return curves.T.to_pandas().rename_axis(None).to_csv(sep=";", index=index)


def assert_profiles_match(path, expected, *arguments, **options):
    actual = fda.io.read_tract_profiles(path, *arguments, **options)
    assert actual.shape == expected.shape
    xr.testing.assert_allclose(actual.reindex_like(expected), expected)
    return actual


def test_long_and_wide_tables(tmp_path, profiles):
    long_table = make_long_table(profiles).assign(sessionID="unknown")
    long_table.sample(frac=1, random_state=0).rename(columns=str.upper).to_csv(
        tmp_path / "nodes.csv"
    )
    assert assert_profiles_match(tmp_path, profiles).name == "FA"
    make_wide_table(profiles).to_excel(tmp_path / "wide.xlsx")
    assert assert_profiles_match(tmp_path / "wide.xlsx", profiles).name is None


def test_file_for_each_scan_with_an_absent_bundle(tmp_path, profiles):
    profiles[1, 2] = np.nan
    for subject, rows in make_long_table(profiles).dropna().groupby("subjectID"):
        for session in (1, 2):
            rows.drop(columns="subjectID").to_csv(tmp_path / f"{subject}_ses-{session}_dwi.csv")
    scans = fda.io.read_tract_profiles(tmp_path / "*.csv")
    assert scans["scan"].values[:2].tolist() == ["sub-01_1", "sub-01_2"]
    assert scans["session"].values.tolist() == ["1", "2"] * 4
    np.testing.assert_allclose(scans[::2], profiles)
    assert fda.io.read_tract_profiles(tmp_path / "*ses-2*")["session"].values.tolist() == ["2"] * 4


def test_error_names_duplicate_runs(write_text, profiles):
    for run in (1, 2):
        path = write_text(make_tractseg_text(profiles[0]), f"sub-01_run-{run}_dwi.csv")
    with pytest.raises(ValueError, match=r"run-1_dwi.*run-2_dwi.*'\*_run-1_\*'"):
        fda.io.read_tract_profiles(path.parent / "*.csv")


@pytest.mark.parametrize("layout", ["TractSeg", "long", "wide"])
def test_zero_bundles_are_missing_and_counted(write_text, tmp_path, profiles, layout):
    profiles[2, 1], profiles[0, 0, 0] = np.nan, 0
    zeroed, path = profiles.fillna(0), tmp_path / "{subject}/Tractometry.csv"
    if layout == "TractSeg":
        for curves in zeroed:
            write_text(make_tractseg_text(curves), f"{curves['subject'].item()}/Tractometry.csv")
    else:
        path = write_text(
            (make_long_table if layout == "long" else make_wide_table)(zeroed).to_csv()
        )
    with pytest.warns(UserWarning, match="set to NaN: 1"):
        assert assert_profiles_match(path, profiles).attrs == {"lost_bundles": 1}


def test_tracula(write_text, profiles):
    profiles[0, :, 0] = np.nan
    for tract in profiles["tract"].values:
        for factor, metric in enumerate(["FA", "MD", "FA_Avg"], start=1):
            table = factor * profiles.sel(tract=tract).T.to_pandas()
            text = table.to_csv(sep=" ", index=False, na_rep="NaN").replace("\n", " \n")
            path = write_text(text, f"{tract}.avg33_mni_bbr.{metric}.txt")
    assert_profiles_match(path.parent / "*.txt", profiles)
    multi_metric_profiles = fda.io.read_tract_profiles(path.parent / "*.txt", ["fa", "md"])
    np.testing.assert_allclose(multi_metric_profiles.sel(metric="md"), 2 * profiles)


@pytest.mark.parametrize(
    ("corrupt_table", "cause"),
    [
        (lambda t: pd.concat([t, t[7:8]]), "'sub-01' has 2 values for 'CST_R', node 1"),
        (lambda t: t[:-2], "truncated"),
        (lambda t: t.assign(dki_fa=0.1), "one of 'dti_fa', 'dki_fa'"),
        (lambda t: t.assign(dti_fa=["bad", *t["dti_fa"][1:]]), "'bad' in row 1"),
        (lambda t: t.rename(columns={"dti_fa": "sd_fa"}), "metric='fa' must name one of"),
    ],
)
def test_invalid_profiles_name_the_cause(write_text, profiles, corrupt_table, cause):
    with pytest.raises(ValueError, match=f"table.csv.*{cause}"):
        fda.io.read_tract_profiles(
            write_text(corrupt_table(make_long_table(profiles)).to_csv(index=False))
        )


@pytest.mark.parametrize(
    ("mean", "sd"), [("fa_mean", "sd_fa"), ("meanFA", "std_FA"), ("dti_fa", "dti_fa_std")]
)
def test_mean_is_selected_over_the_sd(write_text, profiles, mean, sd):
    table = make_long_table(profiles).rename(columns={"dti_fa": mean, "dti_md": sd})
    assert_profiles_match(write_text(table.to_csv()), profiles, "fa")


@pytest.mark.parametrize(
    "sheets", [("FA", "MD", "notes"), ("fa_mean", "md_mean", "md_std")], ids=["plain", "scilpy"]
)
def test_worksheet_is_selected_by_metric(tmp_path, profiles, sheets):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        for factor, sheet in enumerate(sheets, start=1):
            table = make_wide_table(factor * profiles, "{tract}_{node:03d}").rename_axis(None)
            table.to_excel(writer, sheet_name=sheet)
    assert assert_profiles_match(path, 2 * profiles, "MD").name == "MD"
    multi_metric_profiles = fda.io.read_tract_profiles(path, ["md", "fa"])
    np.testing.assert_allclose(multi_metric_profiles.sel(metric="fa"), profiles)
    assert multi_metric_profiles["metric"].dtype.kind == "U"
    with pytest.raises(ValueError, match="metric='md' does not match"):
        fda.io.read_tract_profiles(path, "md", sheet=0)
    with pytest.raises(ValueError, match="metric='rd'"):
        fda.io.read_tract_profiles(path, "rd")


def test_metric_list_requires_named_metrics(write_text, profiles):
    path = write_text(make_tractseg_text(profiles[0]), "sub-01/Tractometry.csv")
    assert fda.io.read_tract_profiles(path, "md").name == "MD"
    with pytest.raises(ValueError, match="needs input that names each metric"):
        fda.io.read_tract_profiles(path, ["fa", "md"])
    with pytest.raises(ValueError, match="metric="):
        fda.io.read_tract_profiles(path.rename(path.with_name("fa_md.csv")), ["fa", "md"])


def test_file_names_select_the_metric(write_text, tmp_path, profiles):
    for factor, metric in enumerate(["FA", "MD"], start=1):
        path = write_text(make_tractseg_text(factor * profiles[0]), f"sub-01/profile_{metric}.csv")
    assert_profiles_match(tmp_path / "sub-*/*.csv", 2 * profiles[:1], "md")
    with pytest.raises(ValueError, match=r"metric='fa' does not match.*'md'"):
        fda.io.read_tract_profiles(path, "fa")
    assert_profiles_match(
        write_text(make_wide_table(profiles).to_csv(), "AD_group.csv"), profiles, "fa"
    )


@pytest.mark.parametrize("column", ["M_{tract}_{node}", "{tract}_M_{node}"])
def test_wide_columns_select_the_metric(write_text, profiles, column):
    fa, md = (
        make_wide_table(factor * profiles, column.replace("M", metric))
        for factor, metric in enumerate(["FA", "MD"], start=1)
    )
    assert_profiles_match(path := write_text(fa.join(md).to_csv()), 2 * profiles, "md")
    with pytest.raises(ValueError, match="one of 'fa', 'md'"):
        fda.io.read_tract_profiles(path, "rd")


@pytest.mark.parametrize("scores", [("CDR1", "CDR2"), ("CDR_1", "CDR_2"), ("ADAS11", "ADAS13")])
def test_numbered_scores_are_not_tracts(write_text, profiles, scores):
    path = write_text(make_wide_table(profiles).assign(**dict.fromkeys(scores, 1)).to_csv())
    with pytest.warns(UserWarning, match=f"omitted: '{scores[0]}', '{scores[1]}'"):
        assert_profiles_match(path, profiles)


def test_tract_abbreviated_like_a_metric(write_text, profiles):
    profiles["tract"] = ["CST_L", "CST_R", "FA_L"]
    assert_profiles_match(write_text(make_wide_table(profiles).to_csv()), profiles)


def test_error_names_the_non_numeric_tractseg_cell(write_text):
    path = write_text("AF;CC;UF\n0.5;0.4;0.3\n0.5;#DIV/0!;0.3\n0.4;0.4;0.3\n", "sub-01.csv")
    with pytest.raises(ValueError, match=r"'CC' must hold numbers.*row 2"):
        fda.io.read_tract_profiles(path)


def test_tracts_may_differ_in_length(write_text, profiles):
    profiles[:, 2, 3:] = np.nan
    assert_profiles_match(write_text(make_wide_table(profiles).dropna(axis=1).to_csv()), profiles)


def test_unnamed_index_is_not_a_bundle(write_text, profiles):
    path = write_text(make_tractseg_text(profiles[0], index=True), "sub-01/Tractometry.csv")
    with pytest.warns(UserWarning, match="omitted: 'Unnamed: 0'"):
        assert_profiles_match(path, profiles[:1])


def test_id_column_of_another_name(write_text, profiles):
    path = write_text(make_wide_table(profiles).rename_axis("code").to_csv())
    with pytest.raises(ValueError, match="subject="):
        fda.io.read_tract_profiles(path)
    assert_profiles_match(path, profiles, subject="code")
