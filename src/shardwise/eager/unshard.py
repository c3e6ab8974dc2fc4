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
either: see [Note: writes].
"""

import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.eager.unsharded_param import (
    Origin,
    UnshardedParam,
    as_plain,
    attach_in_place,
    attach_unsharded,
    fork_gradient,
    intercept,
    mark_unsharded,
    tied_embeddings,
)
from shardwise.engine.batch_group import Crossing, report_crossing
from shardwise.errors import UsageError
from shardwise.state.param import ParamGroup, ShardedParam
from shardwise.state.sharded_state import Requests, ShardedState
from shardwise.state.sharded_tensor import ShardedTensor

_log = logging.getLogger(__name__)

_EXACT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def group_requests(state: ShardedState, compute_dtype: torch.dtype | None) -> list[Requests]:
    """What to all-gather for each group. A weight that autocast would cast down is cast beforehand.

    That halves the traffic, and leaves autograd no second copy to keep. Embeddings and norms stay exact, as
    under autocast.
    """

    def dtype_of(param: ShardedParam) -> torch.dtype:
        is_matrix = param.dtype == torch.float32 and len(param.shape) > 1
        is_cast = all(
            (name.endswith("weight") and not isinstance(owner, _EXACT)) or _are_experts(param, owner)
            for owner, name in param.owners
        )
        if compute_dtype and is_matrix and is_cast and (state.zero == 3 or state.offloads):
            return compute_dtype
        return param.dtype

    return [
        tuple((p, dtype_of(p)) for p in group.params if p.owners and (p.sharding or state.offloads))
        for group in state.groups
    ]


def _are_experts(param: ShardedParam, owner: nn.Module) -> bool:
    """Whether it is their matrices, stacked. Those have names such as `gate_up_proj`."""
    is_stack = len(param.shape) == 3 and min(param.shape[1:]) > 1
    return is_stack and "expert" in f"{type(owner).__name__} {param.name}".lower()


class _UnshardedGroup(NamedTuple):
    tensors: dict[ShardedParam, Tensor]
    versions: dict[ShardedParam, int]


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
        self._by_storage: dict[int, tuple[ShardedParam, torch.dtype]] = {}
        # Not a WeakValueDictionary: its callbacks run all through backward, and would swallow a Ctrl-C.
        self._attached: dict[tuple[ShardedParam, bool], weakref.ref[Tensor]] = {}
        self._written: set[ShardedParam] = set()
        self._forks: dict[ShardedParam, tuple[Tensor, Tensor]] = {}
        sharded = [param for own in requests for param, _ in own]
        self._by_parameter = {id(param.parameter): param for param in sharded}
        self.find_owners()
        self._versions = {param: autograd.version(param.parameter) for param in sharded}
        weak = weakref.ref(self)  # A copy of a weight must not keep the run alive.
        for param in sharded:
            if isinstance(param.parameter, ShardedTensor):
                param.parameter.around_writes(functools.partial(_writing, weak, weakref.ref(param)))

    def find_owners(self) -> None:
        sharded = self._by_parameter.values()
        self._param_tables = {
            owner: autograd.own_parameters(owner) for param in sharded for owner, _ in param.owners
        }
        self._embeddings = {param: tables for param in sharded if (tables := tied_embeddings(param))}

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
        for param in self._written:
            self._versions[param] = autograd.version(param.parameter)
        self._written.clear()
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
                        if (key := id(self._param_tables[owner][name])) not in plain:
                            plain[key] = as_plain(tensor)
                        table[name] = plain[key]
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
            self._by_storage.pop(autograd.storage_identity_if_any(unsharded), None)
        for param, unsharded in tensors.items():
            if autograd.version(unsharded) != versions[param]:
                raise UsageError(
                    f"{param.name} was changed in place while the model ran, in a way that does not reach "
                    "the sharded parameter. Write to its .data, or to what parameters() gives."
                )

    @contextmanager
    def writing(self, param: ShardedParam) -> Iterator[None]:
        """Around a write to a parameter's shard, which every rank must make. See [Note: writes]."""
        if not self._is_open:
            yield
            return
        report_crossing(Crossing.WRITE)
        self._scheduler.meet(f"a write to {param.name}")  # Ranks with shared memory all read the one copy.
        self._state.finish_all_gathers()
        yield
        param.writes += 1
        self._written.add(param)
        self._refresh(param)

    def note_write(self, param: ShardedParam) -> None:
        if param.sharding is None:  # It is only offloaded, so `writing` has not heard of it.
            self._refresh(param)
        torch.autograd.graph.increment_version(self._copies(param))
        if group := self._groups.get(self._state.group_of[param]):
            group.versions[param] = autograd.version(group.tensors[param])

    def set_requires_grad(self, param: ShardedParam, flag: bool) -> None:
        if param.parameter.requires_grad == flag:
            return
        with autograd.no_function_modes():
            param.parameter.requires_grad_(flag)
            self._forks.pop(param, None)
            for as_rows, tensor in self._held(param).items():
                if flag:
                    attach_in_place(self._source(param, as_rows), tensor)
                    Tensor.register_hook(tensor, self._on_gradient)  # type: ignore[no-untyped-call]
                else:
                    tensor.detach_()

    def _held(self, param: ShardedParam) -> dict[bool, Tensor]:
        """The tensors for it that the script or a graph still holds."""
        refs = ((as_rows, self._attached.get((param, as_rows))) for as_rows in (False, True))
        return {as_rows: tensor for as_rows, ref in refs if ref and (tensor := ref()) is not None}

    def _copies(self, param: ShardedParam) -> list[Tensor]:
        group = self._groups.get(self._state.group_of[param])
        copies = (param.unsharded, group and group.tensors[param], *self._held(param).values())
        return list({each.data_ptr(): each for each in copies if isinstance(each, Tensor)}.values())

    def _refresh(self, param: ShardedParam) -> None:
        with autograd.no_function_modes():
            whole = param.gather()
            for copy in self._copies(param):
                autograd.unwatched(copy).copy_(whole)

    def saving_param_refs(self, begin_backward: Callable[[], None]) -> AbstractContextManager[object]:
        """Keeps autograd from holding copies that are to be freed. See [Note: saved parameter refs].

        Unpacking a ref may be the first sign of a plain `loss.backward()`, so it calls `begin_backward`.
        """
        if not self.makes_copies or autograd.in_checkpoint():  # That keeps nothing, and counts what it sees.
            return nullcontext()
        pack_other, unpack_other = autograd.outer_saved_tensor_hooks() or (_stamp, _check_stamp)

        @functools.wraps(pack_other)
        def pack(tensor: Tensor) -> object:
            with autograd.no_function_modes():
                param, dtype = self._by_storage.get(autograd.storage_identity_if_any(tensor), (None, None))
                is_plain = type(tensor) is Tensor or isinstance(tensor, UnshardedParam)
                if param is None or not is_plain or tensor.dtype != dtype:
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
        # What is done here is no part of the model's own code.
        with autograd.no_function_modes(), autograd.outside_transforms():
            tensor = self._attach(param, owner)
            if owner is None:
                intercept(tensor)
            return tensor

    def _attach(self, param: ShardedParam, owner: nn.Module | None) -> Tensor:
        as_rows = owner in self._embeddings.get(param, ())
        # As long as anyone holds a tied parameter, its other names must give the very same tensor.
        earlier = self._attached.get((param, as_rows))
        if (tensor := earlier() if earlier else None) is None:
            is_usual = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            with nullcontext() if is_usual else torch.inference_mode(False):  # Which also turns gradients on.
                tensor = attach_unsharded(self._source(param, as_rows), self._unsharded(param))
                offset, is_rounded = int(tensor.storage_offset()), tensor.dtype != param.dtype
                mark_unsharded(tensor, Origin(weakref.ref(self), param, offset, is_rounded))
                if tensor.requires_grad:
                    autograd.add_lasting_hook(tensor, self._on_gradient)
            self._attached[param, as_rows] = weakref.ref(tensor)
        if tensor.dtype != param.dtype and not torch.is_autocast_enabled(tensor.device.type):
            # The model has asked for full precision here.
            return mark_unsharded(
                tensor.to(param.dtype), cast(UnshardedParam, tensor).origin._replace(offset=0)
            )
        return tensor

    def _source(self, param: ShardedParam, as_rows: bool) -> Tensor:
        """Where the gradient of an unsharded tensor goes."""
        if param.grad_leaf is not None:
            param.grad_leaf.requires_grad_(param.parameter.requires_grad)
        if param in self._embeddings and param not in self._forks:
            with torch.enable_grad():
                self._forks[param] = fork_gradient(param.leaf)
        return self._forks[param][as_rows] if param in self._forks else param.leaf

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
        self._groups[group] = _UnshardedGroup(tensors, {p: autograd.version(t) for p, t in tensors.items()})
        for param, tensor in tensors.items():
            if tensor is not param.unsharded and tensor.numel():
                self._by_storage[autograd.storage_identity_if_any(tensor)] = param, tensor.dtype


def _writing(
    unsharder: "weakref.ref[Unsharder]", param: "weakref.ref[ShardedParam]"
) -> AbstractContextManager[None]:
    owner, written = unsharder(), param()
    return owner.writing(written) if owner and written else nullcontext()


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
