"""Unshards a parameter when the model reads it, and reshards it afterwards."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.autograd import NO_TORCH_FUNCTION, is_sole_user
from shardwise._torch.compiling import never_entered, outside_the_graph
from shardwise.eager.scheduler import CollectiveScheduler
from shardwise.errors import UsageError
from shardwise.state.param import ShardedParam
from shardwise.state.param_group import ParamGroup
from shardwise.state.sharded_state import ShardedState

# SECTION Connects whole tensors to the sharded parameter that they stand for, which then gets their
# gradients.


class UnshardedParam(Tensor):
    """An ordinary tensor, except that a write through `.data` is seen by the Store like any other."""

    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value.detach())


def attach(source: Tensor, whole: Tensor) -> Tensor:
    """`whole`, with its gradient flowing to `source`."""
    attached: Tensor = _Attach.apply(source, whole) if source.requires_grad else whole.detach()  # type: ignore[no-untyped-call]
    attached.__class__ = UnshardedParam
    return attached


def tied_embeddings(share: ShardedParam) -> list[nn.Embedding]:
    """The embeddings whose gradient is best taken as rows, to be added to the one from a tied head.

    Autograd would build a second dense gradient, nearly all zeros, and add the two into a third. With a
    large vocabulary those buffers are a rank's peak.
    """
    homes = [home for home, _ in share.homes]
    tables = [home for home in homes if isinstance(home, nn.Embedding)]
    plain = not any(table.sparse or table.scale_grad_by_freq for table in tables)
    # On a GPU, adding rows is not deterministic.
    return tables if plain and len(tables) < len(homes) and share.leaf.is_cpu else []


def fork(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Two sources to `attach` to: one for dense gradients, and one for rows."""
    sources: tuple[Tensor, Tensor] = _Fork.apply(parameter)  # type: ignore[no-untyped-call]
    return sources


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, whole: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return whole.detach()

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


# SECTION Lends the model whole parameters as it reads them, and takes them back.
#
# Nothing here depends on how the model is written. A parameter is fetched when it is looked up on its
# module, by whomever. Autograd saves a receipt in its place, and it is fetched again when backward hands
# that in. So a weight may be read outside its module, and a tensor may leave a block by any way.


class Unsharder:
    def __init__(
        self, store: ShardedState, turns: CollectiveScheduler, on_backward: Callable[[], None]
    ) -> None:
        self.in_use: Counter[ParamGroup] = Counter()
        self._store, self._turns, self._on_backward = store, turns, on_backward
        self._is_open = False
        self._by_address: dict[int, ShardedParam] = {}
        # Not a WeakValueDictionary: its callbacks run all through backward, and would swallow a Ctrl-C.
        self._attached: dict[tuple[ShardedParam, bool], weakref.ref[Tensor]] = {}
        self._forks: dict[ShardedParam, tuple[Tensor, Tensor]] = {}
        sharded = [share for share in store.shares if share.resting or store.offloads]
        self._by_parameter = {id(share.parameter): share for share in sharded}
        self._homes = {home: autograd.own_parameters(home) for share in sharded for home, _ in share.homes}
        self._embeddings = {share: tables for share in sharded if (tables := tied_embeddings(share))}
        self._versions = {share: autograd.version(share.parameter) for share in sharded}

    def open(self) -> None:
        for share, seen in self._versions.items():
            # Autograd must learn that a step changed a tensor that an unfinished graph has saved.
            if (now := autograd.version(share.parameter)) != seen and share.whole is not None:
                self._versions[share] = now
                torch.autograd.graph.increment_version(share.whole)
        for home, table in self._homes.items():
            autograd.set_own_parameters(home, _UnshardOnAccess(home, table, self._lend))
        self._is_open = True
        self._take_rows(True)

    def close(self) -> None:
        for home, table in self._homes.items():
            autograd.set_own_parameters(home, table)
        self._is_open = False
        self._take_rows(False)
        self.in_use.clear()
        self._forks.clear()
        self._attached.clear()
        with ExitStack() as releases:  # One may raise, and the rest must still go.
            for unit in self._store.acquired:
                releases.callback(self.release, unit)

    @contextmanager
    def all_of(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Lends these modules all their parameters at once, as plain tensors in plain tables."""
        desks = {m: desk for m in modules if isinstance(desk := autograd.own_parameters(m), _UnshardOnAccess)}
        held = (self._by_parameter.get(id(p)) for home in desks for p in self._homes[home].values())
        units = Counter({self._store.unit_of[share] for share in held if share})
        self.in_use += units
        plain: dict[int, Tensor] = {}  # Tied parameters stay one tensor.
        try:
            for home, desk in desks.items():
                table = dict(desk.items())
                for name, lent in table.items():
                    if isinstance(lent, UnshardedParam):
                        table[name] = plain.setdefault(id(self._homes[home][name]), lent.as_subclass(Tensor))
                autograd.set_own_parameters(home, table)
            self._take_rows(False)
            yield
        finally:
            self._take_rows(self._is_open)
            self.in_use -= units
            for home, desk in desks.items():
                autograd.set_own_parameters(home, desk)

    def release(self, unit: ParamGroup) -> None:
        if wholes := self._store.lent(unit):
            for whole in wholes.values():
                self._by_address.pop(whole.data_ptr(), None)
            self._store.release(unit)

    def saving_receipts(self) -> AbstractContextManager[object]:
        """Keeps autograd from holding on to copies that are to be freed."""
        if not self._store.copies:
            return nullcontext()
        pack_other, unpack_other = autograd.outer_saved_tensor_hooks() or (_stamp, _check_stamp)

        def pack(tensor: Tensor) -> object:
            plain = type(tensor) in (Tensor, UnshardedParam) and tensor.layout is torch.strided
            share = self._by_address.get(tensor.untyped_storage().data_ptr()) if plain else None
            if share is None or tensor.dtype != self._whole(share).dtype:
                return pack_other(tensor)
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return _SavedParamRef(share, autograd.version(share.parameter), view)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _SavedParamRef):
                return unpack_other(saved)
            if autograd.version(saved.share.parameter) != saved.version:
                raise UsageError(
                    f"{saved.share.name} was changed in place between its forward and backward passes. "
                    "Call backward before the optimizer's step."
                )
            self._on_backward()
            return self._whole(saved.share).as_strided(*saved.view)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _take_rows(self, sparse: bool) -> None:
        for tables in self._embeddings.values():
            for table in tables:
                table.sparse = sparse

    @never_entered
    def _lend(self, parameter: Tensor | None, home: nn.Module | None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_the_graph(self._lend, parameter, home)
        if (share := self._by_parameter.get(id(parameter))) is None:
            return parameter
        as_rows = home in self._embeddings.get(share, ())
        # As long as anyone holds a tied parameter, its other names must give the very same tensor.
        earlier = self._attached.get((share, as_rows))
        if (tensor := earlier() if earlier else None) is None:
            with torch.inference_mode(False):  # Which also turns gradients on.
                if share.stand_in is not None:
                    share.stand_in.requires_grad_(share.parameter.requires_grad)
                if share in self._embeddings and share not in self._forks:
                    self._forks[share] = fork(share.leaf)
                source = self._forks[share][as_rows] if share in self._forks else share.leaf
                tensor = attach(source, self._whole(share))
            self._attached[share, as_rows] = weakref.ref(tensor)
        if tensor.dtype != share.dtype and not torch.is_autocast_enabled(tensor.device.type):
            return tensor.to(share.dtype)  # The model has asked for full precision here.
        return tensor

    def _whole(self, share: ShardedParam) -> Tensor:
        store, unit = self._store, self._store.unit_of[share]
        if (wholes := store.lent(unit)) is None:
            if store.copies:
                for other in store.acquired:
                    if not self.in_use[other]:
                        self.release(other)
            with torch.inference_mode(False):
                store.acquire(unit, self._turns.gather(unit) if store.gathers else store.fetch(unit))
            wholes = store.lent(unit)
            assert wholes is not None
            self._by_address |= {w.data_ptr(): s for s, w in wholes.items() if w is not s.whole and w.numel()}
        return wholes[share]


class _UnshardOnAccess(dict[str, Any]):
    """Stands in for a module's table of parameters during a pass, and hands out whole ones."""

    def __init__(
        self, home: nn.Module, table: dict[str, Any], lend: Callable[[Any, nn.Module | None], Any]
    ) -> None:
        super().__init__(table)
        self._home, self._lend = home, lend

    def __getitem__(self, name: str) -> Any:
        return self._lend(super().__getitem__(name), self._home)

    def get(self, name: str, default: Any = None) -> Any:
        return self._lend(super().get(name, default), self._home)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self._lend(parameter, None) for parameter in super().values())

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return zip(self, self.values(), strict=True)


class _SavedParamRef(NamedTuple):
    share: ShardedParam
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
