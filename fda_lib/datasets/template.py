"""The bundled hippocampus template."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from fda_lib.core.validation import check_choice
from fda_lib.datasets.bundled import BUNDLED_DIRECTORY
from fda_lib.domains import Mesh

SUBFIELDS = np.array(["", "Subiculum", "CA1", "CA2", "CA3", "CA4"])


class Template(NamedTuple):
    """A mesh, and the coordinates that label its vertices."""

    mesh: Mesh
    coords: xr.Coordinates
    credit: str


def load_hippocampus_template(density: str = "0p5mm") -> Template:
    """Load HippUnfold's average hippocampi, left then right, without the dentate gyrus.

    Parameters
    ----------
    density : {"2mm", "1mm", "0p5mm", "15k"}, default="0p5mm"
        The first three are HippUnfold's meshes, with 419, 2,004 and 7,262 vertices per hemisphere.
        ``"15k"`` is its ``unfoldiso`` grid, resampled to 100 × 150.

    Returns
    -------
    Template
        The named tuple ``(mesh, coords, credit)``. The ``coords``, along ``vertex``, are
        ``hemisphere``, ``subfield``, and the unfolded position: ``u`` along the hippocampus and
        ``v`` across it.

    Examples
    --------
    >>> fda.datasets.load_hippocampus_template("2mm").mesh.shape
    (838,)
    """
    check_choice("density", density, ["2mm", "1mm", "0p5mm", "15k"])
    with np.load(BUNDLED_DIRECTORY / "hippocampus.npz") as file:
        points, faces, subfields = (
            file[f"{k}_{density}"] for k in ("points", "faces", "subfields")
        )
    # Convert to RAS coordinates. The right hemisphere is the reflection of the left in x.
    left_vertices = points[:, [1, 0, 2]] * [1, -1, 1]
    mesh = Mesh.join(Mesh(left_vertices, faces), Mesh(left_vertices * [-1, 1, 1], faces[:, ::-1]))
    labels = {
        "hemisphere": np.repeat(["left", "right"], len(points)),
        "subfield": np.tile(SUBFIELDS[subfields], 2),
        "u": np.tile(points[:, 3], 2),
        "v": np.tile(points[:, 4], 2),
    }
    coords = xr.Coordinates(
        mesh.coords | {name: ("vertex", values) for name, values in labels.items()}
    )
    return Template(mesh, coords, "DeKraker et al. (2022), via hippunfold-plot (MIT).")
