"""Notices ranks that have drifted apart: in their optimizers' settings, in replicas of a parameter, or in
parameters that they all train beside the model.

Every few backward passes each rank adds a few digests to an exchange. Only if those differ do the ranks
compare the values themselves. The parameters' checksums are taken one pass earlier, so that no rank waits for
its GPU. Where exchanges run in the background, the result is looked at one pass later.
"""

import hashlib
import itertools
import json
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._utils.wording import contrast, name_ranks
from shardwise.comm.communicator import Communicator
from shardwise.errors import UsageError
from shardwise.state.offload import start_to_host
from shardwise.state.optim import LOCAL_OPTIONS
from shardwise.state.param import ShardedParam
from shardwise.state.sharded_tensor import is_sharded
from shardwise.state.sharding import Axes

_INTERVAL = 4
"""Backward passes between two checks."""
_SMALL, _SLICES = 1 << 16, 8
"""Between saves, a check reads one slice of a larger tensor, and the next check another."""
_ROUNDING = {2: 1e-3, 4: 1e-5}
"""By bytes to an element. Hosts with other processors or thread counts may round a step differently."""
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32}

_SETTINGS_REMEDY = (
    "Base a schedule on what all ranks share, such as the loss that run.backward or run.evaluate returns, "
    "and step optimizers and schedulers on every rank."
)
_REPLICAS_REMEDY = (
    "Something changes it differently on each rank. Make every write to a parameter or its gradient on all "
    "ranks, from values that they share."
)
OUTSIDE_REMEDY = (
    "Make it an attribute of the model before sw.distribute, or, without sync=, pass this optimizer too: "
    "sw.distribute(model, [optimizer, other]). A tensor for a rank's own rows, such as a perturbation, must "
    "be a plain tensor, not an nn.Parameter, and be made anew for each batch."
)


_Checksums = Callable[[], dict[ShardedParam, int]]
"""Reads those that have been taken."""
_Reports = Callable[[], Sequence[Any]]
"""Waits for every rank's."""


class DriftCheck:
    def __init__(self, params: list[ShardedParam], axes: Axes, *, lags: bool) -> None:
        self.params, self._axes, self._lags = params, axes, lags
        self._passes = self._steps = 0
        self._settings: deque[dict[str, Any]] = deque(maxlen=64)
        """Those of each optimizer step since the last check."""
        self._sums: dict[ShardedParam, int] = {}
        self._history: list[dict[str, Any]] = []
        """With `_sums`, what the last digests were made of."""
        self._unread: _Reports | None = None
        self._taken: _Checksums = dict
        self._others = _OtherOptimizers()

    def note_step(self, optimizer: Optimizer) -> None:
        if self._axes.everyone.world_size > 1:
            self._steps += 1
            self._settings.append(_settings_of(optimizer))
            self._others.model_steps += 1

    def note_other_step(self, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        """For tensors that no run holds. The other ranks may not have this optimizer at all."""
        if self._axes.everyone.world_size > 1:
            self._others.note_step(optimizer, tensors)

    def is_due(self, dp_group: Communicator) -> bool:
        """Counts a backward pass. All ranks of `dp_group` get the same answer."""
        self._passes += 1
        if dp_group.world_size > 1 and self._passes % _INTERVAL == 2:
            self._taken = self._checksums(dp_group, self._passes // _INTERVAL % _SLICES)
        return dp_group.world_size > 1 and self._passes % _INTERVAL == 3

    def report(self, dp_group: Communicator, *, is_due: bool) -> Any:
        """What a pass sends to `dp_group`, before it gives every rank's to `check`. Mostly None."""
        if is_due:
            return [self._digests(self._taken), self._others.sums()]
        return [None, self._others.sums()] if self._others.is_due else None

    def check(self, dp_group: Communicator, reports: _Reports | None) -> None:
        """For every pass. There are no `reports` to wait for if this rank has made none."""
        if self._lags:
            reports, self._unread = self._unread, reports
        if reports and (difference := self._difference(dp_group, reports())):
            raise UsageError(difference)

    def find_difference(self, optimizers: Iterable[Optimizer], label: str) -> str | None:
        """Compares all ranks, in full, and with the settings that `optimizers` have now."""
        comm = self._axes.everyone
        if comm.world_size == 1:
            return None
        unread, self._unread = self._unread, None
        if unread and (difference := self._difference(comm, unread())):
            return difference
        self._settings.extend(map(_settings_of, optimizers))
        return self._difference(
            comm, comm.exchange([self._digests(self._checksums(comm, None)), self._others.sums()], label)
        )

    def forget_steps(self) -> None:
        """Clears the history of steps, when it no longer matters or may rightly differ between ranks."""
        self._steps = 0
        self._settings.clear()

    def _difference(self, dp_group: Communicator, everyones: Sequence[Any]) -> str | None:
        if None in everyones:
            return None
        digests, others = zip(*everyones, strict=True)
        return (None if None in digests else self._compare(dp_group, digests)) or _differing_other(others)

    def _checksums(self, dp_group: Communicator, slice_: int | None) -> _Checksums:
        if not (params := self._replicated(dp_group)):
            return dict
        sums = torch.stack([bit_sum(_slice(param.local, slice_)) for param in params])
        on_host = start_to_host(sums)
        return lambda: dict(zip(params, on_host().tolist(), strict=True))

    def _digests(self, checksums: _Checksums) -> dict[str, str]:
        """Ranks that have a key in common must have the same digest under it."""
        self._sums, self._history = checksums(), self._recent_steps()
        self.forget_steps()
        parts = defaultdict(list)
        for param, total in self._sums.items():
            parts[_shard_name(param)].append(total)
        return {"": _digest(self._history)} | {part: _digest(each) for part, each in parts.items()}

    def _compare(self, dp_group: Communicator, everyones: Sequence[dict[str, str]]) -> str | None:
        digests = {item for theirs in everyones for item in theirs.items()}
        if len(digests) == len({key for key, _ in digests}):
            return None
        label = "a comparison of the ranks"
        if difference := _differing_setting(dp_group.exchange(self._history, label)):
            return f"The ranks differ in {difference}. {_SETTINGS_REMEDY}"
        own = {param.name: [_shard_name(param), total] for param, total in self._sums.items()}
        sums = dp_group.exchange(own, label)
        for param in self.params:
            found = {tuple(theirs[param.name]) for theirs in sums if param.name in theirs}
            if len(found) > len({part for part, _ in found}):
                gaps = dp_group.exchange(self._sync_if_rounding(dp_group, param), label)
                if ranks := [rank for rank, gap in enumerate(gaps) if gap]:
                    return (
                        f"The replicas of {param.name} have drifted apart: on {name_ranks(ranks)} it differs "
                        f"from the first by up to {max(gaps):.2g} of its norm. {_REPLICAS_REMEDY}"
                    )
        return None

    def _sync_if_rounding(self, dp_group: Communicator, param: ShardedParam) -> float:
        """Takes the first replica's values if only rounding separates them. Else returns the distance."""
        local = param.local
        if param.sharding:
            param.sharding.broadcast(whole := param.sharding.gather(local))
            first = param.shard_of(whole)
        else:
            dp_group.broadcast(first := local.clone(memory_format=torch.contiguous_format))
        wide = torch.promote_types(local.dtype, torch.float32)
        ours, theirs = (each.to(wide).nan_to_num(1e9, 1e9, -1e9) for each in (local, first))
        gap = float((ours - theirs).norm() / torch.maximum(ours.norm(), theirs.norm()).clamp(min=1e-30))
        if gap > _ROUNDING.get(local.element_size(), 1e-12):
            return gap
        local.copy_(first)
        return 0.0

    def _replicated(self, dp_group: Communicator) -> list[ShardedParam]:
        has_replicas = self._axes.replicas is not None and dp_group is self._axes.everyone
        return [p for p in self.params if has_replicas or p.sharding is None or p.sharding.has_replicas]

    def _recent_steps(self) -> list[dict[str, Any]]:
        steps = [
            {name: value.item() if isinstance(value, Tensor) else value for name, value in settings.items()}
            for settings in self._settings
        ]
        return [{"the number of recent optimizer steps": self._steps}, *steps]


class _OtherOptimizers:
    """Tracks the optimizers of tensors that no run holds.

    They are compared only where every rank has one of the same kind, so one rank may train a model of its
    own, and a script may reduce such gradients itself.
    """

    def __init__(self) -> None:
        self.model_steps = 0
        self.is_due = False
        self._steps = 0
        self._first_seen = WeakTensorKeyDictionary()
        self._stepped: dict[str, list[weakref.ref[Tensor]]] = {}

    def note_step(self, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        # A plain tensor may belong to this rank's rows, unless it has outlived a step of the model.
        shared = [
            tensor
            for tensor in tensors
            if not is_sharded(tensor)
            and (
                isinstance(tensor, nn.Parameter)
                or self._first_seen.setdefault(tensor, self.model_steps) < self.model_steps
            )
        ]
        if shared:
            kind = f"{type(optimizer).__name__} of {len(shared)} parameter{'s' * (len(shared) > 1)}"
            self._stepped[f"{kind}, the first of shape {list(shared[0].shape)}"] = list(
                map(weakref.ref, shared)
            )
            self.is_due = self.is_due or self._steps % _INTERVAL == 0
            self._steps += 1

    def sums(self) -> dict[str, list[float]]:
        """Of the values and of their magnitudes, for each optimizer that has stepped."""
        self.is_due, sums = False, {}
        for kind, references in self._stepped.items():
            if tensors := [each.detach() for ref in references if (each := ref()) is not None]:
                sums[kind] = [
                    sum(
                        float(each.sum(dtype=torch.promote_types(each.dtype, torch.float32)).real)
                        for each in tensors
                    ),
                    sum(float(torch.linalg.vector_norm(each, 1)) for each in tensors),
                ]
        return sums


def _shard_name(param: ShardedParam) -> str:
    return param.sharding.shard_name if param.sharding else "all"


def _differing_other(everyones: Sequence[dict[str, list[float]]]) -> str | None:
    for kind, (total, size) in everyones[0].items():
        if all(kind in theirs for theirs in everyones):
            gaps = [abs(theirs[kind][0] - total) + abs(theirs[kind][1] - size) for theirs in everyones]
            if ranks := [rank for rank, gap in enumerate(gaps) if gap > _ROUNDING[4] * size]:
                return (
                    f"An optimizer ({kind}) steps what is in no distributed model, and that now differs on "
                    f"{name_ranks(ranks)} from rank 0's. {OUTSIDE_REMEDY}"
                )
    return None


def bit_sum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers, which does not depend on the order of adding."""
    bits = tensor.detach().reshape(-1).view(_SAME_WIDTH.get(tensor.element_size(), torch.int64))
    return torch.stack([piece.sum() for piece in bits.split(1 << 20 if bits.is_cpu else 1 << 26)]).sum()


def _slice(tensor: Tensor, index: int | None) -> Tensor:
    if index is None or tensor.numel() <= _SMALL:
        return tensor
    return tensor.reshape(-1).tensor_split(_SLICES)[index]


def _settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """A tensor is copied and read later, so that a step waits for no GPU."""
    settings: dict[str, Any] = {}
    for number, group in enumerate(optimizer.param_groups):
        for key, option in group.items():
            values = option if isinstance(option, tuple | list) else (option,)
            for place, value in enumerate(values if key not in ("params", *LOCAL_OPTIONS) else ()):
                name = f"{key}[{place}]" if values is option else key
                name = f"{name} of {type(optimizer).__name__}'s group {number}"
                if type(value) is Tensor and value.numel() == 1:
                    settings[name] = value.detach().clone()
                elif isinstance(value, int | str | None):
                    settings[name] = value
                elif isinstance(value, Real):  # NumPy's scalars too.
                    settings[name] = float(value)
    return settings


def _differing_setting(histories: Sequence[Sequence[dict[str, Any]]]) -> str | None:
    for step in itertools.zip_longest(*histories, fillvalue={}):
        for name in dict.fromkeys(itertools.chain(*step)):
            values = [theirs.get(name, "none") for theirs in step]
            if not all(_is_close(value, values[0]) for value in values):
                return f"{name}: {contrast((rank, f'with {value}') for rank, value in enumerate(values))}"
    return None


def _is_close(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6) or repr(first) == repr(second)
    return first == second


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()
