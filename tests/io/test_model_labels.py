import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fda_lib.io.model_labels import decode_dataset, decode_json, encode_dataset, encode_json

LOCATION_LABELS = {
    "StringDType": np.array(list("abcdeé"), "T"),
    "slashes": ["a/b", "/", "..", "", " ", '"'],
    "bytes": np.array(list("abcdef"), "S"),
    "object": np.array(["a", 1, 2.5, "d", "e", "f"], object),
    "dates": [datetime.date(2020, 1, day) for day in range(1, 7)],
    "datetime": pd.date_range("2020", periods=6),
    "time zone": pd.date_range("2020-03-27", periods=6, tz="Europe/Paris"),
    "timedelta": pd.to_timedelta(range(6), "h"),
    "categorical": pd.CategoricalIndex(list("fedcba"), list("gfedcba"), ordered=True),
    "interval": pd.interval_range(0, 6),
    "period": pd.period_range("2020", periods=6, freq="M"),
    "nullable": pd.Index(range(6), "Int64"),
    "float32": np.arange(6, dtype="f4") / 3,
}


def assert_round_trip(dataset, path):
    encode_dataset(dataset, {"reserved"}).to_netcdf(path, engine="h5netcdf")
    restored = decode_dataset(xr.load_datatree(path))
    xr.testing.assert_identical(restored, dataset)
    assert restored.coords.dtypes == dataset.coords.dtypes


@pytest.mark.parametrize("kind", LOCATION_LABELS)
def test_a_coordinate_of_any_type_is_restored(tmp_path, kind):
    labels = LOCATION_LABELS[kind]
    dataset = xr.Dataset({"values": ("s", np.arange(6.0))}, {"s": labels, "alias": ("s", labels)})
    assert_round_trip(dataset, tmp_path / "indexed.nc")
    assert_round_trip(dataset.isel(s=1), tmp_path / "scalar.nc")


def test_a_multi_index_is_restored(tmp_path):
    array = xr.DataArray(np.eye(2), {"tract": ["left", "right"], "node": [3, 5]})
    assert_round_trip(array.stack(point=[...]).to_dataset(name="values"), tmp_path / "stacked.nc")


@pytest.mark.parametrize("name", ["a/b", "..", "", "%2F", "_FillValue", "reserved", 3, ("a", 1)])
def test_any_name_is_restored(tmp_path, name):
    dataset = xr.Dataset({"values": ([name], np.ones(2))}, {name: ([name], [1, 2])})
    assert_round_trip(dataset, tmp_path / "named.nc")


def test_json_keeps_containers_and_keys():
    value = {1: ("a", [None, np.inf]), "tuple": {"array": b"\x00"}}
    assert decode_json(encode_json(value)) == value
    with pytest.raises(TypeError, match="Cannot save"):
        encode_json(Path("labels"))
