"""The event classes.

The level, extremal, excursion and contrast sets follow Hörmann, Kuenzer and Rice (2022),
"Estimating the conditional distribution in functional regression problems".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import xarray as xr

from fda_lib.core.arrays import Bools, Floats
from fda_lib.core.progress import report_progress
from fda_lib.core.validation import check_choice, format_labels
from fda_lib.domains import Geometry
from fda_lib.events.curves import MAX_BATCH_VALUES, CurveBatch, map_curves
from fda_lib.inputs.coordinates import reorder_locations
from fda_lib.inputs.layout import Layout
from fda_lib.inputs.rows import get_row_coords, get_row_dim

type Curve = float | xr.DataArray
type Side = Literal["above", "below"]
type Predicate = Callable[[CurveBatch], Bools]

# Absorbs rounding error in sums of weights, so that 8 of 24 locations compare equal to 1 / 3.
FRACTION_TOLERANCE = 1e-9


class Event(ABC):
    """The base class of events. Combine instances with ``&``, ``|`` and ``~``.

    Examples
    --------
    >>> Y = fda.simulate.dti_cohort(random_state=0).Y
    >>> event = fda.events.ExtremalSet(0.8) & ~fda.events.ExtremalSet(0.3, "below")
    >>> bool(event(Y).sum() == ((Y.max("node") > 0.8) & (Y.min("node") >= 0.3)).sum())
    True
    """

    @abstractmethod
    def build_predicate(self, layout: Layout) -> Predicate:
        """Build the indicator function of the event, for flattened curves.

        Parameters
        ----------
        layout : Layout
            The order and weights of the flattened locations.

        Returns
        -------
        callable
            Maps a ``CurveBatch`` to ``(row, draw)`` booleans.
        """

    @report_progress
    def __call__(self, Y: xr.DataArray, domain: Geometry | None = None) -> xr.DataArray:
        """Test whether each curve is in the set, using its observed locations.

        Parameters
        ----------
        Y : xarray.DataArray
            Responses, with dimensions ``(subject, *locations)``. ``scan`` or ``time`` may
            replace ``subject``.
        domain : Mesh or MaskedVolume, optional
            The geometry of a ``vertex`` or ``voxel`` dimension.

        Returns
        -------
        xarray.DataArray
            One boolean for each curve. If any curve is entirely missing, the outcomes are
            floats, with NaN for that curve.

        Examples
        --------
        >>> fda.events.ExtremalSet(3)(xr.DataArray([[5], [np.nan]], dims=("subject", "s"))).values
        array([ 1., nan])
        """
        layout, dim = Layout.from_response(Y, domain=domain), get_row_dim(Y)
        values, predicate = layout.flatten(Y), self.build_predicate(layout)
        outcomes, is_unobserved = map_curves(
            partial(_evaluate_curves, predicate), values, MAX_BATCH_VALUES
        )
        result = np.where(is_unobserved, np.nan, outcomes) if is_unobserved.any() else outcomes
        return xr.DataArray(result, get_row_coords(Y), dim, "happened")

    def __and__(self, other: Any) -> Event:
        return _CompositeEvent(np.logical_and, (self, as_event(other)))

    def __or__(self, other: Any) -> Event:
        return _CompositeEvent(np.logical_or, (self, as_event(other)))

    def __invert__(self) -> Event:
        return _CompositeEvent(np.logical_not, (self,))

    def __bool__(self) -> bool:
        raise TypeError("An event has no truth value. Use &, | and ~ instead of and, or and not.")

    __rand__, __ror__ = __and__, __or__


@dataclass(frozen=True, eq=False)
class _CompositeEvent(Event):
    operation: Callable[..., Any]
    operands: tuple[Event, ...]

    def build_predicate(self, layout: Layout) -> Predicate:
        predicates = [operand.build_predicate(layout) for operand in self.operands]
        return lambda curves: self.operation(*(predicate(curves) for predicate in predicates))


@dataclass(frozen=True, eq=False)
class LevelSet(Event):
    """The curves that exceed ``threshold`` on at most ``fraction`` of the domain.

    Parameters
    ----------
    threshold : float or xarray.DataArray
        The level in response units: a constant, or an array over any location dimensions.
    fraction : float, default=0.0
        The fraction of the observed length, area or volume, from 0 to 1.
    side : {"above", "below"}, default="above"
        The side of ``threshold`` that counts as an exceedance. The comparison is strict.
    at_least : bool, default=False
        If True, ``fraction`` is a lower bound instead of an upper bound.

    Examples
    --------
    >>> Y = xr.DataArray([[1, 5, 5], [1, 1, 5]], dims=("subject", "s"))
    >>> fda.events.LevelSet(threshold=3, fraction=1 / 3)(Y).values
    array([False,  True])
    """

    threshold: Curve
    fraction: float = 0.0
    side: Side = "above"
    at_least: bool = False

    def build_predicate(self, layout: Layout) -> Predicate:
        arguments = _flatten_curve(self.threshold, layout), layout.weights, _get_sign(self.side)
        _check_fraction(self.fraction)
        if self.at_least:
            return lambda curves: (
                curves.compute_exceedance_fraction(*arguments) >= self.fraction - FRACTION_TOLERANCE
            )
        return lambda curves: (
            curves.compute_exceedance_fraction(*arguments) <= self.fraction + FRACTION_TOLERANCE
        )


@dataclass(frozen=True, eq=False)
class ExtremalSet(Event):
    """The curves that exceed ``threshold`` at any location.

    Parameters
    ----------
    threshold : float or xarray.DataArray
        The level in response units: a constant, or an array over any location dimensions.
    side : {"above", "below"}, default="above"
        The side of ``threshold`` that counts as an exceedance. The comparison is strict.

    Examples
    --------
    >>> fda.events.ExtremalSet(3)(xr.DataArray([[1, 5], [1, 2]], dims=("subject", "s"))).values
    array([ True, False])
    """

    threshold: Curve
    side: Side = "above"

    def build_predicate(self, layout: Layout) -> Predicate:
        arguments = (
            _flatten_curve(self.threshold, layout),
            np.ones(layout.template.size),
            _get_sign(self.side),
        )
        return lambda curves: curves.compute_exceedance_fraction(*arguments) > 0


@dataclass(frozen=True, eq=False)
class ExcursionSet(Event):
    """The curves that exceed ``threshold`` on a contiguous interval of some panel.

    The domain must be one-dimensional. A missing value ends an interval.

    Parameters
    ----------
    threshold : float or xarray.DataArray
        The level in response units: a constant, or an array over any location dimensions.
    fraction : float
        The minimum length of the interval, as a fraction of the panel's length.
    side : {"above", "below"}, default="above"
        The side of ``threshold`` that counts as an exceedance. The comparison is strict.

    Examples
    --------
    >>> Y = xr.DataArray([[5, 5, 1], [5, 1, 5]], dims=("subject", "s"))
    >>> fda.events.ExcursionSet(threshold=3, fraction=0.5)(Y).values
    array([ True, False])
    """

    threshold: Curve
    fraction: float
    side: Side = "above"

    def build_predicate(self, layout: Layout) -> Predicate:
        if layout.geometry or len(layout.space_dims) != 1:
            raise ValueError(
                "ExcursionSet requires curves on a one-dimensional grid; got the dimensions "
                f"{format_labels(layout.space_dims)}. Use a LevelSet."
            )
        _check_fraction(self.fraction)
        paths = np.ascontiguousarray(layout.panels[:, np.argsort(layout.grid.axes[0])])
        arguments = (
            _flatten_curve(self.threshold, layout),
            layout.weights,
            _get_sign(self.side),
            paths,
        )
        return lambda curves: (
            curves.compute_longest_run(*arguments) >= self.fraction - FRACTION_TOLERANCE
        )


@dataclass(frozen=True, eq=False)
class ContrastSet(Event):
    """The curves for which the mean of ``contrast * curve`` over the domain exceeds ``threshold``.

    Parameters
    ----------
    contrast : float or xarray.DataArray
        The weight function: a constant, or an array over any location dimensions.
    threshold : float, default=0.0
        The value that the mean over the observed locations must strictly exceed.

    Examples
    --------
    >>> Y = xr.DataArray([[1, 5], [5, 1]], dims=("subject", "s"))
    >>> fda.events.ContrastSet(xr.DataArray([-1, 1], dims="s"), threshold=0)(Y).values
    array([ True, False])
    """

    contrast: Curve
    threshold: float = 0.0

    def build_predicate(self, layout: Layout) -> Predicate:
        weights, contrast = layout.weights, _flatten_curve(self.contrast, layout)
        return lambda curves: (
            curves.sum_locations(contrast * weights)
            > self.threshold * curves.sum_observed_weights(weights)
        )


@dataclass(frozen=True, eq=False)
class Band(Event):
    """The curves that lie between ``lower`` and ``upper`` at every observed location.

    Parameters
    ----------
    lower : float or xarray.DataArray, default=-inf
        The inclusive lower limit: a constant, or an array over any location dimensions.
    upper : float or xarray.DataArray, default=inf
        The inclusive upper limit, in the same form.

    Examples
    --------
    >>> fda.events.Band(0, 3)(xr.DataArray([[1, 5], [1, 2]], dims=("subject", "s"))).values
    array([False,  True])
    """

    lower: Curve = -np.inf
    upper: Curve = np.inf

    def build_predicate(self, layout: Layout) -> Predicate:
        violation = ExtremalSet(self.lower, "below") | ExtremalSet(self.upper)
        return (~violation).build_predicate(layout)


@dataclass(frozen=True, eq=False)
class Where(Event):
    """The curves that satisfy a user-defined predicate.

    A callable that is passed as an event is wrapped in this class.

    Parameters
    ----------
    function : callable
        Maps a DataArray with dimensions ``(curve, *locations)`` to ``(curve,)`` booleans.

    Examples
    --------
    >>> Y = xr.DataArray([[1, 5], [1, 2]], dims=("subject", "s"))
    >>> fda.events.Where(lambda y: y.std("s") > 1)(Y).values
    array([ True, False])
    """

    function: Callable[[xr.DataArray], Any]

    def build_predicate(self, layout: Layout) -> Predicate:
        def evaluate_predicate(curves: CurveBatch) -> Bools:
            outcomes: Bools = apply_functional(self.function, layout, curves)
            if outcomes.dtype != bool:
                raise TypeError(f"function must return booleans; got dtype {outcomes.dtype}.")
            return outcomes

        return evaluate_predicate


def apply_functional(
    function: Callable[[xr.DataArray], Any], layout: Layout, curves: CurveBatch
) -> Any:
    """Label ``curves`` and apply ``function``, which must return one value for each curve."""

    def apply_labelled(values: Floats) -> Any:
        result = function(layout.restore_labels(values, {"curve": np.arange(len(values))}))
        if np.shape(result) != (len(values),) or getattr(result, "dims", ("curve",)) != ("curve",):
            raise ValueError(
                f"The function must return one value for each of {len(values)} curves; got shape "
                f"{np.shape(result)}. Reduce over {format_labels(layout.template.dims)} by name."
            )
        return np.asarray(result)

    return curves.apply_function(apply_labelled)


def _evaluate_curves(predicate: Predicate, values: Floats) -> tuple[Bools, Bools]:
    """Return the outcome of each curve of (location, curve) ``values``, and if it is all NaN."""
    return predicate(CurveBatch.from_values(values))[0], np.all(np.isnan(values), axis=0)


def as_event(event: Any) -> Event:
    if not callable(event):
        raise TypeError(f"event must be an fda.events.Event or a callable; got {event!r}.")
    return event if isinstance(event, Event) else Where(event)


def _get_sign(side: Side) -> int:
    check_choice("side", side, ["above", "below"])
    return 1 if side == "above" else -1


def _check_fraction(fraction: float) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be from 0 to 1; got {fraction!r}.")


def _flatten_curve(curve: Curve, layout: Layout) -> Floats:
    """Broadcast a scalar or partially labelled ``curve`` to the flat locations of ``layout``."""
    template = layout.template
    if not isinstance(curve, xr.DataArray):
        curve = xr.DataArray(curve, dims=template.dims if np.ndim(curve) else ())
    if not curve.sizes.items() <= template.sizes.items() or np.isnan(curve).all():
        raise ValueError(
            "A threshold or contrast must be a number, or an array on the locations "
            f"{dict(template.sizes)}; got sizes {dict(curve.sizes)} with {int(curve.count())} "
            "non-NaN values."
        )
    for dim in curve.indexes:
        curve = reorder_locations(curve, dim, template.get_index(dim))
    broadcast_curve = (template.variable + curve.variable).transpose(*template.dims)
    return np.array(broadcast_curve, dtype=np.float64).ravel()
