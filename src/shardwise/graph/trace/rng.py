"""Rewrites torch's random operators as pure ones, whose values depend only on a seed and an index.

[Note: Pure random operators]
A value is a hash of a seed, a site (which random call of the step this is) and the element's index
in the whole tensor. So recomputation draws the same values, replicas agree, shards differ, and the
result does not depend on the mesh. The hash is SplitMix64, with the index as its counter.

Both operators, `dropout_mask` and `uniform`, end in the same two arguments:

- `size`: the shape of the whole tensor.
- `indices`: empty for the whole tensor, which is how capture calls them. For a shard, one entry per
  dimension: the global positions wanted, as from `layout.local.local_indices`, or None for all.
  The result then has `len(indices[d])` elements along dimension `d`.

`seed` is a 0-d int64 tensor, equal on all ranks, and the result lies on its device. To shard one of
these operators, leave `size` alone and fill in `indices`: every layout without a partial is free.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.operators import Operator, named_arguments
from shardwise._utils.rng import cpu_generator, fork
from shardwise.errors import UsageError
from shardwise.graph.trace.diagnosis import Untraceable

# --- The pure operators ---


@torch.library.custom_op("shardwise::dropout_mask", mutates_args=())
def dropout_mask(
    seed: Tensor, site: int, p: float, size: Sequence[int], indices: Sequence[Tensor | None]
) -> Tensor:
    """A bool mask, False (dropped) with probability `p`. See [Note: Pure random operators]."""
    return _bits(seed, site, size, indices, 53) >= round(p * 2**53)


@torch.library.custom_op("shardwise::uniform", mutates_args=())
def uniform(
    seed: Tensor, site: int, dtype: torch.dtype, size: Sequence[int], indices: Sequence[Tensor | None]
) -> Tensor:
    """Values uniform between 0 and 1, both excluded. See [Note: Pure random operators]."""
    # Odd multiples of eps/2 are exact in `dtype`, so none rounds to 1 and a logarithm is always finite.
    steps = round(1 / torch.finfo(dtype).eps)
    return _bits(seed, site, size, indices, steps.bit_length() - 1).to(dtype).add_(0.5).div_(steps)


@dropout_mask.register_fake
def _(seed: Tensor, site: int, p: float, size: Sequence[int], indices: Sequence[Tensor | None]) -> Tensor:
    return seed.new_empty(_local_shape(size, indices), dtype=torch.bool)


@uniform.register_fake
def _(
    seed: Tensor, site: int, dtype: torch.dtype, size: Sequence[int], indices: Sequence[Tensor | None]
) -> Tensor:
    return seed.new_empty(_local_shape(size, indices), dtype=dtype)


def _local_shape(size: Sequence[int], indices: Sequence[Tensor | None]) -> list[int]:
    if indices and len(indices) != len(size):
        raise UsageError(f"Give no indices, or one entry for each dimension of {size}, not {len(indices)}.")
    held = indices or [None] * len(size)
    return [length if index is None else index.shape[0] for length, index in zip(size, held, strict=True)]


def _signed(value: int) -> int:
    """Torch has little unsigned arithmetic, but int64 wraps round to the same bits."""
    return (value + 2**63) % 2**64 - 2**63


_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def _bits(
    seed: Tensor, site: int, size: Sequence[int], indices: Sequence[Tensor | None], bits: int
) -> Tensor:
    """For each element wanted, a random integer of `bits` bits."""
    shape = _local_shape(size, indices)
    state = _mix(_mix(seed + _signed(_GAMMA)) + _signed(site * _GAMMA))
    stride = _GAMMA
    for dim in reversed(range(len(size))):
        index = indices[dim] if indices else None
        index = torch.arange(size[dim], device=seed.device) if index is None else index.to(seed)
        state = state + (index * _signed(stride)).view(shape[dim], *[1] * (len(size) - dim - 1))
        stride *= size[dim]
    return _shift(_mix(state), 64 - bits)


def _mix(state: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        state.bitwise_xor_(_shift(state, shift)).mul_(multiplier)
    return state.bitwise_xor_(_shift(state, 31))


def _shift(state: Tensor, by: int) -> Tensor:
    """A right shift that brings in zeros, not the sign."""
    return (state >> by).bitwise_and_(2 ** (64 - by) - 1)


# --- RNG rewriting: torch's random operators in terms of the pure ones ---

aten = torch.ops.aten

_FIRST_SITE_SEED = 0x5A4D_0000_0000_0000  # far from any seed that a person would choose


def counting_sites() -> AbstractContextManager[None]:
    """Keeps the number of the next random site as the seed of torch's generator.

    `torch.utils.checkpoint` rewinds that generator before it recomputes. So a recomputed site gets
    its first number again, in exactly the cases where eager code would draw the same values again.
    """
    return fork([cpu_generator()], _FIRST_SITE_SEED)


def _next_site() -> int:
    site = cpu_generator().initial_seed() - _FIRST_SITE_SEED
    if not 0 <= site < 2**32:
        raise Untraceable("it seeds the random generator during the step", "Seed it once, before training")
    cpu_generator().manual_seed(_FIRST_SITE_SEED + site + 1)
    return site


@dataclass(frozen=True)
class _Draw:
    """One call of a random operator: its site, the tensor that it asks for, and its arguments by name."""

    seed: Tensor
    site: int
    size: Sequence[int]
    dtype: torch.dtype
    given: dict[str, Any]

    def mask(self, p: float) -> Tensor:
        return dropout_mask(self.seed, self.site, p, self.size, [])  # type: ignore[no-any-return]

    def uniform(self, dtype: torch.dtype) -> Tensor:
        return uniform(self.seed, self.site, dtype, self.size, [])  # type: ignore[no-any-return]

    def unit(self) -> Tensor:
        # Half precision would cut the tails off whatever is computed from these.
        return self.uniform(torch.promote_types(self.dtype, torch.float32))


def _bernoulli(draw: _Draw) -> Tensor:
    p = draw.given.get("p", draw.given["self"])
    return draw.unit() < p if isinstance(p, Tensor) else draw.mask(1 - p)


def _uniform(draw: _Draw) -> Tensor:
    low, high = draw.given.get("from", 0), draw.given.get("to", 1)
    unit = draw.uniform(draw.dtype)
    return unit if (low, high) == (0, 1) else unit * (high - low) + low


def _normal(draw: _Draw) -> Tensor:
    standard = torch.erfinv(draw.unit() * 2 - 1) * math.sqrt(2)
    return standard * draw.given.get("std", 1) + draw.given.get("mean", 0)  # type: ignore[no-any-return]


def _exponential(draw: _Draw) -> Tensor:
    return draw.unit().log() / -draw.given["lambd"]  # type: ignore[no-any-return]


def _integers(draw: _Draw) -> Tensor:
    low, high = draw.given.get("low", 0), draw.given["high"]
    return (draw.uniform(torch.float64) * (high - low)).long() + low  # type: ignore[no-any-return]


def _permutation(draw: _Draw) -> Tensor:
    return draw.uniform(torch.float64).argsort()


_DISTRIBUTIONS: dict[object, Callable[[_Draw], Tensor]] = {
    **dict.fromkeys((aten.bernoulli, aten.bernoulli_), _bernoulli),
    **dict.fromkeys((aten.rand, aten.rand_like, aten.uniform, aten.uniform_), _uniform),
    **dict.fromkeys((aten.randn, aten.randn_like, aten.normal, aten.normal_), _normal),
    **dict.fromkeys((aten.exponential, aten.exponential_), _exponential),
    **dict.fromkeys((aten.randint, aten.randint_like), _integers),
    aten.randperm: _permutation,
}


def is_random(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call draws from a generator. Attention is tagged as random even without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = named_arguments(op, args, kwargs)
    switches = ("dropout_p", "dropout", "train", "training")
    return all(given.get(switch) not in (0, False) for switch in switches)


def rewrite_random_op(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], seed: Tensor) -> Any:
    """What `op` returns, drawn from `seed` and the next site."""
    given = named_arguments(op, args, kwargs)
    if given.get("generator") is not None:
        raise Untraceable(f"{op} draws from a generator of its own", "Leave `generator` out")
    site = _next_site()
    if op is aten.native_dropout.default:
        tensor, p = given["input"], given["p"]
        mask = dropout_mask(seed, site, p, tensor.shape, []).to(tensor.device)
        return tensor * mask * (0.0 if p == 1 else 1 / (1 - p)), mask

    # Torch's own operator says what the result looks like. Its node is left dead, and dropped.
    target = given.get("out", given["self"] if torch.Tag.inplace in op.tags else None)
    like = op(*args, **kwargs) if target is None else target
    distribution = _DISTRIBUTIONS.get(op.overloadpacket)
    if distribution is None or like.is_complex():
        raise Untraceable(
            f"{op} is random in a way that ranks and recomputation could not repeat",
            "Build it from `torch.rand` or `torch.randn`, or draw it in the data loader",
        )
    values = distribution(_Draw(seed, site, like.shape, like.dtype, given)).to(like.device, like.dtype)
    if target is not None:
        return target.copy_(values)
    # Later views were chosen for the strides that torch's operator gives.
    return values if like.is_contiguous() else torch.empty_like(given["self"], dtype=like.dtype).copy_(values)
