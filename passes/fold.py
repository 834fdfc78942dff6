"""Balance each group's input by scaling the weights that produce it."""

from collections import defaultdict

from torch import Tensor, fx

from fp4c.errors import Error
from fp4c.fitting.folding import Origin, find_origin, fold_scales
from fp4c.fitting.groups import Group
from fp4c.fitting.transform import balance, energy
from fp4c.graph import args_of, modules
from fp4c.log import Record
from fp4c.operators import Linear
from fp4c.passes.program import Program


def fold(program: Program, log: Record) -> None:
    graph, options = program.canonical, program.options
    for group in program.groups if options.effort.balance else ():
        origin = find_origin(graph, group.source, group.nodes)
        if origin is None:
            log.declined("no weight produces this input alone, so its balance cannot be folded", group.name)
            continue
        terms = energy(group, options), group.statistics.importance
        fold_into(program, group, origin, balance(*(_pooled(term, origin.labels) for term in terms)))
        group.is_balanced = len(origin.labels.unique()) == group.width
        log.did("folded its balance into the weights that produce its input", group.name)


def fold_into(program: Program, group: Group, origin: Origin, scales: Tensor) -> None:
    """Scale a group's input. Its unquantized weights take the inverse."""
    graph, names = program.canonical, frozenset(layer.name for layer in group.layers.values())
    fold_scales(graph, origin, group.nodes, scales)
    group.statistics.change_channels(scales=scales)
    program.folded[names] = program.folded.get(names, 1) * scales


def _pooled(values: Tensor, labels: Tensor) -> Tensor:
    """Channels with one origin, such as those of heads that share their values, must share a scale."""
    return labels.bincount(values.cpu())[labels].to(values.device)  # a GPU would add in no fixed order


def refold(program: Program, log: Record) -> None:
    """Fold the same scales into a graph captured for another kind of call."""
    graph, readers = program.canonical, defaultdict[fx.Node, dict[str, fx.Node]](dict)
    sources = {layer.name: args_of(node)[0] for node, layer in modules(graph, Linear)}
    for node, layer in modules(graph, Linear):
        readers[args_of(node)[0]][layer.name] = node
    for names, scales in program.folded.items():
        for source in {sources[name] for name in names if name in sources}:
            nodes = [node for name, node in readers[source].items() if name in names]
            if (origin := find_origin(graph, source, nodes)) is None:
                raise Error(f"This call reads the input of {min(names)} in a new way. Compile with data like it.")
            fold_scales(graph, origin, nodes, scales)
    log.did(f"folded {len(program.folded)} balances")
