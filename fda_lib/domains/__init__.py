"""The geometry of a response's locations, separate from its values."""

from fda_lib.domains.base import Domain
from fda_lib.domains.grid import Grid
from fda_lib.domains.mesh import Mesh
from fda_lib.domains.volume import MaskedVolume

# The domains that coordinates cannot represent, and that users pass as ``domain=``.
type Geometry = Mesh | MaskedVolume

__all__ = ["Domain", "Geometry", "Grid", "MaskedVolume", "Mesh"]
