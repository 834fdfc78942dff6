"""What fitting works on, and what it produces."""

from dataclasses import dataclass

from torch import Tensor, fx

from fp4c.operators import InputQuantizer, Linear
from fp4c.quantizer import QuantizedTensor


@dataclass(eq=False)
class Group:
    """The layers that read one tensor. They share a format, both tensor scales and one rounding of that tensor."""

    source: fx.Node
    layers: dict[fx.Node, Linear]
    residual: fx.Node | None  # the tensor that the output is added to
    damage: float = 0.0  # the estimated distance from the original if this group alone were rounded plainly
    promotion: str | None = None  # why it stays in the original precision, if it does

    @property
    def name(self) -> str:
        return next(iter(self.layers.values())).name

    @property
    def size(self) -> int:
        return sum(layer.weight.numel() for layer in self.layers.values())


@dataclass
class QuantizedLayer:
    """Computes `input(x) @ weight.T * gain + bias`."""

    input: InputQuantizer
    weight: QuantizedTensor
    gain: Tensor | None
    bias: Tensor | None
