"""Measures the slow link, and decides which parameters travel together."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise._utils.units import format_bytes
from shardwise.comm.communicator import Communicator
from shardwise.errors import PlanError, ShardwiseWarning
from shardwise.sync.policies import LocalSGD, Policy

# --- Measuring the link ---

_PINGS = 5
_PROBE_BYTES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)
_LONG_ENOUGH = 0.02  # Seconds. A link that is shaped lets shorter bursts through at full speed.


@dataclass(frozen=True)
class MeasuredLink:
    latency: float
    """The seconds of an all-reduce of almost nothing."""
    bandwidth: float
    """The bytes that a rank sends in each further second."""


def measure_link(comm: Communicator, everyone: Communicator, device: torch.device) -> MeasuredLink:
    """The worst of the links along `comm`'s axis. All of `everyone` must call it, and get the same answer."""

    def seconds(nbytes: int, repeats: int) -> float:
        probe, times = torch.zeros(nbytes // 4, dtype=torch.float32, device=device), []
        for _ in range(repeats):
            started = time.perf_counter()
            comm.all_reduce(probe)
            probe[0].item()  # Waits for a GPU.
            times.append(time.perf_counter() - started)
        return float(max(everyone.exchange(min(times), "distribute()")))

    latency = seconds(4, _PINGS)
    for nbytes in _PROBE_BYTES:
        elapsed = seconds(nbytes, 2)
        if elapsed > latency + max(latency, _LONG_ENOUGH):
            break
    sent = nbytes * 2 * (comm.world_size - 1) / comm.world_size
    # On a long and fast link, even the largest probe may be lost in the noise of the latency.
    return MeasuredLink(latency, sent / max(elapsed - latency, elapsed / 10))


# --- Choosing the groups, and what they will cost ---

# A larger group spends less of its time on latency, but starts later in the backward pass.
_TRANSFER_PER_LATENCY = 9
_LARGEST_BYTES = 32 << 20  # A sharded group is unsharded while it is in use.
_WORTH_SAVING = 1 << 20


class ParamCost(NamedTuple):
    """A parameter. Its costs are the bytes that a rank sends for it in one sync."""

    name: str
    numel: int
    nbytes: int
    cost: int
    exact_cost: int


@dataclass(frozen=True)
class SyncGroup:
    entries: tuple[ParamCost, ...]

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def numel(self) -> int:
        return sum(entry.numel for entry in self.entries)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def cost(self) -> int:
        return sum(entry.cost for entry in self.entries)


@dataclass(frozen=True)
class Analysis:
    """What a policy does with a model on a link. Print it for a summary."""

    policy: Policy
    link: MeasuredLink | None
    """None on one rank."""
    groups: tuple[SyncGroup, ...]
    gathers: bool
    """Whether sharded parameters cross the link too, which the byte counts leave out."""

    @property
    def bytes_per_step(self) -> float:
        """What a rank sends along the slow axis after any warm-up, for the parameters that first trained."""
        steps = self.policy.every if isinstance(self.policy, LocalSGD) else 1
        return sum(group.cost for group in self.groups) / steps

    @property
    def exact_bytes_per_step(self) -> int:
        """The same for whole gradients at every step."""
        return sum(entry.exact_cost for group in self.groups for entry in group.entries)

    def __str__(self) -> str:
        rows = [("group", "tensors", "elements", "size", "sent", "parameters")]
        for index, group in enumerate(self.groups):
            span = " .. ".join(dict.fromkeys([group.names[0], group.names[-1]]))
            sizes = f"{group.numel:,}", format_bytes(group.nbytes), format_bytes(group.cost)
            rows.append((str(index), str(len(group.entries)), *sizes, span))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
        if self.link is None:
            return "\n".join([f"{self.policy} on one rank, which sends nothing", *table])
        link = f"{self.link.bandwidth * 8e-6:,.0f} Mbit/s and {self.link.latency * 1e3:.2f} ms"
        sent, exact = self.bytes_per_step, self.exact_bytes_per_step
        saving = f", {exact / sent:.1f}x fewer than exact gradients" if sent < exact else ""
        saving += "; gathering the parameters comes on top" if self.gathers else ""
        return "\n".join(
            [
                f"{self.policy} on a link of {link}",
                *table,
                f"Bytes per step: {sent:,.0f} from each rank{saving}",
            ]
        )


def worthwhile_bytes(link: MeasuredLink | None) -> int:
    """The size of message for which latency is a tenth of the time."""
    return int(_TRANSFER_PER_LATENCY * link.latency * link.bandwidth) if link else 0


def analyse(
    policy: Policy, link: MeasuredLink | None, blocks: Sequence[Sequence[ParamCost]], *, gathers: bool = False
) -> Analysis:
    """Joins neighbouring blocks of the model into groups, in the order in which backward finishes them."""
    groups: list[SyncGroup] = []
    growing = SyncGroup(())
    for block in reversed(blocks):
        growing = SyncGroup((*block, *growing.entries))
        pays = growing.cost >= worthwhile_bytes(link) or growing.nbytes >= _LARGEST_BYTES
        if pays and growing.nbytes >= policy.min_group_bytes:
            groups.append(growing)
            growing = SyncGroup(())
    if growing.entries:
        joined = groups.pop().entries if groups and growing.nbytes < policy.min_group_bytes else ()
        groups.append(SyncGroup((*growing.entries, *joined)))
    return Analysis(policy, link, tuple(reversed(groups)), gathers)


def check_saving(chosen: Analysis) -> None:
    """Warns if compression leaves a model of some size as large as it was."""
    if sum(group.cost for group in chosen.groups) >= chosen.exact_bytes_per_step >= _WORTH_SAVING:
        warnings.warn(
            f"{chosen.policy} would not shrink this model's tensors on this many ranks, so they travel "
            "uncompressed. Lower ratio= or rank=, or use Compress('int8').",
            ShardwiseWarning,
            stacklevel=5,
        )


def check_cover(groups: Sequence[SyncGroup], sizes: dict[str, int]) -> None:
    """Raises unless the groups hold every element of the parameters with these sizes, once."""
    entries = [entry for group in groups for entry in group.entries]
    places = Counter(entry.name for entry in entries)
    covered = {entry.name: entry.numel for entry in entries}
    for name in {**sizes, **covered}:
        if places[name] != 1 or covered[name] != sizes.get(name):
            raise PlanError(
                f"The groups do not cover {name} once: it has {sizes.get(name, 'no')} elements, and "
                f"{places[name]} groups hold {covered.get(name, 0)} of them. Please report this."
            )
