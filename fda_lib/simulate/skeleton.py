"""A simulated white-matter skeleton, in the style of TBSS."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from fda_lib.core.arrays import Seed
from fda_lib.core.progress import report_progress
from fda_lib.datasets.study import Study
from fda_lib.domains import MaskedVolume
from fda_lib.simulate.random_fields import (
    compute_latent_response,
    evaluate_gaussian,
    make_subject_index,
    sample_smooth_field,
    transform_to_age,
)

# Illustrative values in mm: FIELD_OF_VIEW is the side length of the image, WAVELENGTH the gyroid's
# period, and LESION_CENTER the centre of the group effect.
FIELD_OF_VIEW = 160.0
WAVELENGTH = 48.0
LESION_CENTER = np.array([-30.0, 10.0, 0.0])


@report_progress
def skeleton_cohort(n: int = 120, size: int = 64, random_state: Seed = None) -> Study:
    """Simulate fractional anisotropy (FA) on a folded surface that is one voxel thick.

    ``age`` lowers FA, and most anteriorly. The patients of ``group`` have a focal reduction in FA
    on the left.

    Parameters
    ----------
    n : int, default=120
        The number of subjects.
    size : int, default=64
        The number of voxels along each side of the 160 mm field of view.
    random_state : int or numpy.random.Generator, optional
        The seed or generator of the random draws.

    Returns
    -------
    Study
        ``Y`` has dimensions ``(subject, voxel)``, ``truth["coef"]`` has ``(term, voxel)``, and
        ``domain`` is the mask.

    Examples
    --------
    >>> fda.simulate.skeleton_cohort(n=20, size=24, random_state=0).Y.dims
    ('subject', 'voxel')
    """
    rng, volume = np.random.default_rng(random_state), _build_skeleton(size)
    positions = np.column_stack([volume.coords[axis][1] for axis in "xyz"])
    distances = np.linalg.norm(positions - LESION_CENTER, axis=1)
    distances = np.linalg.norm(positions - positions[distances.argmin()], axis=1)
    coef = np.stack(
        [-0.2 - 0.15 * expit(positions[:, 1] / 15), -0.6 * evaluate_gaussian(distances, 0, 9)]
    )
    is_patient = rng.permutation(n) % 2
    x = np.column_stack([rng.standard_normal(n), 2 * is_patient - 1])
    noise = rng.standard_normal((n, len(positions)), np.float32) * 0.5**0.5
    noise += sample_smooth_field(rng, n, positions, 4.0) * 0.4**0.5
    noise += sample_smooth_field(rng, n, positions, 30.0) * 0.1**0.5
    mean_logit = 0.3 - 0.8 * (np.linalg.norm(positions, axis=1) / 70).astype(np.float32) ** 2
    values = expit(mean_logit + 0.25 * compute_latent_response(x, np.eye(2), coef, noise))
    group = pd.Categorical.from_codes(is_patient, ["control", "patient"])
    X = pd.DataFrame({"age": transform_to_age(x[:, 0]), "group": group}, make_subject_index(n))
    coords = {"subject": X.index.to_numpy(), **volume.coords}
    Y = xr.DataArray(values, coords, ("subject", "voxel"), "simulated FA")
    truth_coords = {"term": ["age", "group[patient]"], **volume.coords}
    truth = xr.Dataset({"coef": (("term", "voxel"), coef * [[1], [2]])}, truth_coords)
    return Study(X, Y, "Simulated, on a made-up skeleton.", volume, truth)


def _build_skeleton(size: int) -> MaskedVolume:
    """Voxelise a gyroid, a branching surface like a white-matter skeleton, inside an ellipsoid."""
    voxel_size = FIELD_OF_VIEW / size
    axis = (np.arange(size) - (size - 1) / 2) * voxel_size
    x, y, z = np.ix_(axis, axis, axis)
    a, b, c = (2 * np.pi * positions / WAVELENGTH for positions in (x, y, z))
    is_positive = np.sin(a) * np.cos(c) + np.sin(b) * np.cos(a) + np.sin(c) * np.cos(b) > 0
    is_boundary = is_positive & ~np.all(
        [np.roll(is_positive, s, k) for k in range(3) for s in (-1, 1)], 0
    )
    in_ellipsoid = (x / 62) ** 2 + (y / 76) ** 2 + (z / 52) ** 2 < 1
    affine = np.diag([voxel_size, voxel_size, voxel_size, 1.0])
    affine[:3, 3] = axis[0]
    return MaskedVolume(is_boundary & in_ellipsoid, affine)
