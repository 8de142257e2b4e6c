"""Saving and loading of fitted models as NetCDF."""

import math
from typing import Any

import h5netcdf
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from fda_lib.core.validation import format_labels
from fda_lib.io.files import PathLike, check_memory, open_for_reading, open_for_writing
from fda_lib.io.model_labels import encode_json
from fda_lib.io.model_migration import migrate_format_1
from fda_lib.io.model_privacy import SubjectIds
from fda_lib.io.model_schema import FORMAT_VERSION, decode_model, encode_model

ID_DISCLOSURE = "Its labels {} hold subject IDs. Remove those terms, or relabel them and fit again."


def save(model: Any, path: PathLike, *, include_subjects: bool = False) -> None:
    """Save a fitted regression, band or conditional distribution as NetCDF, with no pickle.

    Parameters
    ----------
    model : estimator
        Any fitted estimator of this library.
    path : str or path-like
        The file to write. It is replaced only once the new file is complete.
    include_subjects : bool
        Save the model even if a label holds a subject's ID, or its ``disclosure_risk_`` says that
        a training curve can be rebuilt or matched from its arrays. Such a file needs the same
        protection as the training data.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> fda.save(fda.CopulaRegression("age").fit(study.X, study.Y), directory / "model.nc")
    >>> xr.load_datatree(directory / "model.nc")["coefficients/coefficient"].dims
    ('term', 'node')
    """
    check_is_fitted(model)
    if not hasattr(model, "disclosure_risk_"):
        raise TypeError(f"Expected one of fda_lib's fitted models, not a {type(model).__name__}.")
    regression = getattr(model, "model_", model)
    ids = SubjectIds(label for labels in regression.layout_.row_ids for label in labels.tolist())
    tree = encode_model(model) if include_subjects else encode_model(model, ids.redact)
    risks = [model.disclosure_risk_, regression.disclosure_risk_]
    if labels := ids.find_in_tree(tree):
        risks.insert(0, ID_DISCLOSURE.format(format_labels(labels, 3)))
        # A loaded model does not know the IDs, so the file records the finding.
        tree.children.get("regression", tree).attrs["disclosure_risk"] = encode_json(risks[0])
    if (risk := next(filter(None, risks), None)) and not include_subjects:
        raise ValueError(
            f"This {type(model).__name__} would disclose data on single subjects. {risk} "
            "With include_subjects=True it is saved, in a file that needs the same protection "
            "as the training data."
        )
    decode_model(tree)  # raises now what load would raise later
    encoding = {
        node.path: {
            name: {"fletcher32": True, "zlib": variable.dtype == bool}
            for name, variable in node.to_dataset(inherit=False).variables.items()
            if variable.ndim and variable.size and variable.dtype.kind in "biuf"
        }
        for node in tree.subtree
    }
    with open_for_writing(path) as file:
        tree.to_netcdf(file, engine="h5netcdf", encoding=encoding)


def load(path: PathLike) -> Any:
    """Load a model that :func:`save` wrote, in this or an earlier release. It runs no code.

    Parameters
    ----------
    path : str or path-like
        The file to read.

    Returns
    -------
    estimator
        The fitted estimator.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> fda.save(fda.CopulaRegression("age").fit(study.X, study.Y), directory / "model.nc")
    >>> fda.load(directory / "model.nc")
    CopulaRegression(formula='age')
    """
    with open_for_reading(path) as file:
        with h5netcdf.File(file, "r") as store:
            if (version := store.attrs.get("fda_lib_format")) is None:
                raise ValueError("it was not written by fda.save.")
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"its format is {version}, and the latest known is {FORMAT_VERSION}. "
                    "Upgrade fda_lib."
                )
            check_memory(8 * _count_values(store))
            if version == 1:
                return decode_model(migrate_format_1(store))
        return decode_model(xr.load_datatree(file, engine="h5netcdf", mask_and_scale=False))


def _count_values(group: h5netcdf.Group) -> int:
    n_values: int = sum(math.prod(variable.shape) for variable in group.variables.values())
    return n_values + sum(map(_count_values, group.groups.values()))
