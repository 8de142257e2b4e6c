import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda

THICKNESS = np.random.default_rng(0).uniform(1.5, 3.5, (3, 4)).round(3)
IDS = ["007", "7", "s3"]
REGIONS = [f"{side}_{name}_thickness" for side in ("lh", "rh") for name in ("cuneus", "insula")]
pytestmark = pytest.mark.filterwarnings("ignore:These columns are not regions")


def make_aparc_table(side, metric="thickness", ids=IDS):
    """A table in the layout of aparcstats2table."""
    values = THICKNESS[:, :2] if side == "lh" else THICKNESS[:, 2:]
    names = [f"{side}_{name}_{metric}" for name in ("cuneus", "insula")]
    table = pd.DataFrame(values, pd.Index(ids, name=f"{side}.aparc.{metric}"), names)
    totals = {f"{side}_MeanThickness_{metric}": 2.5, "BrainSegVolNotVent": 1.1e6, "eTIV": 1.5e6}
    return table.assign(**totals)


@pytest.fixture
def read_tables(write_text, tmp_path):
    def write_and_read(*tables, **options):
        paths = [write_text(table.to_csv(sep="\t"), f"{k}.tsv") for k, table in enumerate(tables)]
        return fda.io.read_region_table(paths, **options)

    return write_and_read


def test_hemispheres_are_joined_by_subject(read_tables):
    with pytest.warns(UserWarning, match="'lh_MeanThickness_thickness', 'BrainSegVol.*'eTIV'"):
        Y = read_tables(make_aparc_table("lh"), make_aparc_table("rh")[::-1])
    expected = xr.DataArray(THICKNESS, {"subject": IDS, "region": REGIONS}, name="thickness")
    xr.testing.assert_identical(Y, expected)


def test_global_measures_are_covariates(write_text):
    X = fda.io.read_covariates(write_text(make_aparc_table("lh").to_csv(sep="\t")))
    assert X["eTIV"].to_dict() == dict.fromkeys(IDS, 1.5e6)


def test_transposed_and_unprefixed_tables(read_tables):
    left, right = make_aparc_table("lh"), make_aparc_table("rh")
    transposed = left.T.rename_axis(left.index.name)
    unprefixed = right.rename(columns=lambda name: name.split("_")[1] if "_" in name else name)
    Y = read_tables(transposed, unprefixed)
    np.testing.assert_array_equal(Y, THICKNESS)
    assert Y["region"].values.tolist() == [*REGIONS[:2], "rh_cuneus", "rh_insula"]


def test_aseg_table(read_tables):
    regions = ["Left-Hippocampus", "Right-Hippocampus", "5th-Ventricle", "CSF", "CC_Anterior"]
    totals = ["lhCortexVol", "MaskVol-to-eTIV", "SurfaceHoles", "EstimatedTotalIntraCranialVol"]
    table = pd.DataFrame(900.5, pd.Index(IDS, name="Measure:volume"), regions + totals)
    Y = read_tables(table.assign(**{"5th-Ventricle": 0.0}))
    assert (Y.name, Y["region"].values.tolist(), Y.count()) == ("volume", regions, 15)


def test_covariates_and_other_measures_are_omitted(read_tables):
    table = pd.DataFrame(THICKNESS, pd.Index(IDS, name="sub_id"), REGIONS)
    table = table.assign(age=60.5, site="a", avg_en=-40.5, **{"Left-Amygdala": 1500.5})
    with pytest.warns(UserWarning, match="'age', 'site', 'avg_en', 'Left-Amygdala'"):
        assert read_tables(table)["region"].values.tolist() == REGIONS
    assert read_tables(table, metric="volume")["region"].values.tolist() == ["Left-Amygdala"]


def test_table_of_another_atlas(read_tables):
    names = ["frontal", "parietal", "temporal", "occipital"]
    table = pd.DataFrame(THICKNESS, pd.Index(IDS, name="id"), names)
    Y = read_tables(table.assign(Age=60.5, ICV=1.5e6, patient=[0, 1, 1]))
    assert (Y.name, Y["region"].values.tolist()) == (None, names)


def test_subiculum_is_not_the_subject(read_tables):
    table = pd.DataFrame(THICKNESS, pd.Index(IDS, name="id"), ["Sub", "CA1", "CA2", "CA3"])
    np.testing.assert_array_equal(read_tables(table).sel(subject=IDS), THICKNESS)


@pytest.mark.filterwarnings("error")
def test_regions_are_selected_by_name_or_pattern(read_tables):
    table = make_aparc_table("lh")
    assert read_tables(table, regions="cuneus|insula")["region"].values.tolist() == REGIONS[:2]
    assert read_tables(table, regions=["eTIV"]).values.ravel().tolist() == [1.5e6] * 3
    with pytest.raises(ValueError, match="no match for 'pons'"):
        read_tables(table, regions=["pons"])


def test_multiple_measures_require_metric(read_tables):
    tables = make_aparc_table("lh"), 100 * make_aparc_table("lh", "area")
    with pytest.raises(ValueError, match="one of 'thickness', 'area'"):
        read_tables(*tables)
    np.testing.assert_allclose(read_tables(*tables, metric="area"), 100 * THICKNESS[:, :2])
    with pytest.raises(ValueError, match="one of 'thickness', not 'area'"):
        read_tables(tables[0], metric="area")


def test_zero_thickness_is_missing_and_counted(read_tables):
    table = make_aparc_table("lh")
    table.iloc[1, 0] = 0
    with pytest.warns(UserWarning, match="now missing: 1"):
        assert np.isnan(read_tables(table).sel(subject="7")[0])


def test_subject_in_one_hemisphere_is_reported(read_tables):
    with pytest.warns(UserWarning, match="in no file for 's3'"):
        Y = read_tables(make_aparc_table("lh"), make_aparc_table("rh")[:2])
    assert Y.count("region").values.tolist() == [4, 4, 2]


def test_invalid_tables_name_the_cause(read_tables):
    table = make_aparc_table("lh")
    with pytest.raises(ValueError, match=r"'007' has several values.*0\.tsv.*1\.tsv"):
        read_tables(table, table)
    with pytest.raises(ValueError, match="'7' is duplicated"):
        read_tables(make_aparc_table("lh", ids=["7", "7", "8"]))
    with pytest.raises(
        ValueError, match=r"'lh_cuneus_thickness' must hold numbers.*'bad' in row 2"
    ):
        read_tables(table.assign(lh_cuneus_thickness=[2.5, "bad", 2.4]))


def test_longitudinal_ids_are_scans(read_tables):
    ids = ["P1_MR1.long.P1", "P1_MR2.long.P1", "P2_MR1.long.P2"]
    Y = read_tables(make_aparc_table("lh", ids=ids))
    assert Y["scan"].values.tolist() == ["P1_MR1", "P1_MR2", "P2_MR1"]
    assert Y["subject"].values.tolist() == ["P1", "P1", "P2"]


def test_written_long_table_round_trips(tmp_path):
    Y = xr.DataArray(THICKNESS, {"subject": IDS, "region": REGIONS[::-1]}, name="thickness")
    fda.io.write_table(Y, tmp_path / "long.csv")
    xr.testing.assert_identical(fda.io.read_region_table(tmp_path / "long.csv"), Y)
