"""Running a fused graph on a GPU, with the block-scaled kernels that `emit_kernels` writes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from fp4c.codegen import library
from fp4c.codegen.arguments import Matrix, allocate, launch_arguments, lay_out, weight_matrix
from fp4c.codegen.kernel import Kernel, find_kernels
from fp4c.codegen.tiling import Tiling, candidates, use_for
from fp4c.errors import Error, require
from fp4c.fused import Gemm, total
from fp4c.graph import args_of, attach, duplicate, held, tidy
from fp4c.operators import InputQuantizer
from fp4c.quantizer import Blocks
from fp4c.targets import TARGETS, target_of

# Of an element plus the output's root mean square. It admits another order of summation and one step of bfloat16.
TOLERANCE = 0.01
# Such a difference can also flip a rounding, so this share of a quantized output's elements may be further off.
FLIPPED = 0.01


class Stored(NamedTuple):
    """What a quantized store leaves for the next GEMM."""

    matrix: Matrix
    quantizer: InputQuantizer
    rows: Sequence[int]
    width: int

    def blocks(self) -> Blocks:
        return self.matrix.tensor(self.quantizer.format, self.rows, self.width).unpack()


def launching(graph: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """A graph that shares this one's tensors, which must be on `device`, and launches each block-scaled `Gemm`."""
    if (target := target_of(device)) is None or not target.has_block_scaling:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        raise Error(f"fp4c has no kernels for {name}. Keep the model on the CPU, or use one of: {', '.join(TARGETS)}.")
    require("kernels", "Running on a GPU")
    graph = duplicate(graph)
    for node, (gemm, kernel) in find_kernels(graph, target).items():
        if kernel.is_block_scaled:
            constants = [held(graph, each) if each.op == "get_attr" else None for each in args_of(node)[1:]]
            node.target = attach(graph, f"{gemm.name}.kernel", Launcher(gemm, kernel, constants))
    return tidy(graph)


class Launcher(nn.Module):
    """Stands in for a `Gemm`, and holds its weight packed. Each tiling's first launch is compared with that `Gemm`."""

    def __init__(self, gemm: Gemm, kernel: Kernel, constants: Sequence[Tensor | None]) -> None:
        super().__init__()
        # A Gemm keeps its weight decoded, so each comparison makes one that does not outlive it.
        self.reference = partial(Gemm, gemm.name, gemm.weight, gemm.epilogue, gemm.kinds, gemm.stores, gemm.lanes)
        self.name, self.stores, self.width, self.kernel = gemm.name, gemm.stores, gemm.width, kernel
        self.weight, self.checked = weight_matrix(kernel, gemm.weight), set[Tiling]()
        self.carried = sum(store.carried for store in gemm.stores if isinstance(store, InputQuantizer))
        self.constants = {
            operand: lay_out(kernel, operand, value)
            for operand, value in zip(kernel.operands, constants, strict=True)
            if value is not None and operand.kind in ("scalar", "channel")
        }

    @torch.no_grad()
    def forward(self, x: Blocks | Stored, *operands: Tensor) -> tuple[Tensor | Blocks | Stored, ...]:
        kernel, rows = self.kernel, x.rows if isinstance(x, Stored) else x.elements.shape[:-2]
        if isinstance(x, Blocks) and 0 in rows:  # a grid cannot be empty
            return self.reference()(x, *operands)
        matrix = x.matrix if isinstance(x, Stored) else Matrix.of(x.pack())
        tiling = candidates(kernel, use_for(len(matrix.values)))[0]
        laid_out = [
            self.constants[operand] if operand in self.constants else lay_out(kernel, operand, tensor, rows)
            for operand, tensor in zip(kernel.operands, operands, strict=True)
        ]
        outputs = allocate(kernel, tiling, matrix, self.weight, self.carried)
        library.launch(kernel, launch_arguments(kernel, tiling, matrix, self.weight, laid_out, outputs))
        results = tuple(self._result(index, output, rows) for index, output in enumerate(outputs))
        if tiling not in self.checked:
            with torch.autocast(matrix.values.device.type, enabled=False):
                expected = self.reference()(x.blocks() if isinstance(x, Stored) else x, *operands)
            for store, got, wanted in zip(self.stores, results, expected, strict=True):
                self._check(total(got) if store == "sum" and isinstance(got, Tensor) else got, wanted)
            self.checked.add(tiling)
        return results

    def _result(self, index: int, output: Tensor | Matrix, rows: Sequence[int]) -> Tensor | Stored:
        store, width = self.stores[index], self.width * len(self.kernel.outputs[index].variables)
        if isinstance(output, Matrix):
            return Stored(output, cast(InputQuantizer, store), rows, self.carried + width)
        return (output if store == "sum" else output[:, :width].contiguous()).view(*rows, -1)

    def _check(self, result: Tensor | Stored, reference: Tensor | Blocks) -> None:
        y = result.blocks().scaled if isinstance(result, Stored) else result
        expected = (reference.scaled if isinstance(reference, Blocks) else reference).reshape(y.shape)
        finite = expected.isfinite()
        got, expected = y[finite].double(), expected[finite].double()
        allowed = TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
        wrong = int(((got - expected).abs() <= allowed).logical_not().sum())
        if wrong > (max(FLIPPED * y.numel(), reference.elements.shape[-1]) if isinstance(reference, Blocks) else 0):
            raise Error(
                f"Kernel {self.kernel.name} differs from the reference in {wrong} of {y.numel()} outputs of layer "
                f"{self.name!r}. Keep the model on the CPU, and report this with the name of the GPU."
            )

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.kernel.name}"
