"""`fp4c eval`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from fp4c.commands.folder import ONNX, read_run
from fp4c.commands.terminal import tolerance
from fp4c.errors import Error, require
from fp4c.log import printable
from fp4c.quiet import quiet

NAME, HELP = "eval", "compare a compiled model with its original on your data"
NOT_WITHIN = 3  # the exit status; 1 is an error and 2 a wrong use


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is {NOT_WITHIN} unless the result is within the tolerance."
    add = parser.add_argument
    add("model", metavar="MODEL", help="the original, as it was given to fp4c compile")
    add("folder", metavar="DIR", type=Path, help=f"the output of fp4c compile; its {ONNX} is run by onnxruntime")
    add("--data", metavar="FILE", type=Path, required=True, help=".txt, or .npz by argument name")
    add("--tolerance", type=tolerance, default="default", help="a number, or none (default: the run's)")
    add("--json", action="store_true", help="print the result as JSON")


@quiet()
def run(arguments: argparse.Namespace) -> tuple[str, int]:
    report, file = read_run(arguments.folder), arguments.folder / ONNX
    if not file.is_file():
        raise Error(
            f"{arguments.folder} has no {ONNX}, which is what fp4c eval runs. "
            "Compile without --no-onnx, or call compiled.evaluate in Python."
        )
    require("onnx", "fp4c eval")
    import torch

    from fp4c.evaluation import evaluate
    from fp4c.loading import float_types, load_compiled, load_data, load_model

    model = load_model(arguments.model)
    if isinstance(model, torch.nn.Module) and torch.bfloat16 in float_types(model):
        model.float()  # as it was compiled
    data = load_data(arguments.data, model, arguments.model)
    result = evaluate(model, load_compiled(file), data, report, arguments.tolerance)
    compared = f"{file}, run by onnxruntime on the CPU, against {arguments.model}"
    facts = {"compared": compared, "holds": result.holds} | asdict(result)
    text = json.dumps(facts, indent=1) if arguments.json else f"compared    {printable(compared)}\n{result}"
    return text, 0 if result.holds else NOT_WITHIN
