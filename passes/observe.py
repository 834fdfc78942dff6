"""Gather each group's statistics, from one forward and one backward pass over the data."""

import torch
from torch import Tensor

from fp4c.calls import Call
from fp4c.errors import Error
from fp4c.execution import Run, Schedule
from fp4c.fitting.groups import Group
from fp4c.fitting.transform import is_transformed
from fp4c.graph import data_users
from fp4c.log import Record, progress
from fp4c.matmul import linear
from fp4c.norms import is_rms_norm, previous_norm, terms
from fp4c.operators import Linear, inverse_rms
from fp4c.passes.program import Program

SPREAD = 8  # how far a row's growth may be from the usual, either way, for its norm to be split

Growth = dict[Group, list[Tensor]]  # for each batch, each row's size over its size at the previous norm


def observe(program: Program, log: Record) -> None:
    schedule, growth = Schedule(program.canonical), Growth({group: [] for group in _splittable(program)})
    unreached = [_observe(program, schedule, call, growth) for call in progress(program.data.fitting, "observe")]
    log.did(f"weighed the positions and channels of {len(program.groups)} groups on {len(unreached)} batches")
    for name in sorted(set().union(*unreached)):
        log.note("no gradient reaches it from the output, so it is judged by the error in its own output", name)
    for group, batches in growth.items():
        ratios = torch.cat(batches)
        usual = ratios.median()
        if usual / SPREAD <= ratios.min() and ratios.max() <= usual * SPREAD and usual > 0:
            group.growth = usual.item()
        else:
            log.declined("its RMSNorm stays whole: some rows grow or shrink far more than others before it", group.name)


def _splittable(program: Program) -> list[Group]:
    """The groups that alone read an RMSNorm of the residual stream, just after a layer has added to it."""
    options, narrowest = program.options, program.options.ladder[0]
    if not (options.effort.split_norms and narrowest.rounds_input and narrowest.format.block):
        return []
    writers = {group.nodes[0] for group in program.groups if group.residual}
    return [
        group
        for group in program.groups
        if (found := previous_norm(group.source))
        and found[1] in writers
        and set(data_users(group.source)) == set(group.nodes)
        and is_transformed(group, options)
    ]


@torch.enable_grad()
def _observe(program: Program, schedule: Schedule, call: Call, growth: Growth) -> set[str]:
    """Add one batch to every group's statistics. Returns the names of the groups that no gradient reached."""
    groups = {layer: group for group in program.groups for layer in group.layers.values()}
    inputs: dict[Group, Tensor] = {}

    def tapped(layer: Linear, x: Tensor) -> Tensor:
        if group := groups.get(layer):
            if group not in inputs:  # a view of its own, so that its gradient comes through this group alone
                inputs[group] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            x = inputs[group]
        return layer.roughly(x)

    run, factors = Run(schedule, call.tensors, tapped), {}
    with call.blamed():
        for norm in filter(is_rms_norm, schedule.nodes if growth else ()):
            stream, _, epsilon = terms(norm)
            factors[norm] = inverse_rms(run.until(norm).values[stream].detach(), epsilon)
        outputs = run.finish()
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
            if group in growth and (found := previous_norm(group.source)):
                growth[group].append(group.statistics.rows(-1, factors[found[0]] / factors[group.source]))
    return unreached


def _local_gradient(group: Group, call: Call, x: Tensor) -> Tensor:
    """As if the group's own output were the model's."""
    weight, real = group.joined_weight().float(), call.real(x)
    size = linear(call.rows(x).float(), weight).norm()
    gradient = (weight.norm(dim=0) / torch.where(size > 0, size, torch.inf)).expand_as(x)
    return gradient if real is None else gradient * real.view(*x.shape[:-1], 1)
