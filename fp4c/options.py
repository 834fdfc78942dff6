"""What the user asked for, checked before any long work."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from fp4c.errors import Error, choose
from fp4c.fitting.effort import EFFORTS, Effort
from fp4c.formats import FORMATS, Format
from fp4c.targets import TARGETS, Target, default_target


@dataclass(frozen=True)
class Options:
    tolerance: float | Literal["default"] | None
    format: Format
    target: Target
    portable: bool
    effort: Effort
    keep: tuple[str, ...]
    metric: Callable[[Any, Any], float] | None
    seed: int

    @staticmethod
    def parse(
        tolerance: float | Literal["default"] | None,
        format: str,
        target: str | None,
        portable: bool,
        effort: str | Effort,
        keep: str | Iterable[str],
        metric: Callable[[Any, Any], float] | None,
        seed: int,
    ) -> "Options":
        is_number = isinstance(tolerance, int | float) and 0 < tolerance < math.inf
        if not (is_number or tolerance in (None, "default")):
            raise Error(f"tolerance is {tolerance!r}. Give a number above 0, or None to quantize every eligible layer.")
        if metric is not None and (not callable(metric) or tolerance == "default"):
            raise Error("metric must be a function of (original output, new output), with a tolerance in its units.")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise Error(f"seed is {seed!r}. Give a whole number from 0 to 2**63 - 1.")
        patterns = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise Error('keep takes names or patterns of layers, such as ["*.router"].')
        return Options(
            tolerance,
            choose("format", format, FORMATS),
            default_target() if target is None else choose("target", target, TARGETS),
            portable,
            effort if isinstance(effort, Effort) else choose("effort", effort, EFFORTS),
            patterns,
            metric,
            seed,
        )
