"""Rewrites a loss whose terms need different weights, so that micro-batches can be weighted by their rows.

For a micro-batch with a share w of the rows, a sum is divided by w, and a term that divides by a count
divides by w times the whole batch's count. Means, and terms without the batch, stay as they are. The factors
are new inputs of the graph. The counts come from the batch alone, so they are computed before the step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from shardwise.graph.ir.weighting import Totals
from shardwise.graph.trace.result import Capture, Input, Kind, Phase, provenance
from shardwise.rules.propagation import sites

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Rescaling:
    capture: Capture
    gains: tuple[Input, ...]
    divisors: tuple[tuple[fx.Node, Input, Input], ...]
    """Each divisor d, with the inputs a and b of the a * d + b that has taken its place."""

    @property
    def counted_from(self) -> list[Input]:
        """The inputs that `counts` reads."""
        needed = _ancestors([source for divisor, *_ in self.divisors for source in _sources(divisor)])
        return [each for each in self.capture.inputs if each.node in needed]

    def counts(self, tensors: Mapping[str, Tensor]) -> list[float]:
        interpreter = fx.Interpreter(torch.nn.Module(), graph=self.capture.graph)
        values = interpreter.env = {each.node: tensors[each.name] for each in self.counted_from}
        needed = _ancestors([source for divisor, *_ in self.divisors for source in _sources(divisor)])
        for node in self.capture.graph.nodes:
            if node in needed and node not in values:
                values[node] = interpreter.run_node(node)
        return [_count(divisor, values) for divisor, *_ in self.divisors]

    def inputs(self, gain: float, counts: Sequence[float] | None, device: torch.device) -> dict[str, Tensor]:
        """With a `gain` of 1 and no `counts`, the graph computes what it did before."""
        values = dict.fromkeys(self.gains, gain)
        for at, (_, keep, given) in enumerate(self.divisors):
            values |= {keep: 1.0, given: 0.0} if counts is None else {keep: 0.0, given: counts[at]}
        return {
            each.name: torch.tensor(value, dtype=each.node.meta["val"].dtype, device=device)
            for each, value in values.items()
        }


def rescale(capture: Capture) -> Rescaling | None:
    """Changes the graph of a decomposed capture in place. None, with no change, if a term has no factor."""
    graph, totals = capture.graph, Totals(capture, {site.node: site for site in sites(capture.graph)})
    terms = dict.fromkeys(totals.terms(capture.loss)[0])
    quotients = {term: divisor for term in terms if (divisor := totals.divisor(term))}
    sums = [term for term in terms if totals.reduction(term) == "sum"]
    if not all(term in quotients or totals.reduction(term) in ("sum", "mean") for term in terms):
        return None
    for metric in capture.extras.values():
        quotients |= {term: divisor for term in totals.terms(metric)[0] if (divisor := totals.divisor(term))}
    unknown = {each.node for each in capture.inputs if each.kind in (Kind.PARAMETER, Kind.SEED)}
    for divisor in quotients.values():
        if unknown & _ancestors(_sources(divisor)) or not _only_for(divisor, quotients):
            return None
    seeds = {term: _gradients_into(totals.maker(term), graph) for term in sums}
    if any(len(seeds[term]) != (bool(capture.gradients) and totals.is_trained(term)) for term in sums):
        return None
    if not (sums or quotients) or any(not _only_added(term, quotients) for term in sums):
        return None

    added: list[Input] = []
    successors: dict[fx.Node, fx.Node] = {}

    def new_input(like: fx.Node) -> Input:
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(f"factor_{len(added)}")
        node.meta.update(like.meta, val=like.meta["val"].new_empty(()))
        added.append(Input(Kind.CONSTANT, (f"factor[{len(added)}]",), node))
        return added[-1]

    def substitute(old: fx.Node, factor: Input, offset: Input | None = None) -> None:
        users = list(old.users)
        with graph.inserting_before(old.next):
            new = _call(aten.mul.Tensor, old, old, factor.node)
            successors[old] = _call(aten.add.Tensor, old, new, offset.node) if offset else new
        for user in users:
            user.replace_input_with(old, successors[old])

    gains, divisors = [], []
    for term in sums:
        gains.append(gain := new_input(term))
        substitute(term, gain)
        for seed, users in seeds[term].items():
            with graph.inserting_before(users[0]):
                scaled = _call(aten.mul.Tensor, users[0], seed, gain.node)
            for user in users:
                user.replace_input_with(seed, scaled)
    for divisor, term in {divisor: term for term, divisor in quotients.items()}.items():
        like = divisor if divisor.meta["val"].is_floating_point() else term
        keep, given = new_input(like), new_input(like)
        substitute(divisor, keep, given)
        divisors.append((divisor, keep, given))
    extras = {path: successors.get(node, node) for path, node in capture.extras.items()}
    changed = replace(capture, inputs=(*reversed(added), *capture.inputs), extras=extras)
    return Rescaling(changed, tuple(gains), tuple(divisors))


def _call(op: Any, beside: fx.Node, *operands: fx.Node) -> fx.Node:
    node = beside.graph.call_function(op, operands)
    node.meta.update(beside.meta, val=op(*(each.meta["val"].detach() for each in operands)))
    return node


def _only_for(divisor: fx.Node, quotients: Mapping[fx.Node, fx.Node]) -> bool:
    return all(
        user.op == "output" or user in quotients or provenance(user).phase is Phase.BACKWARD
        for user in divisor.users
    )


def _only_added(term: fx.Node, quotients: Mapping[fx.Node, fx.Node]) -> bool:
    """Whether a sum is not also part of a quotient, which would then be scaled twice."""
    return term not in _ancestors(list(quotients))


def _gradients_into(forward: fx.Node, graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """The scalar gradients that the backward pass of a node reads, each with its readers."""
    backward = [n for n in graph.nodes if n.op != "output" and provenance(n).phase is Phase.BACKWARD]
    own = [node for node in backward if provenance(node).forward is forward]
    others, found = set(backward) - set(own), dict[fx.Node, list[fx.Node]]()
    for node in own:
        for source in others.intersection(node.all_input_nodes):
            if isinstance(value := source.meta["val"], Tensor) and not value.ndim:
                found.setdefault(source, []).append(node)
    return found


def _mean_loss(divisor: fx.Node) -> fx.Node | None:
    """The cross-entropy of which it counts the targets."""
    makers = divisor.all_input_nodes
    return makers[0] if makers and str(makers[0].target).startswith("aten.nll_loss") else None


def _sources(divisor: fx.Node) -> list[fx.Node]:
    """A cross-entropy's count does not need its scores."""
    return loss.all_input_nodes[1:] if (loss := _mean_loss(divisor)) else [divisor]


def _count(divisor: fx.Node, values: Mapping[fx.Node, Any]) -> float:
    if not (loss := _mean_loss(divisor)):
        return float(values[divisor])
    arguments: Any = fx.node.map_arg(loss.args[1:], values.__getitem__)
    target, weight, _, ignored = arguments
    counted = target[target != ignored]
    return float(len(counted) if weight is None else weight[counted.clamp(0, len(weight) - 1)].sum())


def _ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    found, pending = set(nodes), list(nodes)
    for node in pending:
        pending += (new := [each for each in node.all_input_nodes if each not in found])
        found.update(new)
    return found
