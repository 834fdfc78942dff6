"""The GPUs that fp4c compiles for."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}a"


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
    )
}


def target_of(device: torch.device) -> Target | None:
    """The first target with this device's architecture."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return next((target for target in TARGETS.values() if target.capability == capability), None)


def default_target() -> Target:
    """The GPU present if it is one of ours, else a B200."""
    return (target_of(torch.device("cuda")) if torch.cuda.is_available() else None) or TARGETS["b200"]
