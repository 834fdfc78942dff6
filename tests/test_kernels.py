"""Without a GPU, kernels are only compiled. A launch is imitated in plain torch, from its arguments and its text."""

import ast
import json
import math
import os
import random
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from torch import fx

import fp4c
from fp4c.codegen import emit, emit_kernels, launching, library, runtime
from fp4c.codegen.build import build
from fp4c.codegen.kernel import ENCODINGS, find_kernels
from fp4c.codegen.source import source
from fp4c.elementwise import OPERATORS, is_supported
from fp4c.errors import Error
from fp4c.formats import FORMATS
from fp4c.graph import TensorType
from fp4c.operators import Gemm, InputQuantizer
from fp4c.packing import regroup_bits
from fp4c.quantizer import quantize
from fp4c.targets import TARGETS

aten = torch.ops.aten
B200, CPU = TARGETS["b200"], torch.device("cpu")
KINDS = ("scalar", "channel", "tile")

# Calls as (operator, arguments, keywords). X is the value so far, and Y another tensor.
X, Y = object(), object()
CALLS = [
    *((op.Tensor, (X, Y), {"alpha": alpha}) for op in (aten.add, aten.sub, aten.rsub) for alpha in (1, -0.5)),
    *((op.Scalar, (X, -2, 3), {}) for op in (aten.add, aten.sub, aten.rsub)),
    *((op.Tensor, (X, other), {}) for op in (aten.add, aten.mul, aten.div) for other in (Y, -1.5)),
    *((op.Scalar, (X, 3), {}) for op in (aten.mul, aten.div)),
    (aten.div.Tensor_mode, (X, Y), {"rounding_mode": None}),
    (aten.div.Scalar_mode, (X, 2), {"rounding_mode": None}),
    *((aten.pow.Tensor_Scalar, (X, power), {}) for power in (1, 3.0, -2)),
    (aten.clamp.default, (X, -math.inf, 0.5), {}),
    (aten.clamp.default, (X,), {"max": math.inf, "min": -1}),
    (aten.clamp.default, (X, 1, -1), {}),
    (aten.clamp.Tensor, (X, None, Y), {}),
    (aten.clamp_min.default, (X, -0.5), {}),
    (aten.clamp_max.default, (X, 0.5), {}),
    (aten.hardtanh.default, (X, -2, 3), {}),
    (aten.leaky_relu.default, (X, 2.5), {}),
    (aten.gelu.default, (X,), {"approximate": "tanh"}),
    *((op.default, (X,), {}) for op in (aten.neg, aten.reciprocal, aten.square, aten.hardtanh, aten.relu, aten.relu6)),
    *((op.default, (X,), {}) for op in (aten.leaky_relu, aten.sigmoid, aten.silu, aten.tanh, aten.erf, aten.gelu)),
]
SCALE, ADD, GELU = (aten.mul.Tensor, (X, Y), {}), (aten.add.Tensor, (X, Y), {}), (aten.gelu.default, (X,), {})
TYPICAL = [SCALE, ADD, GELU, ADD]


def epilogue_of(calls, pick=None):
    """A chain of calls. Each Y is the next of the operands, or whichever earlier value `pick` chooses."""
    graph = fx.Graph()
    values = [graph.placeholder(name) for name in ("acc", *KINDS)]
    last, count = values[0], 0
    for operator, arguments, keywords in calls:
        other = pick(values) if pick else values[1 + count % len(KINDS)]
        count += Y in arguments
        last = graph.call_function(operator, tuple({X: last, Y: other}.get(a, a) for a in arguments), keywords)
        values.append(last)
    graph.output(last)
    return fx.GraphModule({}, graph)


def layer(format="nvfp4", calls=TYPICAL, n=20, k=37, dtype=torch.float32, name="layer", pick=None):
    weight = quantize(torch.randn(n, k, generator=torch.Generator().manual_seed(0)), format)
    return Gemm(name, weight, epilogue_of(calls, pick), KINDS, dtype)


def graph_of(*gemms):
    """A fused graph of (x, scalar, channel, tile) that returns each GEMM's output."""
    graph, modules, outputs = fx.Graph(), {}, []
    x, *operands = (graph.placeholder(name) for name in ("x", *KINDS))
    for operand in operands:
        operand.meta["type"] = TensorType((), gemms[0].dtype)
    for index, gemm in enumerate(gemms):
        format = gemm.weight.format
        modules[f"quantizer{index}"] = InputQuantizer(
            format, format.input_peaks, format.tensor_scale(torch.tensor(5.0))
        )
        modules[f"gemm{index}"] = gemm
        outputs.append(graph.call_module(f"gemm{index}", (graph.call_module(f"quantizer{index}", (x,)), *operands)))
    graph.output(tuple(outputs))
    return fx.GraphModule(modules, graph)


def inputs_for(gemm, *rows):
    """With a channel operand that is misaligned and a tile that is not contiguous."""
    torch.manual_seed(0)
    n, k = gemm.weight.shape
    format = gemm.weight.format
    scale = gemm.weight.tensor_scale * format.tensor_scale(torch.tensor(5.0))
    channel, tile = torch.randn(1, n + 1, dtype=gemm.dtype), torch.randn(n, *rows, dtype=gemm.dtype)
    return torch.randn(*rows, k), scale, channel[:, 1:], tile.movedim(0, -1)


def kernel_of(gemm):
    ((_, kernel),) = find_kernels(graph_of(gemm), B200).values()
    return kernel


def epilogue_in(text):
    """The `epilogue` of a kernel's source, with torch's functions for the DSL's."""
    names = {"erf": torch.erf, "tanh": torch.tanh, "sigmoid": torch.sigmoid, "inf": math.inf, "nan": math.nan}
    names |= {"maximum": torch.clamp_min, "minimum": torch.clamp_max}
    (function,) = (node for node in ast.parse(text).body if getattr(node, "name", None) == "epilogue")
    exec(ast.unparse(function), names)
    return names["epilogue"]


def decode(format, values, scales):
    elements = format.element.decode(regroup_bits(values.view(torch.uint8), 8, format.element.bits))
    if scales is None:
        return elements
    row, block = torch.arange(len(elements))[:, None], torch.arange(elements.shape[1]) // format.block
    assert scales.shape == (-(-len(elements) // 128), block[-1] // 4 + 1, 32, 4, 4)
    # Where the tensor cores look for each element's scale.
    offset = (row // 128 * scales.shape[1] + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    return elements * scales.float().flatten()[offset]


def imitate_launch(kernel, arguments):
    a, b, out, operands = (arguments[name] for name in ("A", "B", "D", "epi_args"))
    for tensor in (a, b, out, *operands.values()):
        assert tensor.data_ptr() % 32 == 0 and tensor.stride(-1) == 1
        assert all(stride * tensor.itemsize % 16 == 0 for stride in tensor.stride()[:-1])
    shapes = {"scalar": (1,), "token": out.shape[:1], "channel": out.shape[1:], "tile": out.shape}
    widened = {}
    for name, kind, dtype in kernel.parameters:
        assert (operands[name].shape, operands[name].dtype) == (shapes[kind], dtype)
        widened[name] = operands[name].float()[:, None] if kind == "token" else operands[name].float()
    format = FORMATS[kernel.format]
    acc = decode(format, a, arguments.get("SFA")) @ decode(format, b, arguments.get("SFB")).T
    out.copy_(epilogue_in(source(kernel))(acc, **widened))


@pytest.fixture
def imitation_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "target_of", lambda device: B200)
    monkeypatch.setattr(library, "launch", imitate_launch)


@pytest.fixture
def builds(monkeypatch):
    """Records the kernels instead of compiling them."""
    recorded = []
    monkeypatch.setattr(emit, "build", lambda kernels, *_: recorded.extend(kernels))
    return recorded


def cuobjdump(option, cubin):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", option, cubin]
    return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(tools)})


def assert_text_matches_graph(gemm, operands):
    expected = gemm.epilogue(*operands)
    got = epilogue_in(source(kernel_of(gemm)))(*operands)
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def test_every_row_is_exercised():
    assert {operator for operator, _, _ in CALLS} == set(OPERATORS)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: str(call[0]))
def test_text_of_a_row_computes_its_operator(call):
    acc = torch.cat([torch.linspace(-9, 9, 181), torch.tensor([0, 1e4, -1e4, math.nan])]).double()
    assert_text_matches_graph(layer(calls=[call]), [acc, *[acc.roll(50)] * 3])


@pytest.mark.parametrize("seed", range(30))
def test_text_of_a_random_chain_computes_its_graph(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    gemm = layer(calls=generator.choices(CALLS, k=generator.randint(2, 7)), pick=generator.choice)
    assert_text_matches_graph(gemm, [torch.randn(shape).double() for shape in ((5, 20), (), (20,), (5, 20))])


def test_calls_with_no_text_are_refused():
    graph = fx.Graph()
    x = graph.placeholder("x")
    assert is_supported(graph.call_function(aten.pow.Tensor_Scalar, (x, 3)))
    assert not is_supported(x)
    for call in [
        *((aten.pow.Tensor_Scalar, (x, power)) for power in (0, 0.5, 100, math.inf, math.nan, x)),
        (aten.div.Tensor_mode, (x, x), {"rounding_mode": "floor"}),
        (aten.gelu.default, (x,), {"approximate": "other"}),
        (aten.mul.Tensor, (x, 1j)),
        (aten.cumsum.default, (x, 0)),
    ]:
        assert not is_supported(graph.call_function(*call)), call
    with pytest.raises(Error, match="no kernel text"):
        kernel_of(layer(calls=[(aten.cos.default, (X,), {})]))


def test_every_format_compiles_for_b200(tmp_path):
    instructions = {
        "nvfp4": "kind::mxf4nvf4.block_scale",
        "mxfp4": r"kind::mxf4\S*block_scale",
        "mxfp6": "kind::mxf8f6f4.block_scale",
        "mxfp6_e3m2": "kind::mxf8f6f4.block_scale",
        "mxfp8": "kind::mxf8f6f4.block_scale",
        "fp8": "kind::f8f6f4",
    }
    clamp, divide = (aten.clamp.default, (X, -math.inf, 6), {}), (aten.reciprocal.default, (X,), {})
    extra = {"nvfp4": [clamp], "mxfp8": [divide, (aten.neg.default, (X,), {})]}
    gemms = [layer(format, [SCALE, ADD, ADD, *extra.get(format, [])], dtype=torch.bfloat16) for format in ENCODINGS]
    before = Path.cwd(), dict(os.environ)
    manifest = json.loads(emit_kernels(graph_of(*gemms), B200, tmp_path).read_text())
    assert before == (Path.cwd(), dict(os.environ))
    assert (manifest["arch"], manifest["status"]) == ("sm_100a", "compiled, not launched")
    assert len(list(tmp_path.iterdir())) == 3 * len(ENCODINGS) + 1
    for kernel in manifest["kernels"].values():
        instruction = instructions[kernel["format"]]
        assert re.search(rf"tcgen05\.mma\S*{instruction}", (tmp_path / kernel["ptx"]).read_text())
        if kernel["format"] == "nvfp4":
            assert "UTCOMMA" in cuobjdump("-sass", tmp_path / kernel["cubin"])
            assert "STACK:0 " in cuobjdump("-res-usage", tmp_path / kernel["cubin"])


@pytest.mark.parametrize("target, instruction", [("b300", "UTCOMMA"), ("rtx5090", "OMMA.SF"), ("dgx-spark", "OMMA.SF")])
def test_each_architecture_gets_its_fp4_instruction(tmp_path, target, instruction):
    emit_kernels(graph_of(layer(calls=[SCALE, ADD, ADD], dtype=torch.float16)), TARGETS[target], tmp_path)
    (ptx,), (cubin,) = tmp_path.glob("*.ptx"), tmp_path.glob("*.cubin")
    assert f".target {TARGETS[target].arch}" in ptx.read_text() and "mxf4nvf4" in ptx.read_text()
    assert instruction in cuobjdump("-sass", cubin)


def test_language_models_compile(tmp_path, builds):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    models = [
        (transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=44)), 14, "sigmoid("),
        (transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), 8, "tanh("),
        (
            transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=44), add_pooling_layer=False),
            12,
            "erf(",
        ),
    ]
    data = list(torch.randint(64, (4, 2, 8), generator=torch.Generator().manual_seed(0)))
    for model, layers, activation in models:
        folder = tmp_path / model.config.model_type
        fp4c.compile(model.eval(), data, tolerance=None, effort="fast", target="b200").emit_kernels(folder)
        manifest = json.loads((folder / "manifest.json").read_text())
        assert len(manifest["nodes"]) == layers and len(manifest["kernels"]) == 3
        assert any(activation in file.read_text() for file in folder.glob("*.py"))
    kernels = list(dict.fromkeys(builds))
    build(kernels, B200, tmp_path)  # once for all three, since they share kernels
    assert all("kind::mxf4nvf4.block_scale" in (tmp_path / f"{kernel.name}.ptx").read_text() for kernel in kernels)


def test_layers_that_compute_the_same_thing_share_a_kernel(tmp_path, builds):
    swapped = [*TYPICAL[:-1], (aten.add.Tensor, (Y, X), {})]
    same = [layer(), layer(calls=swapped, n=64, k=128, name="other")]
    different = [layer("mxfp4"), layer(dtype=torch.float16), layer(calls=[SCALE])]
    different += [layer(calls=[(aten.mul.Scalar, (X, factor), {})]) for factor in (2, 3)]
    nodes = json.loads(emit_kernels(graph_of(*same, *different), B200, tmp_path).read_text())["nodes"]
    names = [kernel.name for kernel in builds]
    assert [node["kernel"] for node in nodes] == [names[0], *names] and len(set(names)) == 6
    assert [nodes[1][key] for key in ("node", "layer", "N", "K", "input")] == ["gemm1", "other", 64, 128, "quantizer1"]
    assert nodes[1]["operands"][2] == {"name": "tile_2", "kind": "tile", "dtype": "float32", "node": "tile"}


def test_layer_names_reach_only_the_manifest(tmp_path, builds):
    names = ["plain", '"""\nraise SystemExit\n"""', "../../outside", "{kernel}\0\ud800" + "é" * 300]
    manifest = emit_kernels(graph_of(*(layer(name=name) for name in names)), B200, tmp_path / "a" / "b")
    assert [node["layer"] for node in json.loads(manifest.read_text())["nodes"]] == names
    assert {file.name for file in tmp_path.rglob("*") if file.is_file()} == {"manifest.json", f"{builds[0].name}.py"}
    assert (manifest.parent / f"{builds[0].name}.py").read_text() == source(kernel_of(layer()))


def test_a_failed_build_names_its_kernel_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("fp4c.codegen.build.CHILD", "raise SystemExit('out of registers')")
    (tmp_path / "manifest.json").write_text("earlier")
    with pytest.raises(Error, match=rf"(?s){kernel_of(layer()).name} did not compile.*out of registers"):
        emit_kernels(graph_of(layer()), B200, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_format_with_no_kernel_is_refused(tmp_path):
    with pytest.raises(Error, match="'layer' is in int8, which has no GPU kernel"):
        emit_kernels(graph_of(layer("int8")), B200, tmp_path)


def test_an_epilogue_with_too_many_tiles_is_refused():
    gemm = layer()
    gemm.kinds = ("tile",) * 3
    with pytest.raises(Error, match="more than the 2 tiles"):
        kernel_of(gemm)


def test_without_the_extra_codegen_imports_and_says_what_to_install(tmp_path):
    script = (
        "import sys; sys.modules.update(quack=None, cutlass=None); import fp4c.codegen as c; c.emit_kernels(0, 0, 0)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "Building kernels needs quack" in run.stderr


@pytest.mark.parametrize("format", ENCODINGS)
@pytest.mark.parametrize(
    "rows, n, k, dtype",
    [
        ((1,), 1, 1, torch.float32),
        ((), 24, 100, torch.float32),
        ((24,), 24, 64, torch.float16),
        ((2, 65), 131, 200, torch.bfloat16),
        ((2, 0), 10, 60, torch.float32),
    ],
)
def test_launch_arguments_hold_the_same_product(imitation_gpu, format, rows, n, k, dtype):
    gemm = layer(format, n=n, k=k, dtype=dtype)
    graph, inputs = graph_of(gemm), inputs_for(gemm, *rows)
    (got,), (expected,) = launching(graph, CPU)(*inputs), graph(*inputs)
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    torch.testing.assert_close(got, expected.view(*rows, n), rtol=tolerance, atol=1e-4)
    assert got.is_contiguous()


def test_the_launching_graph_shares_packed_weights_and_decodes_none(imitation_gpu):
    gemm = layer(n=16, k=64)
    graph = graph_of(gemm)
    launched = launching(graph, CPU)
    launched(*inputs_for(gemm, 3))
    (launcher,) = (module for module in launched.modules() if isinstance(module, runtime.Launcher))
    assert launcher.values.data_ptr() == gemm.weight.values.data_ptr()
    assert graph.gemm0 is gemm and gemm._decoded is None
    assert not any(isinstance(module, Gemm) for module in launched.modules())


@pytest.mark.parametrize("damage", [1.0, math.nan])
def test_a_wrong_first_launch_names_its_kernel(imitation_gpu, monkeypatch, damage):
    def faulty(kernel, arguments):
        imitate_launch(kernel, arguments)
        arguments["D"][2, 7] += damage

    monkeypatch.setattr(library, "launch", faulty)
    gemm = layer()
    launched = launching(graph_of(gemm), CPU)
    launched(*inputs_for(gemm, 0))  # launches nothing, so it proves nothing
    for _ in range(2):
        with pytest.raises(Error, match=f"{kernel_of(gemm).name} differs .* in 1 of 60 outputs of layer 'layer'"):
            launched(*inputs_for(gemm, 3))


def test_an_unknown_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(Error, match=r"no kernels for NVIDIA A100\. Keep the model on the CPU"):
        launching(graph_of(layer()), torch.device("cuda"))


@pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0)), reason="needs a Blackwell GPU"
)
@pytest.mark.parametrize("format", ENCODINGS)
def test_kernels_launch(format):
    gemm = layer(format, n=131, k=200)
    launched = launching(graph_of(gemm).cuda(), torch.device("cuda"))
    for rows in (136, 1, 1000):
        inputs = [tensor.cuda() for tensor in inputs_for(gemm, rows)]
        torch.testing.assert_close(launched(*inputs), graph_of(gemm).cuda()(*inputs), rtol=1e-2, atol=1e-2)
