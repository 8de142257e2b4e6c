"""Mapping the columns of a CIFTI file to vertices, voxels and parcels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from nibabel import cifti2

from fda_lib.core.arrays import Floats, Ints
from fda_lib.domains import MaskedVolume
from fda_lib.io.file_patterns import SubjectFile
from fda_lib.io.files import open_for_reading
from fda_lib.io.images import Subjects, check_same_grid, open_image, stack_maps, to_floats
from fda_lib.io.structures import split_structure

HEMISPHERE_ORDER = ("left", "right", "")


class VertexLayout(NamedTuple):
    """The surfaces of a CIFTI file, concatenated along ``vertex``, left first."""

    indices: Ints  # the vertex of each column, or -1 for a voxel
    hemispheres: np.typing.NDArray[np.str_]  # of each vertex
    structures: np.typing.NDArray[np.str_]


def is_cifti(image: Any) -> bool:
    return isinstance(image, cifti2.Cifti2Image)


def is_parcellated(path: Path) -> bool:
    return path.name.endswith((".pscalar.nii", ".ptseries.nii"))


def get_brain_models(image: Any) -> Any:
    if not is_cifti(image):
        raise ValueError("expected a CIFTI file, such as a .dscalar.nii.")
    if not isinstance(models := image.header.get_axis(1), cifti2.BrainModelAxis):
        raise ValueError("it holds parcels, and not vertices or voxels. Use read_region_table.")
    return models


def get_vertex_layout(models: Any) -> VertexLayout:
    if not models.nvertices:
        raise ValueError("it holds no surface. Use read_volumes for its voxels.")
    labels = {name: split_structure(name) for name in models.nvertices}
    names = sorted(labels, key=lambda name: (HEMISPHERE_ORDER.index(labels[name][1]), labels[name]))
    sizes = [models.nvertices[name] for name in names]
    indices = np.full(len(models), -1)
    for name, start in zip(names, np.cumsum([0, *sizes[:-1]]), strict=True):
        is_member = models.name == name
        indices[is_member] = models.vertex[is_member] + start
    structures, hemispheres = np.repeat([labels[name] for name in names], sizes, axis=0).T
    return VertexLayout(indices, hemispheres, structures)


def get_volume(models: Any) -> MaskedVolume:
    """The domain of a CIFTI file's voxels."""
    if not models.volume_mask.any():
        raise ValueError("it holds no voxels. Use read_surfaces.")
    mask = np.zeros(models.volume_shape, bool)
    mask[tuple(models.voxel[models.volume_mask].T)] = True
    return MaskedVolume(mask, models.affine)


def get_voxel_indices(models: Any, volume: MaskedVolume) -> Ints:
    """The voxel of ``volume`` for each column, or -1 for a vertex or a voxel outside it."""
    check_same_grid(get_volume(models).mask.shape, models.affine, volume)
    voxel_indices = np.full(volume.mask.shape, -1)
    voxel_indices[volume.mask] = np.arange(volume.shape[0])
    return np.where(models.volume_mask, voxel_indices[tuple(models.voxel.T)], -1)


def scatter_columns(values: Any, indices: Ints, size: int, fill_value: object = np.nan) -> Any:
    """Move each column of ``values`` to its index among ``size`` locations."""
    result = np.full((*values.shape[:-1], size), fill_value, values.dtype)
    result[..., indices[indices >= 0]] = values[..., indices >= 0]
    return result


def get_parcel_names(image: Any) -> list[str]:
    return [str(name) for name in image.header.get_axis(1).name]


def read_parcels(
    files: Sequence[SubjectFile], subjects: Subjects, name: str | None
) -> xr.DataArray:
    """Read parcellated files as (subject or scan, region)."""
    regions: list[str] = []

    def read_maps(path: Path) -> Floats:
        with open_for_reading(path) as file:
            names = get_parcel_names(image := open_image(file))
            if regions and names != regions:
                raise ValueError(f"its parcels differ from those of {files[0].path}.")
            regions[:] = names
            return to_floats(np.asarray(image.dataobj).copy())

    values, (dim, coords) = stack_maps(files, subjects, read_maps)
    return xr.DataArray(values, {**coords, "region": regions}, (dim, "region"), name)
