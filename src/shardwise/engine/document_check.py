"""Refuses a model that attends across the documents in a row of `PackedText`.

The first time that a module is called in a given way on such a row, it runs twice more, with other tokens in
the row's first document. The other documents' outputs must not move.

[Note: a rank tests alone] Whether documents are kept apart depends on a model's code, and not on its weights.
So the runs have random weights and this rank's own rows, and need no other rank under any strategy. They also
show a path that the real weights hide at first, such as one through a projection that begins as zeros.
"""

import contextlib
import functools
import inspect
import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch import autograd
from shardwise._torch.compiling import eagerly, uncompiled_module
from shardwise._torch.operators import Operator
from shardwise._torch.subclass import set_own_buffers
from shardwise._torch.threads import own_randomness
from shardwise._torch.tracing import TorchDispatchMode, tensor_tables, untraced
from shardwise._torch.tree import copy_containers, is_opaque, leaves, leaves_by_path, map_tensors
from shardwise._utils import rng
from shardwise._utils.references import reachable
from shardwise._utils.wording import user_line
from shardwise.comm.communicator import fail_everywhere
from shardwise.data import packed_rows
from shardwise.data.workers import user_code_lock
from shardwise.engine.base import Hook, tracing, while_tracing
from shardwise.engine.batch_group import watched
from shardwise.engine.batch_tensor import BatchTensor, group_of, is_whole, local_of, shard_spec
from shardwise.errors import DataError, ShardwiseWarning
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sharded_tensor import is_sharded

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_SCALARS = (bool, int, float, str, type(None))
_FEATURES = 256  # Of each token's output, so many are compared.
_ABOVE_NOISE = 10


class _Thread(threading.local):
    is_testing = False


_thread = _Thread()


class DocumentCheck:
    """Watches the outermost call of the model, or of a part of it that has an embedding inside."""

    def __init__(self, state: ShardedState) -> None:
        model, self._comm, self._device = state.model, state.axes.everyone, state.device
        self._running: nn.Module | None = None
        self._tested: set[Hashable] = set()
        tables = [name for name, each in model.named_modules() if isinstance(each, nn.Embedding)]
        names = {name[:at] for name in tables for at, letter in enumerate(name) if letter == "."}
        self._modules = {each for name, each in model.named_modules() if not name or name in names}
        before, after = Hook(self._before, in_traces=True), Hook(self._after, in_traces=True)
        self._hooks = [
            handle
            for module in self._modules
            for handle in (
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                module.register_forward_hook(after, always_call=True),
            )
        ]

    def close(self) -> None:
        for handle in self._hooks:
            handle.remove()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not self._is_watched(module):
            return None
        self._running = module
        return args, self.checked(module, args, kwargs)

    def _after(self, module: nn.Module, *_: object) -> None:
        if module is self._running and not _thread.is_testing:
            self._running = None

    def _is_watched(self, module: nn.Module) -> bool:
        if not packed_rows.known or _thread.is_testing or (tracing.active and not tracing.values_of):
            return False
        return module in self._modules and self._running in (None, module) and not autograd.in_backward()

    def checked(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments with which to call it."""
        if not self._is_watched(module):
            return kwargs
        with autograd.no_function_modes():
            given = leaves_by_path((args, kwargs), "")
            if not (candidates := list(filter(_may_be_packed, given.values()))):
                return kwargs
            if _makes_needless_cache(module, kwargs):
                kwargs = kwargs | {"use_cache": False}
            # FlashAttention keeps documents apart only in a single row.
            way = module, module.training, len(candidates[0]) > 1, *map(_kind_of, given.items())
            if way not in self._tested:
                with untraced(), autograd.outside_transforms(), torch.no_grad():
                    if found := next(filter(None, map(_find_row, candidates)), None) or _find_embedded(
                        kwargs
                    ):
                        self._test(module, (args, kwargs), found)
                        self._tested.add(way)
        return kwargs

    def _test(self, module: nn.Module, arguments: Arguments, found: "_Found") -> None:
        call = f"{type(uncompiled_module(module)).__name__}, as it is called at {user_line()},"
        try:
            if not _attends_across(module, *_own_call(arguments, found), self._device):
                return
        except Exception as cause:  # If the call itself is at fault, it is about to raise too.
            warnings.warn(
                f"Shardwise cannot test whether {call} keeps the documents of a packed row apart: {cause}. "
                "Compare its loss with that of the documents run alone.",
                ShardwiseWarning,
                stacklevel=1,
            )
            return
        error = DataError(
            f"{call} attends across the documents that PackedText has packed into a row. "
            f"{_remedy(arguments[1])} To let documents see each other, use TextBlocks."
        )
        if self._comm.world_size > 1:  # Another rank's rows may have one document each.
            fail_everywhere(self._comm, error)
        raise error


def _may_be_packed(value: Any) -> bool:
    is_ids = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.ndim == 2
    return bool(is_ids and not value.is_nested and packed_rows.block_sizes(value.shape))


def _kind_of(argument: tuple[str, Any]) -> tuple[str, object]:
    path, value = argument
    if isinstance(value, Tensor):
        return path, value.ndim
    return path, value if isinstance(value, bool) else type(value)


def _makes_needless_cache(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """A model of transformers makes one by default, and then no mask from its `position_ids`.

    It goes by no values, so that all ranks decide alike. A local block may later hide its parts' hooks.
    """
    given = {name for name, value in kwargs.items() if value is not None}
    if watched.listener or given & {"position_ids", "use_cache", "past_key_values"} != {"position_ids"}:
        return False
    is_on = getattr(getattr(module, "config", None), "use_cache", False)
    return is_on and _takes_use_cache(type(uncompiled_module(module)).forward)


@functools.cache
def _takes_use_cache(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in parameters)


def _remedy(kwargs: dict[str, Any]) -> str:
    if getattr(kwargs.get("attention_mask"), "ndim", 0) == 2:
        return "Pass it position_ids and no attention_mask, which the padding does not need."
    if kwargs.get("use_cache") or kwargs.get("past_key_values") is not None:
        return "Pass it use_cache=False, and no past_key_values."
    return (
        "It must mask by the batch's position_ids, as most models of transformers do if they get those, "
        "use_cache=False and no attention_mask. FlashAttention does so only for a single row, so use "
        "attn_implementation='sdpa'. A model that ignores them, or has recurrent or convolutional layers, "
        "needs each document in a padded row of its own."
    )


# --- The call to test, in plain tensors ---


class _Found(NamedTuple):
    """A packed row among this rank's own."""

    tokens: Tensor
    row: int
    where: packed_rows.PackedRow
    ids: Tensor
    changed: Tensor | None
    """The same with another first document. None if `tokens` are the positions of `inputs_embeds`."""


def _own_values(tensor: Tensor) -> Tensor | None:
    """What this rank can read of it alone."""
    if tracing.values_of:
        return tracing.values_of(tensor)
    if not isinstance(tensor, BatchTensor):
        return tensor
    return local_of(tensor) if is_whole(tensor) or shard_spec(tensor) else None


def _find_row(tokens: Tensor) -> _Found | None:
    own = _own_values(tokens)
    for size in packed_rows.block_sizes(tokens.shape):
        for row, ids in enumerate(() if own is None else own.cpu()):
            if (where := packed_rows.find(ids.numpy(), size)) is None or where.boundary >= where.end:
                continue
            # A model may find the documents by the tokens that end and begin them, so those stay.
            changed, marks = ids.clone(), ids[where.boundary - 1 : where.boundary + 1]
            first = changed[: where.boundary]
            is_text = ~torch.isin(first, marks)
            if len(words := first[is_text].unique()) > 1:
                first[is_text] = torch.where(first[is_text] == words[0], words[1], words[0])
                return _Found(tokens, row, where, ids, changed)
    return None


def _find_embedded(kwargs: dict[str, Any]) -> _Found | None:
    """A script that looks the tokens up itself shows its documents only by positions that restart."""
    embeds, positions = kwargs.get("inputs_embeds"), kwargs.get("position_ids")
    if embeds is None or positions is None or not _may_be_packed(positions):
        return None
    own = _own_values(positions) if positions.shape == embeds.shape[:2] else None
    for row, ids in enumerate(() if own is None else own.cpu()):
        starts: list[int] = (ids == 0).nonzero().flatten().tolist()
        start, boundary, end = (starts + [len(ids)] * 3)[:3]
        if start == 0 and 1 < boundary < end and ids[boundary - 1] == boundary - 1:
            return _Found(positions, row, packed_rows.PackedRow(boundary, end), ids, None)
    return None


def _own_call(arguments: Arguments, found: _Found) -> tuple[Arguments, _Found]:
    """A global batch is cut down to the row, which comes twice if the batch has several."""
    tokens, spec = found.tokens, shard_spec(found.tokens)
    if not (tracing.active or isinstance(tokens, BatchTensor)):
        return arguments, found
    count = min(2, len(tokens))
    start = spec.ranges[group_of(tokens).part].start if spec and spec.dim == 0 else 0

    def cut(path: str, tensor: Tensor) -> Tensor:
        if found.changed is None and tensor is arguments[1]["inputs_embeds"]:  # It is given other values.
            return torch.empty(0, 0, *tensor.shape[2:], dtype=tensor.dtype, device=tensor.device)
        if (own := _own_values(tensor)) is not None:
            if spec and shard_spec(tensor) == spec:
                return own[[found.row] * count]
            if is_whole(tensor) and tensor.shape[:1] in ((), (1,)):
                return own
            if is_whole(tensor) and len(tensor) == len(tokens):
                return own[[start + found.row] * count]
        raise ValueError(f"this rank cannot find one row's values of its argument {path[3:]}")

    for path, value in leaves_by_path(arguments, "").items():
        if callable(value):  # It may hold a mask for each row.
            raise ValueError(f"its argument {path[3:]} is a function")
    return map_tensors(cut, arguments, ""), found._replace(tokens=cut("", tokens), row=0)


# --- Running it ---


def _attends_across(module: nn.Module, arguments: Arguments, found: _Found, device: torch.device) -> bool:
    modules, choices = autograd.all_modules(module), _SameChoices()
    weights = functools.cache(functools.partial(_random_weight, torch.Generator(device).manual_seed(0)))

    def run(*, is_changed: bool) -> Tensor:
        ids = found.changed if is_changed and found.changed is not None else found.ids

        def copy(tensor: Tensor) -> Tensor:
            tensor = tensor.detach().clone()
            if tensor.shape == found.tokens.shape and tensor[found.row].cpu().equal(found.ids):
                tensor[found.row] = ids
            return tensor

        args, kwargs = copy_containers(arguments, 8, copy)
        if found.changed is None:
            like = kwargs["inputs_embeds"]
            kwargs["inputs_embeds"] = embeds = weights(found.tokens.shape + like.shape[2:], like.dtype).sign()
            embeds[found.row, : found.where.boundary] *= -1 if is_changed else 1
        with _leaving_no_trace(modules, weights, device), own_randomness(), choices.again():
            return _output_by_token(modules, lambda: module(*args, **kwargs), found.tokens.shape, found.row)

    with _testing():
        first, (boundary, end) = run(is_changed=False), found.where
        moved = (run(is_changed=True) - first).abs()
        if not (moved[:boundary].any() and moved[:end].isfinite().all()):
            raise ValueError("with random weights its outputs are not finite, or ignore the tokens")
        if not (across := moved[boundary:end].max()):
            return False
        # A kernel may not give the same bits twice.
        return bool(across > _ABOVE_NOISE * (run(is_changed=False) - first)[boundary:end].abs().max())


@contextlib.contextmanager
def _testing() -> Iterator[None]:
    with user_code_lock, while_tracing(), eagerly(), warnings.catch_warnings(action="ignore"):
        _thread.is_testing = True
        try:
            yield
        finally:
            _thread.is_testing = False


def _random_weight(generator: torch.Generator, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    """All weights of one shape are one tensor, so a whole model takes the memory of about one block."""
    weight = torch.zeros(shape, dtype=dtype, device=generator.device)
    if dtype.is_floating_point:
        bound = math.sqrt(3 / max(1, math.prod(shape[1:])))
        weight.uniform_(-bound if len(shape) > 1 else 0, min(bound, 1), generator=generator)
    return nn.Parameter(weight, requires_grad=False)


@contextlib.contextmanager
def _leaving_no_trace(
    modules: list[nn.Module], weights: Callable[[torch.Size, torch.dtype], Tensor], device: torch.device
) -> Iterator[None]:
    """Meanwhile the modules have these weights, and copies of their buffers, lists and dicts."""

    def weight(own: Tensor | None) -> Tensor | None:
        is_kept = own is None or not (own.is_floating_point() or is_sharded(own))  # Quantised, that is.
        return own if own is None or is_kept else weights(own.shape, own.dtype)

    def copy(value: Any) -> Any:
        if type(value) is Tensor:
            return value.detach().clone()
        return value.copy() if type(value) in (list, dict, set, deque) else value

    saved = [(vars(each), vars(each).copy()) for each in modules]
    attributes = [autograd.own_attributes(each) for each in modules]
    held = filter(rng.is_generator, reachable(value for own in attributes for value in own.values()))
    generators = rng.RngSnapshot([*rng.torch_generators(device), *rng.PYTHON_AND_NUMPY, *held])
    try:
        for module, own in zip(modules, attributes, strict=True):
            parameters, buffers, table = tensor_tables(module)
            table.update({name: copy(value) for name, value in own.items()})
            set_own_buffers(module, {name: copy(each) for name, each in buffers.items()})
            # Reading the table as a dict leaves a sharded parameter sharded.
            autograd.set_own_parameters(module, {name: weight(each) for name, each in dict.items(parameters)})
        yield
    finally:
        for table, before in saved:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        for generator in generators.moved():
            rng.set_state(generator, generators.states[generator])


def _output_by_token(
    modules: list[nn.Module], call: Callable[[], Any], shape: torch.Size, row: int
) -> Tensor:
    """One row of the last output that has entries for each token. The model itself may give only a loss."""
    last: list[Tensor] = []

    def note(_: nn.Module, __: object, output: Any) -> None:
        for each in leaves(output, is_opaque):
            if (
                isinstance(each, Tensor)
                and each.is_floating_point()
                and each.shape[:2] in (shape, shape[::-1])
            ):
                own = each.select(0 if each.shape[:2] == shape else 1, row)
                last[:] = [own.reshape(shape[1], -1)[:, :_FEATURES].to(torch.float32, copy=True)]
                return

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note))
        call()
    if not last:
        raise ValueError("none of its modules gives an output for each token")
    return last[0]


class _SameChoices(TorchDispatchMode):
    """Later runs choose as the first did. An expert with other tokens would round the same ones otherwise."""

    supports_higher_order_operators = True
    _CHOOSING = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"})

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._choices: list[Any] = []
        self._at = 0

    def again(self) -> "_SameChoices":
        self._at = 0
        return self

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "full_tensor") for kind in types):  # It would wait for the other ranks.
            raise ValueError("it holds a sharded tensor that is not among its parameters")
        result = op(*args, **kwargs or {})
        if op.__name__.partition(".")[0] not in self._CHOOSING or not args[0].is_floating_point():
            return result
        if all(each.is_floating_point() for each in leaves(result)):
            return result
        if self._at == len(self._choices):
            self._choices.append(copy_containers(leaves(result), 1, torch.clone))
        for own, first in zip(leaves(result), self._choices[self._at], strict=True):
            own.copy_(first)
        self._at += 1
        return result
