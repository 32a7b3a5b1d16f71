"""Confidence intervals and tests on paired samples. Each value is one independent sample, such as a seed."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from jaxtyping import Float
from scipy import special

SIGNIFICANCE_LEVEL = 0.05  # of every test, two-sided; the intervals have a coverage of 1 minus this
TARGET_POWER = 0.8  # for estimates of the required sample size
MIN_FLIPS = math.ceil(math.log2(2 / SIGNIFICANCE_LEVEL))  # with fewer, a sign test cannot be significant

Interval = tuple[float, float]


class PairedDifference(msgspec.Struct):
    """A mean difference, with Student's t interval and test."""

    mean: float
    interval: Interval | None  # None for a single sample
    p_value: float
    # The additional samples for TARGET_POWER if `mean` is the true mean: 0 if the difference is already
    # significant, and None if `mean` is 0.
    more_needed: int | None

    def format_cells(self, format_spec: str) -> list[str]:
        """Format the mean and the interval with `format_spec`, and the p-value, as three table cells."""
        return [
            format(self.mean, format_spec),
            format_interval(self.interval, format_spec),
            format_p_value(self.p_value),
        ]


class SignTestResult(msgspec.Struct):
    """The numbers of positive and negative differences, with an exact sign test."""

    gained: int
    lost: int
    p_value: float
    more_needed: int | None  # as in `PairedDifference`


def compute_mean_interval(values: Float[np.ndarray, " sample"]) -> Interval | None:
    """Return Student's t interval for the mean of `values`, or None for fewer than two."""
    sample_count = len(values)
    if sample_count < 2:
        return None
    t_quantile = special.stdtrit(sample_count - 1, 1 - SIGNIFICANCE_LEVEL / 2)
    half_width = t_quantile * values.std(ddof=1) / math.sqrt(sample_count)
    return float(values.mean() - half_width), float(values.mean() + half_width)


def compute_nonnegative_interval(values: Float[np.ndarray, " sample"]) -> Interval | None:
    """Return `compute_mean_interval` of `values`, which are never negative, clipped at 0."""
    interval = compute_mean_interval(values)
    if interval is None:
        return None
    lower, upper = interval
    return max(lower, 0.0), upper


def compute_paired_difference(differences: Float[np.ndarray, " sample"]) -> PairedDifference:
    """Test whether the mean of `differences` is 0, with a two-sided t-test."""
    sample_count, mean = len(differences), float(differences.mean())
    std = float(differences.std(ddof=1)) if sample_count > 1 else 0.0
    interval = compute_mean_interval(differences)
    if not std:  # the t statistic is undefined, so fall back to the sign test
        sign_test = compute_sign_test(differences)
        return PairedDifference(mean, interval, sign_test.p_value, sign_test.more_needed)
    p_value = float(2 * special.stdtr(sample_count - 1, -abs(mean) / std * math.sqrt(sample_count)))
    more_needed = _estimate_extra_samples(sample_count, p_value, mean, null_std=std, observed_std=std)
    return PairedDifference(mean, interval, p_value, more_needed)


def compute_sign_test(differences: Float[np.ndarray, " sample"]) -> SignTestResult:
    """Test whether positive and negative `differences` are equally likely. Zeros are ties."""
    sample_count = len(differences)
    gained, lost = int((differences > 0).sum()), int((differences < 0).sum())
    p_value = min(2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5)), 1.0)
    mean_sign, flip_rate = (gained - lost) / sample_count, (gained + lost) / sample_count
    more_needed = _estimate_extra_samples(
        sample_count,
        p_value,
        mean_sign,
        null_std=math.sqrt(flip_rate),
        observed_std=math.sqrt(flip_rate - mean_sign**2),
    )
    if more_needed:  # the normal approximation can ask for fewer flips than the exact test needs
        more_needed = max(more_needed, math.ceil(MIN_FLIPS / flip_rate) - sample_count)
    return SignTestResult(gained, lost, p_value, more_needed)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by Holm's method, which bounds the family-wise error rate under any dependence.

    With m values in ascending order, the i-th from 0 becomes the maximum of (m - j) p_j over j <= i.
    """
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def format_p_value(p_value: float) -> str:
    """Format `p_value` with two significant digits."""
    return f"{p_value:.2g}" if p_value >= 1e-6 else "< 1e-6"


def format_interval(interval: Interval | None, format_spec: str) -> str:
    """Format both bounds of `interval` with `format_spec`, or return a dash for None."""
    return " to ".join(format(bound, format_spec) for bound in interval) if interval else "-"


def _estimate_extra_samples(
    sample_count: int, p_value: float, mean: float, null_std: float, observed_std: float
) -> int | None:
    """Return `more_needed`, by the normal approximation of the test's power."""
    if p_value < SIGNIFICANCE_LEVEL:
        return 0
    if not mean:
        return None
    level_quantile, power_quantile = special.ndtri(1 - SIGNIFICANCE_LEVEL / 2), special.ndtri(TARGET_POWER)
    required_count = math.ceil(((level_quantile * null_std + power_quantile * observed_std) / mean) ** 2)
    return max(required_count - sample_count, 1)
