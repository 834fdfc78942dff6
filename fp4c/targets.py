"""The GPUs that fp4c compiles for."""

from dataclasses import dataclass

import torch

from fp4c.errors import Error
from fp4c.formats import PRECISIONS, Precision


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]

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


TARGETS = {
    target.name: target
    for target in (
        Target("b200", (10, 0)),
        Target("gb200", (10, 0)),
        Target("b300", (10, 3)),
        Target("gb300", (10, 3)),
        Target("rtx5090", (12, 0)),
        Target("rtx-pro-6000", (12, 0)),
        Target("dgx-spark", (12, 1)),
        Target("h100", (9, 0)),
        Target("a100", (8, 0)),
    )
}


def target_of(device: torch.device) -> Target | None:
    """The first target with this device's architecture."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return next((target for target in TARGETS.values() if target.capability == capability), None)


def default_target() -> Target:
    """The GPU present if it is one of ours, else a B200."""
    return (target_of(torch.device("cuda")) if torch.cuda.is_available() else None) or TARGETS["b200"]
