"""A strategy as data. A preset and the solver both yield one."""

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.layout import Layout, Mesh, Shard

PIPELINE = "pp"
"""The mesh axis of a pipeline. It is always the first, and layouts leave it out."""
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
"""The values of `graph.pipeline.schedules.Schedule`, for code that must not import torch."""


def pipeline_ranks(mesh: Mesh) -> int:
    return mesh.shape[0] if mesh.names[0] == PIPELINE else 1


def stage_mesh(mesh: Mesh) -> Mesh:
    """The ranks of one pipeline stage."""
    if mesh.names[0] != PIPELINE:
        return mesh
    return Mesh(mesh.names[1:], mesh.shape[1:]) if len(mesh.shape) > 1 else Mesh.of(dp=1)


@dataclass(frozen=True)
class ParamLayout:
    """How one parameter is sharded. Axes are counted on the stage's mesh."""

    shape: tuple[int, ...]
    compute: Layout
    """The piece that a rank computes with."""
    summed: tuple[int, ...] = ()
    """The axes along which the ranks' gradients are terms of a sum."""
    sharded: tuple[int, ...] = ()
    """Those of them along which ZeRO shards the piece's rows between steps."""
    zero: int = 0
    """The ZeRO stage: 1 shards optimizer state, 2 gradients too, and 3 the parameter too."""
    holders: tuple[int, ...] = (0,)
    """The ranks along the pipeline that have it."""

    @property
    def layout(self) -> Layout:
        """Its layout between steps."""
        return tuple(
            Shard(0) if self.zero == 3 and a in self.sharded else p for a, p in enumerate(self.compute)
        )


@dataclass(frozen=True)
class Prediction:
    """One training step, by the cost model. Memory is that of the fullest rank, at its fullest."""

    step_seconds: float
    peak_bytes: int
    seconds: Mapping[str, float]
    bytes: Mapping[str, int]


class Scope(enum.StrEnum):
    """Which plans a lower bound holds for."""

    # All on this mesh that keep to the pins, treat repeated layers alike, and take a number of micro-batches
    # that the search would try.
    FULL = "full"
    # Those within the radius of this one; or with its pipeline's stages and share of bubble; or, where
    # blocks differ, that recompute all or none.
    RESTRICTED = "restricted"


@dataclass(frozen=True)
class Solver:
    objective: float
    lower_bound: float
    scope: Scope
    radius: int | None
    """Of the seeded search. None for a full search."""
    lp_objective: float
    lp_status: str
    fractional: int
    """How many variables of the LP relaxation are neither 0 nor 1."""
    variables: int
    seconds: float = field(compare=False)

    @property
    def gap(self) -> float:
        return max(0.0, self.objective / self.lower_bound - 1) if self.lower_bound > 0 else float("inf")


@dataclass(frozen=True)
class Plan:
    """A data-parallel plan replicates state along the mesh's `dp` axis, and each flag shards one kind of it
    along `fsdp`. A solved plan has the other fields too, and its flags say what it does to any parameter."""

    mesh: Mesh
    shards_parameters: bool
    shards_gradients: bool
    shards_optimizer: bool
    parameters: Mapping[str, ParamLayout] = field(default_factory=dict, repr=False)
    inputs: Mapping[str, Layout] = field(default_factory=dict, repr=False)
    operators: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """For each module and phase, its operators in order, each with a strategy for every axis."""
    micro_batches: int = 1
    recompute: tuple[str, ...] = field(default=(), repr=False)
    cuts: tuple[str, ...] = ()
    """The module at which each pipeline stage but the first begins."""
    schedule: str | None = None
    cluster: Mapping[str, Any] | None = field(default=None, repr=False)
    predicted: Prediction | None = None
    solver: Solver | None = None

    @property
    def is_solved(self) -> bool:
        """Whether it lays out the computation, and not just the state."""
        return bool(self.parameters)

    @property
    def pipeline_ranks(self) -> int:
        return pipeline_ranks(self.mesh)

    def save(self, path: str | os.PathLike[str]) -> None:
        from shardwise.plan import file

        file.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        from shardwise.plan import file

        return file.load(path)

    def __str__(self) -> str:
        kinds = {
            "parameters": self.shards_parameters,
            "gradients": self.shards_gradients,
            "optimizer state": self.shards_optimizer,
        }
        notes = [
            f"sharded: {', '.join(kind for kind, is_sharded in kinds.items() if is_sharded) or 'nothing'}"
        ]
        if split := sum(any(isinstance(p, Shard) for p in r.compute) for r in self.parameters.values()):
            notes.append(f"{split} of {len(self.parameters)} parameters compute in pieces")
        if self.cuts:
            notes.append(f"{len(self.cuts) + 1} stages, {self.schedule}")
        if self.micro_batches > 1:
            notes.append(f"{self.micro_batches} micro-batches")
        if self.recompute:
            notes.append(f"{len(self.recompute)} blocks recomputed")
        return f"{self.mesh} ({'; '.join(notes)})"
