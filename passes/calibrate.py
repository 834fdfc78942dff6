"""Choose each group's input transform and scales, and round its weights."""

import torch

from fp4c.fitting.groups import Group
from fp4c.fitting.sweep import Sweep
from fp4c.fitting.transform import allot_carried, design_quantizer
from fp4c.log import Record, progress
from fp4c.operators import InputQuantizer
from fp4c.passes.program import Program

FEWEST_OUTPUTS = 16  # with fewer, an input transform would take more room than the weights


def calibrate(program: Program, log: Record) -> None:
    if program.quantized:
        log.note("the groups that are left keep their fit")
        return
    options, groups = program.options, program.chosen
    format, effort = options.format, options.effort
    transformed = [g for g in groups if not options.portable and g.size >= FEWEST_OUTPUTS * g.width]
    carried = allot_carried(transformed, format) if effort.carry else {}
    sweep = Sweep(program.canonical, program.data.fitting, not options.portable, effort)
    for group in progress(groups, "calibrate"):
        if group not in transformed:
            quantizer = InputQuantizer(format, [format.element.largest], torch.ones(()))
        else:
            quantizer = design_quantizer(group.statistics, format, carried.get(group, 0), effort)
        program.quantized.update(sweep.fit(group, quantizer))
        log.did(f"fitted on {group.statistics.positions} positions", group.name)
        _note_weak_data(group, log)
    if any(carried.values()):
        log.did(f"{sum(carried.values())} sensitive channels carry their rounding error in a second channel")


def _note_weak_data(group: Group, log: Record) -> None:
    if group.statistics.positions < group.width:
        log.note("fewer positions than channels, so it stays close to plain rounding; pass more data", group.name)
    if group.statistics.has_constant_channels:
        log.note("some input channels never varied, and are treated as if they could", group.name)
