"""Deferred init: initialises a model that was built on `meta`, with only a few tensors whole at a time.

Every rank runs the same initialisation of the whole model, and keeps only a shard of the other tensors.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import own_parameters
from shardwise._torch.subclass import Placeholder, own_buffers
from shardwise._torch.tree import leaves
from shardwise._utils import rng
from shardwise.checkpoint.errors import first_few
from shardwise.comm.communicator import Communicator
from shardwise.comm.staging import as_bytes
from shardwise.errors import ShardwiseError, UsageError
from shardwise.init.code_reader import reset_name
from shardwise.init.lost_writes import lost_write
from shardwise.init.pretrained import TensorSource, is_pretrained
from shardwise.layout import chunk

# --- Deferred tensors ---


class LiveTensors:
    """The deferred tensors that are whole, the most recently used last.

    The ranks run the same operators, so they all evict the same tensors.
    """

    def __init__(self, comm: Communicator, limit: int) -> None:
        self.comm, self._limit = comm, limit
        self._open: dict[DeferredTensor, None] = {}
        self._nbytes = 0
        self.written: set[DeferredTensor] = set()
        """Those that were written since this was last emptied."""

    def use(self, deferred: "DeferredTensor") -> None:
        self.remove(deferred)
        self._open[deferred] = None
        self._nbytes += deferred.like.nbytes

    def remove(self, deferred: "DeferredTensor") -> None:
        if deferred in self._open:
            del self._open[deferred]
            self._nbytes -= deferred.like.nbytes

    def evict(self) -> None:
        while self._nbytes > self._limit and len(self._open) > 1:
            next(iter(self._open)).close()

    def clear(self) -> None:
        while self._open:
            next(iter(self._open)).close()


class DeferredTensor:
    """A tensor that is being initialised. While it is not live, each rank keeps a shard of it.

    What has no value yet is NaN, which also marks whatever is computed from it. A type that has no NaN
    gets its values only from a write that replaces all of them.
    """

    def __init__(
        self, name: str, like: Tensor, live: LiveTensors, start: Callable[[], Tensor] | None
    ) -> None:
        self.name, self.device, self._live, self._start = name, live.comm.device, live, start
        self.like = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self.is_locked, self.writes = False, 0
        self.is_complete = start is not None
        """Up to date only while it is closed."""
        self._has_nan = like.is_floating_point() or like.is_complex()
        self._whole: Tensor | None = None
        self._shard: Tensor | None = None

    @property
    def is_written(self) -> bool:
        return self.writes > 0

    def open(self) -> Tensor:
        if self._whole is None:
            self._whole = self._fetch()
        self._live.use(self)
        return self._whole

    def note_write(self, replaces_all: bool) -> None:
        self.writes += 1
        self._live.written.add(self)
        self.is_complete |= replaces_all

    def after_operator(self) -> None:
        self._live.evict()

    def close(self) -> None:
        self._live.remove(self)
        whole, self._whole = self._whole, None
        if whole is None or not self.is_written:
            return
        if self._has_nan:
            self.is_complete = not whole.isnan().any()
        comm = self._live.comm
        shard = as_bytes(whole).split(self._counts())[comm.rank]
        # On the host, since the parameters may be offloaded there.
        self._shard = shard.to("cpu", copy=comm.world_size > 1)

    def take(self) -> Tensor:
        """The whole tensor, of which this object then keeps nothing. Every rank must call it."""
        whole = self.open()
        self._live.remove(self)
        self._whole = None
        return whole

    def _fetch(self) -> Tensor:
        shard, self._shard = self._shard, None
        if shard is None and self._start:
            return self._start()
        if shard is None:
            return torch.full_like(self.like, math.nan if self._has_nan else 0, device=self.device)
        whole = torch.empty_like(self.like, device=self.device)
        self._live.comm.all_gather(as_bytes(whole), shard.to(self.device), counts=self._counts())
        return whole

    def _counts(self) -> list[int]:
        ranks = self._live.comm.world_size
        return [len(chunk(self.like.nbytes, ranks, rank)) for rank in range(ranks)]


# --- The default init, by the conventions of torch, transformers and PEFT ---

Reset = Callable[[], object]


def _default_resets(
    model: nn.Module, is_blank: Callable[[nn.Module], bool]
) -> Iterator[tuple[nn.Module, Reset]]:
    """Each module with a function that resets it, children first. `is_blank` is asked as they are run."""
    seen: set[nn.Module] = set()

    def visit(module: Any, owner: Any, adapters: dict[str, Any]) -> Iterator[tuple[nn.Module, Reset]]:
        seen.add(module)
        owner = module if is_pretrained(module) else owner
        adapters = vars(module).get("peft_config", adapters)
        # An adapter's Linear must not be reset as one: LoRA's second matrix, for one, starts at zero.
        adapter_layers = getattr(type(module), "adapter_layer_names", ())
        for name, child in module.named_children():
            if child not in seen and name not in adapter_layers:
                yield from visit(child, owner, adapters)
        if adapter_layers:
            yield from ((module, reset) for reset in _lora_resets(module, adapters))
            return
        if owner is not None:
            yield module, functools.partial(owner._init_weights, module)
        if (owner is None or is_blank(module)) and (reset := _torch_reset(module)):
            yield module, reset
            if owner is not None:  # The tensors that it does set must end with its values.
                yield module, functools.partial(owner._init_weights, module)

    return visit(model, None, {})


def _torch_reset(module: nn.Module) -> Reset | None:
    return getattr(module, name) if (name := reset_name(module)) else None


def _owner(reset: Reset, module: nn.Module) -> Any:
    """The module whose method it is."""
    return getattr(getattr(reset, "func", reset), "__self__", module)


def _lora_resets(layer: Any, adapters: dict[str, Any]) -> Iterator[Reset]:
    """The other ways to start LoRA change the base weights too, and are left to `init`."""
    for name, config in adapters.items():
        way = getattr(config, "init_lora_weights", None)
        if way in (True, "gaussian") and hasattr(layer, "reset_lora_parameters"):
            yield functools.partial(layer.reset_lora_parameters, name, way)


# --- Running the initialisation ---

_LIVE_FRACTION = 1 / 64
"""The part of the model that may be whole at once, beside the tensors of one operator."""


class _Slot(NamedTuple):
    table: dict[str, Any]
    attribute: str
    original: Tensor


class DeferredInit:
    """Initialises a model as one process would: by its default init, and then by `init`.

    The default init does what the model's constructor would have done on a real device.
    """

    def __init__(self, model: nn.Module, sources: Mapping[int, TensorSource], comm: Communicator) -> None:
        self._model, self._sources, self._comm = model, sources, comm
        self._paths = {module: path for path, module in model.named_modules()}
        self._slots = {module: list(_slots(module)) for module in self._paths}
        named = [*model.named_parameters(), *model.named_buffers()]
        self._originals = {id(tensor): tensor for _, tensor in named}
        self._live = LiveTensors(comm, int(_LIVE_FRACTION * sum(tensor.nbytes for _, tensor in named)))
        self._deferred = {id(t): DeferredTensor(name, t, self._live, self._start(t)) for name, t in named}
        self._placeholders = {
            id(tensor): _placeholder(tensor, self._deferred[id(tensor)]) for _, tensor in named
        }
        self._buffers: list[tuple[nn.Module, str, Tensor | None]] = []
        self._written_by = defaultdict[nn.Module, set[DeferredTensor]](set)

    def run(self, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        """Raises unless every tensor then has its values. The model keeps the tensors that it had."""
        names = {name for name, _ in self._model.named_parameters()}
        with self._with_placeholders(), _seeded(seed, self._comm.device), torch.no_grad():
            self._construct()
            if init:
                self._lock(lambda tensor: id(tensor) in self._sources)
                self._model.apply(functools.partial(self._call, init))
                self._copy_assigned(self._paths)
            if added := [name for name, _ in self._model.named_parameters() if name not in names]:
                raise UsageError(
                    f"Initialising the model added {first_few(added)}. Add that in its constructor."
                )
            self._buffers = [(m, name, b) for m in self._paths for name, b in own_buffers(m).items()]
        self._live.clear()
        self._check()
        if init is None and not self._sources:
            self._check_nothing_is_lost()

    def buffers(self) -> Iterator[tuple[nn.Module, str, Tensor | None]]:
        """Each module's buffers with their values. Every rank must call it."""
        values = {
            id(self._placeholders[key]): t for key, t in self._originals.items() if self._is_as_built(key)
        }
        for module, name, buffer in self._buffers:
            if isinstance(buffer, Placeholder) and id(buffer) not in values:
                values[id(buffer)] = buffer.full_tensor()
            yield module, name, values.get(id(buffer), buffer)

    def finish_parameters(self) -> dict[int, DeferredTensor]:
        """Freezes the parameters that the initialisation froze. Returns the values of those that it wrote."""
        self._live.clear()
        for parameter in self._model.parameters():
            parameter.requires_grad_(self._placeholders[id(parameter)].requires_grad)
        return {
            id(p): deferred
            for p in self._model.parameters()
            if (deferred := self._deferred[id(p)]).is_written
        }

    def _construct(self) -> None:
        """Does for the tensors that lack values what building the model on a real device would have."""
        self._lock(lambda tensor: id(tensor) in self._sources or not tensor.is_meta)
        lacking = {m for m in self._paths if self._is_blank(m) or self._stray_attributes(m)}
        to_reset = {module for module in self._paths if not lacking.isdisjoint(module.modules())}
        for module, reset in _default_resets(self._model, self._is_blank):
            if module in to_reset:
                self._live.written.clear()
                self._call(functools.partial(self._reset_untied, reset), module)
                self._copy_assigned(module.modules())
                self._written_by[_owner(reset, module)] |= self._live.written
        self._copy_assigned(self._paths)

    def _check_nothing_is_lost(self) -> None:
        originals = {deferred: self._originals[key] for key, deferred in self._deferred.items()}
        counts = {tensor: deferred.writes for deferred, tensor in originals.items()}
        written_by = {module: {originals[d] for d in each} for module, each in self._written_by.items()}
        if lost := lost_write(self._model, counts, written_by):
            raise UsageError(
                f"{lost}: a model on meta gets only each module's reset_parameters(), so it would start from "
                "other values than one process does. Pass init= to add what its constructor does after that, "
                "or init=lambda module: None to accept torch's defaults."
            )

    def _reset_untied(self, reset: Callable[[], object], module: nn.Module) -> None:
        """A tied parameter keeps what its first module gave it, so the others reset a spare one."""
        tied = []
        for slot in self._slots[module]:
            deferred, own_name = self._deferred[id(slot.original)], self._name(module, slot.attribute)
            if deferred.is_written and deferred.name != own_name and isinstance(slot.original, nn.Parameter):
                slot.table[slot.attribute] = nn.Parameter(
                    torch.zeros_like(deferred.like, device=deferred.device), False
                )
                tied.append(slot)
        reset()
        for slot in tied:
            slot.table[slot.attribute] = self._placeholders[id(slot.original)]

    def _call(self, function: Callable[[nn.Module], object], module: nn.Module) -> None:
        try:
            function(module)
        except ShardwiseError:
            raise
        except Exception as error:
            where = f"{self._paths.get(module) or 'the model'} ({type(module).__name__})"
            raise UsageError(f"Initialising {where} failed with {error!r}.") from error
        self._copy_assigned([module])

    def _copy_assigned(self, modules: Iterable[nn.Module]) -> None:
        """A parameter that was assigned gives its values to the one it replaced. A buffer may stay."""
        for module in modules:
            for table, attribute, original in self._slots.get(module, ()):
                assigned, placeholder = table.get(attribute), self._placeholders[id(original)]
                is_parameter = table is own_parameters(module)
                if assigned is placeholder or not (is_parameter or placeholder.backing.is_locked):
                    continue
                is_tie = isinstance(assigned, Placeholder) and assigned.backing is not placeholder.backing
                if is_parameter and (
                    assigned is None or is_tie or assigned.is_meta or assigned.shape != original.shape
                ):
                    raise UsageError(
                        f"Initialising the model tied, removed or reshaped {self._name(module, attribute)}, "
                        "or put it on meta. Do that before sw.distribute, and only set values in init=."
                    )
                if is_parameter:
                    placeholder.data = assigned  # type: ignore[assignment]
                    placeholder.requires_grad_(assigned.requires_grad and original.requires_grad)  # type: ignore[union-attr]
                table[attribute] = placeholder

    def _check(self) -> None:
        tensors = [(name, self._placeholders[id(p)]) for name, p in self._model.named_parameters()]
        buffers = [(self._name(module, name), b) for module, name, b in self._buffers if b is not None]
        if blank := [name for name, tensor in (*tensors, *buffers) if not _is_complete(tensor)]:
            raise UsageError(
                f"Nothing gives values to all of {first_few(blank)}: a tensor built on the meta device has "
                "none. Set them in init= or in the module's reset_parameters(), or build them with "
                "device='cpu'."
            )
        if not any(tensor.is_meta for tensor in self._originals.values()):
            return
        if stray := [name for module in self._paths for name in self._stray_attributes(module)]:
            raise UsageError(
                f"No values reach {first_few(stray)}: on the meta device, only parameters and buffers get "
                "any. Use register_buffer, assign a new tensor in init=, or build it with device='cpu'."
            )

    def _stray_attributes(self, module: nn.Module) -> list[str]:
        def is_stray(value: object) -> bool:
            has_no_values = isinstance(value, Placeholder) or (isinstance(value, Tensor) and value.is_meta)
            return has_no_values and id(value) not in self._originals

        tables = (id(own_parameters(module)), id(own_buffers(module)))
        plain = {name: value for name, value in vars(module).items() if id(value) not in tables}
        return [self._name(module, name) for name, v in plain.items() if any(map(is_stray, leaves(v)))]

    @contextlib.contextmanager
    def _with_placeholders(self) -> Iterator[None]:
        tables = [
            (t, dict(t)) for module in self._paths for t in (own_parameters(module), own_buffers(module))
        ]
        for slots in self._slots.values():
            for table, attribute, original in slots:
                table[attribute] = self._placeholders[id(original)]
        try:
            yield
        finally:
            for table, before in tables:
                table.clear()
                table.update(before)

    def _start(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        comm = self._comm
        if source := self._sources.get(id(tensor)):
            return functools.partial(source.read, None, tensor.dtype, comm.device)

        def broadcast_from_rank_0() -> Tensor:
            values = tensor.detach().to(comm.device, copy=True, memory_format=torch.contiguous_format)
            comm.broadcast(values, root=0)
            return values

        return None if tensor.is_meta else broadcast_from_rank_0

    def _lock(self, is_locked: Callable[[Tensor], bool]) -> None:
        for key, deferred in self._deferred.items():
            deferred.is_locked = is_locked(self._originals[key])

    def _is_blank(self, module: nn.Module) -> bool:
        """Whether one of the module's own tensors has yet to be written."""
        deferred_tensors = (self._deferred[id(slot.original)] for slot in self._slots[module])
        return any(not (deferred.is_locked or deferred.is_written) for deferred in deferred_tensors)

    def _is_as_built(self, key: int) -> bool:
        return not (self._originals[key].is_meta or key in self._sources or self._deferred[key].is_written)

    def _name(self, module: nn.Module, attribute: str) -> str:
        return f"{self._paths[module]}.{attribute}".lstrip(".")


def _slots(module: nn.Module) -> Iterator[_Slot]:
    for table in (own_parameters(module), own_buffers(module)):
        yield from (_Slot(table, name, tensor) for name, tensor in table.items() if tensor is not None)


def _placeholder(tensor: Tensor, deferred: DeferredTensor) -> Placeholder:
    made: Any = Placeholder(deferred, deferred.like)
    if isinstance(tensor, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
    vars(made).update(vars(tensor) | vars(made))
    return made  # type: ignore[no-any-return]


def _is_complete(tensor: Tensor) -> bool:
    if isinstance(tensor, Placeholder):
        assert isinstance(tensor.backing, DeferredTensor)
        return tensor.backing.is_complete or not tensor.numel()
    return not (tensor.is_meta or tensor.isnan().any())


def _seeded(seed: int, device: torch.device) -> contextlib.AbstractContextManager[None]:
    return rng.fork(rng.torch_generators(device), seed % 2**64)
