"""Ratios with confidence intervals, and a test for paired right-or-wrong answers."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean, geometric_mean, stdev, variance
from typing import Literal

from sparkgap.measure.results import Record

RISK = 0.05
# Two runs of one server drift apart by more than the repeats inside one run show.
LEAST_DIFFERENCE = 0.03

Verdict = Literal["faster", "slower", "no difference", "too few repeats"]


class Ratio(Record):
    ratio: float
    low: float | None
    high: float | None
    verdict: Verdict


def speed_ratio(before: Sequence[float], after: Sequence[float], risk: float = RISK) -> Ratio:
    """`after` over `before`, with Welch's interval on the logarithms."""
    logs = [[math.log(speed) for speed in side] for side in (before, after)]
    shift = fmean(logs[1]) - fmean(logs[0])
    ratio = math.exp(shift)
    if min(len(before), len(after)) < 2:
        return Ratio(ratio=ratio, low=None, high=None, verdict="too few repeats")
    errors = [variance(side) / len(side) for side in logs]
    margin = 0.0
    if sum(errors) > 1e-18:
        freedom = sum(errors) ** 2 / sum(error**2 / (len(side) - 1) for error, side in zip(errors, logs, strict=True))
        margin = min(t_critical(freedom, risk) * math.sqrt(sum(errors)), math.log(1000))
    verdict: Verdict = "no difference"
    if abs(shift) > max(margin, math.log1p(LEAST_DIFFERENCE)):
        verdict = "faster" if shift > 0 else "slower"
    return Ratio(ratio=ratio, low=math.exp(shift - margin), high=math.exp(shift + margin), verdict=verdict)


def t_critical(freedom: float, risk: float) -> float:
    """Student's two-sided critical value. SciPy would bring 100 MB for this one function.

    With t = sqrt(freedom) tan(angle), the density is cos(angle)^(freedom - 1) on a finite range.
    """
    steps = 4000
    width = math.pi / 2 / steps
    area = [0.0, *accumulate(math.cos((step + 0.5) * width) ** (freedom - 1) for step in range(steps))]
    wanted = area[-1] * (1 - risk)
    above = bisect_left(area, wanted)
    angle = (above - (area[above] - wanted) / (area[above] - area[above - 1])) * width
    return math.sqrt(freedom) * math.tan(angle)


def mcnemar(lost: int, gained: int) -> float:
    """The exact two-sided chance that changed answers would split this unevenly by luck."""
    changed = lost + gained
    tail = sum(math.comb(changed, count) for count in range(min(lost, gained) + 1))
    return min(1.0, 2 * tail / (1 << changed))


def overall(samples: Iterable[Sequence[float]]) -> list[float]:
    """One speed for each repeat: the geometric mean across results, so that each has the same say."""
    return [geometric_mean(repeat) for repeat in zip(*samples, strict=False)]


def spread(samples: Sequence[float]) -> float | None:
    """The standard deviation as a share of the mean."""
    return stdev(samples) / fmean(samples) if len(samples) > 1 else None


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
