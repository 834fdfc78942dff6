"""The folder that `fp4c compile` writes."""

from pathlib import Path

from fp4c.errors import Error
from fp4c.report import Report

REPORT, PAGE, PLAN, ONNX, KERNELS = "report.json", "report.html", "plan.json", "model.onnx", "kernels"
# The report marks a whole run: it goes first and comes last.
OUTPUTS = (REPORT, ONNX, f"{ONNX}.*.data", KERNELS, PAGE, PLAN)


def outputs(folder: Path) -> list[Path]:
    return [path for pattern in OUTPUTS for path in folder.glob(pattern)]


def read_run(folder: Path) -> Report:
    if not (folder / REPORT).exists():
        raise Error(f"{folder} holds no finished run: it has no {REPORT}. Give the DIR of fp4c compile.")
    return Report.load(folder / REPORT)
