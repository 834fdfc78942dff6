"""Writing a graph's kernels, and the manifest that maps its nodes to them."""

import json
from pathlib import Path
from typing import Any

from torch import fx

from fp4c.codegen.build import build
from fp4c.codegen.kernel import Kernel, find_kernels
from fp4c.codegen.source import source
from fp4c.errors import require
from fp4c.files import staged
from fp4c.graph import dtype_name
from fp4c.operators import Gemm
from fp4c.targets import Target

MANIFEST = "manifest.json"


def emit_kernels(graph: fx.GraphModule, target: Target, folder: Path) -> Path:
    """Write source, PTX and a cubin for each distinct fused GEMM. Returns the manifest's path."""
    require("kernels", "Building kernels")
    found = find_kernels(graph, target)
    kernels = list(dict.fromkeys(kernel for _, kernel in found.values()))
    manifest = {
        "target": target.name,
        "arch": target.arch,
        "status": "compiled, not launched",
        "kernels": {kernel.name: _describe_kernel(kernel) for kernel in kernels},
        "nodes": [_describe_node(node, gemm, kernel) for node, (gemm, kernel) in found.items()],
    }
    with staged(folder, last=MANIFEST) as scratch:
        for kernel in kernels:
            (scratch / f"{kernel.name}.py").write_text(source(kernel))
        if kernels:
            build(kernels, target, scratch)
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return folder / MANIFEST


def _describe_kernel(kernel: Kernel) -> dict[str, str]:
    return {
        "format": kernel.format,
        "dtype": dtype_name(kernel.dtype),
        "source": f"{kernel.name}.py",
        "ptx": f"{kernel.name}.ptx",
        "cubin": f"{kernel.name}.cubin",
    }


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
            {"name": name, "kind": kind, "dtype": dtype_name(dtype), "node": str(argument)}
            for (name, kind, dtype), argument in zip(kernel.operands, arguments, strict=True)
        ],
    }
