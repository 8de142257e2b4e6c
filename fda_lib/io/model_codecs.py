"""The codecs of the saved-model schema. Each maps one kind of value to a DataTree item.

An item is a JSON attribute, a variable or a child group. Only classes that the schema lists can
be built from a file.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import xarray as xr
from scipy.interpolate import make_interp_spline

from fda_lib.io.model_labels import (
    decode_dataset,
    decode_json,
    encode_dataset,
    encode_json,
    escape_name,
    get_item,
)
from fda_lib.marginals import quantile_table

type Item = str | xr.Variable[Any, Any, Any] | xr.DataTree

# An axis of flattened locations. The file stores the response's dimensions instead.
LOCATION = "location"
# The schema's variable, group and dimension names, which users' names must not collide with.
RESERVED_NAMES = {LOCATION, "values"}
MAX_CONVERSION_ERROR = 1e-9  # relative; allows for rounding error only


@dataclass
class Scope:
    """The state of an encoding."""

    redact: Callable[[Any], Any]  # is applied to each DataArray and Dataset
    location_sizes: dict[str, int] | None = None  # of the last Locations that were encoded


class Codec(Protocol):
    def encode(self, value: Any, scope: Scope) -> Item: ...

    def decode(self, item: Any) -> Any: ...


class Document(dict[str, Any]):
    """A record's values by their keys in the file. A migration passes it instead of an object."""


@dataclass
class Json:
    """A small value, as an attribute."""

    def encode(self, value: Any, scope: Scope) -> Item:
        return encode_json(value)

    def decode(self, item: str) -> Any:
        return decode_json(item)


class Array:
    """A NumPy array with these dimensions, of which one may be ``LOCATION``."""

    def __init__(self, *dims: str) -> None:
        self.dims = dims
        RESERVED_NAMES.update(dims)

    def encode(self, value: Any, scope: Scope) -> Item:
        sizes: dict[str, int] = {}
        for dim, size in zip(self.dims, np.shape(value), strict=True):
            locations = scope.location_sizes if dim == LOCATION else None
            is_unflattened = locations is not None and math.prod(locations.values()) == size
            sizes |= (locations or {}) if is_unflattened else {dim: size}
        return xr.Variable(list(sizes), np.reshape(value, list(sizes.values())))

    def decode(self, item: xr.Variable[Any, Any, Any]) -> Any:
        locations = [dim for dim in item.dims if dim == LOCATION or dim not in self.dims]
        groups = [locations if dim == LOCATION else [dim] for dim in self.dims]
        values = item.transpose(*(dim for group in groups for dim in group)).to_numpy()
        shape = [math.prod(item.sizes[dim] for dim in group) for group in groups]
        return np.ascontiguousarray(values).reshape(shape)


class ArrayGroup(Array):
    """An array in a group of its own, so that no other group inherits its dimensions."""

    def encode(self, value: Any, scope: Scope) -> Item:
        return _build_group({"values": super().encode(value, scope)})

    def decode(self, item: Any) -> Any:
        return super().decode(get_item(item, "values"))


class QuantileTable(Array):
    """Quantiles with the latent grid as their coordinate, converted to the library's on loading."""

    def __init__(self) -> None:
        super().__init__(LOCATION, "latent")

    def encode(self, value: Any, scope: Scope) -> xr.DataTree:
        if not isinstance(value, Document):
            value = Document(quantiles=value, latent=quantile_table.LATENT_GRID)
        quantiles = super().encode(value["quantiles"], scope)
        return xr.DataTree(xr.Dataset({"values": quantiles}, {"latent": value["latent"]}))

    def decode(self, item: Any) -> Any:
        quantiles, grid = super().decode(get_item(item, "values")), get_item(item, "latent").values
        if np.array_equal(grid, quantile_table.LATENT_GRID):
            return quantiles
        converted = _interpolate_quantiles(quantiles, grid, quantile_table.LATENT_GRID)
        errors = _interpolate_quantiles(converted, quantile_table.LATENT_GRID, grid) - quantiles
        if (abs(errors) > MAX_CONVERSION_ERROR * abs(quantiles).max(1, keepdims=True)).any():
            raise ValueError(
                f"its quantiles are on a latent grid of {len(grid)} points from {grid[0]:g} to "
                f"{grid[-1]:g}, which this version of fda_lib cannot represent exactly."
            )
        return converted


def _interpolate_quantiles(quantiles: Any, grid: Any, points: Any) -> Any:
    """Interpolate and extrapolate linearly, as a quantile table is read."""
    weights = make_interp_spline(grid, np.eye(len(grid)), k=1)(points)
    return quantiles @ weights.T


@dataclass
class Labelled:
    """A Dataset, or a DataArray whose variable is named ``variable`` in the file."""

    variable: str | None = None

    def encode(self, value: Any, scope: Scope) -> xr.DataTree:
        value = scope.redact(value)
        if self.variable is None:
            return xr.DataTree(encode_dataset(value, RESERVED_NAMES))
        key = self.variable
        while key in value.coords or key in value.dims:
            key += "_"
        dataset = encode_dataset(value.to_dataset(name=key), RESERVED_NAMES)
        return xr.DataTree(dataset.assign_attrs(array_name=encode_json(value.name)))

    def decode(self, item: xr.DataTree) -> Any:
        dataset = decode_dataset(item)
        if self.variable is None:
            return dataset
        (array,) = dataset.data_vars.values()
        array.name = decode_json(get_item(item, "array_name"))
        return array


class Locations(Labelled):
    """A layout's template. Arrays that follow it in the schema take its dimensions."""

    def encode(self, value: xr.DataArray, scope: Scope) -> xr.DataTree:
        sizes = value.sizes.items()
        scope.location_sizes = {escape_name(dim, RESERVED_NAMES): size for dim, size in sizes}
        return super().encode(value.copy(data=np.ones(value.shape, bool)), scope)

    def decode(self, item: xr.DataTree) -> xr.DataArray:
        array: xr.DataArray = super().decode(item)
        return array.copy(data=np.broadcast_to(0.0, array.shape))


@dataclass
class Nullable:
    """A value or None. None is written too, so that a missing key is always an error."""

    codec: Codec

    def encode(self, value: Any, scope: Scope) -> Item:
        return "null" if value is None else self.codec.encode(value, scope)

    def decode(self, item: Any) -> Any:
        return None if isinstance(item, str) and item == "null" else self.codec.decode(item)


@dataclass
class ConvertedCodec:
    """A value that is converted or validated before encoding and after decoding."""

    codec: Codec
    to_file: Callable[[Any], Any] = field(default=lambda value: value, kw_only=True)
    from_file: Callable[[Any], Any] = field(default=lambda value: value, kw_only=True)

    def encode(self, value: Any, scope: Scope) -> Item:
        is_migrated = isinstance(value, Document)
        return self.codec.encode(value if is_migrated else self.to_file(value), scope)

    def decode(self, item: Any) -> Any:
        return self.from_file(self.codec.decode(item))


@dataclass
class Collection:
    """A dict or a tuple, as numbered groups. Each starts a new :class:`Scope`."""

    codec: Codec

    def encode(self, value: Any, scope: Scope) -> Item:
        names: list[Hashable] | None = list(value) if isinstance(value, Mapping) else None
        members = value if names is None else value.values()
        items = {
            f"item_{k}": self.codec.encode(m, Scope(scope.redact)) for k, m in enumerate(members)
        }
        return _build_group(
            {"count": encode_json(len(items)), "names": encode_json(names), **items}
        )

    def decode(self, item: xr.DataTree) -> Any:
        count, names = (decode_json(get_item(item, key)) for key in ("count", "names"))
        members = tuple(self.codec.decode(get_item(item, f"item_{k}")) for k in range(count))
        return members if names is None else dict(zip(names, members, strict=True))


class Record:
    """An instance of ``cls``, as a group. Each field is ``key_in_file=(attribute, codec)``.

    Attributes that ``cls`` takes as parameters are passed to it, and the others are set after.
    """

    def __init__(self, cls: Callable[..., Any], /, **fields: tuple[str, Codec]) -> None:
        self.cls, self.fields = cls, fields
        RESERVED_NAMES.update(k for k, (_, codec) in fields.items() if not isinstance(codec, Json))

    def extend(self, **fields: tuple[str, Codec]) -> Record:
        return Record(self.cls, **self.fields, **fields)

    def encode(self, value: Any, scope: Scope) -> xr.DataTree:
        items = {}
        for key, (attribute, codec) in self.fields.items():
            member = value[key] if isinstance(value, Document) else getattr(value, attribute)
            items[key] = codec.encode(member, scope)
        return _build_group(items)

    def decode(self, item: xr.DataTree) -> Any:
        values = {
            attribute: codec.decode(get_item(item, key))
            for key, (attribute, codec) in self.fields.items()
        }
        parameters = inspect.signature(self.cls).parameters.keys() & values.keys()
        instance = self.cls(**{name: values.pop(name) for name in parameters})
        for attribute, value in values.items():
            setattr(instance, attribute, value)
        return instance


class Choice:
    """One of several records, named in the file by its ``kind``."""

    def __init__(self, **records: Record) -> None:
        self.records = records

    def encode(self, value: Any, scope: Scope) -> xr.DataTree:
        kinds = {record.cls: kind for kind, record in self.records.items()}
        kind = value["kind"] if isinstance(value, Document) else kinds.get(type(value))
        if kind is None:
            expected = ", ".join(cls.__name__ for cls in kinds)
            raise TypeError(f"Cannot save a {type(value).__name__}. Expected one of {expected}.")
        group = self.records[kind].encode(value, scope)
        group.attrs["kind"] = kind
        return group

    def decode(self, item: xr.DataTree) -> Any:
        if (kind := get_item(item, "kind")) not in self.records:
            raise ValueError(f"its group {item.path!r} has the unknown kind {kind!r}.")
        return self.records[kind].decode(item)


def _build_group(items: Mapping[str, Item]) -> xr.DataTree:
    attrs, variables, children = (
        {key: item for key, item in items.items() if isinstance(item, item_type)}
        for item_type in (str, xr.Variable, xr.DataTree)
    )
    return xr.DataTree(xr.Dataset(variables, attrs=attrs), children)  # type: ignore[arg-type]
