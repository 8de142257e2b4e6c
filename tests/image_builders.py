"""Writers of small image files, which use nibabel alone."""

import nibabel
import numpy as np
from nibabel import cifti2, gifti

AFFINE = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]])


def save_gifti(path, values, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = gifti.GiftiDataArray(np.asarray(values, "f4"), "shape")
    nibabel.save(gifti.GiftiImage(darrays=[array], meta=gifti.GiftiMetaData(metadata)), path)
    return path


def save_mesh(path, vertices, faces):
    """Write a GIFTI surface, with its triangles first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = [
        gifti.GiftiDataArray(faces.astype("i4"), "triangle"),
        gifti.GiftiDataArray(vertices.astype("f4"), "pointset"),
    ]
    nibabel.save(gifti.GiftiImage(darrays=arrays), path)
    return path


def save_cifti(path, values, columns, rows=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = rows or cifti2.ScalarAxis(["map"]), columns
    nibabel.save(cifti2.Cifti2Image(np.array([values], "f4"), axes), path)
    return path


def make_surface_models(structure, size):
    """Every vertex of a left and a right surface."""
    left, right = (
        cifti2.BrainModelAxis.from_surface(np.arange(size), size, f"{structure}_{side}")
        for side in ("LEFT", "RIGHT")
    )
    return left + right
