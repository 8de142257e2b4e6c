import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

import fda_lib as fda
from builders import make_cohort

SUFFIXES = [".csv", ".xlsx"]


@pytest.fixture(params=SUFFIXES)
def round_trip(request, tmp_path):
    def write_and_read(result):
        fda.io.write_table(result, path := tmp_path / f"out{request.param}")
        return pd.read_csv(path) if request.param == ".csv" else pd.read_excel(path)

    return write_and_read


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_labels_round_trip_as_text(tmp_path, suffix):
    coords = {"subject": ["a", "b"], "tract": ["=1+1", "-x", "@y"], "node": [0, 1]}
    Y = xr.DataArray(np.arange(1.0, 13).reshape(2, 3, 2), coords, name="FA")
    fda.io.write_table(Y, path := tmp_path / f"out{suffix}")
    xr.testing.assert_identical(fda.io.read_tract_profiles(path), Y)
    if suffix == ".csv":
        assert ",'=1+1," in path.read_text()
    else:
        cell = openpyxl.load_workbook(path).active["B2"]
        assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_failed_write_preserves_the_existing_file(write_text):
    path = write_text("old", "out.xlsx")
    with pytest.raises(openpyxl.utils.exceptions.IllegalCharacterError):
        fda.io.write_table(pd.DataFrame({"a": ["\x00"]}), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_each_set_of_dimensions_has_a_table(tmp_path):
    result = xr.Dataset(
        {
            "p_value": ("subject", [0.1, 0.2]),
            "deviation": (("subject", "node"), np.arange(8.0).reshape(2, 4)),
            "z": (("node", "subject"), np.arange(8.0).reshape(2, 4).T),
            "region_p_value": (("subject", "region"), np.ones((2, 3))),
            "level": 0.9,
        },
        {"subject": ["a", "b"], "region": list("xyz"), "side": ("node", list("LLRR"))},
    )
    fda.io.write_table(result, tmp_path / "out.csv")
    fda.io.write_table(result, tmp_path / "out.xlsx")
    tables = {path.stem: pd.read_csv(path) for path in tmp_path.glob("*.csv")}
    assert {name: (len(table), *table) for name, table in tables.items()} == {
        "out": (8, "subject", "node", "deviation", "z", "level", "side"),
        "out_subject_region": (6, "subject", "region", "region_p_value"),
        "out_subject": (2, "subject", "p_value"),
    }
    assert tables["out"]["z"].tolist() == tables["out"]["deviation"].tolist() == [*range(8)]
    sheets = pd.read_excel(tmp_path / "out.xlsx", None)
    pd.testing.assert_frame_equal(sheets["subject"], tables["out_subject"])


def test_permutation_test_of_a_scalar_response(round_trip):
    X, Y = make_cohort(n=20, m=3)
    Y = Y.mean([dim for dim in Y.dims if dim != "subject"])
    test = fda.permutation_test(fda.LinearRegression(), X, Y, X.columns[0], n_permutations=19)
    assert round_trip(test)["statistic"].tolist() == pytest.approx([test["statistic"].item()])


def test_stacked_locations(round_trip):
    result = xr.DataArray([[1, 2], [3, 4]], {"tract": ["a", "b"], "node": [5, 6]})
    table = round_trip(result.stack(location=["tract", "node"]))
    assert table.to_dict("list") == {
        "tract": list("aabb"),
        "node": [5, 6, 5, 6],
        "value": [1, 2, 3, 4],
    }


def test_timestamps_preserve_the_time_zone(round_trip):
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Vienna")
    table = round_trip(xr.DataArray(np.ones((3, 2)), {"time": times, "node": [0, 1]}))
    assert table["time"].tolist() == times.repeat(2).map(str).tolist()


def test_estimate_is_the_first_variable(round_trip):
    band = xr.Dataset({name: ("node", [1.0]) for name in ("lower", "estimate", "upper")})
    assert list(round_trip(band)) == ["node", "estimate", "lower", "upper"]


def test_unnamed_index_of_labels_is_written(round_trip):
    assert round_trip(pd.DataFrame({0: ["x"]}, ["s1"])).values.tolist() == [["s1", "x"]]
