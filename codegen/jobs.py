"""What to compile for each kernel, and how. `compile` runs in a process that `build` has set up for one target."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fp4c.codegen import library
from fp4c.codegen.arguments import Matrix, allocate, launch_arguments, lay_out, weight_matrix
from fp4c.codegen.binary import Binary, examine
from fp4c.codegen.kernel import Kernel
from fp4c.codegen.source import source
from fp4c.codegen.tiling import Tiling, Use, candidates
from fp4c.formats import FORMATS
from fp4c.quantizer import quantize

# The block-scaled instruction, by major compute capability, for 4-bit elements and for wider ones.
NATIVE = {10: ("UTCOMMA", "UTCQMMA"), 12: ("OMMA.SF", "QMMA.SF")}


@dataclass(frozen=True)
class CuteJob:
    kernel: Kernel
    use: Use

    @property
    def source(self) -> str:
        return source(self.kernel)

    def compile(self, dump: Path) -> Binary:
        """With the first tiling that spills no registers, or else the one that spills least."""
        tried = []
        for tiling in candidates(self.kernel, self.use):
            tried.append(self._compile(tiling, dump))
            if not tried[-1].facts["spilled_bytes"]:
                break
        return min(tried, key=lambda binary: binary.facts["spilled_bytes"])

    def _compile(self, tiling: Tiling, dump: Path) -> Binary:
        kernel = self.kernel
        # No size is compiled in. K needs padding and M == N, so that the library validates an awkward launch.
        size, width = 64, 64 // kernel.lanes
        ones = quantize(torch.ones(size, 37), kernel.format)
        x, weight = Matrix.of(ones), weight_matrix(kernel, ones)
        shapes = {"scalar": (), "channel": (width,), "token": (size, 1), "sum": (size, 3), "tile": (size, width)}
        operands = [
            lay_out(kernel, operand, torch.ones(shapes.get(operand.kind, (size, operand.period))), [size])
            for operand in kernel.operands
        ]
        outputs = allocate(kernel, tiling, x, weight, carried=32)
        library.compile_offline(kernel, launch_arguments(kernel, tiling, x, weight, operands, outputs))
        ptx, cubin = (_take(dump, suffix) for suffix in (".ptx", ".cubin"))
        binary = examine(ptx.rstrip(b"\0"), cubin)  # the PTX is dumped as a C string
        native = NATIVE[kernel.target.capability[0]][FORMATS[kernel.format].element.bits > 4]
        if native not in binary.facts["instructions"] or b"block_scale" not in ptx:
            raise RuntimeError(f"The cubin lacks {native}, the block-scaled instruction.")
        return binary._replace(facts={"tiling": tiling._asdict(), **binary.facts})


def _take(folder: Path, suffix: str) -> bytes:
    (file,) = folder.glob(f"*{suffix}")
    content = file.read_bytes()
    file.unlink()
    return content


Job = CuteJob
