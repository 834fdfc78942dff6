"""Decide which groups are quantized, so that the tolerance holds."""

from fp4c.errors import Error
from fp4c.fitting.groups import Group
from fp4c.log import Record
from fp4c.passes.program import Program

# Before anything is measured, assume that fitting leaves this share of plain rounding's damage. It is optimistic,
# because a later round can take a group out but never puts one back.
FITTED_SHARE = 0.2
MARGIN = 0.97  # a later round aims this far under the tolerance, so that it is usually the last


def assign(program: Program, log: Record) -> None:
    name, tolerance = program.options.format.name, program.tolerance
    if tolerance is not None:
        for group in _promotions(program, tolerance):
            group.promotion = f"too sensitive for {name} at tolerance {tolerance:g}"
            for layer in group.layers.values():
                program.quantized.pop(layer.name, None)
                log.declined(group.promotion, layer.name)
    log.did(f"{len(program.chosen)} of {len(program.groups)} groups in {name}")


def _promotions(program: Program, tolerance: float) -> list[Group]:
    """The groups to leave unquantized: those with the most damage per weight, until the rest fit the tolerance."""
    ranked, measured = sorted(program.chosen, key=lambda group: group.damage / group.size), program.measured
    if measured is not None and len(ranked) == 1:
        raise Error(
            f"No layer can be quantized within tolerance {tolerance:g}. The closest result, with only {ranked[0].name} "
            f"in {program.options.format.name}, has {program.metric.name} {measured.mean:.3g} (at most "
            f"{measured.bound:.3g}). Raise the tolerance, pass more data, or choose a wider format such as mxfp8."
        )
    if measured is not None:
        allowance = sum(group.damage for group in ranked) * MARGIN * tolerance / measured.bound
    elif program.metric.custom is None:
        allowance = tolerance / FITTED_SHARE
    else:
        return []  # the estimates are not in the units of the user's metric
    kept = []
    for group in ranked[: len(ranked) - (measured is not None)]:
        if group.damage <= allowance:
            allowance -= group.damage
            kept.append(group)
    kept = kept or [min(ranked, key=lambda group: group.damage)]
    return [group for group in ranked if group not in kept]
