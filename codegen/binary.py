"""A compiled kernel, and what its machine code shows."""

import os
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

# Tensor-core instructions in SASS.
MMA = re.compile(r"\b[A-Z]+MMA(?:\.SF)?\b")


class Binary(NamedTuple):
    source: str
    ptx: bytes
    cubin: bytes
    facts: dict[str, Any]  # for the manifest


def examine(source: str, ptx: bytes, cubin: bytes, **facts: object) -> Binary:
    """Disassemble the cubin, with the tools that Triton ships. Spilled registers are what a stack holds."""
    spec: Any = find_spec("triton")
    tools = Path(spec.origin).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(tools / "cuobjdump"), "-res-usage", "-sass", file.name]
        text = subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(tools)})
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    facts |= {"instructions": sorted(set(MMA.findall(text))), "registers": int(registers), "spilled_bytes": int(stack)}
    return Binary(source, ptx, cubin, facts)
