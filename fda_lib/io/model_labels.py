"""Lossless NetCDF encoding of the names and labels that users choose.

NetCDF holds numbers and text, under names without slashes. The other metadata that restores a
label, such as its dtype, time zone or categories, is kept as JSON.
"""

import datetime
import decimal
import json
from collections.abc import Callable, Container, Hashable
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
import xarray as xr

# Other attributes are free-form, and could hold subject IDs.
SAVED_ATTRIBUTES = ("units", "long_name", "chosen", "structure")

# For each tag: its types, and the conversions to and from simpler values. The first match applies.
TAGGED_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "mapping": (dict, lambda mapping: list(map(list, mapping.items())), dict),
    "array": (np.ndarray, np.ndarray.tolist, np.array),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "missing": (type(pd.NA), str, lambda _: pd.NA),
    "timestamp": ((datetime.datetime, np.datetime64), str, pd.Timestamp),
    "duration": ((datetime.timedelta, np.timedelta64), str, pd.Timedelta),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "period": (pd.Period, lambda p: [str(p.start_time), p.freqstr], lambda p: pd.Period(*p)),
    "interval": (pd.Interval, lambda i: [i.left, i.right, i.closed], lambda i: pd.Interval(*i)),
}


def encode_json(value: Any) -> str:
    """Write JSON in which each value that JSON lacks is ``{tag: contents}``."""
    return json.dumps(_tag_types(value))


def decode_json(text: str) -> Any:
    def restore_type(tagged: dict[str, Any]) -> Any:
        ((tag, contents),) = tagged.items()
        return TAGGED_TYPES[tag][2](contents)

    return json.loads(text, object_hook=restore_type)


def _tag_types(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(_tag_types, value))
    for tag, (types, simplify, _) in TAGGED_TYPES.items():
        if isinstance(value, types):
            return {tag: _tag_types(simplify(value))}
    raise TypeError(
        f"Cannot save {value!r}, which is a {type(value).__name__}. Use numbers, text or times."
    )


def escape_name(name: Hashable, reserved: Container[str]) -> str:
    """Percent-encode a name for NetCDF, and keep it distinct from the ``reserved`` ones."""
    escaped = quote(str(name), safe="").replace(".", "%2E")
    is_usable = isinstance(name, str) and escaped[:1] not in ("", "_") and escaped not in reserved
    return escaped if is_usable else f"{type(name).__name__}:{escaped}"


def encode_dataset(dataset: xr.Dataset, reserved: Container[str]) -> xr.Dataset:
    """Return a Dataset of numbers and text, whose attributes say how to restore ``dataset``."""
    multi_indexes = {
        dim: list(index.names)
        for dim, index in dataset.indexes.items()
        if isinstance(index, pd.MultiIndex) and dim in dataset.dims
    }
    dataset = dataset.reset_index(list(multi_indexes))
    variables: dict[str, Any] = {}
    names = []
    for name in (*dataset.data_vars, *dataset.coords):
        variable = dataset.variables[name]
        values, dtype = _encode_values(variable)
        attrs: dict[str, Any] = {"original_dims": variable.dims, "original_dtype": dtype}
        attrs["original_attrs"] = _select_attributes(variable.attrs)
        names.append([key := escape_name(name, reserved), name, name in dataset.coords])
        variables[key] = xr.Variable(
            [escape_name(dim, reserved) for dim in variable.dims],
            values,
            {key: encode_json(value) for key, value in attrs.items()},
        )
    header = {
        "variable_names": names,
        "multi_indexes": multi_indexes,
        "original_attrs": _select_attributes(dataset.attrs),
    }
    encoded = xr.Dataset(variables, attrs={key: encode_json(v) for key, v in header.items()})
    return encoded.set_coords([key for key, _, is_coordinate in names if is_coordinate])


def decode_dataset(node: xr.DataTree) -> xr.Dataset:
    """Invert :func:`encode_dataset`."""
    data_vars: dict[Hashable, Any] = {}
    coords: dict[Hashable, Any] = {}
    for key, name, is_coordinate in decode_json(get_item(node, "variable_names")):
        variable = get_item(node, key)
        dims, dtype, attrs = (
            decode_json(variable.attrs[f"original_{field}"]) for field in ("dims", "dtype", "attrs")
        )
        values = _decode_values(variable.to_numpy(), *dtype)
        (coords if is_coordinate else data_vars)[name] = xr.Variable(dims, values, attrs)
    dataset = xr.Dataset(data_vars, coords, decode_json(get_item(node, "original_attrs")))
    return dataset.set_index(decode_json(get_item(node, "multi_indexes")))


def get_item(node: xr.DataTree, key: str) -> Any:
    """Return the attribute, variable or child group named ``key``."""
    for items in (node.attrs, node.variables, node.children):
        if key in items:
            return items[key]
    raise ValueError(f"the key {key!r} is missing from its group {node.path!r}.")


def _select_attributes(attrs: dict[Any, Any]) -> dict[str, Any]:
    return {key: attrs[key] for key in SAVED_ATTRIBUTES if key in attrs}


def _encode_values(variable: xr.Variable[Any, Any, Any]) -> tuple[Any, list[Any]]:
    """Return numbers or text, and the arguments with which :func:`_decode_values` restores them."""
    dtype: Any = variable.dtype
    if not variable.ndim and not isinstance(dtype, np.dtype):  # pandas has no 0-d arrays
        dtype = np.dtype(object)
    name = "T" if dtype.kind == "T" else str(dtype)
    if not isinstance(dtype, np.dtype):
        labels = variable.to_index().tolist()
    elif dtype.kind in "biufmM":
        stored_dtype = {"m": np.int64, "M": str}.get(dtype.kind, dtype)
        return variable.to_numpy().astype(stored_dtype, copy=False), [name]
    else:
        labels = variable.to_numpy().ravel().tolist()
    arguments = [name, None if all(isinstance(label, str) for label in labels) else labels]
    if isinstance(dtype, pd.CategoricalDtype):
        arguments += [dtype.categories.tolist(), dtype.ordered]
    return np.array(list(map(str, labels)), dtype=str).reshape(variable.shape), arguments


def _decode_values(stored: Any, name: str, labels: Any = None, *categories: Any) -> Any:
    dtype = pd.CategoricalDtype(*categories) if categories else pd.api.types.pandas_dtype(name)
    if labels is not None:
        stored = np.fromiter(labels, object).reshape(stored.shape)
    return stored.astype(dtype) if isinstance(dtype, np.dtype) else pd.Index(stored, dtype)
