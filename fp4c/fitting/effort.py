"""How much work each `effort` spends. Amounts of data are in positions: the rows that a layer sees."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    sensitivity_positions: int
    fitting_positions: int
    written_positions: int  # of text that a language model writes, to mix with the user's
    distillation_steps: int = 0


EFFORTS = {
    "fast": Effort(1024, 8192, 0),
    "default": Effort(4096, 16384, 8192, 64),
    "max": Effort(16384, 65536, 65536, 512),
}
