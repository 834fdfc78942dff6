"""From a finished program to its report."""

from fp4c.graph import dtype_name, modules
from fp4c.operators import Linear
from fp4c.passes.program import Program
from fp4c.report import Layer, Report
from fp4c.source import Source, storage_bytes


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
            format = dtype_name(layer.weight.dtype)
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
