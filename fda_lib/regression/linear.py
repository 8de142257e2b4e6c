"""The ordinary varying-coefficient model."""

from fda_lib.domains import Geometry
from fda_lib.inputs.layout import Names, Periodic
from fda_lib.pointwise.latent import Method
from fda_lib.regression.base import FunctionOnScalarRegression
from fda_lib.regression.coefficients import Penalty
from fda_lib.smoothing.kernels import Kernel


class LinearRegression(FunctionOnScalarRegression):
    r"""Penalised least squares on the untransformed data: the thesis's competitor.

    The model is :math:`Y(s) = \mu(s) + \sum_k x_k \beta_k(s) + \varepsilon(s)`, with
    :math:`\mu` unpenalised. Parameters, attributes and methods are those of
    :class:`CopulaRegression`, but ``coef_`` is in the response's units for one unit of the
    covariate, and centiles assume normal errors.

    Parameters
    ----------
    formula : str, optional
        The terms.
    kernel : Matern or Gaussian, optional
        The reproducing kernel.
    penalty : {"risk", "gcv"} or float
        The amount of smoothing, or the criterion that chooses it.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.
    panels : str or sequence of str, optional
        Numeric dimensions that are not smoothed along.
    periodic : str, sequence of str or mapping, optional
        Axes that wrap around.

    Examples
    --------
    >>> study = fda.datasets.load_als_tracts()
    >>> fda.LinearRegression("age + group").fit(study.X, study.Y).coef_.term.values.tolist()
    ['age', 'group[ALS]']
    """

    _coef_units = "response units per covariate unit"

    def __init__(
        self,
        formula: str | None = None,
        *,
        kernel: Kernel | None = None,
        penalty: Penalty = "risk",
        domain: Geometry | None = None,
        panels: Names = None,
        periodic: Periodic = None,
    ) -> None:
        self.formula = formula
        self.kernel = kernel
        self.penalty = penalty
        self.domain = domain
        self.panels = panels
        self.periodic = periodic

    def _get_method(self) -> Method:
        return "linear"
