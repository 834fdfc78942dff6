"""Estimate each group's damage to the output, from one forward and one backward pass over the data."""

import torch
from torch import Tensor

from fp4c.calls import Call
from fp4c.errors import Error
from fp4c.execution import Run, Schedule
from fp4c.fitting.groups import Group
from fp4c.fitting.transform import noise_level, noise_response
from fp4c.log import Record, progress
from fp4c.matmul import linear
from fp4c.operators import Linear
from fp4c.passes.program import Program


def sensitivity(program: Program, log: Record) -> None:
    schedule = Schedule(program.canonical)
    unreached = [_observe(program, schedule, call) for call in progress(program.data.fitting, "sensitivity")]
    for name in sorted(set().union(*unreached)):
        log.note("no gradient reaches it from the output, so it is judged by the error in its own output", name)
    noise = noise_level(program.options.format)
    for group in program.groups:
        # Rounding the weights adds about as much noise as rounding the input.
        group.damage = 2 * noise * noise_response(group.statistics, not program.options.portable)[0].item()
    total, worst = sum(group.damage for group in program.groups), max(program.groups, key=lambda group: group.damage)
    log.did(
        f"estimated the damage of {len(program.groups)} groups from {len(program.data.fitting)} batches: {total:.3g}"
    )
    log.note(f"the most sensitive group has {worst.damage / (total or 1):.0%} of it", worst.name)


@torch.enable_grad()
def _observe(program: Program, schedule: Schedule, call: Call) -> set[str]:
    """Add one batch to every group's statistics. Returns the names of the groups that no gradient reached."""
    groups = {layer: group for group in program.groups for layer in group.layers.values()}
    inputs: dict[Group, Tensor] = {}

    def tapped(layer: Linear, x: Tensor) -> Tensor:
        if group := groups.get(layer):
            if group not in inputs:  # a view of its own, so that its gradient comes through this group alone
                inputs[group] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            x = inputs[group]
        return layer.roughly(x)

    with call.blamed():
        outputs = Run(schedule, call.tensors, tapped).finish()
    if any(call.rows(output).sum().isnan() for output in outputs):
        raise Error(f"The original model gives NaN on a batch ({call}). Check its weights and the data.")
    probe = program.metric.probe(call, outputs)
    try:
        gradients = torch.autograd.grad(probe, list(inputs.values()), materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # an operator on the way has no derivative
        gradients = tuple(map(torch.zeros_like, inputs.values()))
    unreached = set()
    with torch.no_grad():
        for (group, x), gradient in zip(inputs.items(), gradients, strict=True):
            if not (gradient.any() and gradient.isfinite().all()):
                gradient = _local_gradient(group, call, x)
                unreached.add(group.name)
            group.statistics.add(x, gradient)
    return unreached


def _local_gradient(group: Group, call: Call, x: Tensor) -> Tensor:
    """As if the group's own output were the model's."""
    weight, real = group.joined_weight().float(), call.real(x)
    size = linear(call.rows(x).float(), weight).norm()
    gradient = (weight.norm(dim=0) / torch.where(size > 0, size, torch.inf)).expand_as(x)
    return gradient if real is None else gradient * real.view(*x.shape[:-1], 1)
