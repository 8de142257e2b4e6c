"""Events: sets of curves whose probability can be estimated. Combine with ``&``, ``|`` and ``~``.

A threshold is a number, or a DataArray over any of the location dimensions. A fraction refers to
the total length, area or volume of all panels. Calling an event on responses gives its outcomes.
"""

from fda_lib.events.sets import Band, ContrastSet, Event, ExcursionSet, ExtremalSet, LevelSet, Where

__all__ = ["Band", "ContrastSet", "Event", "ExcursionSet", "ExtremalSet", "LevelSet", "Where"]
