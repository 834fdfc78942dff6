"""From a model and data to a finished program: capture, divide the data, run the passes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import fx

from fp4c import data as batches
from fp4c import language
from fp4c.calls import Call
from fp4c.capture import Interface, capture
from fp4c.errors import Error
from fp4c.graph import describe, modules
from fp4c.log import Log, Record
from fp4c.metric import Metric
from fp4c.operators import Linear
from fp4c.options import Options
from fp4c.passes import manager
from fp4c.passes.pipeline import REUSE, quantize_program
from fp4c.passes.program import Program
from fp4c.report import Layer, Report
from fp4c.source import Source, storage_bytes


@dataclass
class Variant:
    """The graphs for one kind of call."""

    interface: Interface
    example: Call
    qdq: fx.GraphModule
    fused: fx.GraphModule


@contextmanager
def _step(log: Log, name: str) -> Iterator[Record]:
    record, start = Record(name), time.perf_counter()
    yield record
    record.seconds = time.perf_counter() - start
    log.records.append(record)


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Shield the work from the caller's autograd and autocast modes, and the caller's random state from the work."""
    with (
        torch.random.fork_rng(range(torch.cuda.device_count())),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        torch.manual_seed(seed)
        yield


def build(source: Source, calls: list[Call] | None, origin: str, options: Options, log: Log) -> tuple[Program, Variant]:
    """Quantize the model on `calls`, which came from `origin`; with none, on text that the model writes."""
    with _isolated(options.seed):
        is_written = calls is None
        if calls is None:
            calls = _written(source, max(options.effort.fitting_positions * 5 // 4, 4096), ("input_ids",), log)
        calls = [call.map(torch.clone) for call in calls]  # tensors made in inference mode could not be differentiated
        graph, interface = _capture(source, calls[0], log)
        for index, call in enumerate(calls):
            if not interface.accepts(call):
                raise Error(
                    f"Batch {index} ({call}) does not fit the graph captured from batch 0 ({calls[0]}). "
                    "Give every batch the same arguments, types and feature sizes."
                )
        outputs = graph(*calls[0].tensors)
        if any(output.isnan().any() for output in outputs):
            raise Error("The original model gives NaN on the first batch. Check its weights and the data.")
        per_row = max(1, sum(output[:1].numel() if output.ndim else 1 for output in outputs))
        data = batches.divide(calls, interface.accepts, per_row, origin, options.seed)
        metric = Metric.of(interface.outputs, outputs, options.metric)
        del outputs
        program = Program(graph, options, data, metric, log)
        if not is_written and options.effort.written_positions and language.can_write(source.module):
            names = interface.inputs.names
            written = _written(source, options.effort.written_positions, names, log)
            data.written = [call for call in written if interface.accepts(call)]
        quantize_program(program)
        return program, Variant(interface, calls[0], program.qdq, program.graph)


def _written(source: Source, tokens: int, names: tuple[str, ...], log: Log) -> list[Call]:
    with _step(log, "write") as record:
        if not set(names) <= {"input_ids", "attention_mask"}:
            record.declined("the data has other arguments than input_ids and attention_mask, which the model cannot write")
            return []
        rows = language.write(source.module, tokens)
        record.did(f"the model wrote {rows.numel()} tokens of calibration text")
        texts = [{"input_ids": row[None], "attention_mask": torch.ones_like(row[None])} for row in rows]
        return [Call.bind(source.signature, (), {name: text[name] for name in names}) for text in texts]


def _capture(source: Source, example: Call, log: Log) -> tuple[fx.GraphModule, Interface]:
    with _step(log, "capture") as record:
        graph, interface = capture(source.module, example)
        shapes = ", ".join(f"{n}{list(shape)}" for n, shape in zip(interface.inputs.names, interface.shapes, strict=True))
        record.did(f"traced {len(graph.graph.nodes)} nodes for {shapes}")
        if source.was_training:
            record.note("the model was in training mode; its copy was put in evaluation mode")
        record.after = describe(graph)
    return graph, interface


def rebuild(source: Source, program: Program, call: Call) -> Variant:
    """The same quantized layers, in a graph for a call that no earlier graph takes."""
    with _isolated(program.options.seed):
        call = call.map(torch.clone)
        graph, interface = _capture(source, call, program.log)
        other = replace(program, graph=graph)
        manager.run(REUSE, other)
    if any(buffer.isnan().any() for buffer in other.graph.buffers()):
        raise Error(f"With {call}, the model uses quantized weights in a new way. Compile it with data like this call.")
    return Variant(interface, call, other.qdq, other.graph)


def summarise(source: Source, program: Program) -> Report:
    quantized, options = program.quantized, program.options
    groups = {layer.name: group for group in program.groups for layer in group.layers.values()}
    layers = []
    for _, layer in modules(program.canonical, Linear):
        group, fitted = groups.get(layer.name), quantized.get(layer.name)
        if group and fitted:
            format = fitted.weight.format.name
            reason = "no tolerance was set" if program.tolerance is None else "within the tolerance"
            shared = sum(buffer.nbytes for buffer in fitted.input.buffers()) * layer.weight.numel() / group.size
            stored = shared + sum(part.nbytes for part in (fitted.weight, fitted.gain, fitted.bias) if part is not None)
        else:
            format = str(layer.weight.dtype).removeprefix("torch.")
            reason = str(group.promotion) if group else program.ineligible[layer.name]
            stored = sum(buffer.nbytes for buffer in layer.buffers())
        bits, damage = 8 * stored / layer.weight.numel(), group.damage if group else None
        layers.append(Layer(layer.name, format, reason, list(layer.weight.shape), bool(group), bits, damage))
    assert program.measured is not None
    return Report(
        layers,
        quality=program.measured.mean,
        quality_error=program.measured.error,
        metric=program.metric.name,
        basis=program.data.basis,
        tolerance=program.tolerance,
        target=options.target.name,
        bytes=storage_bytes(program.graph.buffers()),
        original_bytes=source.bytes,
    )
