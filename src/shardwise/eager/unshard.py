"""Unshards a parameter when the model reads it, and reshards it afterwards.

[Note: unshard on access] FSDP2 unshards in a module's forward hook. Here, during a pass, each module's
`_parameters` is an `_UnshardOnAccess`, so a parameter's group is unsharded when anyone looks the parameter up
on its module. Nothing depends on how the model is written, and a weight may be read outside its module.

[Note: saved parameter refs] Where unsharding makes a copy, autograd saves a `_SavedParamRef` in place of the
unsharded parameter, so resharding can free it. The group is unsharded again when backward unpacks the ref.
This needs no hook on a block's outputs, so a tensor may leave a block in any way.

[Note: when groups are resharded] Where unsharding makes a copy, every group that is not `in_use` is resharded
just before another is unsharded. The engine also reshards a group once it has all its gradients, and `close`
reshards the rest. Resharding early is safe, since the next read unshards again.

[Note: resharding frees nothing by force] Unlike FSDP2, `reshard` does not resize any storage. It only drops
references, so whoever still holds an unsharded tensor keeps a valid one. Nothing is copied back to the shard
either, so `reshard` raises if the tensor was changed in place.
"""

import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.autograd import NO_TORCH_FUNCTION, is_sole_user
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.errors import UsageError
from shardwise.state.param import ParamGroup, ShardedParam
from shardwise.state.sharded_state import Requests, ShardedState

_log = logging.getLogger(__name__)

# --- Routing gradients to the sharded parameter ---


class UnshardedParam(Tensor):
    """An ordinary tensor, except that a write through `.data` is seen by `reshard` like any other."""

    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value.detach())


def attach_unsharded(source: Tensor, unsharded: Tensor) -> Tensor:
    """`unsharded`, with its gradient flowing to `source`."""
    attached: Tensor = _Attach.apply(source, unsharded) if source.requires_grad else unsharded.detach()  # type: ignore[no-untyped-call]
    attached.__class__ = UnshardedParam
    return attached


def tied_embeddings(param: ShardedParam) -> list[nn.Embedding]:
    """The embeddings whose gradient is best taken as rows, to be added to the one from a tied head.

    Autograd would build a second dense gradient, nearly all zeros, and add the two into a third. With a
    large vocabulary those buffers are a rank's peak.
    """
    owners = [owner for owner, _ in param.owners]
    tables = [owner for owner in owners if isinstance(owner, nn.Embedding)]
    plain = not any(table.sparse or table.scale_grad_by_freq for table in tables)
    # On a GPU, adding rows is not deterministic.
    return tables if plain and len(tables) < len(owners) and param.leaf.is_cpu else []


def fork_gradient(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Two sources for `attach_unsharded`: one for dense gradients, and one for rows."""
    sources: tuple[Tensor, Tensor] = _Fork.apply(parameter)  # type: ignore[no-untyped-call]
    return sources


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, unsharded: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return unsharded.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, None]:
        # A Linear's gradient is a view. Once cut loose from its base, it can be added to in place.
        return gradient if gradient is None or torch.is_grad_enabled() else gradient.detach(), None


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(torch.empty_strided(parameter.shape, (0, 0), dtype=parameter.dtype) for _ in range(2))

    @staticmethod
    def backward(ctx: Any, dense: Tensor | None, rows: Tensor | None) -> Tensor | None:
        if dense is None or rows is None:
            return dense if rows is None else rows.to_dense()
        ours = dense.is_contiguous() and is_sole_user(dense) and not torch.is_grad_enabled()
        return dense.add_(rows) if ours else dense + rows


# --- Unsharding and resharding ---


_EXACT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def group_requests(state: ShardedState, compute_dtype: torch.dtype | None) -> list[Requests]:
    """What to all-gather for each group. A weight that autocast would cast down is cast beforehand.

    That halves the traffic, and leaves autograd no second copy to keep. Embeddings and norms stay exact, as
    under autocast.
    """

    def dtype_of(param: ShardedParam) -> torch.dtype:
        is_matrix = param.dtype == torch.float32 and len(param.shape) > 1
        is_cast = all(
            name.endswith("weight") and not isinstance(owner, _EXACT) for owner, name in param.owners
        )
        if compute_dtype and is_matrix and is_cast and (state.zero == 3 or state.offloads):
            return compute_dtype
        return param.dtype

    return [
        tuple((p, dtype_of(p)) for p in group.params if p.owners and (p.sharding or state.offloads))
        for group in state.groups
    ]


class _UnshardedGroup(NamedTuple):
    tensors: dict[ShardedParam, Tensor]
    versions: list[int]


class Unsharder:
    def __init__(
        self,
        state: ShardedState,
        requests: Sequence[Requests],
        scheduler: CollectiveScheduler,
        on_gradient: Callable[[Any], Any],
    ) -> None:
        """`on_gradient` is a hook for the gradient of each unsharded parameter."""
        self._on_gradient = on_gradient
        self.in_use: Counter[ParamGroup] = Counter()
        """How many of each group's modules are running."""
        self.makes_copies = state.offloads or any(
            param.needs_all_gather or dtype != param.dtype for own in requests for param, dtype in own
        )
        """Whether unsharding a group allocates memory."""
        self._state, self._requests, self._scheduler = state, requests, scheduler
        self._groups: dict[ParamGroup, _UnshardedGroup] = {}
        self._is_open = False
        self._by_address: dict[int, ShardedParam] = {}
        # Not a WeakValueDictionary: its callbacks run all through backward, and would swallow a Ctrl-C.
        self._attached: dict[tuple[ShardedParam, bool], weakref.ref[Tensor]] = {}
        self._forks: dict[ShardedParam, tuple[Tensor, Tensor]] = {}
        sharded = [param for own in requests for param, _ in own]
        self._by_parameter = {id(param.parameter): param for param in sharded}
        self._param_tables = {
            owner: autograd.own_parameters(owner) for param in sharded for owner, _ in param.owners
        }
        self._embeddings = {param: tables for param in sharded if (tables := tied_embeddings(param))}
        self._versions = {param: autograd.version(param.parameter) for param in sharded}

    def open(self) -> None:
        for param, seen in self._versions.items():
            # Autograd must learn that a step changed a tensor that an unfinished graph has saved.
            if (now := autograd.version(param.parameter)) != seen and param.unsharded is not None:
                self._versions[param] = now
                torch.autograd.graph.increment_version(param.unsharded)
        for owner, table in self._param_tables.items():
            autograd.set_own_parameters(owner, _UnshardOnAccess(owner, table, self._on_access))
        self._is_open = True
        self._set_sparse_embeddings(True)

    def close(self) -> None:
        for owner, table in self._param_tables.items():
            autograd.set_own_parameters(owner, table)
        self._is_open = False
        self._set_sparse_embeddings(False)
        self.in_use.clear()
        self._forks.clear()
        self._attached.clear()
        with ExitStack() as reshards:  # One may raise, and the rest must still go.
            for group in list(self._groups):
                reshards.callback(self.reshard, group)

    @contextmanager
    def all_of(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Unshards all of these modules' parameters at once, as plain tensors in plain dicts."""
        lazy_tables = {
            m: lazy_table
            for m in modules
            if isinstance(lazy_table := autograd.own_parameters(m), _UnshardOnAccess)
        }
        held = (
            self._by_parameter.get(id(p)) for owner in lazy_tables for p in self._param_tables[owner].values()
        )
        groups = Counter({self._state.group_of[param] for param in held if param})
        self.in_use += groups
        plain: dict[int, Tensor] = {}  # Tied parameters stay one tensor.
        try:
            for owner, lazy_table in lazy_tables.items():
                table = dict(lazy_table.items())
                for name, tensor in table.items():
                    if isinstance(tensor, UnshardedParam):
                        table[name] = plain.setdefault(
                            id(self._param_tables[owner][name]), tensor.as_subclass(Tensor)
                        )
                autograd.set_own_parameters(owner, table)
            self._set_sparse_embeddings(False)
            yield
        finally:
            self._set_sparse_embeddings(self._is_open)
            self.in_use -= groups
            for owner, lazy_table in lazy_tables.items():
                autograd.set_own_parameters(owner, lazy_table)

    def reshard(self, group: ParamGroup) -> None:
        """Drops a group's unsharded parameters. See [Note: resharding frees nothing by force]."""
        if group not in self._groups:
            return
        _log.debug("reshard group %d", group.index)
        tensors, versions = self._groups.pop(group)
        for unsharded in tensors.values():
            self._by_address.pop(unsharded.data_ptr(), None)
        for (param, unsharded), before in zip(tensors.items(), versions, strict=True):
            if autograd.version(unsharded) != before:
                raise UsageError(
                    f"{param.name} was changed in place while the model ran, which a sharded parameter "
                    "cannot keep. Change it between steps, make it a buffer, or use strategy='ddp'."
                )

    def write(self, parameter: object, change: Callable[[Tensor], object]) -> None:
        """Changes a sharded parameter during a pass. Every rank must make the same change."""
        param = self._by_parameter[id(parameter)]
        unsharded = self._unsharded(param)
        change(whole := unsharded.detach().clone())
        self._scheduler.barrier()  # Ranks with shared memory all read the one copy.
        autograd.unwatched(unsharded).copy_(whole)
        autograd.unwatched(param.local).copy_(param.shard_of(whole))
        self._scheduler.barrier()

    def is_sharded(self, parameter: object) -> bool:
        return id(parameter) in self._by_parameter

    def saving_param_refs(self, begin_backward: Callable[[], None]) -> AbstractContextManager[object]:
        """Keeps autograd from holding copies that are to be freed. See [Note: saved parameter refs].

        Unpacking a ref may be the first sign of a plain `loss.backward()`, so it calls `begin_backward`.
        """
        if not self.makes_copies:
            return nullcontext()
        pack_other, unpack_other = autograd.outer_saved_tensor_hooks() or (_stamp, _check_stamp)

        @functools.wraps(pack_other)
        def pack(tensor: Tensor) -> object:
            with autograd.no_function_modes():
                return pack_param(tensor)

        def pack_param(tensor: Tensor) -> object:
            plain = type(tensor) in (Tensor, UnshardedParam) and tensor.layout is torch.strided
            param = self._by_address.get(tensor.untyped_storage().data_ptr()) if plain else None
            if param is None or tensor.dtype != self._unsharded(param).dtype:
                return pack_other(tensor)
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _SavedParamRef(param, autograd.version(param.parameter), view)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _SavedParamRef):
                return unpack_other(saved)
            if autograd.version(saved.param.parameter) != saved.version:
                raise UsageError(
                    f"{saved.param.name} was changed in place between its forward and backward passes. "
                    "Call backward before the optimizer's step."
                )
            begin_backward()
            return self._unsharded(saved.param).as_strided(*saved.view)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _set_sparse_embeddings(self, sparse: bool) -> None:
        for tables in self._embeddings.values():
            for table in tables:
                table.sparse = sparse

    @never_entered
    def _on_access(self, parameter: Tensor | None, owner: nn.Module | None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self._on_access, parameter, owner)
        if (param := self._by_parameter.get(id(parameter))) is None:
            return parameter
        with autograd.no_function_modes():  # What is done here is no part of the model's own code.
            return self._attach(param, owner)

    def _attach(self, param: ShardedParam, owner: nn.Module | None) -> Tensor:
        as_rows = owner in self._embeddings.get(param, ())
        # As long as anyone holds a tied parameter, its other names must give the very same tensor.
        earlier = self._attached.get((param, as_rows))
        if (tensor := earlier() if earlier else None) is None:
            with torch.inference_mode(False):  # Which also turns gradients on.
                if param.grad_leaf is not None:
                    param.grad_leaf.requires_grad_(param.parameter.requires_grad)
                if param in self._embeddings and param not in self._forks:
                    self._forks[param] = fork_gradient(param.leaf)
                source = self._forks[param][as_rows] if param in self._forks else param.leaf
                tensor = attach_unsharded(source, self._unsharded(param))
                if tensor.requires_grad:
                    tensor.register_hook(self._on_gradient)
            self._attached[param, as_rows] = weakref.ref(tensor)
        if tensor.dtype != param.dtype and not torch.is_autocast_enabled(tensor.device.type):
            return tensor.to(param.dtype)  # The model has asked for full precision here.
        return tensor

    def _unsharded(self, param: ShardedParam) -> Tensor:
        if (group := self._state.group_of[param]) not in self._groups:
            self._unshard(group)
        return self._groups[group].tensors[param]

    def _unshard(self, group: ParamGroup) -> None:
        for other in list(self._groups) if self.makes_copies else ():
            if not self.in_use[other]:
                self.reshard(other)
        requests = self._requests[group.index]
        needs_others = any(param.needs_all_gather for param, _ in requests)
        with torch.inference_mode(False):
            wait = (
                self._scheduler.all_gather(group) if needs_others else self._state.start_all_gather(requests)
            )
            tensors = {param: tensor for (param, _), tensor in zip(requests, wait(), strict=True)}
        self._groups[group] = _UnshardedGroup(tensors, [autograd.version(each) for each in tensors.values()])
        for param, tensor in tensors.items():
            if tensor is not param.unsharded and tensor.numel():
                self._by_address[tensor.data_ptr()] = param


class _UnshardOnAccess(dict[str, Any]):
    """Replaces a module's `_parameters` during a pass. See [Note: unshard on access]."""

    def __init__(
        self, owner: nn.Module, table: dict[str, Any], unshard: Callable[[Any, nn.Module | None], Any]
    ) -> None:
        super().__init__(table)
        self._owner, self._unshard = owner, unshard

    def __getitem__(self, name: str) -> Any:
        return self._unshard(super().__getitem__(name), self._owner)

    def get(self, name: str, default: Any = None) -> Any:
        return self._unshard(super().get(name, default), self._owner)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self._unshard(parameter, None) for parameter in super().values())

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return zip(self, self.values(), strict=True)


class _SavedParamRef(NamedTuple):
    param: ShardedParam
    version: int
    view: tuple[torch.Size, tuple[int, ...], int | torch.SymInt]


# With hooks installed, autograd stops checking saved tensors for writes in place. These two do it instead.
def _stamp(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), autograd.version(tensor)


def _check_stamp(saved: tuple[Tensor, int]) -> Tensor:
    tensor, stamp = saved
    if autograd.version(tensor) != stamp:
        raise RuntimeError(
            f"one of the variables needed for gradient computation, of shape {list(tensor.shape)}, has been "
            "modified by an inplace operation. Use the form of that operation that returns a new tensor."
        )
    return tensor
