"""The whole compiler, as lists of passes."""

from fp4c.passes import manager
from fp4c.passes.assign import assign
from fp4c.passes.calibrate import calibrate
from fp4c.passes.canonicalize import canonicalize
from fp4c.passes.distil import distil
from fp4c.passes.fold import fold, refold
from fp4c.passes.fuse import fuse
from fp4c.passes.group import group
from fp4c.passes.insert_qdq import insert_qdq
from fp4c.passes.program import Program
from fp4c.passes.sensitivity import sensitivity
from fp4c.passes.validate import validate

ANALYSIS = [canonicalize, group, sensitivity, fold]
# Repeated until the tolerance holds. Each round after the first leaves more groups unquantized.
ROUND = [assign, calibrate, distil, insert_qdq, fuse, validate]
# Carries a finished program's layers over to a graph captured for another kind of call.
REUSE = [canonicalize, refold, insert_qdq, fuse]


def quantize_program(program: Program) -> None:
    manager.run(ANALYSIS, program)
    while not program.is_within_tolerance:
        manager.run(ROUND, program)
