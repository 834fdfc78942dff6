"""The order of a group's input channels: which share a block, and which carry their rounding error."""

from collections.abc import Mapping

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fp4c.fitting.groups import Group

STEP = 32  # channels are carried this many at a time, which keeps K as aligned as it was


def arrange(loads: Tensor, block: int, first: int) -> Tensor:
    """An order for [groups, channels] loads: the `first` heaviest channels lead, and each block gets a like share."""
    ranked = (loads * loads.mean(1, keepdim=True)).sum(0).argsort(descending=True, stable=True)
    return torch.cat([_deal(part, loads, block) for part in (ranked[:first], ranked[first:])])


def _deal(ranked: Tensor, loads: Tensor, block: int) -> Tensor:
    """Deal channels to blocks a round at a time. A block's noise grows with the square of the load that it holds."""
    whole = len(ranked) // block * block
    rounds = ranked[:whole].view(block, whole // block).clone()
    held = loads[:, rounds[0]].double()
    for dealt in rounds[1:]:
        if len(loads) == 1:  # the lightest block takes the heaviest channel
            places = held[0].argsort(stable=True).argsort()
        else:
            places = torch.as_tensor(linear_sum_assignment((held.T @ loads[:, dealt].double()).cpu())[1])
        dealt.copy_(dealt[places])
        held += loads[:, dealt]
    return torch.cat([rounds.T.flatten(), ranked[whole:]])


def allot_carried(loads: Mapping[Group, Tensor], bits: float, bits_a_value: float) -> dict[Group, int]:
    """Spend `bits` on carried channels, where each removes the most damage. A group's are its first in `loads`."""
    offers = []
    for group, load in loads.items():
        gains = -_noise_response(load)[::STEP].diff().cummax(0).values
        cost = STEP * bits_a_value * group.size / group.width
        offers += [(gain / cost, cost, group) for gain in gains.tolist()]
    carried = dict.fromkeys(loads, 0)
    for _, cost, group in sorted(offers, key=lambda offer: -offer[0]):
        if cost <= bits:
            bits -= cost
            carried[group] += STEP
    return carried


def _noise_response(load: Tensor) -> Tensor:
    """Item r is the damage per unit of noise, if the first r channels had no error.

    Part of a value's rounding error follows its block's size, and part its own.
    """
    load = load.double().flip(0)
    count = torch.arange(1, len(load) + 1, device=load.device)
    return torch.lerp(load.cumsum(0).square() / count, load.square().cumsum(0), 0.4).flip(0)
