"""Which samples come when: the shuffled order of an epoch, and DALI's way of sharding as a batch sampler."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch.distributed as dist
from torch.utils.data import Sampler, default_collate

from shardwise._utils.arguments import check_choice, integer
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.launchers import launched
from shardwise.comm.world import current_world, has_joined
from shardwise.data.collate import Collate
from shardwise.data.rows import emptied, mark_rows
from shardwise.errors import UsageError

# --- The shuffled order of an epoch, computed where it is needed instead of kept in a table ---


_ROUNDS = 12
_BLOCK = 8192  # Positions that are worked out at once, since NumPy's calls cost more than their work.

_Words = npt.NDArray[Any]


def shuffled(positions: range, size: int, seed: int, epoch: int) -> list[int]:
    """The samples at `positions` of a permutation of `range(size)`."""
    samples: list[int] = []
    for start in range(positions.start - positions.start % _BLOCK, positions.stop, _BLOCK):
        samples += _block(start, size, seed, epoch)[max(positions.start - start, 0) : positions.stop - start]
    return samples


@functools.lru_cache(maxsize=8)
def _block(start: int, size: int, seed: int, epoch: int) -> list[int]:
    """A Feistel network permutes the next even power of two, and whatever lands outside the range goes
    through again (Black and Rogaway, 2002).
    """
    half = max(1, -(-(size - 1).bit_length() // 2))
    base = _mix(_mix(np.full(_ROUNDS, seed % 2**64, np.uint64)) + epoch)
    keys = _mix(base + np.arange(_ROUNDS, dtype=np.uint64))
    samples = np.arange(start, min(start + _BLOCK, size), dtype=np.uint64)
    outside = np.ones(len(samples), dtype=bool)
    while outside.any():
        left, right = samples[outside] >> half, samples[outside] & (1 << half) - 1
        for key in keys:
            left, right = right, (left + _mix(right ^ key)) & (1 << half) - 1
        samples[outside] = left << half | right
        outside = samples >= size
    return list(samples.tolist())


def _mix(words: _Words) -> _Words:
    """SplitMix64's finaliser."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words ^= words >> 30
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    words ^= words >> 31
    return words


# --- Sharding ---


class ShardSampler(Sampler[list[int]]):
    """Lists of indices from one shard of `size` samples. One `for` is one epoch.

    Of N samples in S shards, shard s is [⌊sN/S⌋, ⌊(s+1)N/S⌋). In epoch e the sampler reads shard
    (shard_id + e) mod S. All shards take the same number of steps.

    Args:
        batch_size: For this shard alone.
        shard_id, num_shards: By default the global rank and the world size.
        pad_last_batch: Fills by repeating the shard's last sample, instead of by reading on.
        stick_to_shard: Reads shard `shard_id` in every epoch, and wraps round within it.
        last_batch_policy: "fill" makes every batch whole. "partial" leaves the filling out, so a short
            shard's last batch may be empty. "drop" stops at the last step that is whole in every shard.
        shuffle: Reorders all the samples in each epoch, or with `stick_to_shard` those within the shard.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        *,
        shard_id: int | None = None,
        num_shards: int | None = None,
        pad_last_batch: bool = False,
        stick_to_shard: bool = False,
        last_batch_policy: str = "fill",
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        if shard_id is None or num_shards is None:
            shard_id, num_shards = _default_shard(shard_id, num_shards)
        self.size, self.batch_size = integer("size", size, 0), integer("batch_size", batch_size)
        self.shard_id, self.num_shards = integer("shard_id", shard_id, 0), integer("num_shards", num_shards)
        self._pads, self._sticks = pad_last_batch, stick_to_shard
        self._policy = str(last_batch_policy).lower()
        self._shuffle, self._seed = shuffle, integer("seed", seed, None)
        check_choice("last_batch_policy", self._policy, ("fill", "partial", "drop"))
        if shard_id >= num_shards:
            raise UsageError(
                f"shard_id={shard_id} is none of {num_shards} shards. Use 0 to {num_shards - 1}."
            )
        if size < num_shards:
            raise UsageError(f"{size} samples are too few for {num_shards} shards. Each shard needs one.")
        if not len(self):
            raise UsageError(
                f"The smallest shard has {size // num_shards} samples, so last_batch_policy='drop' leaves no "
                f"batch of {batch_size}. Use a smaller batch_size, or 'fill' or 'partial'."
            )
        self.set_epoch(0)

    def __len__(self) -> int:
        """The steps of an epoch."""
        if self._policy == "drop":
            return self.size // (self.num_shards * self.batch_size)
        return -(-self.size // (self.num_shards * self.batch_size))

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self._current = self._next
        self._next += 1
        for step in range(len(self)):
            yield self._batch(epoch, step)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next `for`, as when resuming. Otherwise they count up from 0."""
        self._current = self._next = integer("epoch", epoch, 0)

    def is_padding(self, step: int) -> list[bool]:
        """For each sample of batch `step` in the latest `for`, whether it only fills the batch."""
        own, missing = self._positions(self._current, range(len(self))[step])
        return [False] * len(own) + [True] * missing

    @staticmethod
    def collate_fn(dataset: Any, collate_fn: Collate = default_collate) -> Collate:
        """A DataLoader's `collate_fn` that turns an empty list, which "partial" may give, into no rows."""
        return functools.partial(_collate_or_empty, dataset, collate_fn)

    def _shard(self, epoch: int) -> range:
        shard = self.shard_id if self._sticks else (self.shard_id + epoch) % self.num_shards
        return range(shard * self.size // self.num_shards, (shard + 1) * self.size // self.num_shards)

    def _positions(self, epoch: int, step: int) -> tuple[range, int]:
        """The shard's own part of a batch, and how many samples fill it."""
        own = self._shard(epoch)[step * self.batch_size : (step + 1) * self.batch_size]
        return own, self.batch_size - len(own) if self._policy == "fill" else 0

    def _batch(self, epoch: int, step: int) -> list[int]:
        shard = self._shard(epoch)
        ring = shard if self._sticks else range(self.size)

        def samples_at(positions: range) -> list[int]:
            if not self._shuffle:
                return list(positions)
            within = range(positions.start - ring.start, positions.stop - ring.start)
            return [ring[index] for index in shuffled(within, len(ring), self._seed, epoch)]

        own, missing = self._positions(epoch, step)
        batch = samples_at(own)
        if self._pads:
            return batch + samples_at(shard[-1:]) * missing
        # A short shard ends at most one sample early, so only the last batch is ever filled.
        for beyond in range(shard.stop, shard.stop + missing):
            at = (beyond - ring.start) % len(ring)
            batch += samples_at(ring[at : at + 1])
        return batch


def _default_shard(shard_id: int | None, num_shards: int | None) -> tuple[int, int]:
    rank, world_size = _global_rank()
    if shard_id is None and num_shards not in (None, 1, world_size):
        raise UsageError(f"The job has {world_size} ranks, so num_shards={num_shards} needs a shard_id too.")
    num_shards = world_size if num_shards is None else num_shards
    return rank % num_shards if shard_id is None else shard_id, num_shards


def _collate_or_empty(dataset: Any, collate_fn: Collate, samples: list[Any]) -> Any:
    return collate_fn(samples) if samples else emptied(mark_rows(collate_fn([dataset[0]]), 1))


def _global_rank() -> tuple[int, int]:
    """The rank among all hosts, and the world size. It does not wait for the other ranks."""
    if has_joined():
        world = current_world(DEFAULT_TIMEOUT)
        return world.rank, world.size
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launch = launched()
    return launch.rank, launch.size
