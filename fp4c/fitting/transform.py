"""The per-channel terms that make a group's input easy to round: mean, balance, order, and carried channels."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from fp4c.fitting.effort import Effort
from fp4c.fitting.groups import Group
from fp4c.fitting.statistics import Statistics
from fp4c.formats import Format
from fp4c.operators import InputQuantizer
from fp4c.quantizer import round_blocks

STEP = 32  # channels are carried this many at a time, which keeps K as aligned as it was
HEADROOM, LEAST_HEADROOM = 16, 2  # times the largest calibration input, before anything is clipped
RANGE = 4096.0  # from ordinary values up to the clipping point; more would make their E4M3 scales subnormal
SPARE_BITS = 0.25  # a weight, for everything beyond the format's own bits


@cache
def noise_level(format: Format) -> float:
    """The relative squared error of rounding Gaussian values."""
    x = torch.randn(64, 512, generator=torch.Generator().manual_seed(0), device="cpu")
    return (round_blocks(x, format, format.tensor_scale(x.abs().max())).dequantize() - x).square().mean().item()


def loads(statistics: Statistics, centre: bool) -> Tensor:
    """Each channel's energy once balanced, which is also its importance."""
    return statistics.energy(statistics.mean if centre else 0).sqrt() * statistics.importance.sqrt()


def noise_response(statistics: Statistics, centre: bool) -> Tensor:
    """Item r is the damage per unit of noise level, if the r most loaded channels had no error.

    Part of a value's rounding error follows its block's size, and part its own.
    """
    load = loads(statistics, centre).double().sort().values
    count = torch.arange(1, len(load) + 1, device=load.device)
    return torch.lerp(load.cumsum(0).square() / count, load.square().cumsum(0), 0.4).flip(0)


def allot_carried(groups: Sequence[Group], format: Format) -> dict[Group, int]:
    """Spend what is left of `SPARE_BITS` on carried channels, where each removes the most damage."""
    if not format.block:
        return {}
    bits = sum(SPARE_BITS * group.size - _overhead(group, format.block, format.bits) for group in groups)
    offers = []
    for group in groups:
        gains = -noise_response(group.statistics, True)[::STEP].diff().cummax(0).values
        cost = STEP * format.bits * group.size / group.width
        offers += [(gain / cost, cost, group) for gain in gains.tolist()]
    carried = dict.fromkeys(groups, 0)
    for _, cost, group in sorted(offers, key=lambda offer: -offer[0]):
        if cost <= bits:
            bits -= cost
            carried[group] += STEP
    return carried


def _overhead(group: Group, block: int, bits: float) -> float:
    """Bits stored beside the weights: three terms an input, a gain and a bias an output, padding and tensor scales."""
    total = 32.0 + (48 if group.width <= 2**15 else 64) * group.width
    for layer in group.layers.values():
        bias = 16 if layer.bias is None else 8 * layer.bias.element_size()
        total += 32 + len(layer.weight) * (16 + bias + -group.width % block * bits)
    return total


def balance(energy: Tensor, importance: Tensor) -> Tensor:
    """The scales that minimise the rounding noise of input and weight together."""
    scales = importance**0.25 / energy**0.25
    return scales / scales.median()


def design_quantizer(statistics: Statistics, format: Format, carried: int, effort: Effort) -> InputQuantizer:
    """All but the tensor scale."""
    mean = (statistics.mean * effort.centre).bfloat16()
    scales = (balance(statistics.energy(mean.float()), statistics.importance) ** float(effort.balance)).bfloat16()
    channels = None
    if format.block:
        ranked = loads(statistics, effort.centre).argsort(descending=True, stable=True)
        channels = torch.cat([_deal(ranked[:carried], format.block), _deal(ranked[carried:], format.block)])
        mean, scales = mean[channels], scales[channels]
        channels = channels.to(torch.int16 if len(channels) <= 2**15 else torch.int32)
    peaks = format.input_peaks if effort.search_input_scales else [format.element.largest]
    return InputQuantizer(format, peaks, torch.ones(()), channels, mean, scales, carried)


def _deal(ranked: Tensor, block: int) -> Tensor:
    """Deal channels out to blocks, back and forth, so that every block gets large and small ones."""
    whole = len(ranked) // block * block
    hands = ranked[:whole].view(block, whole // block).clone()
    hands[1::2] = hands[1::2].flip(1)
    return torch.cat([hands.T.flatten(), ranked[whole:]])


def input_tensor_scale(inputs: Iterable[Tensor], format: Format) -> Tensor:
    """Leave room for larger inputs than these, unless that would push ordinary blocks out of the scales' range."""
    sizes = [(x.abs().max(), x.norm(dim=1) / x.shape[1] ** 0.5) for x in inputs]
    largest, ordinary = torch.stack([peak for peak, _ in sizes]).max(), torch.cat([rms for _, rms in sizes]).median()
    if not largest > 0:  # the data says nothing, so expect values near 1
        return format.tensor_scale(torch.full_like(largest, RANGE))
    return format.tensor_scale((RANGE * ordinary).clamp(LEAST_HEADROOM * largest, HEADROOM * largest))
