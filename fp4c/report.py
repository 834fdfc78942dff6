"""The result of a compilation: quality, size, and each layer's format."""

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fp4c.errors import Error
from fp4c.files import staged
from fp4c.log import printable


@dataclass
class Layer:
    name: str
    format: str  # a format's name, or the original dtype's
    reason: str
    shape: list[int]  # [outputs, inputs]
    eligible: bool
    bits: float  # stored per weight, with scales, bias, and a share of its group's input transform
    sensitivity: float | None  # the estimated damage of plain rounding, for the layer's whole group


@dataclass
class Report:
    layers: list[Layer]
    quality: float  # the measured distance from the original
    quality_error: float  # its standard error
    metric: str
    basis: str  # the data that `quality` was measured on
    tolerance: float | None
    target: str
    bytes: int  # of the whole compiled model
    original_bytes: int

    @property
    def bits_per_weight(self) -> float:
        sizes = [(layer.bits, layer.shape[0] * layer.shape[1]) for layer in self.layers if layer.eligible]
        return sum(bits * size for bits, size in sizes) / sum(size for _, size in sizes)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"bits_per_weight": self.bits_per_weight}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Report":
        facts = {key: value for key, value in saved.items() if key not in ("layers", "bits_per_weight")}
        return Report([Layer(**layer) for layer in saved["layers"]], **facts)

    def save(self, path: str | os.PathLike[str]) -> None:
        file = Path(path)
        if file.suffix.lower() != ".json":
            raise Error(f"Cannot write a report as {file.name}. Give a name that ends in .json.")
        with staged(file.parent) as scratch:
            (scratch / file.name).write_text(json.dumps(self.to_json(), indent=1), encoding="utf-8")

    def table(self) -> str:
        names = [printable(layer.name) for layer in self.layers]
        width = max(map(len, names))
        return "\n".join(
            f"{name:<{width}}  {layer.format:<10} {layer.bits:5.2f} bits  {printable(layer.reason)}"
            for name, layer in zip(names, self.layers, strict=True)
        )

    def __str__(self) -> str:
        formats = ", ".join(f"{n} in {name}" for name, n in Counter(layer.format for layer in self.layers).items())
        limit = "no tolerance" if self.tolerance is None else f"tolerance {self.tolerance:g}"
        return (
            f"quality  {self.metric} {self.quality:.4g} ± {self.quality_error:.2g} ({limit}), "
            f"measured on {self.basis}\n"
            f"size     {self.original_bytes / 1e6:.4g} MB -> {self.bytes / 1e6:.4g} MB, "
            f"{self.bits_per_weight:.2f} bits per eligible weight\n"
            f"layers   {formats}"
        )
