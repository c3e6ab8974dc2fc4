"""Finds the parameters that a checkpoint may leave out, and checks the model's own when it is loaded.

They go by their values, since a write through a plain parameter's `.data` leaves no other trace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shardwise.checkpoint.errors import LOAD, first_few, raise_on_all_ranks
from shardwise.checkpoint.frozen import Frozen, add_checksums, checksum_of, frozen_in
from shardwise.checkpoint.rank_tree import decide_on_rank_0
from shardwise.checkpoint.tensors import TensorMeta
from shardwise.comm.communicator import compare
from shardwise.errors import CheckpointError
from shardwise.run.checkpointing.huggingface import has_trained_copy
from shardwise.run.checkpointing.packing import shards_like
from shardwise.state.param import ShardedParam
from shardwise.state.quantised import differing
from shardwise.state.sharded_state import ShardedState

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint


class FrozenParams:
    """Every rank must make the same calls."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self._comm = state, state.axes.everyone
        self._initial = {
            param: self._term(param)
            for param in state.params
            if not (param.parameter.requires_grad or has_trained_copy(param.name))
        }
        """This rank's term of each checksum, as the run began."""
        self._initial_quantised = self.quantised = state.quantised.fingerprints()
        """As `find_lost_write` last saw them."""

    def find_lost_write(self, label: str) -> str | None:
        """Says which quantised weight has changed on any rank. No checkpoint or export holds one."""
        if not self.quantised:
            return None
        self.quantised = self._state.quantised.fingerprints()
        everyones = compare(self._comm, differing(self._initial_quantised, self.quantised)[:1], label)
        if names := max(everyones):
            return (
                f"{names[0]} is quantised, and the change to it since sw.distribute cannot be saved. Make "
                "that change before sw.distribute."
            )
        return None

    def unchanged(self, label: str) -> dict[str, Frozen]:
        """Those that are frozen, and have the values with which they began frozen."""
        params = list(self._initial)
        initial = self._add_up(label, params, self._initial.__getitem__)
        return {
            param.plain_name: Frozen(TensorMeta(param.dtype, tuple(param.shape)), now)
            for param, before, now in zip(params, initial, self._add_up(label, params), strict=True)
            if now == before and not param.parameter.requires_grad
        }

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises unless the model has the values that the checkpoint leaves out."""
        saved = frozen_in(checkpoint.values["model"])
        params = [param for param in self._state.params if param.plain_name in saved]
        ours = dict(zip((param.plain_name for param in params), self._add_up(LOAD, params), strict=True))
        with raise_on_all_ranks(self._comm, LOAD):
            names = differing(
                self._state.quantised.fingerprints(), checkpoint.values["model"].get("quantised", {})
            )
            if names := names + [name for name in ours if ours[name] != saved[name].checksum]:
                raise CheckpointError(
                    f"{checkpoint.path} leaves out frozen parameters, and this model has other values for "
                    f"{first_few(names, 3)}. Build it as the run that saved it did: from the same pretrained "
                    "weights, in the same type and quantisation, and with the same seed for random ones."
                )

    def _term(self, param: ShardedParam) -> int:
        is_first = param.sharding.is_first if param.sharding else self._comm.rank == 0
        return checksum_of(shards_like(param, param.local)) if is_first else 0

    def _add_up(
        self, label: str, params: Sequence[ShardedParam], term: Callable[[ShardedParam], int] | None = None
    ) -> list[int]:
        if not params:
            return []
        checksums: list[int] = decide_on_rank_0(
            self._comm,
            label,
            lambda: list(map(term or self._term, params)),
            lambda earlier, later: list(map(add_checksums, zip(earlier, later, strict=True))),
        )
        return checksums
