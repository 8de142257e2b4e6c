"""Connected sets of significant locations."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.sparse import csgraph

from fda_lib.core.arrays import Floats, Ints
from fda_lib.core.validation import check_choice, check_open_unit_interval, format_labels
from fda_lib.domains import Geometry, Grid, Mesh
from fda_lib.inputs.layout import Layout
from fda_lib.metrics.curves import align_labels


def find_clusters(
    test: xr.Dataset,
    domain: Geometry | None = None,
    regions: str | xr.DataArray | None = None,
    *,
    p_value: str | None = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Tabulate the connected sets of significant locations that share the sign of their effect.

    Parameters
    ----------
    test : xarray.Dataset
        A result of :func:`permutation_test`.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.
    regions : str or xarray.DataArray, optional
        The region label of each location, or the name of such a coordinate of ``test``.
    p_value : {"p_tfce", "p_corrected", "p_fdr", "p_uncorrected"}, optional
        The map to threshold. The default is ``p_tfce`` if ``test`` has it, else ``p_corrected``.
    alpha : float
        A location is significant if its p-value is at most ``alpha``.

    Returns
    -------
    pandas.DataFrame
        One row for each cluster, in order of p-value and then of extent. The columns are its panel
        and hemisphere, ``n_locations``, ``extent`` (length, area or volume), ``peak_statistic``,
        the peak's coordinates (``peak_node``, or ``peak_vertex`` and ``peak_x`` to ``peak_z``), its
        ``regions`` in decreasing order of overlap, and its smallest ``p_value``.

    Examples
    --------
    >>> study = fda.datasets.load_als_tracts()
    >>> model = fda.CopulaRegression("age + sex + group")
    >>> test = fda.permutation_test(model, study.X, study.Y, "group")
    >>> fda.find_clusters(test).loc[1, "tract"]
    'Right Corticospinal'
    """
    if not isinstance(test, xr.Dataset) or not {"statistic", "p_corrected"} <= set(test):
        raise TypeError(
            "test must be the Dataset that permutation_test returns, with 'statistic' and "
            f"'p_corrected'; got {type(test).__name__}."
        )
    check_open_unit_interval("alpha", alpha)
    p_value = p_value or ("p_tfce" if "p_tfce" in test else "p_corrected")
    p_value_names = [
        str(name) for name in test if str(name).startswith("p_") and name != "p_global"
    ]
    check_choice("p_value", p_value, p_value_names)
    layout = _restore_layout(test, domain)
    statistic, p_values = (
        _flatten_locations(test[name], layout) for name in ("statistic", p_value)
    )
    (significant_indices,) = np.nonzero(p_values <= alpha)
    adjacency = _keep_edges_within(build_layout_adjacency(layout), statistic > 0)
    cluster_labels = csgraph.connected_components(
        adjacency[significant_indices][:, significant_indices], directed=False
    )[1]
    locations = pd.DataFrame(
        {"extent": layout.weights, "magnitude": abs(statistic), "p_value": p_values}
    )
    clusters = locations.iloc[significant_indices].groupby(cluster_labels)
    peak_indices = clusters["magnitude"].idxmax().to_numpy(np.intp)
    panels, coordinates = _get_coordinates(layout, peak_indices)
    columns = {
        **panels,
        "n_locations": clusters.size(),
        "extent": clusters["extent"].sum(),
        "peak_statistic": statistic[peak_indices],
        **{f"peak_{name}": values for name, values in coordinates.items()},
    }
    if regions is not None:
        region_labels = _flatten_locations(_get_regions(test, regions), layout)
        columns["regions"] = [
            _format_regions(cluster["extent"], region_labels[cluster.index])
            for _, cluster in clusters
        ]
    cluster_table = pd.DataFrame({**columns, "p_value": clusters["p_value"].min()})
    cluster_table = cluster_table.sort_values(["p_value", "extent"], ascending=[True, False])
    return cluster_table.set_axis(pd.RangeIndex(1, len(cluster_table) + 1, name="cluster"))


def build_layout_adjacency(layout: Layout) -> sparse.csr_array:
    """Return the adjacency of the flat locations. No edge joins two panels or hemispheres."""
    order = np.argsort(layout.panels.ravel())
    panel_adjacency = sparse.kron(
        sparse.eye_array(len(layout.panels)), layout.domain.adjacency, "csr"
    )
    adjacency = sparse.csr_array(panel_adjacency)[order][:, order]
    if "hemisphere" not in layout.template.coords:
        return adjacency
    hemispheres = pd.factorize(_flatten_locations(layout.template["hemisphere"], layout))[0]
    return _keep_edges_within(adjacency, hemispheres)


def describe_layout(layout: Layout) -> dict[str, Any]:
    """Return a grid's panels and periods as attributes, since its coordinates omit them."""
    if not isinstance(layout.domain, Grid):
        return {}
    periods = zip(layout.space_dims, layout.domain.periods, strict=True)
    attrs: dict[str, Any] = {f"period_{dim}": period for dim, period in periods if period}
    if layout.panel_dims:
        attrs["panels"] = ", ".join(map(str, layout.panel_dims))
    return attrs


def _restore_layout(test: xr.Dataset, domain: Geometry | None) -> Layout:
    statistic = test["statistic"]
    dims = list(map(str, statistic.dims))
    panels = [dim for dim in test.attrs.get("panels", "").split(", ") if dim in dims]
    periods = {dim: test.attrs[key] for dim in dims if (key := f"period_{dim}") in test.attrs}
    return Layout.from_response(statistic.expand_dims("subject"), panels, domain, periods)


def _keep_edges_within(adjacency: sparse.csr_array, labels: Any) -> sparse.csr_array:
    edges = adjacency.tocoo()
    is_kept = labels[edges.row] == labels[edges.col]
    indices = edges.row[is_kept], edges.col[is_kept]
    return sparse.csr_array((edges.data[is_kept], indices), shape=edges.shape)


def _flatten_locations(array: xr.DataArray, layout: Layout) -> Floats:
    variable = array.variable.set_dims(dict(layout.template.sizes))  # type: ignore[no-untyped-call]
    return np.asarray(variable).ravel()


def _get_coordinates(layout: Layout, indices: Ints) -> tuple[dict[Hashable, Any], ...]:
    """Return the panel labels and the coordinates of the locations at flat ``indices``."""
    template = layout.template
    panel_names = [*layout.panel_dims, *{"hemisphere"}.intersection(template.coords)]
    panels, coordinates = (
        {name: _flatten_locations(template[name], layout)[indices] for name in names}
        for names in (panel_names, layout.space_dims)
    )
    if geometry := layout.geometry:
        geometry_indices = np.argsort(layout.panels.ravel())[indices] % geometry.shape[0]
        if isinstance(geometry, Mesh):
            points = geometry.vertices[geometry_indices].T
        else:
            points = np.stack([geometry.coords[axis][1][geometry_indices] for axis in "xyz"])
        coordinates |= dict(zip("xyz", points, strict=True))
    return panels, coordinates


def _get_regions(test: xr.Dataset, regions: str | xr.DataArray) -> xr.DataArray:
    if isinstance(regions, str):
        check_choice("regions", regions, list(map(str, test.coords)))
        return test[regions]
    if extra_dims := set(regions.dims) - set(test.dims):
        raise ValueError(
            f"regions must have only location dimensions; got {format_labels(extra_dims)}."
        )
    return align_labels(test["statistic"], regions)


def _format_regions(extents: pd.Series, region_labels: Any) -> str:
    overlaps = extents.groupby(region_labels).sum().sort_values(ascending=False, kind="stable")
    return ", ".join(name for name in overlaps.index.astype(str) if name)
