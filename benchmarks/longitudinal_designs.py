"""Longitudinal data sets with a known truth, for ``benchmarks.longitudinal``.

Designs named "MS" are the real callosal profiles of people with multiple sclerosis, with random
groups or an injected slope. All others are simulated.
"""

from functools import cache, partial

import numpy as np
import pandas as pd
import xarray as xr

import fda_lib as fda
from benchmarks.error_rate_designs import POSITIONS, label_groups, sample_noise
from fda_lib.simulate.random_fields import evaluate_gaussian

ADNI_YEARS = np.array([0, 0.5, 1, 2, 3])
FOCAL_EFFECT = evaluate_gaussian(POSITIONS, 0.5, 0.08)


def make_scans(subjects, values, **covariates):
    X = pd.DataFrame(covariates).rename_axis("scan")
    coords = {"scan": X.index, "s": np.arange(values.shape[1]), "subject": ("scan", subjects)}
    return X, xr.DataArray(values, coords, ("scan", "s"))


def sample_visits(rng, visit_counts, levels, icc, schedule=None):
    """Return each scan's subject, time and values. ``levels`` are the random intercepts."""
    subjects = np.repeat(np.arange(len(visit_counts)), visit_counts)
    visits = np.concatenate([np.arange(count) for count in visit_counts])
    years = visits * 1.0 if schedule is None else schedule[visits]
    values = icc**0.5 * levels[subjects] + (1 - icc) ** 0.5 * sample_noise(rng, len(subjects))
    return subjects, years, values


def sample_dropout(rng, term, icc=0.8, transform=np.positive, trend=np.zeros_like, as_nan=False):
    """100 subjects have four visits, but the lower half of the patients has one or two."""
    global_levels, is_patient = rng.standard_normal(100), np.arange(100) % 2 == 1
    levels = 0.7**0.5 * global_levels[:, None] + 0.3**0.5 * sample_noise(rng, 100)
    counts = np.where(is_patient & (global_levels < 0), rng.integers(1, 3, 100), 4)
    subjects, years, values = sample_visits(rng, np.full(100, 4) if as_nan else counts, levels, icc)
    values = transform(values + trend(years)[:, None])
    values[years >= counts[subjects]] = np.nan
    X, Y = make_scans(subjects, values, years=years, group=label_groups(is_patient[subjects]))
    return X, Y, "group * years", term


def sample_random_slopes(rng, term, n=60):
    """Slopes vary between subjects, twice as much in a small group, with equal group means."""
    in_small_group = np.arange(n) < n // 3
    subjects, years, values = sample_visits(rng, rng.integers(2, 6, n), sample_noise(rng, n), 0.8)
    slopes = 0.2 * (1 + in_small_group[:, None]) * sample_noise(rng, n)
    X, Y = make_scans(
        subjects,
        values + years[:, None] * slopes[subjects],
        years=years,
        group=label_groups(in_small_group[subjects]),
    )
    return X, Y, "group * years" if ":" in term else "group + years", term


def sample_noisy_patients(rng, n=200):
    """Patients are 1.5 sd lower, with noisier scans and slopes, and decline at the same rate."""
    is_patient = (np.arange(n) % 2)[:, None]
    subjects, years, noise = sample_visits(rng, np.full(n, 3), np.zeros((n, 1)), 0)
    levels = sample_noise(rng, n) - 1.5 * is_patient
    slopes = -0.3 + (0.05 + 0.2 * is_patient) * sample_noise(rng, n)
    values = (levels[subjects] + years[:, None] * slopes[subjects]) + noise * (
        0.3 + 0.2 * is_patient[subjects]
    )
    X, Y = make_scans(subjects, values, years=years, group=label_groups(subjects % 2))
    return X, Y, "group * years", "years:group"


def sample_age_dependent_rate(rng, n=100):
    """Older subjects decline faster, and one group is older."""
    subjects, years, values = sample_visits(rng, np.full(n, 3), sample_noise(rng, n), 0.8)
    baseline_age = (rng.normal(70, 6, n) + 5 * (np.arange(n) % 2))[subjects]
    values -= (0.02 * (baseline_age - 60) * years)[:, None]
    X, Y = make_scans(
        subjects, values, years=years, age=baseline_age + years, group=label_groups(subjects % 2)
    )
    return X, Y, "(group + age) * years", "years:group"


def sample_cohort_effect(rng, formula, term, within_slope, between_slope, origin="mean", n=80):
    """The slope on age differs within and between subjects, and older subjects drop out early.

    ``between_slope`` applies to each subject's ``origin`` of age: "mean", or "min" for baseline.
    """
    baseline_age = rng.uniform(55, 85, n)
    counts = rng.integers(1, np.where(baseline_age > 70, 4, 6))
    subjects, years, values = sample_visits(rng, counts, sample_noise(rng, n), 0.8)
    age = baseline_age[subjects] + years
    origin_age = pd.Series(age).groupby(subjects).transform(origin).to_numpy()
    values += (within_slope * (age - origin_age) + between_slope * origin_age)[:, None]
    return *make_scans(subjects, values, years=years, age=age), formula, term


def sample_single_visits(rng, term, n=120):
    """Three subjects in four have one scan, and lower values than those with follow-up."""
    has_single_visit = rng.random(n) < 0.75
    counts = np.where(has_single_visit, 1, rng.integers(2, 5, n))
    levels = sample_noise(rng, n) - has_single_visit[:, None]
    subjects, years, values = sample_visits(rng, counts, levels, 0.8)
    X, Y = make_scans(subjects, values, years=years, group=label_groups(subjects % 2))
    return X, Y, "group * years" if ":" in term else "group + years", term


def sample_site_shift(rng, n=400):
    """A fifth of the subjects are at a site that adds 3 sd, and all decline at one rate."""
    is_shifted = np.arange(n) < n // 5
    subjects, years, values = sample_visits(rng, rng.integers(2, 5, n), sample_noise(rng, n), 0.8)
    values = np.exp((values + (3 * is_shifted[subjects] - 0.3 * years)[:, None]) / 2)
    X, Y = make_scans(subjects, values, years=years, site=label_groups(is_shifted[subjects]))
    return X, Y, "site * years", "years:site"


@cache
def load_ms_patients():
    study = fda.datasets.fetch_ms_tracts()
    is_patient = (study.X["group"] == "MS").to_numpy()
    subjects = pd.factorize(study.Y["subject"].to_numpy()[is_patient])[0]
    return subjects, study.X["days"].to_numpy()[is_patient] / 365.25, study.Y.values[is_patient]


def sample_ms_dropout(rng):
    """Groups are random, and the lower half of one has no follow-up."""
    subjects, years, values = load_ms_patients()
    levels = pd.Series(np.nanmean(values, axis=1)).groupby(subjects).mean().to_numpy()
    is_group_b = rng.permutation(len(levels)) % 2 == 1
    rows = ~(is_group_b & (levels < np.median(levels)))[subjects] | (years == 0)
    group = label_groups(is_group_b[subjects[rows]])
    X, Y = make_scans(subjects[rows], values[rows], years=years[rows], group=group)
    return X, Y, "group * years", "years:group"


def sample_unbalanced_decline(rng):
    subjects, years, values = sample_visits(rng, rng.integers(1, 6, 40), sample_noise(rng, 40), 0.9)
    values -= 0.09 * np.outer(years, FOCAL_EFFECT)
    return *make_scans(subjects, values, years=years), "years", "years"


def sample_pairs(rng):
    subjects, years, values = sample_visits(rng, np.full(12, 2), sample_noise(rng, 12), 0.8)
    values += 0.8 * np.outer(years, FOCAL_EFFECT)
    X, Y = make_scans(subjects, values, condition=label_groups(years))
    return X, Y, "condition", "condition"


def sample_ms_decline(rng):
    """Each subject's scans are shuffled, which removes their real change, and a slope is added."""
    subjects, years, values = load_ms_patients()
    order = np.argsort(subjects, kind="stable")
    shuffled_values = np.empty_like(values)
    shuffled_values[order] = values[np.lexsort((rng.random(len(subjects)), subjects))]
    # The sign is random, as follow-up length correlates with level, which favours one direction.
    slope = rng.choice([-0.005, 0.005]) * evaluate_gaussian(np.linspace(0, 1, 93), 0.5, 0.08)
    shuffled_values += np.outer(years, slope)
    return *make_scans(subjects, shuffled_values, years=years), "years", "years"


def sample_linear_decline(rng, n=150):
    """All subjects decline by 0.05 a year, a quarter of the sd, and the lowest drop out most."""
    global_levels = rng.standard_normal(n)
    levels = 0.5**0.5 * (global_levels[:, None] + sample_noise(rng, n))
    counts = np.minimum(rng.geometric(np.where(global_levels < 0, 0.3, 0.1)), len(ADNI_YEARS))
    subjects, years, values = sample_visits(rng, counts, levels, 0.9, ADNI_YEARS)
    return make_scans(subjects, 2.5 + 0.2 * values - 0.05 * years[:, None], years=years)


NULL_DESIGNS = {
    "dropout by level": partial(sample_dropout, term="years:group"),
    "dropout by level, as missing values": partial(sample_dropout, term="years:group", as_nan=True),
    "dropout by level, test of group": partial(sample_dropout, term="group", icc=0.5),
    "dropout by level, shared curved decline": partial(
        sample_dropout, term="years:group", trend=lambda years: -0.1 * years**2
    ),
    "dropout by level, skewed response": partial(
        sample_dropout, term="years:group", transform=np.exp, trend=lambda years: -0.25 * years
    ),
    "site shift, test of years:site": sample_site_shift,
    "MS, dropout by level": sample_ms_dropout,
    "random slopes, test of years": partial(sample_random_slopes, term="years"),
    "random slopes, test of years:group": partial(sample_random_slopes, term="years:group"),
    "random slopes, lower and noisier patients": sample_noisy_patients,
    "rate that depends on age": sample_age_dependent_rate,
    "cohort effect, test of years": partial(
        sample_cohort_effect,
        formula="age + years",
        term="years",
        within_slope=0,
        between_slope=-0.08,
    ),
    "cohort effect, test of age": partial(
        sample_cohort_effect,
        formula="age",
        term="age",
        within_slope=-0.3,
        between_slope=0,
        origin="min",
    ),
    "cohort effect, test of between(age)": partial(
        sample_cohort_effect,
        formula="between(age)",
        term="between(age)",
        within_slope=-0.3,
        between_slope=0,
    ),
    "single visits, test of years": partial(sample_single_visits, term="years"),
    "single visits, test of years:group": partial(sample_single_visits, term="years:group"),
}
POWER_DESIGNS = {
    "40 subjects, 1 to 5 visits": sample_unbalanced_decline,
    "12 pairs": sample_pairs,
    "MS, planted slope": sample_ms_decline,
}
