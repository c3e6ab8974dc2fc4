"""Keeps a global tensor equal to a plain tensor whose memory it would share on one device.

[Note: aliases] `run.split(x)` copies this rank's rows of `x`, where one device would go on with `x` itself.
The same holds for a batch that a dataset has cached, and for a field that a graph's step has kept. So the
two are linked. The global tensor takes its rows anew whenever it is read, since a write through `.data` or
NumPy leaves no trace, and a write to it is gathered into the plain one. A link keeps the plain tensor's
memory until a read or a later split finds that nothing else uses it, and takes the rows one last time.
"""

import weakref
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise._utils.overlap import check_overlaps
from shardwise.engine.batch_dispatch import geometry_of, may_overlap, twin_of
from shardwise.engine.batch_group import without_listener
from shardwise.engine.batch_tensor import BatchTensor, is_whole, shard_spec, whole_of
from shardwise.errors import UsageError

_BY_STORAGE = weakref.WeakKeyDictionary[torch.UntypedStorage, "weakref.WeakSet[Alias]"]()
"""Two splits of one tensor see each other's writes through its memory."""


class Alias:
    """One link. It is on the list that a global tensor shares with all its views."""

    def __init__(self, tensor: BatchTensor, plain: Tensor) -> None:
        self.tensor = twin_of(tensor)
        self.tensor._aliases = []
        self.link(plain)
        tensor._aliases.append(self)

    def link(self, plain: Tensor) -> None:
        self._kept: torch.UntypedStorage | None = (storage := plain.untyped_storage())
        self._storage = weakref.ref(storage)
        # Another library's memory may outlive the storage that wraps it.
        self._may_end = storage.resizable()
        self._on_storage = _BY_STORAGE.setdefault(storage, weakref.WeakSet())
        self._on_storage.add(self)
        self._view = plain.storage_offset(), plain.shape, plain.stride()
        self.has_graph = plain.requires_grad
        self._counter = _version_counter(plain)

    def plain(self) -> Tensor | None:
        """None once nothing has its memory."""
        if (storage := self._storage()) is None:
            return None
        with torch.inference_mode(self._counter.is_inference()):
            plain = self._counter.detach()
            plain.data = plain.new_empty(0).set_(storage, *self._view)
        return plain

    def refresh(self) -> None:
        if self._storage() is None:
            return
        tensor = self.tensor
        # Only that mode may write to any tensor.
        with autograd.no_function_modes(), torch.inference_mode():
            if (plain := self.plain()) is not None:
                autograd.unwatched(tensor._local).copy_(tensor._group.take(plain, shard_spec(tensor)))
        del plain
        if self._is_last_user:
            self._kept = None

    def let_go(self) -> bool:
        """Frees the plain tensor's memory if nothing else uses it. Returns whether it is yet to do so."""
        if self._is_last_user:
            self.refresh()
        return self._may_end and self._kept is not None

    @property
    def _is_last_user(self) -> bool:
        is_alone = self._may_end and len(self._on_storage) == 1
        return is_alone and self._kept is not None and autograd.has_no_tensor(self._kept)

    def write_back(self) -> None:
        """Every rank must call it."""
        with without_listener():
            whole = whole_of(self.tensor, None)
        if (plain := self.plain()) is not None:
            plain.copy_(whole)
            torch.autograd.graph.increment_version(self._counter)


def _version_counter(tensor: Tensor) -> Tensor:
    """A tensor without memory whose version is always that of `tensor`."""
    with torch.inference_mode(tensor.is_inference()):
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return counter


def write_to_aliases(tensor: BatchTensor) -> None:
    """After a write to it, on every rank. The collector may have freed a plain tensor on only some."""
    aliases = tensor._aliases
    everyones = tensor._group.whole.exchange([each.plain() is not None for each in aliases])
    aliases[:] = [each for each, *are_alive in zip(aliases, *everyones, strict=True) if any(are_alive)]
    if tensor.requires_grad and torch.is_grad_enabled() and any(each.has_graph for each in aliases):
        raise UsageError(
            "A write in place to a global tensor cannot pass its gradient to the tensor that it was split "
            "from. Use the operator that returns a new tensor."
        )
    for each in aliases:
        each.write_back()


def plain_alias(tensor: Tensor, values: Tensor) -> Tensor:
    """A plain tensor that shares the writes to a field of a batch. `values` are all of that field's."""
    if is_whole(tensor):
        return whole_of(tensor, None).detach() if tensor.device == values.device else values
    assert isinstance(tensor, BatchTensor)
    if not shard_spec(tensor) or may_overlap(tensor):
        return values
    values = values.contiguous()
    if (alias := _alias_of(tensor)) is None:
        Alias(tensor, values)
    elif (plain := alias.plain()) is not None:
        return plain
    else:
        alias.link(values)
    return values


def _alias_of(tensor: BatchTensor) -> Alias | None:
    return next((each for each in tensor._aliases if geometry_of(each.tensor) == geometry_of(tensor)), None)


def check_separate(fields: Mapping[str, Tensor], written: Collection[str]) -> None:
    """For a step that works on a copy of each field of its batch, and has written to some."""
    once = {id(each): path for path, each in reversed(list(fields.items()))}
    for places in _places_in_memory({path: fields[path] for path in once.values()}):
        check_overlaps(places, written)


def _places_in_memory(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Two sets of plain tensors that overlap where these do: their aliases or this rank's memory for them,
    and for the views of one global tensor, meta tensors that lie as they would on one device."""
    own, on_meta, bases = {}, {}, dict[int, Tensor]()
    for name, tensor in tensors.items():
        if not isinstance(tensor, BatchTensor):
            own[name] = tensor
            continue
        if (alias := _alias_of(tensor)) and (plain := alias.plain()) is not None:
            own[name] = plain
        elif not tensor._source:
            own[name] = tensor._local
        base = autograd.view_base(tensor)
        memory = bases.setdefault(id(base), torch.empty(1 << 56, dtype=torch.uint8, device="meta"))
        on_meta[name] = memory.view(tensor.dtype).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
    return [on_meta, own]
