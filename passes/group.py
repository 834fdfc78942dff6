"""Group the layers that read one tensor, and set aside those that must stay as they are."""

from collections import defaultdict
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
    readers = defaultdict(list)
    for node, layer in layers.items():
        if layer.name in program.ineligible:
            log.declined(program.ineligible[layer.name], layer.name)
        else:
            readers[args_of(node)[0]].append(node)
    if not readers:
        raise Error(
            f"The model has no layer to quantize: it has {len(layers)} linear layers, and {len(program.ineligible)} "
            "of them are left alone. Pass a model with linear layers, or narrow `keep`."
        )
    order = {node: index for index, node in enumerate(flow)}
    for source, nodes in readers.items():
        found = Group(program.graph, source, nodes, _residual(nodes, order))
        program.groups.append(found)
        adds = ", adding to a residual stream" if found.residual else ""
        log.did(f"group of {len(nodes)} on one input{adds}", found.name)


def _heads(graph: fx.GraphModule, flow: nx.DiGraph, layers: dict[fx.Node, Linear]) -> list[str]:
    """Layers that give one score for each row of an embedding table, and feed no other layer."""
    tables = graph.graph.find_nodes(op="call_function", target=aten.embedding.default)
    vocabularies = {args_of(node)[0].meta["type"].shape[0] for node in tables}
    before_a_layer = nx.multi_source_dijkstra_path_length(
        flow.reverse(copy=False), {args_of(n)[0] for n in layers} or flow
    )
    return [
        layer.name for node, layer in layers.items() if len(layer.weight) in vocabularies and node not in before_a_layer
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
