"""Running a fused graph on a GPU, with the kernels that `emit_kernels` writes."""

import torch
from torch import Tensor, fx, nn

from fp4c.codegen import library
from fp4c.codegen.arguments import Matrix, input_matrix, launch_arguments, weight_matrix
from fp4c.codegen.kernel import Kernel, find_kernels
from fp4c.errors import Error, require
from fp4c.graph import attach, duplicate, tidy
from fp4c.operators import Gemm
from fp4c.quantizer import Blocks
from fp4c.targets import TARGETS, target_of

# Of an element plus the output's root mean square. It admits another order of summation and one step of bfloat16.
TOLERANCE = 0.01


def launching(graph: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """A graph that shares this one's tensors, which must be on `device`, and launches a kernel for each `Gemm`."""
    if (target := target_of(device)) is None or not target.has_block_scaling:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        raise Error(f"fp4c has no kernels for {name}. Keep the model on the CPU, or use one of: {', '.join(TARGETS)}.")
    require("kernels", "Running on a GPU")
    graph = duplicate(graph)
    for node, (gemm, kernel) in find_kernels(graph, target).items():
        node.target = attach(graph, f"{gemm.name}.kernel", Launcher(gemm, kernel))
    return tidy(graph)


class Launcher(nn.Module):
    """Stands in for a `Gemm`, and holds its weight packed. Its first launch is compared with that `Gemm`."""

    values: Tensor
    scales: Tensor

    def __init__(self, gemm: Gemm, kernel: Kernel) -> None:
        super().__init__()
        self.name, self.weight, self.epilogue, self.kinds = gemm.name, gemm.weight, gemm.epilogue, gemm.kinds
        self.kernel, self.checked = kernel, False
        for name, tensor in weight_matrix(kernel, gemm.weight)._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    @torch.no_grad()
    def forward(self, x: Blocks, *operands: Tensor) -> Tensor:
        shape = (*x.elements.shape[:-2], self.weight.shape[0])
        if 0 in shape:  # a grid cannot be empty
            return x.elements.new_empty(shape, dtype=self.kernel.dtype)
        weight = Matrix(self.values, self.scales)
        arguments = launch_arguments(self.kernel, input_matrix(self.kernel, x.pack()), weight, operands)
        library.launch(self.kernel, arguments)
        y = arguments["D"][:, : shape[-1]].contiguous().view(shape)
        if not self.checked:
            self._check(y, x, operands)
            self.checked = True
        return y

    def _check(self, y: Tensor, x: Blocks, operands: tuple[Tensor, ...]) -> None:
        # A Gemm keeps its weight decoded, so this one lives only for the comparison.
        reference = Gemm(self.name, self.weight, self.epilogue, self.kinds, self.kernel.dtype)
        with torch.autocast(y.device.type, enabled=False):
            expected = reference(x, *operands).view(y.shape)
        finite = expected.isfinite()
        got, expected = y[finite].double(), expected[finite].double()
        allowed = TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
        if wrong := int(((got - expected).abs() <= allowed).logical_not().sum()):
            raise Error(
                f"Kernel {self.kernel.name} differs from the reference in {wrong} of {y.numel()} outputs of layer "
                f"{self.name!r}. Keep the model on the CPU, and report this with the name of the GPU."
            )

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.kernel.name}"
