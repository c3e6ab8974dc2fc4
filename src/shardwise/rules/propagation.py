"""The strategies worth considering at each operator of a graph."""

import collections
import operator
from dataclasses import dataclass, replace

from torch import Tensor, fx

from shardwise._torch.operators import named_arguments
from shardwise._torch.tree import leaves
from shardwise.layout import Partial, Placement, Shard
from shardwise.rules.call import Call, Spec
from shardwise.rules.registry import replicated, rule_for
from shardwise.rules.rule import Rule
from shardwise.rules.strategy import Split, Strategy, exchanging, split_for, splitting, strategies


@dataclass(frozen=True)
class Site:
    """An operator's node, with the node of each tensor that it reads and yields."""

    node: fx.Node
    rule: Rule
    operands: tuple[fx.Node, ...]
    results: tuple[fx.Node | None, ...]  # None where nothing reads the result
    strategies: tuple[Strategy, ...] = ()

    @property
    def call(self) -> Call:
        return self.rule.call

    @property
    def tensors(self) -> tuple[fx.Node | None, ...]:
        return self.operands + self.results


def sites(graph: fx.Graph) -> list[Site]:
    """Every operator of `graph`, in order. One that has no rule has only the replicated strategy.

    Splits in blocks and groups spread from where they arise: the view that unpacks attention heads
    makes "in blocks of one head" a strategy of the projection before it. Strategies for partial
    operands are left out where none of those can be partial.
    """
    # Layers repeat, so alike calls share one rule. As text, 1, 1.0 and True differ, as they must.
    rules: dict[str, Rule] = {}
    found = []
    for node in graph.nodes:
        if call := Call.of_node(node):
            if (key := repr(call)) not in rules:
                # Some kernels misread other strides than were traced, and nothing has tried this one.
                rules[key] = rule_for(call) or replace(replicated(call), dense=True)
            found.append(_site(node, rules[key]))
    splits = _spread_splits(found)
    offered: dict[fx.Node | None, set[Placement]] = collections.defaultdict(set)
    derived: dict[tuple[int, frozenset[Split]], list[Strategy]] = {}
    for i, site in enumerate(found):
        if (alike := (id(site.rule), frozenset(own := splits[site.node]))) not in derived:
            derived[alike] = [*strategies(site.rule, own), *exchanging(site.rule, own)]
        kept = []
        for strategy in derived[alike]:
            partials = [
                (n, p) for n, p in zip(site.operands, strategy.inputs, strict=True) if isinstance(p, Partial)
            ]
            if not partials or any(placement in offered[node] for node, placement in partials):
                kept.append(strategy)
                for node, placement in zip(site.results, strategy.outputs, strict=True):
                    offered[node].add(placement)
        found[i] = replace(site, strategies=tuple(kept))
    return found


def _site(node: fx.Node, rule: Rule) -> Site:
    call = rule.call
    given = leaves(named_arguments(call.op, node.args, node.kwargs))
    operands = tuple(n for n in given if isinstance(n, fx.Node) and isinstance(n.meta["val"], Tensor))
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    results = (node,) if isinstance(call.output, Spec) else tuple(map(items.get, call.result_positions))
    return Site(node, rule, operands, results)


def _spread_splits(found: list[Site]) -> dict[fx.Node, dict[Split, None]]:
    """For each site, the splits under which one of its tensors lies as some neighbour would have it."""
    touching = collections.defaultdict(list)
    for site in found:
        for node, dims in zip(site.tensors, site.rule.operands + site.rule.results, strict=True):
            touching[node].append((site, dims))
    splits = {site.node: dict.fromkeys(map(Split, site.rule.factors)) for site in found}
    pending = collections.deque((site, split) for site in found for split in splits[site.node])
    seen = set()
    derived: dict[tuple[int, Split], Strategy] = {}
    while pending:
        site, split = pending.popleft()
        if (key := (id(site.rule), split)) not in derived:
            derived[key] = splitting(site.rule, split)
        strategy = derived[key]
        for node, shard in zip(site.tensors, strategy.placements, strict=True):
            if node is None or not isinstance(shard, Shard) or (node, shard) in seen:
                continue
            seen.add((node, shard))
            for neighbour, dims in touching[node]:
                if (matching := split_for(dims, shard)) and matching not in splits[neighbour.node]:
                    splits[neighbour.node][matching] = None
                    pending.append((neighbour, matching))
    return splits
