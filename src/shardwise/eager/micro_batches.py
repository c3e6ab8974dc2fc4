"""Calls `loss_fn` once for each micro-batch of a global batch. See [Note: micro-batches].

Each call starts from the same batch, weights, buffers and generators, so `loss_fn` changes those once. All
but the last are given a copy of the batch.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import leaves_behind, version
from shardwise._torch.tree import map_tensors
from shardwise.eager.engine import EagerEngine
from shardwise.eager.repeat_check import RepeatCheck
from shardwise.eager.snapshot import modules_behind
from shardwise.engine.batch_aliases import check_separate
from shardwise.engine.batch_group import BatchGroup, MicroBatchGroup, across_micro_batches
from shardwise.engine.batch_tensor import from_local, local_of, shard_spec, term_of_sum
from shardwise.layout import ShardSpec


class MicroBatches:
    """Those of one step."""

    def __init__(
        self, engine: EagerEngine, check: RepeatCheck, whole: BatchGroup, rows: ShardSpec, count: int
    ) -> None:
        self._engine, self._check, self._whole = engine, check, whole
        self._groups = [MicroBatchGroup(whole, rows, count, index) for index in range(count) if count > 1]
        self._copies: dict[str, tuple[Tensor, Tensor, int]] = {}
        """For each field of the batch: itself, the current copy, and the version with which that began."""
        self._leaves: list[Tensor] | None = None
        self._terms = defaultdict[Tensor, list[Tensor]](list)

    def calls(
        self, loss_fn: Callable[..., Any], batch: Any, *, is_training: bool
    ) -> Iterator[tuple[BatchGroup, Any, bool]]:
        """Each one's group and batch, and whether it is the last."""
        engine, whole, groups = self._engine, self._whole, self._groups
        if not groups:
            yield whole, batch, True
            return
        snapshots = engine.snapshots_of_modules(loss_fn)
        # A model that the script has dropped may linger on only some ranks.
        modules = {*engine.state.model.modules(), *modules_behind(loss_fn)}
        writes = [
            each.param_writes for each in engine.open_engines if is_training and each.state.model in modules
        ]
        for each in writes:
            each.begin()
        self._check.begin(loss_fn, modules)
        try:
            for group in groups:
                for each in writes if group is not groups[0] else ():
                    each.undo(engine.exchange)
                for snapshot in snapshots:
                    if snapshot.has_lost_values:
                        raise across_micro_batches("A write to a large buffer")
                    snapshot.restore()
                whole.current, whole.has_summed_activations, self._copies = group, False, {}
                is_last = group is groups[-1]
                yield group, batch if is_last else map_tensors(self._copy, batch, "batch"), is_last
                self._check_writes()
                self._check_decisions(group)
                self._check.after_call(group, is_first=group is groups[0])
        finally:
            whole.current = whole
        self._join_gradients()

    def _copy(self, path: str, field: Tensor) -> Tensor:
        is_own = field.is_leaf and not self._engine.is_parameter(field)
        copy = field.detach().clone().requires_grad_(field.requires_grad) if is_own else field.clone()
        self._copies[path] = field, copy, version(copy)
        return copy

    def _check_decisions(self, group: MicroBatchGroup) -> None:
        for line, answers in self._groups[0].decisions.items():
            if group.decisions.get(line, answers) != answers:
                raise across_micro_batches(f"The branch at {line}")

    def _check_writes(self) -> None:
        if written := [path for path, (_, copy, before) in self._copies.items() if version(copy) != before]:
            check_separate({path: field for path, (field, *_) in self._copies.items()}, written)

    # --- The gradients of tensors that are not the engine's ---

    @contextlib.contextmanager
    def collecting_gradients(self, loss: Tensor) -> Iterator[None]:
        """Around a backward pass. Autograd must not add them up: each has only some of the rows, or is a
        term of a mean."""
        if not self._groups:
            yield
            return
        copies = {field: copy for field, copy, _ in self._copies.values()}
        if self._leaves is None:
            fields = {copy: field for field, copy in copies.items()}
            found = (each for each in leaves_behind(loss) if not self._engine.is_parameter(each))
            self._leaves = [fields.get(each, each) for each in found]
        given = [(leaf, copies.get(leaf, leaf)) for leaf in self._leaves]
        earlier = [each.grad for _, each in given]
        for _, each in given:
            each.grad = None
        try:
            yield
        finally:
            for (leaf, each), gradient in zip(given, earlier, strict=True):
                self._terms[leaf] += [] if each.grad is None else [each.grad]
                each.grad = gradient

    def _join_gradients(self) -> None:
        group = self._groups[-1]
        for leaf, terms in self._terms.items():
            if len(terms) < len(self._groups):  # That call has made the leaf, and no other has used it.
                continue
            if (spec := shard_spec(terms[0])) and len(spec.sizes) == group.parts:
                own = torch.cat(list(map(local_of, terms)), spec.dim)
                total = from_local(own, group.over_ranks(spec), self._whole)
            else:
                total = functools.reduce(torch.add, (term_of_sum(each, group) for each in terms))
            leaf.grad = total if leaf.grad is None else leaf.grad + total
