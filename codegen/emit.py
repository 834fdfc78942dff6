"""Writing a graph's kernels, and the manifest that maps its nodes to them."""

import json
from pathlib import Path
from typing import Any, get_args

from torch import fx

from fp4c.codegen.build import build
from fp4c.codegen.jobs import CuteJob
from fp4c.codegen.kernel import Kernel, find_kernels
from fp4c.codegen.tiling import Use
from fp4c.errors import Error, require
from fp4c.files import staged
from fp4c.fused import Gemm
from fp4c.graph import dtype_name
from fp4c.targets import Target

MANIFEST = "manifest.json"


def emit_kernels(graph: fx.GraphModule, target: Target, folder: Path) -> Path:
    """Write each distinct kernel's source, and its PTX and cubin for each use. Returns the manifest's path."""
    require("kernels", "Building kernels")
    found = find_kernels(graph, target)
    for gemm, kernel in found.values():
        if not kernel.is_block_scaled:
            raise Error(f"Layer {gemm.name!r} is not block-scaled, so it has no CuTe DSL kernel.")
    kernels = dict.fromkeys(kernel for _, kernel in found.values())
    jobs = [CuteJob(kernel, use) for kernel in kernels for use in get_args(Use)]
    described: dict[str, Any] = {}
    with staged(folder, last=MANIFEST) as scratch:
        for job, binary in zip(jobs, build(jobs, target), strict=True):
            name = job.kernel.name
            files = {"ptx": f"{name}.{job.use}.ptx", "cubin": f"{name}.{job.use}.cubin"}
            (scratch / f"{name}.py").write_text(job.source)
            (scratch / files["ptx"]).write_bytes(binary.ptx)
            (scratch / files["cubin"]).write_bytes(binary.cubin)
            entry = described.setdefault(name, {"format": job.kernel.format, "source": f"{name}.py", "builds": {}})
            entry["builds"][job.use] = files | binary.facts
        manifest = {
            "target": target.name,
            "arch": target.arch,
            "status": "compiled, not launched",
            "kernels": described,
            "nodes": [_describe_node(node, gemm, kernel) for node, (gemm, kernel) in found.items()],
        }
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return folder / MANIFEST


def _describe_node(node: fx.Node, gemm: Gemm, kernel: Kernel) -> dict[str, Any]:
    x, *arguments = node.args
    return {
        "node": node.name,
        "layer": gemm.name,
        "kernel": kernel.name,
        "N": gemm.weight.shape[0],
        "K": gemm.weight.shape[1],
        "input": str(x),
        "operands": [
            {"name": operand.name, "kind": operand.kind, "dtype": dtype_name(operand.dtype), "node": str(argument)}
            for operand, argument in zip(kernel.operands, arguments, strict=True)
        ],
    }
