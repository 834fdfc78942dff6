"""`fp4c.compile`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from torch import nn
from torch.export import ExportedProgram

from fp4c import language
from fp4c.calls import Call
from fp4c.compiled import Compiled
from fp4c.data import read
from fp4c.errors import Error
from fp4c.fitting.effort import Effort
from fp4c.options import Options
from fp4c.source import Source


def compile(
    model: nn.Module | ExportedProgram,
    data: Any = None,
    *,
    tolerance: float | Literal["default"] | None = "default",
    format: str = "nvfp4",
    target: str | None = None,
    portable: bool = False,
    effort: str | Effort = "default",
    keep: str | Iterable[str] = (),
    metric: Callable[[Any, Any], float] | None = None,
    seed: int = 0,
) -> Compiled:
    """Quantize a copy of `model`, and measure the result on held-out data.

    Args:
        model: left unchanged.
        data: batches, each a tensor, a tuple of arguments or a dict of keyword arguments. With none, a language
            model writes its own, an exported program uses its example, and any other module waits for its first call.
        tolerance: the most quality to give up: mean KL divergence in nats where the output is `logits` (default
            0.1), else relative squared error (default 0.05). None puts every eligible layer in `format`.
        format: nvfp4, mxfp4, mxfp6, mxfp6_e3m2, mxfp8, fp8 or int8.
        target: the GPU that kernels are compiled for. By default the one present, else b200.
        portable: make only the rewrites that fold into the original architecture's own weights.
        effort: fast, default or max.
        keep: names or glob patterns of layers, or of modules that hold them, to leave alone.
        metric: your own measure of a batch's loss, from the original's output and the new one.
        seed: with the same data and thread count, the same seed gives the same bytes.
    """
    options = Options.parse(tolerance, format, target, portable, effort, keep, metric, seed)
    if isinstance(model, nn.Module) and any(isinstance(part, Compiled) for part in model.modules()):
        raise Error("The model is already compiled, in whole or in part. Pass the original.")
    source = Source(model)
    compiled = Compiled(source, options)
    if data is not None:
        compiled.fit(read(data, source.signature, source.device), "your data")
    elif language.can_write(source.module):
        compiled.fit(None, "text that the model wrote")
    elif isinstance(model, ExportedProgram) and model.example_inputs:
        compiled.fit([Call.bind(source.signature, *model.example_inputs)], "the program's example input")
    else:
        with compiled.log.recording("capture") as record:
            record.note("no data was given: the model is captured, calibrated and measured at its first call")
    return compiled
