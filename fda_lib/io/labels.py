"""Reading atlases: the region of each vertex, or of each voxel of a CIFTI file."""

import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xarray as xr

from fda_lib.core.validation import format_labels, warn
from fda_lib.domains import MaskedVolume
from fda_lib.io.cifti import (
    get_brain_models,
    get_vertex_layout,
    get_voxel_indices,
    scatter_columns,
)
from fda_lib.io.file_patterns import Files, find_files
from fda_lib.io.images import is_gifti, open_image
from fda_lib.io.surfaces import join_hemispheres, read_each_hemisphere


def read_labels(files: Files, volume: MaskedVolume | None = None) -> xr.DataArray:
    """Read the region of each vertex from a GIFTI, FreeSurfer ``.annot`` or CIFTI atlas.

    Parameters
    ----------
    files : path, pattern or list
        One file, or two whose names state the hemisphere.
    volume : MaskedVolume, optional
        For a ``.dlabel.nii`` file, label the voxels of this domain instead of the vertices.

    Returns
    -------
    xarray.DataArray
        The region names, ``(vertex,)`` or ``(voxel,)``, with ``""`` where the file has none.
        Hemispheres are joined, left first.

    Examples
    --------
    >>> import nibabel
    >>> colours, names = np.array([[9, 0, 0, 0], [0, 9, 0, 0]]), ["CA1", "CA2"]
    >>> nibabel.freesurfer.write_annot(directory / "lh.annot", np.array([1, 0]), colours, names)
    >>> fda.io.read_labels(directory / "lh.annot").values.tolist()
    ['CA2', 'CA1']
    """
    matches = find_files(files)
    by_hemisphere = read_each_hemisphere(matches, partial(_read_regions, volume=volume))
    if volume is not None:
        return xr.DataArray(next(iter(by_hemisphere.values())), volume.coords, "voxel", "region")
    arrays = {
        side: xr.DataArray(regions, dims="vertex", name="region")
        for side, regions in by_hemisphere.items()
    }
    return join_hemispheres(arrays, matches[0].path)


def _read_regions(file: Path, volume: MaskedVolume | None) -> Any:
    if file.suffix == ".nii":
        return _read_dlabel(file, volume)
    if volume is not None:
        raise ValueError("volume= needs a CIFTI .dlabel.nii file.")
    if not is_gifti(file):
        return _read_annot(file)
    image = open_image(file)
    return _look_up_names(image.darrays[0].data.ravel(), image.labeltable.get_labels_as_dict())


def _look_up_names(keys: Any, names: Mapping[int, str]) -> Any:
    """The name of each key. A key that the table lacks is its own name."""
    unique_keys, inverse = np.unique(keys.astype(int), return_inverse=True)
    return np.array([names.get(key, str(key)) for key in unique_keys])[inverse]


def _read_dlabel(file: Path, volume: MaskedVolume | None) -> Any:
    models = get_brain_models(image := open_image(file))
    if not hasattr(maps := image.header.get_axis(0), "label"):
        raise ValueError("it has no label table. Pass a .dlabel.nii file.")
    if len(maps) > 1:
        warn(f"Read the first atlas of {file}, and omitted {format_labels(maps.name[1:])}.")
    names = {key: name for key, (name, _) in maps.label[0].items()}
    regions = _look_up_names(np.asarray(image.dataobj[0]), names)
    if volume is not None:
        return scatter_columns(regions, get_voxel_indices(models, volume), volume.shape[0], "")
    indices, hemispheres, _ = get_vertex_layout(models)
    return scatter_columns(regions, indices, len(hemispheres), "")


def _read_annot(file: Path) -> Any:
    """Match each vertex's packed RGB value to the colour table.

    nibabel's reader drops the table's indices, without which its names cannot be matched to a table
    that skips one, and gives a vertex whose colour is not in the table another region's.
    """
    with file.open("rb") as stream:
        n_vertices = _read_integer(stream)
        if not 0 < 8 * n_vertices < file.stat().st_size:
            raise ValueError("it is truncated, or is not a FreeSurfer annotation.")
        vertices, colours = np.frombuffer(stream.read(8 * n_vertices), ">i4").reshape(-1, 2).T
        if not _read_integer(stream):
            raise ValueError("it has no colour table.")
        n_entries = _read_integer(stream)
        has_indices = n_entries < 0  # the negated format version
        if has_indices:
            _read_integer(stream)  # the largest index
        _read_string(stream)  # the table's original path
        names = dict.fromkeys([0], "")
        for _ in range(_read_integer(stream) if has_indices else n_entries):
            if has_indices:
                _read_integer(stream)
            name = _read_string(stream)
            red, green, blue, _ = struct.unpack(">4i", stream.read(16))
            names.setdefault(red + (green << 8) + (blue << 16), name)
    keys = np.zeros(n_vertices, int)
    keys[vertices] = np.where(np.isin(colours, list(names)), colours, 0)
    return _look_up_names(keys, names)


def _read_integer(stream: BinaryIO) -> int:
    return int(struct.unpack(">i", stream.read(4))[0])


def _read_string(stream: BinaryIO) -> str:
    return stream.read(_read_integer(stream)).partition(b"\0")[0].decode(errors="replace")
