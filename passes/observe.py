"""Gather each group's statistics, from one forward and one backward pass over the data."""

import torch
from torch import Tensor, fx

from fp4c.calls import Call
from fp4c.errors import Error
from fp4c.execution import Run, Schedule
from fp4c.fitting.groups import Group
from fp4c.fitting.opaque import Bridging, gradients
from fp4c.log import Record, progress
from fp4c.matmul import linear
from fp4c.norms import is_rms_norm, terms
from fp4c.operators import Linear, inverse_rms
from fp4c.passes.program import Program
from fp4c.passes.split_norms import find_splittable

SPREAD = 8  # how far a row's growth may be from the usual, either way, for its norm to be split


def observe(program: Program, log: Record) -> None:
    schedule, splittable = Schedule(program.canonical), find_splittable(program)
    growth: dict[Group, list[Tensor]] = {group: [] for group in splittable}  # a row's size over that at the last norm
    opaque: dict[fx.Node, bool] | None = None
    unreached = set[str]()
    for call in progress(program.data.fitting, "observe"):
        seen, factors = _observe(program, schedule, call, opaque)
        if opaque is None and not all(_is_usable(gradient) for _, gradient in seen.values()):
            seen, factors = _observe(program, schedule, call, opaque := {})
        for group, (x, gradient) in seen.items():
            if not _is_usable(gradient):
                gradient = _local_gradient(group, call, x)
                unreached.add(group.name)
            group.statistics.add(x, gradient)
        for group, (earlier, _) in splittable.items():
            growth[group].append(group.statistics.rows(-1, factors[earlier] / factors[group.source]))
    if idle := [group.name for group in program.groups if not group.statistics.positions]:
        raise Error(
            f"No row of the data reaches {idle[0]}, so it cannot be fitted. Pass more data, or add it to `keep`."
        )
    log.did(
        f"weighed the positions and channels of {len(program.groups)} groups on {len(program.data.fitting)} batches"
    )
    for target in sorted({str(node.target) for node, is_opaque in (opaque or {}).items() if is_opaque}):
        log.note(f"{target} passes no gradient, so its effect was measured by nudging its inputs")
    for name in sorted(unreached):
        log.note("no gradient reaches it from the output, so it is judged by the error in its own output", name)
    for group, batches in growth.items():
        ratios = torch.cat(batches)
        usual = ratios.median()
        if usual > 0 and usual / SPREAD <= ratios.min() and ratios.max() <= usual * SPREAD:
            group.growth = usual.item()
        else:
            log.declined("its RMSNorm stays whole: some rows grow or shrink far more than others before it", group.name)


@torch.enable_grad()
def _observe(
    program: Program, schedule: Schedule, call: Call, opaque: dict[fx.Node, bool] | None
) -> tuple[dict[Group, tuple[Tensor, Tensor]], dict[fx.Node, Tensor]]:
    """Each group's input with its gradient, and the factor by which each RMSNorm scaled its rows."""
    groups = {layer: group for group in program.groups for layer in group.layers.values()}
    inputs: dict[Group, Tensor] = {}

    def tapped(layer: Linear, x: Tensor) -> Tensor:
        if group := groups.get(layer):
            if group not in inputs:  # a view of its own, so that its gradient comes through this group alone
                inputs[group] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            x = inputs[group]
        return layer.roughly(x)

    run = Run(schedule, call.tensors, tapped) if opaque is None else Bridging(schedule, call.tensors, tapped, opaque)
    factors = {}
    with call.blamed():
        for norm in filter(is_rms_norm, schedule.nodes):
            stream, _, epsilon = terms(norm)
            factors[norm] = inverse_rms(run.until(norm).values[stream].detach(), epsilon)
        outputs = run.finish()
    if any(call.rows(output).sum().isnan() for output in outputs):
        raise Error(f"The original model gives NaN on a batch ({call}). Check its weights and the data.")
    found = gradients(program.metric.probe(call, outputs), list(inputs.values()))
    return {group: (x.detach(), gradient) for (group, x), gradient in zip(inputs.items(), found, strict=True)}, factors


def _is_usable(gradient: Tensor) -> bool:
    """An expert that gets no row of a batch has an empty one."""
    return not gradient.numel() or bool(0 < gradient.abs().max() < torch.inf)


def _local_gradient(group: Group, call: Call, x: Tensor) -> Tensor:
    """As if the group's own output were the model's."""
    weight, real = group.joined_weight().float(), call.real(x)
    size = linear(call.rows(x).float(), weight).norm()
    gradient = weight.norm(dim=0) / torch.where(size > 0, size, torch.inf) * torch.randn_like(x).sign()
    return gradient if real is None else gradient * real.view(*x.shape[:-1], 1)
