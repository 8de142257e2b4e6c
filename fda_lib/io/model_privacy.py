"""Detection of subject IDs in the text of a model that is about to be saved."""

import json
import re
from collections.abc import Iterable
from typing import Any

import xarray as xr

from fda_lib.inputs.covariates import format_level
from fda_lib.inputs.matching import SUBJECT_COLUMNS

# Heuristics: a shorter ID, such as 'S1' or 1000, is indistinguishable from a region or site code.
MIN_ID_LENGTH, MIN_NUMERIC_ID_LENGTH = 3, 5
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def _split_tokens(label: object) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", format_level(label).casefold()))


class SubjectIds:
    """Finds IDs as whole words, ignoring case and separators."""

    def __init__(self, ids: Iterable[object]) -> None:
        self.ids = {
            tokens
            for tokens in map(_split_tokens, ids)
            if len(text := "".join(tokens))
            >= (MIN_NUMERIC_ID_LENGTH if text.isdigit() else MIN_ID_LENGTH)
        }
        self.lengths = set(map(len, self.ids))

    def contains_id(self, label: object) -> bool:
        tokens = _split_tokens(label)
        spans = ((start, start + n) for n in self.lengths for start in range(len(tokens)))
        return any(tokens[start:stop] in self.ids for start, stop in spans)

    def redact(self, data: Any) -> Any:
        """Remove from a DataArray or Dataset the names, attributes and scalars that hold an ID."""
        scalars = [
            name
            for name, coord in data.coords.items()
            if not coord.ndim
            if "".join(_split_tokens(name)) in (*SUBJECT_COLUMNS, "scan")
            or self.contains_id(name)
            or self.contains_id(coord.to_numpy().tolist())
        ]
        data = data.drop_vars(scalars).copy(deep=False)
        for array in (data, *data.coords.variables.values()):
            array.attrs = {
                k: value for k, value in array.attrs.items() if not self.contains_id(value)
            }
        if isinstance(data, xr.DataArray) and self.contains_id(data.name):
            data.name = None
        return data

    def find_in_tree(self, tree: xr.DataTree) -> list[str]:
        """Return the labels of an encoded model that hold an ID."""
        labels: set[str] = set()
        for node in tree.subtree:
            for attrs in (node.attrs, *(variable.attrs for variable in node.variables.values())):
                for value in attrs.values():
                    labels.update(map(json.loads, JSON_STRING.findall(str(value))))
            for variable in node.variables.values():
                if variable.dtype.kind in "OU":
                    labels.update(variable.to_numpy().ravel().tolist())
        return sorted(filter(self.contains_id, labels))
