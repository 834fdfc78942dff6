"""The state that passes hand to one another."""

from dataclasses import dataclass, field

from torch import Tensor, fx

from fp4c.data import Data
from fp4c.fitting.groups import Group, QuantizedLayer
from fp4c.log import Log
from fp4c.metric import DEFAULT_TOLERANCE, Metric
from fp4c.options import Options


@dataclass
class Measurement:
    mean: float
    error: float  # the standard error of the mean

    @property
    def bound(self) -> float:
        """What the tolerance is held against: the mean, with an allowance for sampling error."""
        return self.mean + 1.645 * self.error


@dataclass
class Program:
    graph: fx.GraphModule  # as the last pass left it
    options: Options
    data: Data
    metric: Metric
    log: Log
    canonical: fx.GraphModule = field(init=False)  # the original's meaning, which groups point into
    original: fx.GraphModule = field(init=False)  # `canonical` before anything was folded into its weights
    qdq: fx.GraphModule = field(init=False)
    groups: list[Group] = field(default_factory=list)
    formulas: dict[str, str] = field(default_factory=dict)  # how each layer's weight and bias are made, by its name
    ineligible: dict[str, str] = field(default_factory=dict)  # reasons, by layer name
    quantized: dict[str, QuantizedLayer] = field(default_factory=dict)  # by layer name
    folded: dict[frozenset[str], Tensor] = field(default_factory=dict)  # input scales, by the names of a group
    measured: Measurement | None = None

    @property
    def tolerance(self) -> float | None:
        asked = self.options.tolerance
        return DEFAULT_TOLERANCE[self.metric.name] if isinstance(asked, str) else asked

    @property
    def chosen(self) -> list[Group]:
        return [group for group in self.groups if group.promotion is None]

    @property
    def is_within_tolerance(self) -> bool:
        return self.measured is not None and (self.tolerance is None or self.measured.bound <= self.tolerance)
