"""Wraps modules' `forward` for the eager engine: local blocks, recomputation, norms and compiled blocks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.autograd import without_hooks
from shardwise._torch.compiling import (
    compile_in_place,
    compiled_entry,
    guarding_hooks,
    outside_the_graph,
    uncompile,
    uncompiled_module,
    without_compiler,
)
from shardwise._torch.tree import is_opaque, leaves, map_leaves
from shardwise._utils.wrap_forward import Forward, Override, hidden
from shardwise.eager.batch_norm import on_joined_rows, takes_statistics
from shardwise.eager.block import Host, may_be_block
from shardwise.eager.deferred_logits import Deferring
from shardwise.eager.kv_cache import find_cache, may_be_decoding, sharing_graphs
from shardwise.eager.local_blocks import LocalBlocks
from shardwise.eager.recompute import recomputed
from shardwise.eager.snapshot import BufferSnapshot, Mutables
from shardwise.eager.unshard import Unsharder
from shardwise.eager.unsharded_param import UnshardedParam, as_plain
from shardwise.engine.base import Hook, tracing
from shardwise.engine.batch_group import BatchGroup
from shardwise.engine.batch_tensor import BatchTensor, global_tensors
from shardwise.engine.document_check import DocumentCheck
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sharded_tensor import ShardedTensor


class OverriddenEngine(Host, Protocol):
    """What the overrides need of the engine."""

    state: ShardedState
    has_global_batches: bool
    documents: DocumentCheck

    @property
    def is_gathered(self) -> bool: ...

    @property
    def is_in_forward(self) -> bool: ...

    def wait_for_all(self) -> None: ...

    def in_a_pass(self, module: nn.Module, call: Callable[[], Any]) -> Any: ...


def _plain_if_parameter(value: Any) -> Any:
    return as_plain(value) if isinstance(value, UnshardedParam) else value


class ForwardOverrides:
    """Those of one model. A later one goes around the earlier ones."""

    def __init__(self, engine: OverriddenEngine, unsharder: Unsharder) -> None:
        self._engine, self._unsharder = engine, unsharder
        self._blocks: LocalBlocks | None = None
        self._mutables: Mutables | None = None
        self._joined_norms: dict[nn.Module, str] = {}
        self._overrides: list[Override] = []
        self._block_entries: dict[nn.Module, Override] = {}
        self._recomputing: dict[nn.Module, Override] = {}
        self._is_selective = False
        self._compiled: list[nn.Module] = []
        groups = engine.state.groups if unsharder.makes_copies else ()
        self._in_groups = {module for group in groups for module in group.modules}
        self.find_compiled(engine.state.model.modules())

    @property
    def local_norms(self) -> set[nn.Module]:
        return self._blocks.local_norms if self._blocks else set()

    def forget_blocks(self) -> None:
        """For a model whose modules have changed."""
        self._mutables = None
        if self._blocks:
            self._blocks.forget()

    def remove(self) -> None:
        for override in reversed(self._overrides):
            override.remove()
        for block in self._compiled:
            uncompile(block)

    def compile(self, blocks: Iterable[nn.Module]) -> None:
        """Leaves those that the script has compiled, or has compiled a part of."""
        self._compiled = [each for each in blocks if not any(map(compiled_entry, each.modules()))]
        for block in self._compiled:
            compile_in_place(block)
        self.find_compiled(self._compiled)

    def recompute(self, blocks: Iterable[nn.Module], *, is_selective: bool) -> None:
        self._is_selective = is_selective
        around = functools.partial(recomputed, is_selective)
        for block in blocks:
            self._recomputing[block] = Override(block, around, compiled_entry(block) or "forward")
            self._overrides.append(self._recomputing[block])

    def use_local_blocks(
        self, seed: Callable[[], int], local_norms: Iterable[nn.Module], *, has_global_dropout: bool
    ) -> None:
        model = self._engine.state.model
        self._blocks = LocalBlocks(
            self._engine,
            self,
            model,
            self._engine.state.device,
            seed,
            has_global_dropout=has_global_dropout,
        )
        self._blocks.local_norms.update(local_norms)
        for module in model.modules():
            if compiled_entry(module) != "forward" and may_be_block(module):
                self._block_entries[module] = Override(module, self._blocks.forward)
        self._overrides += self._block_entries.values()
        tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self._overrides += [
            Override(each, self._call_renormalising) for each in tables if each.max_norm is not None
        ]

    def _call_renormalising(
        self, table: Any, forward: Forward, ids: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        """An embedding with `max_norm` first rewrites the rows that the whole batch looks up."""
        weight, limit = dict.get(autograd.own_parameters(table), "weight"), table.max_norm
        if limit is None or not (self._engine.has_global_batches and isinstance(weight, ShardedTensor)):
            return forward(ids, *args, **kwargs)
        with autograd.no_function_modes(), autograd.keeping_versions([weight]):
            whole = ids.full_tensor() if isinstance(ids, BatchTensor) else ids
            torch.embedding_renorm_(weight.detach(), whole.contiguous(), limit, table.norm_type)
        table.max_norm = None
        try:
            return forward(ids, *args, **kwargs)
        finally:
            table.max_norm = limit

    def snapshot(self) -> BufferSnapshot:
        """Without the norms that take each micro-batch's own statistics."""
        modules = [each for each in self._engine.state.model.modules() if each not in self.local_norms]
        self._mutables = self._mutables or Mutables.of(modules)._replace(objects=[])
        return BufferSnapshot(modules, self._mutables, self._engine.state.device)

    def join_rows_for(self, norms: dict[nn.Module, str]) -> None:
        """Gives these norms global statistics on plain tensors too."""
        self._joined_norms = norms
        self._overrides += [Override(norm, self._call_norm) for norm in norms]

    @property
    def needs_rows_on_all_ranks(self) -> bool:
        return any(map(takes_statistics, self._joined_norms))

    def find_compiled(self, modules: Iterable[nn.Module]) -> None:
        """A script may compile its blocks at any time."""
        for module in modules:
            if (entry := compiled_entry(module)) and not isinstance(vars(module)[entry], Override):
                self._overrides.append(Override(module, self._call_compiled, entry))
                # Recomputing goes outside, or a break in the graph would leave all the block uncompiled.
                if inside := self._recomputing.pop(uncompiled_module(module), None):
                    inside.remove()
                    self.recompute([module], is_selective=self._is_selective)

    def _call_compiled(self, module: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Does our hooks' work beforehand, so that the compiler sees an ordinary block, in one graph."""
        if torch.compiler.is_dynamo_compiling():  # It is inside a larger one.
            return call(*args, **kwargs)
        if module in self._compiled and may_be_decoding(find_cache(args, kwargs), module):
            return without_compiler(call)(*args, **kwargs)
        kwargs = self._engine.documents.checked(module, args, kwargs)
        if self._blocks is None:
            return self._engine.in_a_pass(module, lambda: self.without_hooks(module, call)(*args, **kwargs))
        run = functools.partial(self._blocks.call, module, without_compiler(call), call, args, kwargs)
        return self._engine.in_a_pass(module, run)

    def without_hooks(self, module: nn.Module, compiled: Forward) -> Forward:
        def bare(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(each, UnshardedParam) for each in leaves((args, kwargs), is_opaque)):
                args, kwargs = map_leaves(_plain_if_parameter, (args, kwargs), is_opaque)
            inner = list(module.modules())
            entries = filter(None, map(self._block_entries.get, inner))
            with (
                self._unsharder.all_of(inner),
                without_hooks(inner, Hook),
                hidden(entries),
                guarding_hooks(),
                sharing_graphs(find_cache(args, kwargs) if self._compiled else None, module),
                autograd.without_function_mode(Deferring),
            ):
                return compiled(*args, **kwargs)

        return bare

    @contextlib.contextmanager
    def bypassing(self, inner: Sequence[nn.Module]) -> Iterator[None]:
        """For the modules inside a local block, whose hooks and entries would only pass each call on.

        The hooks that tell when a group is in use stay.
        """
        needless = (
            [each for each in inner if each not in self._in_groups] if self._engine.is_in_forward else ()
        )
        with without_hooks(needless, Hook), hidden(filter(None, map(self._block_entries.get, inner))):
            yield

    def _call_norm(self, norm: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not takes_statistics(norm):
            return forward(*args, **kwargs)
        return outside_the_graph(self._norm_of_joined_rows, norm, forward, args, kwargs)

    def _norm_of_joined_rows(self, norm: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self._engine.is_gathered or tracing.active or global_tensors(args):
            return forward(*args, **kwargs)
        group = BatchGroup(self._engine.state.dp_group, self._engine.wait_for_all)
        call = functools.partial(
            on_joined_rows, group, norm, self._joined_norms[norm], forward, *args, **kwargs
        )
        return self._engine.in_a_pass(norm, call)
