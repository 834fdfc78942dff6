"""From a fused graph to GPU kernels. The kernel libraries are imported only when a kernel is built or launched."""

from fp4c.codegen.emit import emit_kernels
from fp4c.codegen.memory import Memory
from fp4c.codegen.runtime import launching

__all__ = ["Memory", "emit_kernels", "launching"]
