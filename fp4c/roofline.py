"""The time of one kernel on one GPU: a launch, then arithmetic or memory traffic, whichever takes longer."""

from dataclasses import dataclass

from fp4c.formats import Precision
from fp4c.targets import Target

WEIGHTS_ONLY_EFFICIENCY = 0.85  # of BF16's arithmetic and of the bandwidth: the rest goes to decoding


@dataclass(frozen=True)
class Cost:
    seconds: float
    bound: str  # "compute", "memory" or "launch", whichever takes longest; or "measured"


def input_bits(precision: Precision | None) -> float:
    return precision.format.bits if precision and precision.rounds_input else 16


def kernel(target: Target, traffic: float, flops: float = 0, precision: Precision | None = None) -> Cost:
    """A kernel that moves `traffic` bytes and multiplies in `precision`."""
    rates = target.rates
    bits = precision.format.element.bits if precision and precision.rounds_input else 16
    share = WEIGHTS_ONLY_EFFICIENCY if precision and not precision.rounds_input else 1
    parts = {
        "compute": flops / (rates.flops(bits) * share),
        "memory": traffic / (rates.bytes_a_second * share),
        "launch": rates.efficiency.launch,
    }
    return Cost(parts["launch"] + max(parts["compute"], parts["memory"]), max(parts, key=parts.__getitem__))


def gemm(target: Target, precision: Precision | None, m: int, n: int, k: int, epilogue: float | None = None) -> Cost:
    """An [m, k] by [n, k] product whose epilogue moves `epilogue` bytes: by default, those of a 16-bit result."""
    operands = (m * input_bits(precision) + n * (precision.format.bits if precision else 16)) * k / 8
    return kernel(target, operands + (2 * m * n if epilogue is None else epilogue), 2 * m * n * k, precision)
