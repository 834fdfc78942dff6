"""The user's batches, checked and divided between fitting and measuring."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fp4c.calls import Call
from fp4c.errors import Error

MOST_BATCHES = 4096  # read from the data, which may have no end
PIECES = 32  # few batches are cut into about this many, so that some can be held out
MOST_OUTPUTS = 2**25  # numbers in one piece's outputs


@dataclass
class Data:
    fitting: list[Call]
    checking: list[Call]  # judges distillation, which never trains on it
    held_out: list[Call]  # seen by the validate pass alone
    basis: str  # what `held_out` is, for the report
    written: list[Call] = field(default_factory=list)  # by a language model, to widen `fitting`


def read(data: Any, signature: inspect.Signature, device: torch.device) -> list[Call]:
    """Each batch is a tensor, a tuple of arguments, or a dict of keyword arguments. One bare batch will do."""
    if isinstance(data, Tensor | np.ndarray | Mapping):
        data = [data]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise Error(f"data is a {type(data).__name__}. Pass batches: tensors, tuples of arguments or dicts of them.")
    calls = [_call(batch, index, signature, device) for index, batch in enumerate(itertools.islice(data, MOST_BATCHES))]
    if not calls:
        raise Error("data is empty. Pass at least one batch, or leave data out.")
    return calls


def _call(batch: Any, index: int, signature: inspect.Signature, device: torch.device) -> Call:
    if isinstance(batch, Mapping):
        # Given labels, a model returns a loss too, which is no part of what gets deployed.
        args, kwargs = (), {name: value for name, value in batch.items() if name != "labels"}
    else:
        args, kwargs = tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}
    args, kwargs = pytree.tree_map_only(np.ndarray, torch.tensor, (args, kwargs))
    return check(Call.bind(signature, args, kwargs).map(lambda tensor: tensor.detach().to(device)), f"batch {index}")


def check(call: Call, where: str) -> Call:
    if not call.tensors:
        raise Error(f"There is no tensor in {where}. Tokenize text, or convert lists with torch.tensor, first.")
    for name, tensor in zip(call.structure.names, call.tensors, strict=True):
        if not tensor.numel():
            raise Error(f"{name} is empty in {where}. Leave that batch out.")
        if tensor.isnan().any() or tensor.isposinf().any():  # an additive mask may hold minus infinity
            raise Error(f"{name} holds NaN or infinity in {where}. Clean the data, or leave that batch out.")
    return call


def divide(calls: list[Call], accepts: Callable[[Call], bool], outputs_per_row: int, source: str, seed: int) -> Data:
    """Hold out an eighth of the data, and set a sixteenth aside for checking."""
    rows = sum(map(_rows, calls))
    size = max(1, min(rows // PIECES, MOST_OUTPUTS // outputs_per_row))
    pieces = [piece for call in calls for piece in _cut(call, size, accepts) if all(m.any() for m in piece.masks)]
    # A repeated batch on both sides of the divide would not be held out.
    pieces = list({_fingerprint(piece): piece for piece in pieces}.values())
    if not pieces:
        raise Error("The data's masks mark every position as padding. An attention_mask is 1 at real positions.")
    if len(pieces) == 1:
        return Data(pieces, [], pieces, f"one sample of {source}, which also set the scales: nothing was held out")
    random.Random(seed).shuffle(pieces)
    held, checked = max(1, len(pieces) // 8), len(pieces) // 16
    basis = f"{sum(map(_rows, pieces[:held]))} held-out of {sum(map(_rows, pieces))} rows of {source}"
    return Data(pieces[held + checked :], pieces[held : held + checked], pieces[:held], basis)


def take(calls: list[Call], values: int) -> list[Call]:
    """The first batches, up to about this many rows as a layer sees them; see `positions`."""
    totals = itertools.accumulate(map(positions, calls), initial=0)
    return [call for call, before in zip(calls, totals, strict=False) if before < values]


def positions(call: Call) -> int:
    """A guess at the rows that a batch puts through a layer: its tokens, vectors, or 16 by 16 patches."""
    first = max(call.tensors, key=Tensor.numel)
    if not first.is_floating_point():
        return int(call.masks[0].sum()) if call.masks else first.numel()
    return first.shape[:-1].numel() if first.ndim < 4 else max(len(first), first[:, 0].numel() // 256)


def _rows(call: Call) -> int:
    return next((len(tensor) for tensor in call.tensors if tensor.ndim), 1)


def _cut(call: Call, size: int, accepts: Callable[[Call], bool]) -> Iterator[Call]:
    """Cut along the first axis, where the graph takes the pieces."""
    rows = _rows(call)
    pieces = [
        call.map(lambda tensor, start=start: tensor[start : start + size] if tensor.shape[:1] == (rows,) else tensor)
        for start in range(0, rows, size)
    ]
    yield from pieces if all(map(accepts, pieces)) else [call]


def _fingerprint(call: Call) -> tuple[bytes, ...]:
    return tuple(tensor.flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes() for tensor in call.tensors)
