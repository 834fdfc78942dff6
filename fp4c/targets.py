"""The GPUs that fp4c compiles for."""

from dataclasses import dataclass, field

import torch

from fp4c.errors import Error
from fp4c.formats import PRECISIONS, Precision


@dataclass(frozen=True)
class Efficiency:
    """What good kernels reach. docs/cost.md gives the measurements behind each figure."""

    arithmetic: dict[int, float]  # share of the peak, by the bits of an element
    bandwidth: float  # share of the peak
    launch: float  # seconds that even the smallest kernel takes, in a CUDA graph


@dataclass(frozen=True)
class Rates:
    teraflops: dict[int, float]  # dense data-sheet peaks, by the bits of an element
    terabytes: float  # a second, from the data sheet
    efficiency: Efficiency

    def flops(self, bits: int) -> float:
        """The arithmetic that a large GEMM sustains. Six-bit elements multiply as eight-bit ones."""
        width = min(width for width in self.teraflops if width >= bits)
        return self.teraflops[width] * 1e12 * self.efficiency.arithmetic[width]

    @property
    def bytes_a_second(self) -> float:
        return self.terabytes * 1e12 * self.efficiency.bandwidth


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    rates: Rates = field(compare=False, repr=False)

    @property
    def arch(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' * (major >= 9)}"

    @property
    def has_block_scaling(self) -> bool:
        """Whether its tensor cores multiply NVFP4 and the MX formats. Earlier ones only gain memory from them."""
        return self.capability >= (10, 0)

    @property
    def eight_bit(self) -> Precision:
        return PRECISIONS["mxfp8" if self.has_block_scaling else "fp8" if self.capability >= (8, 9) else "int8"]

    def runs(self, precision: Precision) -> bool:
        is_plain = not precision.rounds_input or precision.name in ("int8", self.eight_bit.name)
        return is_plain or self.has_block_scaling

    def ladder(self, asked: Precision) -> list[Precision]:
        """The precisions that a group may be given, from the narrowest up. The original's comes after them all."""
        steps = [asked, PRECISIONS.get(f"{asked.name}-weights")]
        if not (ladder := [step for step in steps if step and self.runs(step)]):
            usable = ", ".join(name for name, precision in PRECISIONS.items() if self.runs(precision))
            raise Error(f"{self.name} cannot run {asked.name}. Choose another target, or one of: {usable}.")
        return ladder + [self.eight_bit] * (asked.format.element.bits < 8)


B200 = Efficiency({16: 0.62, 8: 0.62, 4: 0.58}, 0.8, 3e-6)
RTX = Efficiency({16: 0.85, 8: 0.75, 4: 0.7}, 0.85, 3e-6)
H100 = Efficiency({16: 0.7, 8: 0.65}, 0.85, 3e-6)

TARGETS = {
    target.name: target
    for target in (
        Target("b200", (10, 0), Rates({16: 2250, 8: 4500, 4: 9000}, 7.7, B200)),
        Target("gb200", (10, 0), Rates({16: 2500, 8: 5000, 4: 10000}, 8, B200)),
        Target("b300", (10, 3), Rates({16: 2250, 8: 4500, 4: 14000}, 8, B200)),
        Target("gb300", (10, 3), Rates({16: 2500, 8: 5000, 4: 15000}, 8, B200)),
        Target("rtx5090", (12, 0), Rates({16: 209.5, 8: 419, 4: 1676}, 1.792, RTX)),
        Target("rtx-pro-6000", (12, 0), Rates({16: 504, 8: 1008, 4: 2020}, 1.792, RTX)),
        Target("dgx-spark", (12, 1), Rates({16: 125, 8: 250, 4: 500}, 0.273, RTX)),
        Target("h100", (9, 0), Rates({16: 989, 8: 1979}, 3.35, H100)),
        Target("a100", (8, 0), Rates({16: 312, 8: 624}, 2.039, H100)),
    )
}


def target_of(device: torch.device) -> Target | None:
    """The first target with this device's architecture."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return next((target for target in TARGETS.values() if target.capability == capability), None)


def default_target() -> Target:
    """The GPU present if it is one of ours, else a B200."""
    return (target_of(torch.device("cuda")) if torch.cuda.is_available() else None) or TARGETS["b200"]
