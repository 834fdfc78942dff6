"""What fitting works on, and what it produces."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from fp4c.fitting.statistics import Statistics
from fp4c.graph import args_of, held
from fp4c.operators import InputQuantizer, Linear
from fp4c.quantizer import QuantizedTensor


@dataclass(eq=False)
class Group:
    """The layers that read one tensor. They share a format, both tensor scales and one rounding of that tensor."""

    graph: fx.GraphModule
    nodes: list[fx.Node]
    residual: fx.Node | None  # the tensor that the output is added to
    statistics: Statistics = field(default_factory=Statistics)
    damage: float = 0.0  # the estimated distance from the original if this group alone were rounded plainly
    promotion: str | None = None  # why it stays in the original precision, if it does

    @property
    def source(self) -> fx.Node:
        return args_of(self.nodes[0])[0]

    @property
    def layers(self) -> dict[fx.Node, Linear]:
        """Looked up each time, since folding replaces them."""
        return {node: held(self.graph, node) for node in self.nodes}

    def joined_weight(self) -> Tensor:
        """The layers' weights, one under another."""
        return torch.cat([layer.weight for layer in self.layers.values()])

    @property
    def name(self) -> str:
        return next(iter(self.layers.values())).name

    @property
    def width(self) -> int:
        return next(iter(self.layers.values())).weight.shape[1]

    @property
    def size(self) -> int:
        return sum(layer.weight.numel() for layer in self.layers.values())


@dataclass
class QuantizedLayer:
    """Computes `input(x) @ weight.T * gain + bias`."""

    input: InputQuantizer | None  # None where the weights alone are quantized
    weight: QuantizedTensor
    gain: Tensor | None
    bias: Tensor | None
    spread: Tensor  # of each output about its mean; not stored in the model
