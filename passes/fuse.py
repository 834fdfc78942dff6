"""Turn each quantized product, and the elementwise operators that follow it, into one `Gemm`."""

import heapq

import torch
from torch import fx, nn

from fp4c.elementwise import MOST_TILES, is_supported
from fp4c.graph import CASTS, add_constant, args_of, attach, callee, duplicate, held, tidy, type_of
from fp4c.log import Record
from fp4c.operators import Gemm, OperandKind, dequantize, narrow
from fp4c.passes.program import Program

aten = torch.ops.aten

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MOST_OPERATORS = 32  # in one epilogue, where every live value takes registers from the main loop


def fuse(program: Program, log: Record) -> None:
    graph = duplicate(program.graph)
    order = {node: index for index, node in enumerate(graph.graph.nodes)}
    for product in graph.graph.find_nodes(op="call_function", target=aten.linear.default):
        if args_of(product)[1].target is not dequantize:
            continue
        region, obstacle = _grow(product, order)
        order[_replace(graph, region)] = order[region[-1]]
        steps = [callee(node).overloadpacket.__name__ for node in region[1:] if node.target not in CASTS]
        log.did(f"epilogue: {', '.join(['scale', *steps])}", product.meta["name"])
        log.declined(f"epilogue ends: {obstacle}", product.meta["name"])
    program.graph = tidy(graph)


def _grow(product: fx.Node, order: dict[fx.Node, int]) -> tuple[list[fx.Node], str]:
    """The longest run of the product's descendants in which only the last is read from outside, and what ended it."""
    region, best, obstacle = [product], 1, "nothing reads the result"
    waiting = sorted((order[user], user) for user in product.users)
    while waiting:
        _, node = heapq.heappop(waiting)
        if node in region:
            continue
        if refusal := _refusal(node, region):
            obstacle = refusal
            break
        region.append(node)
        for user in node.users:
            heapq.heappush(waiting, (order[user], user))
        if all(user in region for inner in region[:-1] for user in inner.users):
            best = len(region)
    return region[:best], obstacle if best == len(region) else "the result has several readers"


def _refusal(node: fx.Node, region: list[fx.Node]) -> str | None:
    if node.op != "call_function":
        return "the result is an output" if node.op == "output" else "another layer reads the result"
    is_cast = node.target in CASTS and args_of(node)[0] in region
    if not (is_cast or is_supported(node)):
        return f"{node.target} has no epilogue form"
    result = node.meta["type"]
    if result.dtype not in FLOATS or result.shape != region[0].meta["type"].shape:
        return f"{node.target} changes the shape or leaves floating point"
    kinds = [_kind(operand, region[0]) for operand in _operands([*region, node])]
    if kinds.count("tile") > MOST_TILES:
        return f"it already reads {MOST_TILES} whole tiles"
    if None in kinds:
        return f"an operand of {node.target} is not a scalar, a value per channel or a whole tile"
    return f"it holds {MOST_OPERATORS} operators" if len(region) > MOST_OPERATORS else None


def _operands(region: list[fx.Node]) -> list[fx.Node]:
    return list(dict.fromkeys(s for node in region[1:] for s in node.all_input_nodes if s not in region))


def _kind(operand: fx.Node, product: fx.Node) -> OperandKind | None:
    kind, shape = type_of(operand), product.meta["type"].shape
    if kind is None or kind.dtype not in FLOATS:
        return None
    if all(size == 1 for size in kind.shape):
        return "scalar"
    if all(size == 1 for size in kind.shape[:-1]):
        return "channel"
    return "tile" if kind.shape == shape else None


def _replace(graph: fx.GraphModule, region: list[fx.Node]) -> fx.Node:
    product, last = region[0], region[-1]
    blocks, packed = (args_of(argument)[0] for argument in args_of(product))
    weight, name = held(graph, packed), product.meta["name"]
    operands = _operands(region)

    epilogue = fx.Graph()
    accumulator, alpha = epilogue.placeholder("acc"), epilogue.placeholder("alpha")
    inside = {operand: epilogue.placeholder(f"operand{index}") for index, operand in enumerate(operands)}
    inside[product] = epilogue.call_function(aten.mul.Tensor, (accumulator, alpha))
    for node in region[1:]:
        if node.target in CASTS:  # the epilogue stays in float32 until its store
            inside[node] = inside[args_of(node)[0]]
        else:
            inside[node] = epilogue.call_function(
                callee(node), *fx.map_arg((args_of(node), node.kwargs), inside.__getitem__)
            )
    epilogue.output(inside[last])

    kinds: list[OperandKind] = ["scalar", *filter(None, (_kind(operand, product) for operand in operands))]
    gemm = Gemm(name, weight, fx.GraphModule(nn.Module(), epilogue), kinds, last.meta["type"].dtype)
    with graph.graph.inserting_before(last):
        input_scale = 1 if blocks.target is narrow else held(graph, blocks).tensor_scale
        scale = add_constant(graph, f"{name}.alpha", input_scale * weight.tensor_scale)
        call = graph.graph.call_module(attach(graph, f"{name}.gemm", gemm), (blocks, scale, *operands))
    call.meta["type"] = last.meta["type"]
    last.replace_all_uses_with(call)
    for node in reversed(region):
        graph.graph.erase_node(node)
    return call
