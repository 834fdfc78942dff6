"""Measure the finished graph against the original, on data that no other pass has seen."""

import math
import statistics

from fp4c.errors import Error
from fp4c.log import Record, progress
from fp4c.passes.program import Measurement, Program


def validate(program: Program, log: Record) -> None:
    metric = program.metric
    values = []
    for call in progress(program.data.held_out, "validate"):
        with call.blamed():
            original = program.original(*call.tensors)
        values.append(metric.measure(call, original, program.graph(*call.tensors)))
    if not all(map(math.isfinite, values)):
        raise Error(f"The {metric.name} is not finite on held-out data. Check the model's outputs for NaN or overflow.")
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
    program.measured = measured = Measurement(statistics.fmean(values), error)
    log.did(f"measured {metric.name} {measured.mean:.4g} ± {error:.2g} on {program.data.basis}")
    if len(values) == 1:
        log.note("one batch gives no estimate of the sampling error; pass more data")
    if program.tolerance is not None:
        verdict = "within" if program.is_within_tolerance else "outside"
        log.note(
            f"at most {measured.bound:.4g}, allowing for sampling error: {verdict} tolerance {program.tolerance:g}"
        )
