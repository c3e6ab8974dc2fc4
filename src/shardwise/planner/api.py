"""The planner as users call it. Torch is imported only to solve, so that a wrong argument fails at once."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwise._utils.units import parse_bytes
from shardwise._utils.wording import did_you_mean
from shardwise.cost import Cluster, load_cluster
from shardwise.errors import PlanError, UsageError
from shardwise.layout import Mesh
from shardwise.plan import PIPELINE, Plan
from shardwise.planner.report import Report
from shardwise.planner.request import check_devices, parse_mesh

if TYPE_CHECKING:
    from torch import nn


PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SMALLEST_BUDGET = 1024


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments of `solve`, which documents them. It makes every check that needs no model or torch."""

    mesh: str | Sequence[int] | None
    devices: int | None
    memory: str | int | None
    precision: str | None
    optimizer_states: int
    pins: Mapping[str, str] | None
    inputs: str | None
    micro_batches: int | None
    recompute: bool | None
    schedule: str | None
    cuts: Sequence[str] | None
    seeded: bool | None
    radius: int | None
    relax: bool

    def __post_init__(self) -> None:
        if (self.mesh is None) == (self.devices is None):
            raise UsageError("Give either a mesh, such as 32x8, or a number of devices to search meshes for.")
        if self.devices is not None:
            check_devices(self.devices)
            if self.pins or self.inputs:
                raise UsageError("A pin has one placement for each axis, so it needs a mesh. Give one.")
        if self.precision is not None and self.precision not in PRECISIONS:
            raise UsageError(f"Unknown precision {self.precision!r}. Use one of {', '.join(PRECISIONS)}.")
        for name, least in (("micro_batches", 1), ("radius", 0), ("optimizer_states", 0)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise UsageError(f"{name} must be a whole number, at least {least}, not {value!r}.")
        if self.seeded is False and self.radius is not None:
            raise UsageError("A radius is for a seeded search. Drop it, or do not ask for a full search.")
        for name in ("recompute", "seeded", "relax"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise UsageError(f"{name} must be True or False, not {value!r}.")
        if self.cuts is not None and not _is_list_of_names(self.cuts):
            raise UsageError(
                f"cuts must be a list of modules' names, such as ['layers.8'], not {self.cuts!r}."
            )
        if not isinstance(self.pins, Mapping | None):
            raise UsageError(
                f"pins must map globs to layouts, as in {{'*.weight': 'S0'}}, not {self.pins!r}."
            )
        for layout in ("" if self.inputs is None else self.inputs, *(self.pins or {}).values()):
            if not isinstance(layout, str | list | tuple):
                raise UsageError(f"A layout is text, such as 'S0' or 'R,S1', not {layout!r}.")
        if (mesh := self.given_mesh) and (self.schedule or self.cuts) and mesh.names[0] != PIPELINE:
            raise UsageError(f"The mesh {mesh} has no pipeline to schedule or cut. Give it an axis named pp.")
        if (budget := self.budget) and budget < _SMALLEST_BUDGET and not str(self.memory)[-1].isalpha():
            raise UsageError(f"A memory of {self.memory} would be in bytes. Give a unit, as in {budget}GiB.")

    @property
    def given_mesh(self) -> Mesh | None:
        if self.mesh is None:
            return None
        return parse_mesh(
            "x".join(map(str, self.mesh)) if isinstance(self.mesh, tuple | list) else str(self.mesh)
        )

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory)


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def solve(
    model: "nn.Module",
    loss_fn: Callable[[Any, Any], Any],
    batch: Any,
    *,
    mesh: str | Sequence[int] | None = None,
    devices: int | None = None,
    cluster: str | os.PathLike[str] | Cluster = "local",
    memory: str | int | None = None,
    precision: str | None = None,
    optimizer_states: int = 2,
    pins: Mapping[str, str] | None = None,
    inputs: str | None = None,
    micro_batches: int | None = None,
    recompute: bool | None = None,
    schedule: str | None = None,
    cuts: Sequence[str] | None = None,
    seeded: bool | None = None,
    radius: int | None = None,
    relax: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Plans a training step. The report's `plan` can be saved, or given to `sw.distribute`.

    Only shapes are read, so the model and the global `batch` may be on `meta`. An argument that is None is
    left to the planner.

    Args:
        mesh: Such as "32x8", or "pp=4,dp=8,tp=8" for a pipeline. The last axis holds neighbouring ranks.
        devices: In place of `mesh`: tries every mesh of up to three axes.
        cluster: "a100", "h100", "b200", "local", or a TOML or JSON file.
        memory: The budget of each device, such as "40GiB". By default all of its memory.
        precision: As for `sw.distribute`.
        optimizer_states: How many tensors the optimizer keeps for each parameter: 2 for Adam.
        pins: Parameters' layouts by glob, such as {"*.q_proj.weight": "*,S0"}. "*" leaves an axis free.
        inputs: The layout of the batch's tensors.
        cuts: The module at which each pipeline stage but the first begins.
        seeded: Whether to search only around a seed. By default from three axes up, or if `radius` is given.
        radius: On how many axes each operator may differ from the seed. 1 by default.
        relax: Solves the LP relaxation in place of the ILP, and raises if that is fractional.
        progress: Told how many meshes are done, of how many.
    """
    import torch

    from shardwise.graph.pipeline_schedules import Schedule
    from shardwise.planner.request import Request
    from shardwise.planner.search import Planner, best_of
    from shardwise.planner.workload import Workload

    arguments = Arguments(
        mesh=mesh,
        devices=devices,
        memory=memory,
        precision=precision,
        optimizer_states=optimizer_states,
        pins=pins,
        inputs=inputs,
        micro_batches=micro_batches,
        recompute=recompute,
        schedule=schedule,
        cuts=cuts,
        seeded=seeded,
        radius=radius,
        relax=relax,
    )
    given, machines = arguments.given_mesh, load_cluster(cluster)
    if not (isinstance(model, torch.nn.Module) and callable(loss_fn)):
        raise UsageError(
            "solve takes an nn.Module, a function of (model, batch) and a batch, in that order, not a "
            f"{type(model).__name__} and a {type(loss_fn).__name__}. The model may be built on meta."
        )
    _check_model(model, cuts or ())
    request = Request(
        memory=arguments.budget,
        pins=pins or {},
        inputs=inputs,
        radius=radius,
        seeded=seeded,
        relax=relax,
        micro_batches=micro_batches,
        recompute=recompute,
        schedule=None if schedule is None else Schedule.named(schedule),
        cuts=None if cuts is None else tuple(cuts),
    )
    workload = Workload.of(
        model,
        loss_fn,
        batch,
        device=machines.device,
        compute_dtype=getattr(torch, PRECISIONS[precision]) if precision and precision != "fp32" else None,
        optimizer_states=optimizer_states,
    )

    def planned(request: Request) -> Report:
        planner, ranking = Planner(workload, machines, request), []
        if given is None:
            ranking = planner.rank(planner.meshes(devices or 1), progress)
        outcome = planner.plan(given or best_of(ranking).mesh)
        if ranking:
            ranking[0] = (outcome.plan.mesh, outcome.plan)
        title = type(model).__name__
        return Report(
            title, precision, machines, planner.budget, workload.coverage, ranking, outcome, workload
        )

    report = planned(request)
    if micro_batches is None and (count := report.plan.micro_batches) > 1 and not workload.adds_up(count):
        report = planned(dataclasses.replace(request, micro_batches=1))
    if relax:
        _require_integral(report.plan)
    return report


def _check_model(model: "nn.Module", cuts: Sequence[str]) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{type(model).__name__} has no parameter to train, so there is nothing to plan.")
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for cut in cuts:
        if cut not in modules:
            hint = did_you_mean(cut, modules) or "Name one as `named_modules` does."
            raise UsageError(f"A pipeline stage is to begin at {cut!r}, but there is no such module. {hint}")


def _require_integral(plan: Plan) -> None:
    if (solver := plan.solver) and solver.fractional:
        raise PlanError(
            f"The LP relaxation is {solver.lp_status.lower()} at {solver.lp_objective:.6g} s, but "
            f"{solver.fractional} of its variables are fractional, so it is no plan. Solve the ILP instead."
        )
