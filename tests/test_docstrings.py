import inspect
from pathlib import Path

import pytest
from numpydoc.validate import validate

import fda_lib as fda

# A docstring and summary; known sections in order; each parameter and return value described.
CHECKS = {"GL06", "GL07", "GL08", "SS01", "PR01", "PR02", "PR03", "PR04", "PR07", "RT01", "RT03"}
API_PAGE = Path(__file__).parents[1] / "book/api.md"


def list_public_names(module):
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from list_public_names(member)
        elif module is fda or name not in fda.__all__:
            yield f"{module.__name__}.{name}", member


def list_public_methods(name, member):
    """Yield each public method once, under the class of the library that documents it."""
    for cls in member.__mro__ if inspect.isclass(member) else ():
        for key in vars(cls) if cls.__module__.startswith("fda_lib") else ():
            method = getattr(cls, key)
            is_override = any(key in vars(base) for base in cls.__mro__[1:])
            is_library_method = getattr(method, "__module__", "").startswith("fda_lib")
            is_public = not key.startswith("_") and inspect.isroutine(method) and is_library_method
            if is_public and (method.__doc__ or not is_override):
                yield f"{cls.__module__}.{cls.__name__}.{key}"


PUBLIC_OBJECTS = dict(list_public_names(fda))
METHODS = sorted(
    {method for item in PUBLIC_OBJECTS.items() for method in list_public_methods(*item)}
)


@pytest.mark.parametrize("name", [*PUBLIC_OBJECTS, *METHODS])
def test_docstring_passes_numpydoc_validation(name):
    assert [error for error in validate(name)["errors"] if error[0] in CHECKS] == []


def test_api_page_lists_every_public_name():
    lines = API_PAGE.read_text().splitlines()
    assert {line.split(":: ")[1] for line in lines if line.startswith(".. auto")} == set(
        PUBLIC_OBJECTS
    )
