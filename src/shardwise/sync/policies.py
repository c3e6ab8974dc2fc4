"""The sync policies, as data. Many runs may use one, since its state lives in each run's `ReplicaSync`."""

import math
import numbers
import operator
from dataclasses import KW_ONLY, dataclass, fields

from shardwise._utils.wording import did_you_mean
from shardwise.errors import UsageError
from shardwise.plan import Plan

_METHODS = ("bf16", "int8", "topk", "powersgd")
_DEFAULT_RATIO = 0.35
_DEFAULT_RANK = 24


@dataclass(frozen=True, repr=False)
class Policy:
    """What all policies have in common."""

    _: KW_ONLY
    min_group_bytes: int = 0
    """The least size of the parameters that travel together, however fast the link is."""

    def __post_init__(self) -> None:
        self._count("min_group_bytes", least=0)

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(fields(self), key=lambda field: field.name == "min_group_bytes")
            if not field.kw_only or getattr(self, field.name) != field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def has_local_sgd_phase(self) -> bool:
        """Whether each replica steps on its own gradient."""
        return False

    def _count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise self._refusal(name, f"an integer, {least} or more")
        object.__setattr__(self, name, operator.index(value))

    def _number(self, name: str) -> float:
        """The field as a float, or NaN, which is in no range."""
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return math.nan
        object.__setattr__(self, name, float(value))
        return float(value)

    def _refusal(self, name: str, wanted: str) -> UsageError:
        return UsageError(f"{type(self).__name__}: {name} must be {wanted}, not {getattr(self, name)!r}.")


@dataclass(frozen=True, repr=False)
class Exact(Policy):
    """Sums whole gradients at every step, in groups that are sized for the link."""


@dataclass(frozen=True, repr=False)
class Compress(Policy):
    """Compresses gradients on the slow axis. What one step leaves out is added to the next.

    Args:
        method: "bf16", "int8", "topk" or "powersgd".
        ratio: For "topk", the part of each tensor's elements that a rank sends.
        rank: For "powersgd", the rank of the approximation to each matrix.
        warmup: The number of exact steps to begin with.
    """

    method: str
    _: KW_ONLY
    ratio: float | None = None
    rank: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method not in _METHODS:
            raise UsageError(f"Unknown compression {self.method!r}. {_choose(self.method, _METHODS)}")
        for name, method, default in (("ratio", "topk", _DEFAULT_RATIO), ("rank", "powersgd", _DEFAULT_RANK)):
            if self.method != method and getattr(self, name) is not None:
                raise UsageError(f"Compress: {name} is for {method!r}, not {self.method!r}. Leave it out.")
            if self.method == method and getattr(self, name) is None:
                object.__setattr__(self, name, default)
        if self.ratio is not None and not 0 < self._number("ratio") <= 1:
            raise self._refusal("ratio", "above 0 and at most 1, such as 0.01 for 1%")
        if self.rank is not None:
            self._count("rank", least=1)
        self._count("warmup", least=0)


@dataclass(frozen=True, repr=False)
class LocalSGD(Policy):
    """Each replica trains alone, and their parameters are averaged after `every` optimizer steps.

    Args:
        warmup: The number of synchronous steps to begin with.
        outer_lr, outer_momentum: Apply the average change through Nesterov's momentum, as DiLoCo does.
        compress: Compresses the change that each replica sends.
    """

    every: int = 4
    _: KW_ONLY
    warmup: int = 0
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    compress: Compress | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("every", least=1)
        self._count("warmup", least=0)
        if not 0 < self._number("outer_lr") < math.inf:
            raise self._refusal("outer_lr", "a positive number")
        if not 0 <= self._number("outer_momentum") < 1:
            raise self._refusal("outer_momentum", "at least 0 and below 1")
        if not isinstance(self.compress, Compress | None):
            raise self._refusal("compress", "such as sw.sync.Compress('int8')")
        if self.compress and (self.compress.warmup or self.compress.min_group_bytes):
            raise UsageError("Give warmup and min_group_bytes to LocalSGD itself, not to its compress.")

    @property
    def has_local_sgd_phase(self) -> bool:
        return True


@dataclass(frozen=True, repr=False)
class AsyncSGD(Policy):
    """Each replica steps at once, and takes in the others' updates `max_staleness` steps later.

    So a fast replica runs up to that many steps ahead of the slowest. 0 is synchronous training.
    """

    max_staleness: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("max_staleness", least=0)

    @property
    def has_local_sgd_phase(self) -> bool:
        return self.max_staleness > 0


PRESETS: dict[str, Policy] = {
    "high_bandwidth": Exact(),
    "low_bandwidth": LocalSGD(8, compress=Compress("int8")),
}


def resolve(sync: object) -> Policy:
    if isinstance(sync, Exact | Compress | LocalSGD | AsyncSGD):
        return sync
    if isinstance(sync, str) and sync in PRESETS:
        return PRESETS[sync]
    if sync in _METHODS:
        raise UsageError(f"{sync!r} is no preset. Pass sync=sw.sync.Compress({sync!r}).")
    raise UsageError(
        f"sync must be sw.sync.Compress(...), LocalSGD(...), AsyncSGD(...), Exact() or a preset's name, "
        f"not {sync!r}. {_choose(sync, tuple(PRESETS))}"
    )


def check_plan(policy: Policy, plan: Plan) -> None:
    if policy.has_local_sgd_phase and plan.mesh.size > 1 and plan.mesh.shape[0] == 1:
        raise UsageError(
            f"{policy} lets replicas of the model train independently, but the strategy {plan} has only one, "
            "which needs all the ranks at every step. Use strategy='ddp' or axes such as 'dp=2,fsdp=*', "
            "or sync=sw.sync.Compress(...)."
        )


def _choose(given: object, choices: tuple[str, ...]) -> str:
    return did_you_mean(str(given).lower(), choices) or f"The names are {', '.join(map(repr, choices))}."
