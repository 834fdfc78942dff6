"""The operators that an epilogue can hold. A row gives the ATen operator, which is its meaning, and its kernel text."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# A row takes the operator's own arguments, with tensors and numbers as source text, and returns an expression.
# It returns None for arguments that it has no text for.
OPERATORS: dict[Any, Callable[..., str | None]] = {
    aten.add.Tensor: lambda a, b: f"{a} + {b}",
    aten.sub.Tensor: lambda a, b: f"{a} - {b}",
    aten.mul.Tensor: lambda a, b: f"{a} * {b}",
    aten.relu.default: lambda a: f"relu({a})",
    aten.silu.default: lambda a: f"silu({a})",
    aten.tanh.default: lambda a: f"tanh({a})",
    aten.gelu.default: lambda a, approximate="none": f"gelu_{approximate}({a})",
    aten.pow.Tensor_Scalar: lambda a, power: None,
}


def is_supported(node: fx.Node) -> bool:
    """Whether this call, with these arguments, has kernel text."""
    return node.op == "call_function" and node.target in OPERATORS
