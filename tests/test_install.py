"""Each install borrows this environment's dependencies, so it is quick and needs no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

MAIN_JOB = """
import sys
import onnxruntime, torch
import fp4c

torch.manual_seed(0)
model, x = torch.nn.Linear(64, 32), torch.randn(64, 64)
compiled = fp4c.compile(model, x, tolerance=None, effort="fast")
(y,) = onnxruntime.InferenceSession(compiled.export_onnx("model.onnx")).run(None, {"input": x.numpy()})
assert 0 < (torch.tensor(y) - model(x)).norm() < 0.3 * model(x).norm()
assert list(compiled.emit_kernels("kernels").parent.glob("*.cubin"))
for name, module in list(sys.modules.items()):
    assert name.partition(".")[0] != "fp4c" or module.__file__.startswith(sys.argv[1]), module
"""

WITHOUT_EXTRAS = """
import sys
from fp4c.errors import EXTRAS
sys.modules.update({name: None for names in EXTRAS.values() for name in names})
import torch
import fp4c

compiled = fp4c.compile(torch.nn.Linear(64, 32), torch.eye(64), tolerance=None, effort="fast")
for write in compiled.export_onnx, compiled.emit_kernels:
    try:
        write("out")
    except fp4c.Error as error:
        print(error)
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a commit in a new repository."""
    folder = tmp_path_factory.mktemp("source") / "fp4c"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def wheel(repository, folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def git_url(repository, _):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_main_job_outside_the_checkout(source, repository, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, source(repository, tmp_path))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "fp4c"}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", MAIN_JOB, site, **outside)
    assert "inspect" in run(site / "bin/fp4c", "--help", **outside)


def test_without_extras_it_compiles_and_gives_the_install_commands(tmp_path):
    said = run(sys.executable, "-c", WITHOUT_EXTRAS, cwd=tmp_path)
    assert 'pip install ".[onnx]"' in said and 'pip install ".[kernels]"' in said
