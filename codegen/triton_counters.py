"""The counters at which the programs of a split product meet. Each is zero before a launch, and again after it.

Launches that may run at the same time must not share any. So each stream has its own, and so has each launch that a
CUDA graph captures, since a graph can be replayed on any stream.
"""

from threading import Lock

import torch
from torch import Tensor

RESERVE, STREAM_SHARE = 1 << 20, 1 << 10

_lock = Lock()
_reserves: dict[torch.device, Tensor] = {}  # what is left of each; as a view, it keeps alive all that was handed out
_streams: dict[torch.cuda.Stream, Tensor] = {}


def reserve_counters(device: torch.device) -> None:
    """Zero them ahead of time, so that no launch has to."""
    with _lock:
        if device.type == "cuda" and device not in _reserves and not torch.cuda.is_current_stream_capturing():
            _reserves[device] = torch.zeros(RESERVE, dtype=torch.int32, device=device)
            torch.cuda.current_stream(device).synchronize()


def counters(device: torch.device, count: int) -> Tensor:
    """For one launch on the current stream."""
    reserve_counters(device)
    with _lock:
        left = len(_reserves.get(device, ()))
        if left and count <= STREAM_SHARE:
            stream, is_captured = torch.cuda.current_stream(device), torch.cuda.is_current_stream_capturing()
            if not is_captured and stream in _streams:
                return _streams[stream]
            if left > STREAM_SHARE:
                size = -(-count // 4) * 4 if is_captured else STREAM_SHARE  # whole multiples of 16 bytes
                taken, _reserves[device] = _reserves[device][:size], _reserves[device][size:]
                return taken if is_captured else _streams.setdefault(stream, taken)
    return torch.zeros(count, dtype=torch.int32, device=device)  # costs a launch
