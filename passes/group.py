"""Group the layers that read one tensor, and set aside those that must stay as they are."""

from fnmatch import fnmatchcase

import networkx as nx
import torch
from torch import fx

from fp4c.errors import Error
from fp4c.fitting.groups import Group
from fp4c.graph import args_of, data_users, dataflow, modules
from fp4c.log import Record
from fp4c.operators import Linear
from fp4c.passes.program import Program

aten = torch.ops.aten


def group(program: Program, log: Record) -> None:
    layers = dict(modules(program.graph, Linear))
    flow = dataflow(program.graph)
    program.ineligible = {
        **dict.fromkeys(_heads(program.graph, flow, layers), "a language model's head is left as it is"),
        **_kept([layer.name for layer in layers.values()], program.options.keep),
    }
    for name, reason in program.ineligible.items():
        log.declined(reason, name)
    eligible = [node for node, layer in layers.items() if layer.name not in program.ineligible]
    if not eligible:
        raise Error(
            f"The model has no layer to quantize: it has {len(layers)} linear layers, and {len(program.ineligible)} "
            "of them are left alone. Pass a model with linear layers, or narrow `keep`."
        )
    order = {node: index for index, node in enumerate(flow)}
    members = set(eligible)
    for source in dict.fromkeys(args_of(node)[0] for node in eligible):
        nodes = sorted(members.intersection(flow.successors(source)), key=order.__getitem__)
        found = Group(program.graph, nodes, _residual(nodes, order))
        program.groups.append(found)
        adds = ", adding to a residual stream" if found.residual else ""
        log.did(f"group of {len(nodes)} on one input{adds}", found.name)


def _heads(graph: fx.GraphModule, flow: nx.DiGraph, layers: dict[fx.Node, Linear]) -> list[str]:
    """Layers that give one score for each row of the largest table that inputs index, and feed no other layer."""
    from_inputs = {node for layer in nx.bfs_layers(flow, graph.graph.find_nodes(op="placeholder")) for node in layer}
    tables = graph.graph.find_nodes(op="call_function", target=aten.embedding.default)
    sizes = [args_of(node)[0].meta["type"].shape[0] for node in tables if node in from_inputs]
    vocabulary = max((size for size in sizes if size.is_Integer), default=0)
    return [
        layer.name
        for node, layer in layers.items()
        if len(layer.weight) == vocabulary and not any(later in layers for _, later in nx.bfs_edges(flow, node))
    ]


def _kept(names: list[str], patterns: tuple[str, ...]) -> dict[str, str]:
    """A pattern names a layer, or a module that holds it."""
    kept = {}
    for pattern in patterns:
        matches = [n for n in names if n == pattern or fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}[.#]*")]
        if not matches:
            raise Error(f"keep={pattern!r} matches no layer. Layers have names like: {', '.join(names[:4])}.")
        kept.update(dict.fromkeys(matches, f"matches keep={pattern!r}"))
    return kept


def _residual(nodes: list[fx.Node], order: dict[fx.Node, int]) -> fx.Node | None:
    """The earlier tensor that a lone layer's output is added to, if that is all that happens to it."""
    (node, *others), users = nodes, data_users(nodes[0])
    if others or len(users) != 1 or users[0].target is not aten.add.Tensor or users[0].kwargs:
        return None
    stream = [n for n in users[0].all_input_nodes if order[n] < order[node] and n.meta.get("type") == node.meta["type"]]
    return stream[0] if stream else None
