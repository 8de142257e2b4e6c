"""The groups of Mondrian conformal prediction, and the order of subjects within each."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Ints, Seed
from fda_lib.core.validation import format_labels
from fda_lib.inputs.covariates import format_level, select_columns
from fda_lib.inputs.layout import Names, as_name_list
from fda_lib.inputs.rows import Covariates, get_row_labels
from fda_lib.inputs.sample import FunctionalSample


def get_row_groups(X: Covariates, groups: Names) -> pd.Index:
    """Return each row's group, such as ``"site 2, F"``. With no groups it is ``""``."""
    if not as_name_list(groups):
        return pd.Index([""] * len(get_row_labels(X)))
    if isinstance(X, xr.Dataset):
        X = X[[name for name in X if X[name].ndim == 1]].to_dataframe()
    columns = select_columns(X, as_name_list(groups)).values()
    return pd.Index([", ".join(map(format_level, row)) for row in zip(*columns, strict=True)])


def get_subject_groups(sample: FunctionalSample, groups: Names) -> pd.Index:
    """Return each subject's group, in the order of the subject codes."""
    pairs = pd.DataFrame({"code": sample.subject_codes, "group": get_row_groups(sample.X, groups)})
    pairs = pairs.drop_duplicates().sort_values("code")
    if len(duplicated_codes := pairs["code"][pairs["code"].duplicated()].unique()):
        raise ValueError(
            f"Each subject must be in one of the groups {format_labels(as_name_list(groups))}, but "
            f"{format_labels(sample.subject_labels[duplicated_codes])} are in several. "
            "Group by a baseline value."
        )
    return pd.Index(pairs["group"])


def encode_groups(labels: pd.Index, calibrated_groups: Iterable[str]) -> Ints:
    codes: Ints = pd.Index(list(calibrated_groups)).get_indexer(labels)
    if (codes < 0).any():
        raise ValueError(
            f"The band is calibrated for {format_labels(calibrated_groups, 30)}, not for "
            f"{format_labels(labels[codes < 0].unique())}. "
            "Use recalibrate with that group's controls."
        )
    return codes


def rank_within_groups(
    sample: FunctionalSample, groups: pd.Index, random_state: Seed
) -> tuple[Ints, Ints]:
    """Return each subject's random rank in its group, and the group's size.

    The rows of a time series are ranked in reverse order instead, so the last has rank 0.
    """
    n, is_series = len(groups), sample.row_dim == "time"
    sort_keys = -np.arange(n) if is_series else np.random.default_rng(random_state).permutation(n)
    by_group = pd.Series(sort_keys).groupby(groups.to_numpy())
    return by_group.rank().to_numpy(int) - 1, by_group.transform("size").to_numpy()
