"""Evaluation of labelled arrays in batches, which bounds the size of temporary arrays."""

from collections.abc import Callable, Hashable, Sequence

import xarray as xr

from fda_lib.core.parallel import is_lazy

# Values per batch. Heuristic: xarray's overhead is then small, and a temporary array is 8 MB.
BATCH_VALUES = 2**20


def map_batches[Result: (xr.DataArray, xr.Dataset)](
    function: Callable[..., Result], dims: Sequence[Hashable], *arrays: xr.DataArray
) -> Result:
    """Compute ``function(*arrays)`` in batches along the longest of ``dims``, which it must retain.

    ``arrays`` must be aligned, and ``dims`` are dimensions of the first. Dask arrays stay lazy.
    """
    sizes, n_values = arrays[0].sizes, arrays[0].size
    if not dims or n_values <= BATCH_VALUES or any(is_lazy(array.data) for array in arrays):
        return function(*arrays)
    dim = max(dims, key=sizes.__getitem__)
    step = -(-sizes[dim] // -(-n_values // BATCH_VALUES))
    batches = ({dim: slice(start, start + step)} for start in range(0, sizes[dim], step))
    results = [
        function(*(array.isel(batch, missing_dims="ignore") for array in arrays))
        for batch in batches
    ]
    return xr.concat(results, dim, coords="minimal", compat="override", join="exact")
