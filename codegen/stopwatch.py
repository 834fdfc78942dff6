"""Timing work on the current GPU, without the host's share."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Call = Callable[[], object]

HEAD_START = 10_000_000  # cycles for which the GPU waits, so that the host is always ahead of it
MOST_COPIES = 64


def in_sequence(calls: Sequence[Call], replays: int = 7) -> float:
    """The median seconds of one call, when each follows the one before in a CUDA graph."""
    graph, events = torch.cuda.CUDAGraph(), _events(replays + 1)
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for event in events:
        graph.replay()
        event.record()
    return _median(events[:-1], events[1:]) / len(calls)


def alone(call: Call, repeats: int = 9) -> float:
    """The median seconds of a call that finds nothing in the L2 cache, plus a constant. It captures no graph."""
    call()
    filler = torch.zeros(2 * _cache_bytes() // 4, device="cuda")
    starts, ends = _events(repeats), _events(repeats)
    torch.cuda._sleep(HEAD_START)
    for start, end in zip(starts, ends, strict=True):
        filler.max()
        start.record()
        call()
        end.record()
    return _median(starts, ends)


def copies(tensor: Tensor, count: int, size: int = 0) -> list[Tensor]:
    """At least `count` tensors, of which enough are distinct that calls which each read `size` defeat the L2 cache."""
    distinct = [tensor.clone() for _ in range(min(4 * _cache_bytes() // (size or tensor.nbytes) + 1, MOST_COPIES))]
    return distinct * -(-count // len(distinct))


def _cache_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size


def _events(count: int) -> list[torch.cuda.Event]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]


def _median(starts: Sequence[torch.cuda.Event], ends: Sequence[torch.cuda.Event]) -> float:
    ends[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, starts, ends)) / 1e3
