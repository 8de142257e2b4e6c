"""Matching a diffusion metric to the names of columns, worksheets and files."""

import re
from collections.abc import Iterable

from fda_lib.core.validation import format_labels
from fda_lib.io.columns import normalize_name

DEFAULT_METRIC = "fa"
KNOWN_METRICS = {"fa", "md", "rd", "ad", "mk", "rk", "ak", "ndi", "odi", "icvf", "isovf", "afd"}
MEAN_TOKENS = {"mean", "avg", "average", "median", "value"}
# A name with one of these holds a statistic of the metric other than its value.
STATISTIC_TOKENS = {
    *("sd", "std", "stdev", "stddev", "dev", "se", "sem", "err", "stderr", "error", "var"),
    *("variance", "cv", "iqr", "mad", "range", "min", "max", "lower", "upper", "ci", "n", "count"),
    *("z", "zscore", "p", "t", "skew", "skewness", "diff", "delta", "log"),
}


def tokenize_name(name: str) -> list[str]:
    """Split at punctuation, and at the capital in ``meanFA``."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).casefold())


def remove_metric(name: str, metric: str) -> str | None:
    """``name`` without ``metric``, or None if it lacks the metric or is a statistic of it."""
    tokens = r"[\W_]?".join(map(re.escape, tokenize_name(metric)))
    remainder, count = re.subn(rf"(?:^|[\W_]){tokens}(?![^\W_])", "", name, count=1, flags=re.I)
    is_statistic = STATISTIC_TOKENS.intersection(tokenize_name(remainder))
    return remainder.strip("_ .") if count and not is_statistic else None


def find_metric(names: Iterable[str], metric: str) -> str | None:
    """The name that is ``metric``, or that has it as ``dti_fa`` and ``fa_mean`` have ``fa``."""
    names = list(names)
    matches = [name for name in names if normalize_name(name) == normalize_name(metric)]
    if not matches:
        expected = tokenize_name(metric)
        for name in names:
            tokens = [token for token in tokenize_name(name) if token not in MEAN_TOKENS]
            prefix, suffix = tokens[: -len(expected)], tokens[-len(expected) :]
            if suffix == expected and not STATISTIC_TOKENS.intersection(prefix):
                matches.append(name)
    if len(matches) > 1:
        raise ValueError(f"metric={metric!r} must name one of {format_labels(matches, 20)}.")
    return matches[0] if matches else None


def get_metric(names: Iterable[str], metric: str) -> str:
    """As :func:`find_metric`, but raise if no name matches."""
    names = list(names)
    if (name := find_metric(names, metric)) is None:
        raise ValueError(f"metric={metric!r} must name one of {format_labels(names, 20)}.")
    return name


def list_known_metrics(names: Iterable[str]) -> list[str]:
    return sorted(KNOWN_METRICS.intersection(tokenize_name(" ".join(names))))
