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


TARGETS = {target.name: target for target in (Target("b200", (10, 0)), Target("gb200", (10, 0)))}


def default_target() -> Target:
    """The GPU present if it is one of ours, else a B200."""
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    return next((target for target in TARGETS.values() if target.capability == capability), TARGETS["b200"])
