"""Tensors, padded and laid out as a kernel reads them. Building and launching both come through here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4c.codegen.kernel import Kernel, Operand
from fp4c.packing import pad_to_multiple, swizzle_scales
from fp4c.quantizer import QuantizedTensor

ALIGNMENT = 32  # bytes: the strictest that any load asks of an address
COLUMNS = 8  # N is padded to a multiple of this, so that a row of 16-bit values is a multiple of 16 bytes


class Matrix(NamedTuple):
    """One side of the product."""

    values: Tensor  # uint8 [rows, bytes]
    scales: Tensor  # swizzled uint8 codes, or float32 [rows]


def input_matrix(kernel: Kernel, x: QuantizedTensor) -> Matrix:
    return _matrix(kernel, x.values.reshape(-1, x.values.shape[-1]), x.scales.reshape(-1, x.scales.shape[-1]))


def weight_matrix(kernel: Kernel, weight: QuantizedTensor) -> Matrix:
    """It shares the weight's values unless they need padding."""
    missing = -len(weight.values) % COLUMNS
    return _matrix(
        kernel, *(pad(part, (0, 0, 0, missing)) if missing else part for part in (weight.values, weight.scales))
    )


def launch_arguments(kernel: Kernel, x: Matrix, weight: Matrix, operands: Sequence[Tensor]) -> dict[str, Any]:
    """The keyword arguments of a kernel's `gemm`. "D" is the output, padding columns included."""
    encoding, rows = kernel.encoding, len(x.values)
    arguments: dict[str, Any] = {
        "A": x.values.view(encoding.values),
        "B": weight.values.view(encoding.values),
        "D": torch.empty(rows, len(weight.values), dtype=kernel.dtype, device=x.values.device),
    }
    if encoding.name:
        arguments |= {"SFA": x.scales.view(encoding.scales), "SFB": weight.scales.view(encoding.scales)}
    else:
        operands = [*operands, x.scales, weight.scales]
    pairs = zip(kernel.parameters, operands, strict=True)
    return arguments | {"epi_args": {operand.name: _operand(operand, tensor, rows) for operand, tensor in pairs}}


def _matrix(kernel: Kernel, values: Tensor, scales: Tensor) -> Matrix:
    values = pad_to_multiple(values, kernel.encoding.row_bytes)
    return Matrix(_dense(values), _dense(swizzle_scales(scales) if kernel.encoding.name else scales.flatten()))


def _operand(operand: Operand, tensor: Tensor, rows: int) -> Tensor:
    tensor = tensor.detach().to(operand.dtype)
    tensor = tensor.reshape(rows, -1) if operand.kind == "tile" else tensor.reshape(-1)
    return _dense(pad_to_multiple(tensor, COLUMNS) if operand.kind in ("channel", "tile") else tensor)


def _dense(tensor: Tensor) -> Tensor:
    """Aligned, with row-major strides even along axes of size 1, where `contiguous` leaves any stride."""
    if tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.as_strided([tensor.numel()], [1]).view(tensor.shape)
