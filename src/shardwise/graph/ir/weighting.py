"""Reads from a captured loss how the losses of micro-batches make up the whole batch's."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from shardwise.graph.ir import Weighting
from shardwise.graph.trace.result import Capture, Kind
from shardwise.rules.propagation import Site

SCALING = {"mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar", "neg", "_to_copy", "alias", "clone"}
ADDING = {"add.Tensor", "sub.Tensor"}
REDUCING = {"mean", "mean.dim", "sum", "sum.dim_IntList"}

_NEGLIGIBLE = 1e-6  # added to a count, so that an empty mask divides by something


def weighting_of(capture: Capture, sites: Mapping[fx.Node, Site]) -> tuple[Weighting, fx.Node | None]:
    """How to weight the loss, and the node that counts what it is the mean of, if it has one."""
    terms = _terms(capture.loss, sites)
    count = _count(terms[0])
    if count and all(_is_smoothing(term, count.all_input_nodes[0]) for term in terms[1:]):
        return Weighting.TARGETS, count
    weighting, count = Totals(capture, sites).weighting(capture.loss)
    if weighting not in (Weighting.ASSUMED, Weighting.UNEQUAL):
        return weighting, count
    if count := next(filter(None, map(_count, sites)), None):
        return Weighting.MIXED, count
    if any(site.call.name.startswith("nll_loss") and site.call["reduction"] for site in sites.values()):
        return (Weighting.MIXED if weighting is Weighting.ASSUMED else weighting), None
    means = all(term in sites and sites[term].rule.reduction == "mean" for term in terms)
    return Weighting.ROWS if means else weighting, None


def averaged(value: Any) -> fx.Node | None:
    """The tensor of which a scalar result is the mean, times any number."""
    while isinstance(value, fx.Node) and len(value.all_input_nodes) == 1:
        name, (source,) = (
            str(value.target).removeprefix("aten.").removesuffix(".default"),
            value.all_input_nodes,
        )
        if name in ("mean", "mean.dim") and source.meta["val"].ndim:
            return source
        value = source if name in SCALING or name == "detach" else None
    return None


class Totals:
    """What a loss does with the scalars that it has reduced the batch to."""

    def __init__(self, capture: Capture, sites: Mapping[fx.Node, Site]) -> None:
        self._makers = {node: site for site in sites.values() for node in site.results if node}
        fields = (each.node for each in capture.inputs if each.kind is Kind.BATCH)
        self._of_batch = self._downstream(node for node in fields if node.meta["val"].ndim)
        self._trained = self._downstream(each.node for each in capture.inputs if each.requires_grad)

    def weighting(self, loss: fx.Node) -> tuple[Weighting, fx.Node | None]:
        terms, has_others = self.terms(loss)
        quotients = [self._quotient(term) for term in terms]
        if any(self._is_nonlinear(term) for term, found in zip(terms, quotients, strict=True) if not found):
            return Weighting.NONLINEAR, None
        if first := next(filter(None, quotients), None):
            alike = all(each and each[0] is first[0] and self._same(each[1], first[1]) for each in quotients)
            return first if alike else (Weighting.UNEQUAL, None)
        are_sums = terms and not has_others and all(map(self._is_sum, terms))
        return Weighting.SUMS if are_sums else Weighting.ASSUMED, None

    def _downstream(self, sources: Iterable[fx.Node]) -> set[fx.Node]:
        found = set(sources)
        for node, site in self._makers.items():
            if found.intersection(site.operands):
                found.add(node)
        return found

    def terms(self, node: fx.Node) -> tuple[list[fx.Node], bool]:
        """The values from the batch of which `node` is a sum with factors, and whether it has other terms."""
        if node not in self._of_batch:
            return [], True
        if not (site := self._makers.get(node)) or not _is_of_scalars(site):
            return [node], False
        name, own = site.call.name, [each for each in site.operands if each in self._of_batch]
        if name in ADDING:
            parts = list(map(self.terms, site.operands))
            adds_number = len(parts) == 1 and bool(node.args[1] != 0)
            return [term for terms, _ in parts for term in terms], adds_number or any(o for _, o in parts)
        is_linear = name in SCALING | REDUCING or site.call.op.is_view
        if is_linear and len(own) == 1 and (own[0] is site.operands[0] or name == "mul.Tensor"):
            return self.terms(own[0])
        return [node], False

    def maker(self, node: fx.Node) -> fx.Node:
        return self._makers[node].node

    def is_trained(self, node: fx.Node) -> bool:
        return node in self._trained

    def reduction(self, node: fx.Node) -> str | None:
        """How it is reduced to a scalar from a larger tensor, if it is."""
        site = self._makers.get(node)
        return (
            site.rule.reduction if site and not _is_of_scalars(site) and not node.meta["val"].ndim else None
        )

    def divisor(self, node: fx.Node) -> fx.Node | None:
        """If `node` is sums that are divided by a count."""
        return node.all_input_nodes[1] if self._quotient(node) else None

    def _is_sum(self, node: fx.Node) -> bool:
        return self.reduction(node) == "sum"

    def _is_nonlinear(self, node: fx.Node) -> bool:
        """A product with a total that has no gradient may still be a mean, written in another way."""
        if not (site := self._makers.get(node)) or not _is_of_scalars(site):
            return False
        trained = [each for each in site.operands if each in self._trained and each in self._of_batch]
        is_scaled = site.call.name == "mul.Tensor" or trained == list(site.operands[:1])
        return bool(trained) and not (site.call.name in SCALING and len(trained) == 1 and is_scaled)

    def _quotient(self, node: fx.Node) -> tuple[Weighting, fx.Node] | None:
        """The count, if `node` is sums that are divided by one."""
        if count := _count(node):
            return Weighting.COUNTED, count
        site = self._makers.get(node)
        if not site or site.call.name != "div.Tensor" or len(site.operands) != 2 or not _is_of_scalars(site):
            return None
        (terms, has_others), count = self.terms(site.operands[0]), site.operands[1]
        if has_others or count in self._trained or not all(map(self._is_sum, terms)):
            return None
        weighting = Weighting.COUNTED
        while (site := self._makers.get(count)) and _is_of_scalars(site) and len(site.operands) == 1:
            name, numbers = site.call.name, [each for each in count.args[1:] if each is not None]
            limit = {"clamp": 1, "clamp_min": 1, "add.Tensor": _NEGLIGIBLE}.get(name)
            given = count.args[1] if len(numbers) == 1 else None
            if limit and isinstance(given, int | float) and 0 <= given <= limit:
                weighting = Weighting.CLAMPED
            elif name != "_to_copy":
                return None
            count = site.operands[0]
        return (weighting, count) if count in self._of_batch and self._is_sum(count) else None

    def _same(self, first: Any, second: Any, depth: int = 8) -> bool:
        """Whether two values are computed alike from the same inputs."""
        if isinstance(first, fx.Node) and isinstance(second, fx.Node) and first is not second:
            return (
                depth > 0
                and first.op == "call_function"
                and (first.target, first.kwargs, len(first.args))
                == (second.target, second.kwargs, len(second.args))
                and all(self._same(*pair, depth - 1) for pair in zip(first.args, second.args, strict=True))
            )
        return bool(first == second)


def _is_of_scalars(site: Site) -> bool:
    return not any(spec.shape for spec in site.call.operands)


def _terms(node: fx.Node, sites: Mapping[fx.Node, Site]) -> list[fx.Node]:
    """The values of which `node` is a sum with constant factors."""
    if site := sites.get(node):
        name = site.call.name
        # The mean or sum of a scalar is that scalar.
        is_idle = name in REDUCING and not site.call.operands[0].shape
        if is_idle or name in ADDING or (name in SCALING and site.operands == node.args[:1]):
            return [term for operand in site.operands for term in _terms(operand, sites)]
    return [node]


def _count(node: fx.Node) -> fx.Node | None:
    """The divisor, if `node` is a mean cross-entropy as `decompose` writes it."""
    parts = node.all_input_nodes
    if str(node.target) != "aten.div.Tensor" or [part.target for part in parts] != [operator.getitem] * 2:
        return None
    total, count = (part.all_input_nodes[0] for part in parts)
    return parts[1] if total is count and str(total.target).startswith("aten.nll_loss") else None


def _is_smoothing(node: fx.Node, nll: fx.Node) -> bool:
    """Whether `node` is a mean over the same targets as `nll`, as torch writes it for `label_smoothing`."""
    _, target, weight, _, ignore_index = nll.args
    ignored = "eq", _expression(target, 0), ignore_index
    match _expression(node, 4):
        case ("div", ("sum", ("masked_fill", _, mask, 0)), ("sum", ("bitwise_not", same))):
            return weight is None and mask == same == ignored
        case ("div", ("sum", ("masked_fill", _, mask, 0)), ("sum", ("masked_fill", (*taken,), same, 0))):
            return taken[:2] == ["gather", _expression(weight, 0)] and mask == same == ignored
    return False


def _expression(value: Any, depth: int) -> Any:
    """The operators that led to a value, as nested tuples of a name and arguments, without the views."""
    while isinstance(value, fx.Node) and str(value.target) == "aten.view.default":
        value = value.args[0]
    if not (depth and isinstance(value, fx.Node) and str(value.target).startswith("aten.")):
        return value
    return str(value.target).split(".")[1], *(_expression(each, depth - 1) for each in value.args)
