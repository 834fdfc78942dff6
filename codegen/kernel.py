"""What sets one kernel apart from another. M, N and K do not: they are arguments of the launch."""

import hashlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import fx

from fp4c.elementwise import MOST_TILES, expression
from fp4c.errors import Error
from fp4c.graph import modules, type_of
from fp4c.operators import Gemm, OperandKind
from fp4c.targets import Target


class Encoding(NamedTuple):
    """How the kernel library takes a format."""

    name: str | None  # None where a row has one scale, which the epilogue applies
    values: torch.dtype
    scales: torch.dtype
    row_bytes: int  # a row of values is padded to a multiple of this


ENCODINGS = {
    "nvfp4": Encoding("nvfp4", torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 16),
    "mxfp4": Encoding("mxfp4", torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, 16),
    "mxfp6": Encoding("mxfp6_e2m3_packed", torch.uint8, torch.float8_e8m0fnu, 96),
    "mxfp6_e3m2": Encoding("mxfp6_e3m2_packed", torch.uint8, torch.float8_e8m0fnu, 96),
    "mxfp8": Encoding("mxfp8_e4m3", torch.float8_e4m3fn, torch.float8_e8m0fnu, 16),
    "fp8": Encoding(None, torch.float8_e4m3fn, torch.float32, 16),
}


class Operand(NamedTuple):
    """A tensor that the epilogue reads. A "token" operand has one element for each row of the output."""

    name: str
    kind: OperandKind | Literal["token"]
    dtype: torch.dtype


ROW_SCALES = Operand("input_scale", "token", torch.float32), Operand("weight_scale", "channel", torch.float32)


@dataclass(frozen=True)
class Kernel:
    target: Target
    format: str
    operands: tuple[Operand, ...]  # the graph's, in its order
    steps: tuple[tuple[str, str], ...]  # the epilogue: (variable, expression)
    result: str  # the variable that is stored
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.format}_gemm_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.format]

    @property
    def parameters(self) -> tuple[Operand, ...]:
        """Everything that the epilogue reads beside the accumulator."""
        return self.operands if self.encoding.name else self.operands + ROW_SCALES


def find_kernels(graph: fx.GraphModule, target: Target) -> dict[fx.Node, tuple[Gemm, Kernel]]:
    """Each fused GEMM of the graph, with the kernel that computes it."""
    return {node: (gemm, _kernel(node, gemm, target)) for node, gemm in modules(graph, Gemm)}


def _kernel(node: fx.Node, gemm: Gemm, target: Target) -> Kernel:
    format = gemm.weight.format.name
    if format not in ENCODINGS:
        raise Error(
            f"Layer {gemm.name!r} is in {format}, which has no GPU kernel. "
            f"Keep the model on the CPU, or compile it in one of: {', '.join(ENCODINGS)}."
        )
    if gemm.kinds.count("tile") > MOST_TILES:
        raise Error(f"The epilogue of layer {gemm.name!r} reads more than the {MOST_TILES} tiles that a kernel holds.")
    operands = tuple(
        Operand(f"{kind}_{index}", kind, _load_dtype(kind, argument))
        for index, (kind, argument) in enumerate(zip(gemm.kinds, node.args[1:], strict=True))
    )
    # Variables are named by position, so layers that compute the same thing get the same text.
    graph = gemm.epilogue.graph
    names = dict(zip(graph.find_nodes(op="placeholder"), ["acc", *(each.name for each in operands)], strict=True))
    steps = [] if ENCODINGS[format].name else [("acc", " * ".join(["acc", *(each.name for each in ROW_SCALES)]))]
    for index, step in enumerate(step for step in graph.nodes if step.op not in ("placeholder", "output")):
        if (text := expression(step, names.__getitem__)) is None:
            raise Error(f"The epilogue of layer {gemm.name!r} has no kernel text for {step.format_node()}.")
        names[step] = f"{step.target.overloadpacket.__name__}_{index}"
        steps.append((names[step], text))
    return Kernel(target, format, operands, tuple(steps), names[graph.output_node().all_input_nodes[0]], gemm.dtype)


def _load_dtype(kind: OperandKind, argument: fx.node.Argument) -> torch.dtype:
    """Scalars are read as float32. So is an operand whose dtype the graph does not record, which loses nothing."""
    recorded = type_of(argument)
    return torch.float32 if kind == "scalar" or recorded is None else recorded.dtype
