"""Holding a tolerance: what was measured of each plan tried, and how much damage the next one may have."""

import math
import statistics
from dataclasses import dataclass, field

from scipy.special import stdtrit

CONFIDENCE = 0.95  # that the true mean is under `Measurement.bound`
FIRST_AIM = 0.88  # of the tolerance, before the sampling error is known
CLOSE = (0.9, 1.02)  # of the aim: near enough that another round would not pay
MOST_CHECKS = 4
MARGIN = 0.97  # after a miss, the next plan aims this far under the tolerance, and further after each miss


@dataclass
class Measurement:
    """One plan's metric on some batches."""

    values: list[float]
    damage: float  # the plan's estimate

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.values) if len(self.values) > 1 else 0.0

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return self.deviation / len(self.values) ** 0.5

    def allowance(self, batches: int) -> float:
        """For sampling error in a mean over this many batches, by Student's t."""
        return float(stdtrit(batches - 1, CONFIDENCE)) * self.deviation / batches**0.5 if batches > 1 else 0.0

    @property
    def bound(self) -> float:
        """What the tolerance is held against."""
        return self.mean + self.allowance(len(self.values))


@dataclass
class Guarantee:
    """Checks, on the checking data, steer assignment either way. Verdicts, on held-out data, can only tighten it."""

    tolerance: float | None
    is_in_estimated_units: bool  # false for a metric of the user's own
    held_out_batches: int
    checks: list[Measurement] = field(default_factory=list)
    verdicts: list[Measurement] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        return bool(self.verdicts) and (self.tolerance is None or self.verdicts[-1].bound <= self.tolerance)

    @property
    def is_on_course(self) -> bool:
        """Whether another check is not worth its time."""
        if self.tolerance is None or len(self.checks) == MOST_CHECKS:
            return True
        return CLOSE[0] <= self._foreseen(self.checks[-1]) / self.tolerance <= CLOSE[1]

    def budget(self) -> float:
        """The most estimated damage that the next plan may have."""
        if self.tolerance is None:
            return math.inf
        # A metric such as a count of changed answers is flat at zero, where there is no slope to follow.
        flat = [check.damage for check in self.checks if self._foreseen(check) <= 0]
        if self.verdicts:
            margin, last = MARGIN ** len(self.verdicts), self.verdicts[-1]
            safe = max((damage for damage in flat if damage < last.damage), default=0)
            return max(margin * safe, _moved(self.verdicts, margin * self.tolerance / last.bound))
        if not self.checks:
            return FIRST_AIM * self.tolerance if self.is_in_estimated_units else math.inf
        if not flat:
            return _moved(self.checks, MARGIN * self.tolerance / self._foreseen(self.checks[-1]))
        missed = [check.damage for check in self.checks if self._foreseen(check) > self.tolerance]
        met = [check.damage for check in self.checks if self._foreseen(check) <= self.tolerance]
        return math.sqrt(max(met) * min(missed)) if missed else math.inf

    def _foreseen(self, check: Measurement) -> float:
        """The bound that the held-out data is expected to give."""
        return check.mean + check.allowance(self.held_out_batches)


def _moved(history: list[Measurement], factor: float) -> float:
    """The damage at which the metric would be `factor` times the last one. A user's metric may follow any power."""
    last, power = history[-1], 1.0
    if len(history) > 1 and min(last.mean, last.damage, history[-2].mean, history[-2].damage) > 0:
        step = math.log(last.damage / history[-2].damage)
        if abs(step) > 0.2:  # a shorter step is mostly noise
            power = min(max(math.log(last.mean / history[-2].mean) / step, 0.4), 1.5)
    return last.damage * factor ** (1 / power)
