"""The `fp4c` command. torch is imported only to compile, so `--help` and `inspect` answer at once."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp4c.errors import Error, first_line, require
from fp4c.files import staged
from fp4c.log import printable
from fp4c.quiet import quiet
from fp4c.report import Report

REPORT, PAGE, PLAN, ONNX, KERNELS = "report.json", "report.html", "plan.json", "model.onnx", "kernels"
OUTPUTS = (
    REPORT,
    ONNX,
    f"{ONNX}.*.data",
    KERNELS,
    PAGE,
    PLAN,
)  # the report marks a whole run: it goes first and comes last
OPTIONS = "tolerance format target portable effort keep seed objective max_bits plan timings"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        print(arguments.run(arguments), flush=True)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError) as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp4c", description="Compile PyTorch models to NVFP4.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    compile = commands.add_parser("compile", help="quantize a model, and write ONNX, kernels and a report")
    compile.set_defaults(run=_compile)
    add = compile.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or a .pt2 file")
    add("--data", metavar="FILE", type=Path, help=".txt, or .npz by argument name; a language model needs none")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="an earlier run there is replaced")
    add(
        "--tolerance",
        type=_tolerance,
        default="default",
        help="the most quality to give up (default: KL 0.1 for logits, else relative squared error 0.05), "
        "or none to quantize every eligible layer",
    )
    add(
        "--format",
        type=lambda text: text.split(",") if "," in text else text,
        default="nvfp4",
        help="nvfp4 (default), nvfp4-weights, mxfp4, mxfp6, mxfp6_e3m2, mxfp8, fp8 or int8; "
        "or all that may be used, with commas",
    )
    add("--objective", help="what to minimise: time (default), size, or loss (default with --max-bits)")
    add("--max-bits", metavar="BITS", type=float, help="the most to store for an eligible weight, on average")
    add("--tokens", type=int, help="in one step of your workload (default: 8192)")
    add("--plan", metavar="FILE", type=Path, help=f"formats to pin: an edited {PLAN}")
    add("--timings", metavar="FILE", type=Path, help="measured times from fp4c bench, to replace modelled ones")
    add("--target", metavar="GPU", help="such as b200 or rtx5090 (default: the one present, else b200)")
    add("--portable", action="store_true", help="make only rewrites that fold into the model's own weights")
    add("--effort", default="default", help="fast, default or max")
    add("--keep", metavar="PATTERN", action="append", default=[], help="layers to leave alone; may be repeated")
    add("--seed", type=int, default=0, help="default: 0")
    add("--no-onnx", dest="onnx", action="store_false", help=f"do not write {ONNX}")
    add("--no-kernels", dest="kernels", action="store_false", help=f"do not write {KERNELS}/")

    inspect = commands.add_parser("inspect", help="show the log and the layers of a finished run")
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("folder", metavar="DIR", type=Path, help="the output of fp4c compile")
    graph = inspect.add_mutually_exclusive_group()
    graph.add_argument("--before", metavar="PASS", help="show instead the graph that this pass found")
    graph.add_argument("--after", metavar="PASS", help="show instead the graph that this pass left")
    return parser


def _tolerance(text: str) -> float | str | None:
    if text.lower() in ("none", "default"):
        return None if text.lower() == "none" else "default"
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number or none") from None


@quiet()
def _compile(arguments: argparse.Namespace) -> str:
    from fp4c.api import compile
    from fp4c.loading import load_data
    from fp4c.options import TOKENS

    options: dict[str, Any] = {key: getattr(arguments, key) for key in OPTIONS.split()} | {"metric": None}
    options["tokens"] = TOKENS if arguments.tokens is None else arguments.tokens
    folder = arguments.output
    _check_request(arguments, options)
    with staged(folder, last=REPORT) as scratch:
        model = _model(arguments)
        compiled = compile(model, load_data(arguments.data, model, arguments.model), **options)
        del model
        compiled.report.save(scratch / REPORT)
        compiled.report.save_plan(scratch / PLAN)
        if arguments.kernels:
            _say("compiling kernels")
            compiled.emit_kernels(scratch / KERNELS)
        if arguments.onnx:
            _say("exporting ONNX")
            compiled.export_onnx(scratch / ONNX)
        for path in _outputs(folder):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    written = ", ".join(path.name for path in _outputs(folder))
    return f"{compiled.log}\n\n{compiled.report}\nwrote    {written} in {folder}"


def _check_request(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    """Find now whatever would spoil the run after the long work."""
    from fp4c.options import Options

    Options.parse(**options)
    if arguments.onnx:
        require("onnx", "Without --no-onnx, fp4c compile")
    if arguments.kernels:
        require("kernels", "Without --no-kernels, fp4c compile")
    if found := _outputs(arguments.output):
        try:
            _read_run(arguments.output)
        except Error:
            raise Error(f"{found[0]} is not from a finished fp4c run. Move it, or choose another folder.") from None


def _model(arguments: argparse.Namespace) -> Any:
    from torch.nn import Module

    from fp4c.loading import float_types, load_model

    model = load_model(arguments.model)
    if arguments.onnx:
        from fp4c.onnx_export import check_types

        try:
            check_types(float_types(model))
        except Error as error:
            if not isinstance(model, Module):
                raise Error(f"{error} Or add --no-onnx.") from error
            _say("compiling in float32, as onnxruntime cannot run the checkpoint's bfloat16; --no-onnx keeps it")
            model.float()
    return model


def _say(text: str) -> None:
    print(f"fp4c: {printable(text)}", file=sys.stderr)


def _outputs(folder: Path) -> list[Path]:
    return [path for pattern in OUTPUTS for path in folder.glob(pattern)]


def _read_run(folder: Path) -> Report:
    try:
        return Report.from_json(json.loads((folder / REPORT).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{folder} holds no finished run ({first_line(error)}). Give the DIR of fp4c compile.") from error


def _inspect(arguments: argparse.Namespace) -> str:
    report = _read_run(arguments.folder)
    log = report.log
    if name := arguments.before or arguments.after:
        if not (graph := log.before(name) if arguments.before else log.after(name)):
            raise Error("The model had not been captured at that point. Choose a later pass.")
        return "\n".join(map(printable, graph.splitlines()))
    return f"{log}\n\n{report.table()}\n\n{report}"
