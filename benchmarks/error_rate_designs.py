"""Data sets with a known truth, for ``benchmarks.error_rates``.

``DESIGNS[name](rng)`` samples one. Designs named "relabelled" are real responses with a random
group label. All others are simulated.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import fda_lib as fda
from fda_lib.simulate.random_fields import evaluate_gaussian, sample_smooth_noise

N_LOCATIONS = 50
POSITIONS = np.linspace(0, 1, N_LOCATIONS)


class Scenario(NamedTuple):
    """A data set, its model, and the true parameter values."""

    X: pd.DataFrame
    Y: xr.DataArray
    model: fda.CopulaRegression | fda.LinearRegression
    null_term: str | None = None  # a term whose coefficient is zero everywhere
    coefficients: Mapping = {}  # the true coefficients of other terms
    effect: tuple | None = None  # the `change` argument of `fda.effect`, and the true effect


def make_curves(values, **covariates):
    X = pd.DataFrame(covariates).rename_axis("subject")
    return X, xr.DataArray(values, {"subject": X.index, "s": np.linspace(0, 1, values.shape[1])})


def sample_noise(rng, n, n_locations=N_LOCATIONS):
    """Standard normal curves: 80% of the variance is smooth, and 20% is white."""
    smooth_noise = sample_smooth_noise(rng, n, n_locations, 2.0)
    return 0.8**0.5 * smooth_noise + 0.2**0.5 * rng.standard_normal((n, n_locations))


def label_groups(is_group_b):
    return np.where(is_group_b, "b", "a")


def sample_balanced_groups(
    rng, n=60, slope=0.3 + 0 * POSITIONS, transform=np.positive, missing=0.0
):
    age = rng.standard_normal(n)
    values = transform(np.outer(age, slope) + np.sqrt(1 - slope**2) * sample_noise(rng, n))
    values[rng.random(values.shape) < missing] = np.nan
    X, Y = make_curves(values, age=age, group=label_groups(np.arange(n) % 2))
    return Scenario(X, Y, fda.CopulaRegression("age + group"), "group", {"age": slope})


def sample_confounded_groups(rng, n):
    """The response is linear in years, and the groups differ in age and in site."""
    is_patient = np.arange(n) % 2
    age, site = 50 + rng.gamma(2, 4, n) + 8 * is_patient, rng.random(n) < 0.25 + 0.4 * is_patient
    values = (age / 10 + site)[:, None] + sample_noise(rng, n)
    X, Y = make_curves(values, age=age, site=label_groups(site), group=label_groups(is_patient))
    return Scenario(X, Y, fda.CopulaRegression("age + site + group"), "group")


def sample_site_shift(rng, n, formula, null_term):
    """A fifth of the subjects are at a site that adds 3 noise sd, and more of them are patients."""
    age, site = rng.standard_normal(n), rng.permutation(n) < n // 5
    is_patient = rng.random(n) < 0.4 + 0.3 * site
    values = np.exp(((age + 3 * site)[:, None] + sample_noise(rng, n)) / 2)
    X, Y = make_curves(values, age=age, site=label_groups(site), group=label_groups(is_patient))
    sd = np.sqrt(2 + 9 * 0.16)
    coefficients = {"age": 1 / sd, "site[b]": 3 / sd}
    return Scenario(X, Y, fda.CopulaRegression(formula), null_term, coefficients)


def sample_unequal_variances(
    rng, sd_ratio, sizes=(15, 45), estimator=fda.CopulaRegression, missing=0.0
):
    in_small_group = np.arange(sum(sizes)) < sizes[0]
    values = sample_noise(rng, len(in_small_group)) * np.where(in_small_group, sd_ratio, 1)[:, None]
    X, Y = make_curves(
        values, age=rng.standard_normal(len(values)), group=label_groups(in_small_group)
    )
    Y = Y.where(rng.random(Y.shape) >= missing * in_small_group[:, None])
    return Scenario(X, Y, estimator("age + group"), "group", {"age": 0})


def sample_null_groups(rng, sizes, transform=np.positive, estimator=fda.CopulaRegression):
    """Groups of these ``sizes`` with the same distribution, at 200 locations."""
    group = np.repeat(list("cba")[-len(sizes) :], sizes)
    X, Y = make_curves(transform(sample_noise(rng, len(group), 200)), group=group)
    return Scenario(X, Y, estimator("group"), "group")


def censor_below(values, fraction):
    """Standard normal ``values`` with this ``fraction`` at a floor of 0."""
    return np.maximum(values - stats.norm.ppf(fraction), 0)


def sample_censored_confounding(rng, sizes, age_shift):
    """The first group is older, and age moves the response away from a floor."""
    in_first_group = np.arange(sum(sizes)) < sizes[0]
    age = rng.standard_normal(len(in_first_group)) + age_shift * in_first_group
    values = np.maximum(age[:, None] + sample_noise(rng, len(age)), 0.5)
    X, Y = make_curves(values, age=age, group=label_groups(in_first_group))
    return Scenario(X, Y, fda.CopulaRegression("age + group"), "group")


def sample_censored_interaction(rng, n=120, sd_ratio=1.5):
    """Group and sex are additive below a ceiling, and the patients are noisier."""
    is_patient, is_male = np.arange(n) % 2, np.arange(n) // 2 % 2
    noise = sample_noise(rng, n, 20) * np.where(is_patient, sd_ratio, 1)[:, None]
    values = np.minimum(noise + (is_patient + is_male)[:, None], 1.5)
    X, Y = make_curves(values, group=label_groups(is_patient), sex=label_groups(is_male))
    return Scenario(X, Y, fda.CopulaRegression("group * sex"), "group:sex")


def sample_noisy_cell(rng, main_effect, n=160):
    """Group and sex are additive, and the male patients have twice the sd."""
    is_patient, is_male = np.arange(n) % 2, np.arange(n) // 2 % 2
    noise = sample_noise(rng, n, 20) * (1 + is_patient * is_male)[:, None]
    values = noise + main_effect * (is_patient + is_male)[:, None]
    X, Y = make_curves(values, group=label_groups(is_patient), sex=label_groups(is_male))
    return Scenario(X, Y, fda.CopulaRegression("group * sex"), "group:sex")


def sample_censored_visits(rng, n=60, icc=0.98):
    """Groups 1.5 sd apart decline at the same rate, and about 30% of the values are at a floor."""
    subject, years = np.divmod(np.arange(3 * n), 3)
    values = icc**0.5 * sample_noise(rng, n, 20)[subject]
    values += (1 - icc) ** 0.5 * sample_noise(rng, 3 * n, 20)
    values -= (0.5 * years + 1.5 * (subject % 2))[:, None]
    X, Y = make_curves(np.maximum(values, -2), years=years, group=label_groups(subject % 2))
    Y = Y.rename(subject="scan").assign_coords(subject=("scan", subject))
    return Scenario(X.rename_axis("scan"), Y, fda.CopulaRegression("group * years"), "group:years")


def sample_lognormal_confounding(rng, sizes):
    """The first group is 2 sd older, and the log of the response is linear in age."""
    in_first_group = np.arange(sum(sizes)) < sizes[0]
    age = rng.standard_normal(len(in_first_group)) + 2 * in_first_group
    values = np.exp(age[:, None] + sample_noise(rng, len(age)))
    X, Y = make_curves(values, age=age, group=label_groups(in_first_group))
    return Scenario(X, Y, fda.LinearRegression("bs(age, df=4) + group"), "group")


def sample_visits(rng, null_term, n=40, min_visits=3, max_visits=3, n_patients=20):
    counts = rng.integers(min_visits, max_visits + 1, n)
    subject = np.repeat(np.arange(n), counts)
    years = np.concatenate([np.arange(k) for k in counts]) + rng.uniform(0, 0.5, len(subject))
    values = 0.8**0.5 * sample_noise(rng, n)[subject] + 0.2**0.5 * sample_noise(rng, len(subject))
    X, Y = make_curves(values, years=years, group=label_groups(subject < n_patients))
    Y = Y.rename(subject="scan").assign_coords(subject=("scan", subject))
    return Scenario(X.rename_axis("scan"), Y, fda.CopulaRegression("years + group"), null_term)


def sample_thesis_design(rng):
    study = fda.simulate.thesis_design(200, N_LOCATIONS, random_state=rng)
    coefficients = dict(zip(study.X, study.truth["coef"].to_numpy(), strict=True))
    X = study.X.assign(x4=rng.standard_normal(200))
    return Scenario(X, study.Y, fda.CopulaRegression(), "x4", coefficients)


def sample_inverted_u(rng, n=300):
    """The response peaks at the median age, so its slope in the population is zero."""
    age = rng.uniform(20, 80, n)
    values = sample_noise(rng, n) - 3 * ((age[:, None] - 50) / 30) ** 2
    return Scenario(*make_curves(values, age=age), fda.CopulaRegression("age"), "age")


def sample_differences(rng, n, formula):
    """Heavy-tailed difference maps whose mean over the cohort is zero, with a skewed covariate."""
    dose = rng.exponential(size=n)
    values = sample_noise(rng, n) * np.sqrt(3 / rng.chisquare(3, (n, 1)))
    if "dose" in formula:
        values += 2 * (dose - dose.mean())[:, None]
    return Scenario(*make_curves(values, dose=dose), fda.CopulaRegression(formula), "intercept")


def sample_noisy_site_differences(rng, sizes=(3, 12)):
    """Difference maps with mean zero, and 3 times the sd at a small site."""
    at_small_site = np.arange(sum(sizes)) < sizes[0]
    values = sample_noise(rng, sum(sizes)) * np.where(at_small_site, 3, 1)[:, None]
    X, Y = make_curves(values, site=label_groups(at_small_site))
    return Scenario(X, Y, fda.LinearRegression("site"), "intercept")


def sample_group_effect(rng, n, zero_fraction=None):
    """A latent shift of 0.8, in a lognormal response or one with ``zero_fraction`` at a floor."""
    is_patient, shifts = np.arange(n) % 2, np.array([0, 0.8])
    latent = sample_noise(rng, n) + shifts[is_patient, None]
    if zero_fraction is None:
        values, means = np.exp(latent), np.exp(shifts + 0.5)
    else:
        floor = stats.norm.ppf(zero_fraction, shifts.mean(), np.sqrt(1 + shifts.var()))
        values, margins = np.maximum(latent - floor, 0), shifts - floor
        means = stats.norm.pdf(margins) + margins * stats.norm.cdf(margins)
    X, Y = make_curves(values, group=label_groups(is_patient))
    effect = {"group": ("a", "b")}, means[1] - means[0]
    return Scenario(X, Y, fda.CopulaRegression("group"), effect=effect)


def sample_lognormal_effect(rng, sizes, log_sd, shift):
    """A linear model of a lognormal response, whose log has ``shift`` added in the first group."""
    in_first_group = np.arange(sum(sizes)) < sizes[0]
    values = np.exp(log_sd * sample_noise(rng, sum(sizes)) + in_first_group[:, None] * shift)
    X, Y = make_curves(values, group=label_groups(in_first_group))
    effect = {"group": ("a", "b")}, stats.lognorm.mean(log_sd) * np.expm1(shift)
    return Scenario(X, Y, fda.LinearRegression("group"), effect=effect)


def sample_variance_effect(rng, n=200, log_sds=(0.5, 1.0)):
    """Lognormal groups with equal medians, whose means differ through their ``log_sds``."""
    is_patient, means = np.arange(n) % 2, stats.lognorm.mean(log_sds)
    values = np.exp(np.take(log_sds, is_patient)[:, None] * sample_noise(rng, n))
    X, Y = make_curves(values, group=label_groups(is_patient))
    effect = {"group": ("a", "b")}, means[1] - means[0]
    return Scenario(X, Y, fda.CopulaRegression("group"), effect=effect)


def sample_linear_age_effect(rng, n=300, slope=0.05):
    age = rng.uniform(20, 80, n)
    X, Y = make_curves(slope * age[:, None] + sample_noise(rng, n), age=age)
    return Scenario(X, Y, fda.CopulaRegression("age"), effect=({"age": (25, 75)}, 50 * slope))


@cache
def load_study(loader_name):
    """The scans of a real study whose sex and age are not missing, and its domain."""
    study = getattr(fda.datasets, loader_name)()
    is_complete = study.X.filter(["age", "sex"]).notna().all(axis=1).to_numpy()
    return study.X[is_complete], study.Y[is_complete], study.domain


def relabel_study(rng, loader_name, formula, sizes, estimator=fda.CopulaRegression):
    """Two random groups of these ``sizes``, named ``label``, from a real study's subjects."""
    X, Y, domain = load_study(loader_name)
    subjects = pd.factorize(Y["subject"].to_numpy())[0]
    ranks = rng.permutation(subjects.max() + 1)[subjects]
    is_sampled = ranks < sum(sizes)
    X = X.assign(label=label_groups(ranks < sizes[0]))
    return Scenario(X[is_sampled], Y[is_sampled], estimator(formula, domain=domain), "label")


DESIGNS = {
    "correlated noise": sample_balanced_groups,
    "skewed responses": partial(sample_balanced_groups, transform=lambda z: np.exp(1.5 * z)),
    "10% missing": partial(sample_balanced_groups, missing=0.1),
    "focal effect": partial(
        sample_balanced_groups, n=100, slope=0.6 * evaluate_gaussian(POSITIONS, 0.7, 0.02)
    ),
    **{
        f"age and site confounding, n = {n}": partial(sample_confounded_groups, n=n)
        for n in (60, 2500)
    },
    **{
        f"site shift, null {term}, n = {n}": partial(
            sample_site_shift, n=n, formula=formula, null_term=term
        )
        for formula, term in (("age + site + group", "group"), ("age * site", "age:site"))
        for n in (60, 2500)
    },
    "15 against 45, 3 times the spread": partial(sample_unequal_variances, sd_ratio=3),
    "15 against 45, a third of the spread": partial(sample_unequal_variances, sd_ratio=1 / 3),
    "linear model, 15 against 45, 3 times the spread": partial(
        sample_unequal_variances, sd_ratio=3, estimator=fda.LinearRegression
    ),
    "6 against 44, twice the spread": partial(sample_unequal_variances, sd_ratio=2, sizes=(6, 44)),
    "15 against 45, twice the spread and half missing": partial(
        sample_unequal_variances, sd_ratio=2, missing=0.5
    ),
    "three visits, term between subjects": partial(sample_visits, null_term="group"),
    "three visits, term within subjects": partial(sample_visits, null_term="years"),
    "one to five visits": partial(sample_visits, null_term="group", min_visits=1, max_visits=5),
    "one to five visits, 3 against 37": partial(
        sample_visits, null_term="group", min_visits=1, max_visits=5, n_patients=3
    ),
    "the thesis's design, n = 200": sample_thesis_design,
    "80% at a floor, 20 against 80": partial(
        sample_null_groups, sizes=(20, 80), transform=partial(censor_below, fraction=0.8)
    ),
    "60% at a ceiling, 10 against 90": partial(
        sample_null_groups, sizes=(10, 90), transform=lambda z: 1 - censor_below(z, 0.6)
    ),
    **{
        f"age confounding at a floor, {sizes[0]} against {sizes[1]}": partial(
            sample_censored_confounding, sizes=sizes, age_shift=age_shift
        )
        for sizes, age_shift in (((5, 60), 1.5), ((30, 90), -1.0))
    },
    "null interaction at a ceiling": sample_censored_interaction,
    **{
        f"null interaction, a noisy cell, main effects of {size} sd": partial(
            sample_noisy_cell, main_effect=size
        )
        for size in (1, 2)
    },
    "equal rates at a floor, ICC 0.98": sample_censored_visits,
    "linear model, lognormal, 2 older against 40": partial(
        sample_lognormal_confounding, sizes=(2, 40)
    ),
    **{
        f"linear model, lognormal, {' against '.join(map(str, sizes))}": partial(
            sample_null_groups, sizes=sizes, transform=np.exp, estimator=fda.LinearRegression
        )
        for sizes in ((20, 80), (10, 20, 70))
    },
    **{f"{k} against 40": partial(sample_null_groups, sizes=(k, 40)) for k in (2, 4)},
    "symmetric inverted U, n = 300": sample_inverted_u,
    "one sample, n = 12": partial(sample_differences, n=12, formula="1"),
    "one sample with a covariate, n = 40": partial(sample_differences, n=40, formula="dose"),
    "one sample, linear model, a noisy site of 3": sample_noisy_site_differences,
    "effect, lognormal, n = 60": partial(sample_group_effect, n=60),
    **{
        f"effect, 70% at a floor, n = {n}": partial(sample_group_effect, n=n, zero_fraction=0.7)
        for n in (100, 400)
    },
    "effect, lognormal, twice the spread, n = 200": sample_variance_effect,
    "effect, linear model, lognormal, 20 against 80": partial(
        sample_lognormal_effect, sizes=(20, 80), log_sd=1, shift=0.8
    ),
    "effect, linear model, log sd 1.5, both signs": partial(
        sample_lognormal_effect, sizes=(30, 30), log_sd=1.5, shift=1.5 * np.cos(np.pi * POSITIONS)
    ),
    "effect, linear in a uniform age, n = 300": sample_linear_age_effect,
    **{
        f"relabelled {name}, {sizes[0]} against {sizes[1]}": partial(
            relabel_study, loader_name=loader_name, formula=formula, sizes=sizes
        )
        for name, loader_name, formula, sizes in (
            ("lifespan FA", "load_lifespan_tracts", "label", (8, 8)),
            ("ALS FA", "load_als_tracts", "age + sex + group + label", (12, 36)),
            ("MS FA with repeat visits", "fetch_ms_tracts", "sex + group + label", (42, 100)),
            ("thalamus", "fetch_thalamus", "age + sex + label", (30, 30)),
        )
    },
}
