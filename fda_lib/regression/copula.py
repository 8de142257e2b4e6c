"""Gaussian copula function-on-scalar regression."""

from typing import Literal

from fda_lib.core.arrays import Floats
from fda_lib.core.validation import format_labels
from fda_lib.design.matrix import Design
from fda_lib.domains import Geometry
from fda_lib.inputs.layout import Names, Periodic
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.pointwise.latent import Method
from fda_lib.regression.base import FunctionOnScalarRegression
from fda_lib.regression.coefficients import Penalty
from fda_lib.smoothing.kernels import Kernel


class CopulaRegression(FunctionOnScalarRegression):
    r"""Regress curves on scalars, up to unknown increasing transforms of each.

    The model is :math:`g_s(Y(s)) = \sum_k f_k(x_k)\,\beta_k(s) + \varepsilon(s)`. Only ranks
    enter the coefficients, so they are invariant to units and skew, and robust to outliers.

    Parameters
    ----------
    formula : str, optional
        Such as ``"age + sex"``, ``"age * group"`` or ``"bs(age, df=4)"``. ``None`` uses every
        column of ``X``. ``C(group, reference="CN")`` sets the reference level.
        With repeat visits, a covariate that varies mostly within subjects, such as ``years``, is
        estimated within them, and any other between them. ``within(x)`` and ``between(x)`` choose.
    correlation : {"normal_scores", "kendall"}
        The rank correlation. The thesis's is ``"kendall"``, for continuous covariates only.
    kernel : Matern or Gaussian, optional
        The reproducing kernel. The default is :class:`Matern`.
    penalty : {"risk", "gcv"} or float
        ``"risk"`` smooths each term by its own estimated error, which allows for spatially
        correlated noise. ``"gcv"`` chooses the thesis's single :math:`\lambda`. A number is
        that :math:`\lambda`, and 0 is no smoothing.
    domain : Mesh or MaskedVolume, optional
        The geometry of a ``vertex`` or ``voxel`` dimension.
    panels : str or sequence of str, optional
        Dimensions with numeric labels that are not to be smoothed along. Those with text labels
        never are. Each panel gets its own smoothing.
    periodic : str, sequence of str or mapping, optional
        Evenly spaced axes that wrap around, or a mapping from any axes to their periods.

    Attributes
    ----------
    coef_ : xarray.DataArray
        ``(term, *locations)``, in latent standard deviations: for one sd of a numeric covariate's
        normal score, for one unit of a within-subject covariate, or from a factor's reference
        level. NaN where the response is constant or unobserved, or where missing values leave the
        term undetermined. With repeat visits, its ``comparison`` coordinate says whether each term
        is within or between subjects.
    n_observed_ : xarray.DataArray
        The number of curves observed at each location.
    smoothing_ : xarray.Dataset
        The ``length_scale``, ``penalty`` and ``threshold`` of each term and panel. Where the
        threshold is not 0, stretches below that many standard errors were shrunk towards zero.
    gcv_ : xarray.DataArray or None
        The GCV criterion along a ``penalty`` dimension, unless ``penalty="risk"``.

    References
    ----------
    Xie (2021), MSc thesis, University of Alberta, chapter 2.

    Examples
    --------
    >>> study = fda.datasets.load_lifespan_tracts()
    >>> model = fda.CopulaRegression("age").fit(study.X, study.Y)
    >>> model.coef_.dims
    ('term', 'tract', 'node')
    >>> model.predict(study.X.head(2)).shape
    (2, 20, 100)
    """

    _coef_units = "latent sd"

    def __init__(
        self,
        formula: str | None = None,
        *,
        correlation: Literal["normal_scores", "kendall"] = "normal_scores",
        kernel: Kernel | None = None,
        penalty: Penalty = "risk",
        domain: Geometry | None = None,
        panels: Names = None,
        periodic: Periodic = None,
    ) -> None:
        self.formula = formula
        self.correlation = correlation
        self.kernel = kernel
        self.penalty = penalty
        self.domain = domain
        self.panels = panels
        self.periodic = periodic

    def _get_method(self) -> Method:
        if self.correlation not in ("normal_scores", "kendall"):
            raise ValueError(
                f"correlation must be 'normal_scores' or 'kendall', not {self.correlation!r}."
            )
        return self.correlation

    def _fit_design(self, sample: FunctionalSample) -> tuple[Design, Floats]:
        design, matrix = super()._fit_design(sample)
        continuous_terms = {
            name
            for name, factor in design.factors.items()
            if factor.expression.is_column and factor.scores is not None
            if factor.scores.shape[1] > 2
        }
        unsupported_terms = [term for term in design.terms if term not in continuous_terms]
        if self.correlation == "kendall" and unsupported_terms:
            raise ValueError(
                "correlation='kendall' holds for continuous covariates only, but these terms are "
                "categorical, two-valued, derived or within-subject: "
                f"{format_labels(unsupported_terms)}. "
                "Use the default, correlation='normal_scores'."
            )
        return design, matrix
