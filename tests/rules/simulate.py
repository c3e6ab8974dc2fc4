"""Runs a whole graph on simulated ranks, choosing at each operator the strategy that moves least."""

import fnmatch
import math
from dataclasses import dataclass, field

import torch
from torch import fx

from shardwise.graph import Capture
from shardwise.layout import Layout, Mesh, Partial, Replicate, Shard
from shardwise.layout.local import assemble, take
from shardwise.rules.call import Call
from shardwise.rules.local import local_call, tensors_in
from shardwise.rules.propagation import Site, sites
from shardwise.rules.strategy import Strategy, conflict, layouts

R = Replicate()


@dataclass
class Outcome:
    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]
    updates: dict[str, torch.Tensor]
    layouts: dict[fx.Node, Layout]
    gathers: list[tuple[fx.Node, fx.Node]] = field(default_factory=list)  # a shard, and who needed it moved
    reductions: list[fx.Node] = field(default_factory=list)


def simulate(capture: Capture, arguments, mesh: Mesh, pins: dict[str, Layout], symbols=None) -> Outcome:
    """`pins` gives the inputs' layouts by glob; the rest are replicated."""
    symbols = symbols or {}
    held: dict[fx.Node, Layout] = {}
    pieces = {}
    for each, tensor in zip(capture.inputs, arguments, strict=True):
        pinned = (layout for glob, layout in pins.items() if fnmatch.fnmatch(each.name, glob))
        held[each.node] = next(pinned, (R,) * len(mesh.shape))
        pieces[each.node] = [take(tensor.detach(), held[each.node], mesh, rank) for rank in range(mesh.size)]

    gathers, reductions = [], []
    for site in sites(capture.graph):
        rule = site.rule.at(symbols)
        axes = _cheapest(site, [held[node] for node in site.operands], mesh, symbols)
        inputs, outputs = layouts(axes)
        operands = []
        for node, layout in zip(site.operands, inputs, strict=True):
            changed = [old for old, new in zip(held[node], layout, strict=True) if old != new]
            gathers += [(node, site.node)] * any(isinstance(old, Shard) for old in changed)
            reductions += [node] * any(isinstance(old, Partial) for old in changed)
            if changed:
                whole = assemble(pieces[node], held[node], mesh)
                operands.append([take(whole, layout, mesh, rank) for rank in range(mesh.size)])
            else:
                operands.append(pieces[node])
        results = [
            tensors_in(local_call(rule, axes, mesh, rank)(*(each[rank] for each in operands)))
            for rank in range(mesh.size)
        ]
        for i, node in enumerate(site.results):
            held[node], pieces[node] = outputs[i], [each[i] for each in results]

    def whole(nodes):
        return {name: assemble(pieces[n], held[n], mesh) for name, n in nodes.items() if n is not None}

    loss = whole({"": capture.loss})[""]
    return Outcome(loss, whole(capture.gradients), whole(capture.updates), held, gathers, reductions)


def _cheapest(site: Site, held: list[Layout], mesh: Mesh, symbols) -> list[Strategy]:
    rule = site.rule.at(symbols)
    options = [strategy.at(symbols) for strategy in site.strategies if not strategy.exchanges]
    axes = [options[0]] * len(mesh.shape)
    for axis in range(len(axes)):

        def cost(strategy: Strategy, axis=axis) -> float:
            moves = zip(rule.call.operands, held, strategy.inputs, strict=True)
            return sum(_price(layout[axis], new) * math.prod(spec.shape) for spec, layout, new in moves)

        allowed = (
            s
            for s in sorted(options, key=cost)
            if not conflict(rule, [*axes[:axis], s, *axes[axis + 1 :]], mesh)
        )
        axes[axis] = next(allowed)
    return axes


def _price(old, new) -> float:
    if old == new:
        return 0
    if isinstance(old, Shard):
        return 1e9
    return 1 if isinstance(old, Partial) or isinstance(new, Partial) else 1e-9


def calls_in(graph: fx.Graph) -> list[Call]:
    return [call for node in graph.nodes if (call := Call.of_node(node))]
