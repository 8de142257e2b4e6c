"""Removing the effects of the site from the responses."""

from functools import partial

import pandas as pd
import xarray as xr

from fda_lib.core.arrays import Floats
from fda_lib.core.parallel import map_blocks
from fda_lib.core.progress import report_progress
from fda_lib.design.sites import fix_site
from fda_lib.inputs.layout import replace_attrs
from fda_lib.inputs.sample import FunctionalSample
from fda_lib.regression.base import FunctionOnScalarRegression
from fda_lib.regression.latent_model import LatentModel
from fda_lib.regression.model import build_sample_target, build_test_sample


@report_progress
def harmonize_sites(
    model: FunctionOnScalarRegression,
    X: pd.DataFrame,
    Y: xr.DataArray,
    site: str = "site",
    reference: object = None,
) -> xr.DataArray:
    """Remove each site's offset and scale from the responses, and keep the other effects.

    Each value moves to the same centile at the reference site, given the subject's other
    covariates. It depends on no other row, so a model that is fitted to controls also harmonises
    patients. The result is for figures and other software: a test should adjust for the site
    instead, since harmonised data hides the degrees of freedom that the sites used.

    Parameters
    ----------
    model : CopulaRegression or LinearRegression
        A fitted model whose formula has the site, and every effect that is to be kept. A linear
        model has a constant scale, and removes only the offsets.
    X : pandas.DataFrame
        Covariates, with sites that the model was fitted on.
    Y : xarray.DataArray
        Responses on the fitted locations.
    site : str
        The categorical column of ``X`` to remove.
    reference : str, optional
        The site to move the others to. By default it is the training sites' average, weighted by
        their sizes.

    Returns
    -------
    xarray.DataArray
        The harmonised responses, with the rows, locations and units of ``Y``.

    Examples
    --------
    >>> study = fda.simulate.dti_cohort(random_state=0)
    >>> X = study.X.assign(site=["a", "b"] * 107)
    >>> Y = study.Y + 0.05 * (X["site"] == "b").to_numpy()[:, None]
    >>> model = fda.CopulaRegression("age + site").fit(X, Y)
    >>> harmonized = fda.harmonize_sites(model, X, Y, "site")
    >>> remainder = fda.LinearRegression("age + site").fit(X, harmonized).coef_
    >>> bool(abs(remainder.sel(term="site[b]")).max() < 0.001)
    True
    """
    if not isinstance(model, FunctionOnScalarRegression):
        raise TypeError(f"model must be a CopulaRegression or a LinearRegression, not {model!r}.")
    sample = build_test_sample(model, X, Y)
    design = fix_site(model.design_, site, reference).transform(sample.X, warn=False)
    harmonized = move_to_design(model, sample, design).transpose(*Y.dims)
    return replace_attrs(harmonized.rename(Y.name), Y.attrs)


def move_to_design(
    model: FunctionOnScalarRegression, sample: FunctionalSample, design: Floats
) -> xr.DataArray:
    """Move each value of ``sample`` to the same centile at its row of ``design``."""
    source_target = build_sample_target(model, sample)
    if source_target.observation_design is None:
        output_target = source_target._replace(design=design)
    else:
        output_target = source_target._replace(observation_design=design)
    moved_values = map_blocks(
        partial(_transform_errors, source_target.design, output_target.design),
        sample.values,
        source_target.interpolate_model(model.latent_model_),
        output_target.interpolate_model(model.latent_model_),
    )
    return sample.restore_labels(moved_values)


def _transform_errors(
    source_design: Floats,
    output_design: Floats,
    values: Floats,
    source: LatentModel,
    output: LatentModel,
) -> Floats:
    errors = source.compute_errors(source_design, values)
    latent = output.predict_location(output_design) + output.predict_scale(output_design) * errors
    return output.marginal.to_response(latent)
