"""Fused attention, on the CPU and on CUDA: by rows, by heads, or round a ring.

[Note: ring attention] Each rank keeps its queries, and the keys and values pass from rank to rank (Liu et
al., 2023). The operator's own kernel runs on each block, and the blocks' outputs are weighted by their
log-sum-exps. In backward the gradients of the keys and values travel with them.

[Note: balancing a causal ring] The last rank's queries would see every key, and the first rank's few. So the
sequence is first cut into twice as many parts as there are ranks, and rank r takes the r-th from each end.
Every step of the ring then gives each rank the same work.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.operators import named_arguments, parameters
from shardwise.layout import Move, ShardSpec
from shardwise.rules.call import Call, Spec, mapped
from shardwise.rules.local import Share
from shardwise.rules.registry import family, replicated
from shardwise.rules.rule import Exchange, ExchangeKind, Kernel, Rule, Traffic, line, parse

# --- The rule ---

_GRADS, _MASKS = ("grad_out", "grad_out_"), ("attn_mask", "attn_bias")
_QUERY_LIKE = ("query", *_GRADS, "out", "logsumexp")


@family(
    """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    """
)
def _attention(call: Call) -> Rule:
    """`b` is the batch, `h` the key and value heads, and `g` the query heads that share each of those."""
    # A fused kernel numbers its dropout draws by local position, so they would depend on the split.
    if call["dropout_p"] or call.named.get("return_debug_mask") or call["query"].ndim != 4:
        return replicated(call)
    # A causal mask counts queries from 0, and CUDA kernels pad `logsumexp` along them.
    rule = _rule(call, "q" if "for_cpu" in call.name and not call["is_causal"] else "_", "_", _attend)
    if not _suits_a_ring(call):
        return rule
    ring = _rule(call, "q", "k", _ring_backward if "out" in call.named else _ring_forward)
    kind = ExchangeKind("ring attention", "keys", Move.ALL_TO_ALL, "cp")
    return replace(rule, exchange=Exchange(ring, "q", "k", _traffic, kind))


def _rule(call: Call, rows: str, keys: str, kernel: Kernel) -> Rule:
    queries = ["b", "(h g)", rows, "_"]

    def term(name: str, spec: Spec) -> list[str]:
        if name in _MASKS:  # broadcast from the right
            return queries[4 - spec.ndim :]
        if name in ("key", "value"):
            return ["b", "h", keys, "_"]
        return queries[: spec.ndim] if name in _QUERY_LIKE else ["*"]

    # Each gradient lies as its operand does. What else the kernels return is bookkeeping.
    backward = "out" in call.named
    returned = dict(enumerate(("query", "key", "value", "attn_bias") if backward else ("out", "logsumexp")))
    operands = map(term, call.operand_names, call.operands)
    results = map(term, (returned.get(position, "") for position in call.result_positions), call.results)
    propagation = f"linear {call.operand_names[0]}" if backward else "linear value -> 0"
    return parse(call, line(operands, results, propagation), kernel)


def _suits_a_ring(call: Call) -> bool:
    """Not if the log-sum-exps are padded or left out, or if the mask is to have a gradient."""
    queries, is_backward = call["query"].shape[2], "out" in call.named
    logsumexp = call["logsumexp"] if is_backward else call.results[1]
    if call["is_causal"] and queries != call["key"].shape[2]:
        return False
    return logsumexp.shape[2:3] == (queries,) and not (is_backward and len(call.results) > 3)


def _traffic(call: Call, held: Sequence[float]) -> Traffic:
    sizes = dict(zip(call.operand_names, held, strict=False))
    queries, keys, is_backward = sizes["query"], sizes["key"] + sizes["value"], "out" in call.named
    balancing = 4 * queries + 2 * keys if is_backward else 2 * queries + keys
    calls = 7 if is_backward else 4
    if is_backward:  # The keys' gradients travel in float32.
        keys *= 1 + max(1, 4 // call["key"].dtype.itemsize)
    return Traffic(balancing, calls, keys) if call["is_causal"] else Traffic(0, 0, keys)


def _attend(share: Share, *args: Any, **kwargs: Any) -> Any:
    """The kernels follow every stride but the last, so a piece is copied only if that one is not 1."""

    def packed(value: Any) -> Any:
        return value.contiguous() if isinstance(value, Tensor) and value.stride()[-1:] != (1,) else value

    return share.op(*map(packed, args), **{name: packed(value) for name, value in kwargs.items()})


# --- The ring. Its tensors have the sequence first: [positions, batch, heads, ...]. ---

Parts = Sequence[Sequence[range]]
"""The positions that each rank holds, in order."""

_ABSORBING = 64
"""Beside a mask's number whose last digit is worth this much, such as -1e9, the scores are rounded away."""


class _Ring:
    """One rank's part in one call. See [Note: ring attention]."""

    def __init__(self, share: Share, args: Any, kwargs: Any) -> None:
        assert share.group is not None
        self._share, self._group, self.named = share, share.group, named_arguments(share.op, args, kwargs)
        self._rank, self._size = share.group.rank, share.group.world_size
        self._given: Parts = [[span] for span in share.spans("k")]
        self._keys = self._given
        self._queries: Sequence[range] = [range(self.named["query"].shape[2])]
        self.mask = next((self.named[name] for name in _MASKS if self.named.get(name) is not None), None)
        self._is_causal = self.named["is_causal"]
        if self._is_causal:
            self._queries = share.spans("q")[self._rank : self._rank + 1]
        if self._is_causal and self.mask is None:  # See [Note: balancing a causal ring].
            parts = ShardSpec.balanced(share.length("k"), 2 * self._size).ranges
            self._keys = [[parts[rank], parts[-1 - rank]] for rank in range(self._size)]
            self._queries = self._keys[self._rank]

    def bring(self, *tensors: Tensor) -> Tensor:
        """Side by side, at the positions that this rank computes with."""
        moved = [each.movedim(2, 0) for each in tensors]
        return self._resharded(torch.cat(moved, -1) if len(moved) > 1 else moved[0], self._given, self._keys)

    def give_back(self, tensor: Tensor) -> Tensor:
        return self._resharded(tensor, self._keys, self._given).movedim(0, 2)

    def steps(self, keys: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Each rank's keys in turn, with that rank. The next arrive while the caller computes."""
        for step in range(self._size):
            owner, is_last = (self._rank - step) % self._size, step == self._size - 1
            following, handle = (keys, None) if is_last else self.pass_on(keys, owner, async_op=True)
            yield keys, owner
            if handle:
                handle.wait()
            keys = following

    def pass_on(self, tensor: Tensor, owner: int, *, async_op: bool) -> tuple[Tensor, Any]:
        """Sends what goes with `owner`'s keys to the next rank. NCCL orders an all-to-all's messages."""
        lengths = [sum(map(len, each)) for each in self._keys]
        sent, received = [0] * self._size, [0] * self._size
        sent[(self._rank + 1) % self._size], received[self._rank - 1] = len(tensor), lengths[owner - 1]
        arrived = tensor.new_empty(lengths[owner - 1], *tensor.shape[1:])
        counts: dict[str, Any] = {"counts": sent, "output_counts": received, "at_most": max(lengths)}
        return arrived, self._group.all_to_all(arrived, tensor.contiguous(), **counts, async_op=async_op)

    def blocks(self, owner: int) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
        """The queries and keys of each that is not all masked, with the arguments that differ for it."""
        if 0 in self.named["query"].shape[:2]:
            return
        pairs = itertools.product(_with_slices(self._queries), _with_slices(self._keys[owner]))
        for (queries, rows), (keys, columns) in pairs:
            if self._is_causal and keys.start > queries.start:
                continue
            changes = {
                "is_causal": self._is_causal and keys == queries,
                "max_q": len(queries),
                "max_k": len(keys),
            }
            if self.mask is not None:
                changes |= dict.fromkeys(_MASKS, _columns_of(self.mask, keys))
            yield rows, columns, changes

    def call(self, changes: dict[str, Any], **tensors: Tensor) -> Any:
        named = self.named | changes | {name: each.movedim(0, 2) for name, each in tensors.items()}
        if "efficient" in self._share.call.name and "logsumexp" in tensors:
            named["logsumexp"] = torch.nn.functional.pad(named["logsumexp"], (0, -changes["max_q"] % 32))
        elif "logsumexp" in tensors and "for_cpu" not in self._share.call.name:
            named["logsumexp"] = named["logsumexp"].contiguous()
        own = parameters(self._share.op)
        args = [named[each.name] for each in own if not each.keyword_only]
        return _attend(
            self._share, *args, **{each.name: named[each.name] for each in own if each.keyword_only}
        )

    def _resharded(self, tensor: Tensor, old: Parts, new: Parts) -> Tensor:
        if old is new:
            return tensor
        places = dict(_with_slices(old[self._rank]))
        outgoing = [list(_overlaps(places, theirs)) for theirs in new]
        incoming = [[each for _, each in _overlaps(theirs, new[self._rank])] for theirs in old]
        pieces = [
            tensor[places[own]][each.start - own.start : each.stop - own.start]
            for own, each in itertools.chain(*outgoing)
        ]
        spans = list(itertools.chain(*incoming))
        arrived = tensor.new_empty(sum(map(len, spans)), *tensor.shape[1:])
        self._group.all_to_all(
            arrived,
            torch.cat([tensor[:0], *pieces]).contiguous(),
            counts=[sum(len(each) for _, each in theirs) for theirs in outgoing],
            output_counts=[sum(map(len, theirs)) for theirs in incoming],
            at_most=max(sum(map(len, each)) for each in old),
        )
        in_order = sorted(_with_slices(spans), key=lambda pair: pair[0].start)
        is_in_order = [span for span, _ in in_order] == spans
        return arrived if is_in_order else torch.cat([arrived[place] for _, place in in_order])


def _with_slices(spans: Sequence[range]) -> list[tuple[range, slice]]:
    """Those that are not empty, each with where it lies once they are laid end to end."""
    starts = itertools.accumulate(map(len, spans), initial=0)
    return [
        (span, slice(start, start + len(span))) for span, start in zip(spans, starts, strict=False) if span
    ]


def _overlaps(ours: Any, theirs: Sequence[range]) -> Iterator[tuple[range, range]]:
    """Each of our spans, with each part of it that is theirs too."""
    for own, other in itertools.product(ours, theirs):
        if both := range(max(own.start, other.start), min(own.stop, other.stop)):
            yield own, both


def _columns_of(mask: Tensor, keys: range) -> Tensor:
    """CUDA's kernels need each row to begin at a multiple of 16 elements."""
    if mask.shape[-1] == 1:
        return mask
    block = mask[..., keys.start : keys.stop]
    if mask.is_cpu:
        return block
    padded = torch.nn.functional.pad(_distinct_rows(block), (0, -len(keys) % 16))
    return padded[..., : len(keys)].expand(block.shape)


def _distinct_rows(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-1])]


def _under_mask(logsumexp: Tensor, changes: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A block's true log-sum-exps, and the factors that rounding has dropped from their sums.

    For a query that sees no key, a kernel gives zero. For one whose scores the mask absorbs, it averages the
    least masked keys, and gives the mask's number however many those are.
    """
    mask = _distinct_rows(changes[_MASKS[0]])
    mask = mask.expand(*mask.shape[:-1], changes["max_k"])
    if changes["is_causal"]:
        later = mask.new_ones(changes["max_q"], changes["max_k"], dtype=torch.bool).triu_(1)
        mask = mask.masked_fill(later, -math.inf)
    greatest = mask.amax(-1, keepdim=True)
    ties = (mask == greatest).sum(-1, keepdim=True, dtype=logsumexp.dtype)
    is_absorbed = logsumexp < -_ABSORBING / torch.finfo(logsumexp.dtype).eps
    return logsumexp.masked_fill(greatest == -math.inf, -math.inf), torch.where(is_absorbed, ties, 1)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _ring_forward(share: Share, *args: Any, **kwargs: Any) -> Any:
    ring = _Ring(share, args, kwargs)
    query, widths = ring.bring(ring.named["query"]), [ring.named[name].shape[-1] for name in ("key", "value")]
    zeros = functools.partial(query.new_zeros, dtype=_wide(query))
    # A running softmax over the blocks: the greatest log-sum-exp, and two sums that are relative to it.
    greatest = zeros(*query.shape[:3], 1).fill_(-math.inf)
    total, output = torch.zeros_like(greatest), zeros(*query.shape[:3], widths[1])
    others = mapped(lambda each: _zeros_for(each, query), share.call.output[2:])
    for held, owner in ring.steps(ring.bring(ring.named["key"], ring.named["value"])):
        for rows, columns, changes in ring.blocks(owner):
            key, value = held[columns].split(widths, -1)
            block, logsumexp, *others = ring.call(changes, query=query[rows], key=key, value=value)
            logsumexp = logsumexp.flatten(2)[..., : changes["max_q"], None]
            factor = None
            if ring.mask is not None:
                logsumexp, factor = _under_mask(logsumexp, changes)
            logsumexp = logsumexp.movedim(2, 0)
            now = torch.maximum(greatest[rows], logsumexp)
            base = now.masked_fill(now == -math.inf, 0)
            earlier = (greatest[rows] - base).exp()
            weight = (logsumexp - base).exp() * (1 if factor is None else factor.movedim(2, 0))
            output[rows].mul_(earlier).addcmul_(block.movedim(2, 0).masked_fill_(weight == 0, 0), weight)
            total[rows].mul_(earlier).add_(weight)
            greatest[rows] = now
    is_blind = total == 0
    output = ring.give_back(output.div_(total.masked_fill(is_blind, 1)).to(query.dtype))
    logsumexp = ring.give_back((greatest + total.log()).masked_fill_(is_blind, 0))
    return output, logsumexp.reshape(share.result_shapes[1]), *others


def _zeros_for(result: Any, like: Tensor) -> Any:
    return like.new_zeros(result.shape, dtype=result.dtype) if isinstance(result, Spec) else result


def _ring_backward(share: Share, *args: Any, **kwargs: Any) -> Any:
    ring = _Ring(share, args, kwargs)
    queries = {name: ring.bring(ring.named[name]) for name in _QUERY_LIKE if name in ring.named}
    keys, widths = (
        ring.bring(ring.named["key"], ring.named["value"]),
        [ring.named[n].shape[-1] for n in ("key", "value")],
    )
    of_query, of_keys = (each.new_zeros(each.shape, dtype=_wide(each)) for each in (queries["query"], keys))
    arriving, handle = of_keys, None
    for held, owner in ring.steps(keys):
        of_keys = held.new_zeros(held.shape, dtype=_wide(held))
        for rows, columns, changes in ring.blocks(owner):
            key, value = held[columns].split(widths, -1)
            found = ring.call(
                changes, key=key, value=value, **{name: each[rows] for name, each in queries.items()}
            )
            for total, term in zip(
                [of_query[rows], *of_keys[columns].split(widths, -1)], found, strict=False
            ):
                if term is not None:
                    total.add_(term.movedim(2, 0))
        if handle:
            handle.wait()
        arriving, handle = ring.pass_on(of_keys.add_(arriving), owner, async_op=True)
    if handle:
        handle.wait()
    found = (
        ring.give_back(of_query.to(keys.dtype)),
        *ring.give_back(arriving.to(keys.dtype)).split(widths, -1),
    )
    wanted = share.call.output
    return *(each if spec else None for each, spec in zip(found, wanted, strict=False)), *wanted[3:]
