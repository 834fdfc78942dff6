"""Compiling kernels with no GPU. The library fixes its architecture once per process, so a child process does it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from fp4c.codegen import library
from fp4c.codegen.arguments import input_matrix, launch_arguments, weight_matrix
from fp4c.codegen.kernel import Kernel
from fp4c.errors import Error
from fp4c.quantizer import quantize
from fp4c.targets import Target

CHILD = "import pickle, sys; from fp4c.codegen.build import compile_here; compile_here(*pickle.load(sys.stdin.buffer))"


def build(kernels: Sequence[Kernel], target: Target, folder: Path) -> None:
    """Write NAME.ptx and NAME.cubin for each kernel."""
    with tempfile.TemporaryDirectory(prefix="fp4c-") as name:
        dump = Path(name).resolve()
        child = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", CHILD],
            input=pickle.dumps((kernels, dump, folder.resolve())),
            cwd=dump,
            env=os.environ | library.offline_environment(target, dump),
            capture_output=True,
        )
    if child.returncode:
        failed = next((kernel for kernel in kernels if not (folder / f"{kernel.name}.cubin").exists()), kernels[-1])
        output = "\n".join(child.stderr.decode(errors="replace").strip().splitlines()[-10:])
        raise Error(
            f"Kernel {failed.name} did not compile for {target.arch} (exit status {child.returncode}). "
            f"Check that the kernels extra is installed at its pinned versions. The compiler said:\n{output}"
        )


def compile_here(kernels: Sequence[Kernel], dump: Path, folder: Path) -> None:
    """The child's side of `build`."""
    # No size is compiled in. K needs padding and M == N, so that the library validates an awkward launch.
    rows = columns = 40
    shapes = {"scalar": (), "channel": (columns,), "tile": (rows, columns)}
    for kernel in kernels:
        x = input_matrix(kernel, quantize(torch.ones(rows, 37), kernel.format))
        weight = weight_matrix(kernel, quantize(torch.ones(columns, 37), kernel.format))
        operands = [torch.ones(shapes[operand.kind]) for operand in kernel.operands]
        library.compile_offline(kernel, launch_arguments(kernel, x, weight, operands))
        for suffix in (".ptx", ".cubin"):
            (file,) = dump.glob(f"*{suffix}")
            content = file.read_bytes()
            # The PTX is dumped as a C string.
            (folder / (kernel.name + suffix)).write_bytes(content.rstrip(b"\0") if suffix == ".ptx" else content)
            file.unlink()
